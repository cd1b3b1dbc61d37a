"""`Model`, a name with options, and the interface of what builds one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from endpoint_functions.common.checks import check_count, plain_value
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives import Objective


@dataclass(frozen=True, init=False, repr=False)
class Model:
    """A model by name, sized to the sites' data. Options go to its constructor.

    With `pretrained`, it starts from published weights, with their preprocessing and a fresh head.
    A Hugging Face model also takes `dtype`, the type of its weights, the `revision` to load, and
    with `lora` also `quantize="nf4"`, which keeps its frozen base in four bits.
    """

    name: str
    pretrained: bool
    options: Mapping[str, Any]

    def __init__(self, name: str, pretrained: bool = False, **options: Any) -> None:
        if not isinstance(name, str) or not isinstance(pretrained, bool):
            raise FedspanError("Model takes a name, then pretrained=True or False, then options.")
        if isinstance(options.get("dtype"), torch.dtype):
            options["dtype"] = str(options["dtype"]).removeprefix("torch.")
        try:
            options = json.loads(json.dumps(options, sort_keys=True, default=plain_value))
        except (TypeError, ValueError) as error:
            raise FedspanError(
                "a Model's options are saved with the run, so they must be numbers, text, lists or "
                "dicts. For anything else, build the nn.Module yourself."
            ) from error
        vars(self).update(name=name, pretrained=pretrained, options=options)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        named = ({"pretrained": True} if self.pretrained else {}) | dict(self.options)
        return f"Model({', '.join([repr(self.name), *(f'{k}={v!r}' for k, v in named.items())])})"


class Family(ABC):
    """Builds the models of one library or design by name. It holds no state.

    The orchestrator asks what a model `needs` before the sites agree on a schema, and whoever has
    the schema can then `build` the model.
    """

    @abstractmethod
    def names(self) -> Collection[str]:
        """The names that it can list, which also serve as suggestions."""

    def claims(self, name: str) -> bool:
        return name.lower() in self.names()

    def needs(self, model: Model) -> dict[str, Any]:
        """What `Encoder.agree` is told. Under "schema" go keys for the schema itself.

        Images heed "channels", "smallest" (side), "size" (unless `Data` gives one), "exact" (size)
        and "preprocessing" (mean, std, crop, resample).
        """
        return {}

    @abstractmethod
    def build(self, model: Model, schema: dict[str, Any], objective: Objective) -> nn.Module:
        """The model on the CPU. Its structure must not depend on `pretrained`."""

    def as_frozen_base(self, model: Model) -> Model:
        """The model with the defaults that suit weights that are never trained."""
        return model

    def head(self, network: nn.Module, objective: Objective) -> list[str]:
        """The modules that get no pretrained weights, so that LoRA must train them whole."""
        raise FedspanError(
            "lora= is for Hugging Face, timm and torchvision classifiers and language models. "
            "For another model, pass what peft.get_peft_model returns."
        )

    def stage(self, model: Model) -> None:
        raise FedspanError(f"{model.name} has no pretrained weights. Leave out pretrained=True.")


def sizes(model: Model, schema: dict[str, Any]) -> tuple[list[int], int, dict[str, Any]]:
    """One input's shape, the number of outputs, and the model's other options."""
    options = dict(model.options)
    outputs = options.pop("outputs", schema.get("outputs"))
    if "shape" not in schema or outputs is None:
        raise FedspanError(
            f"{model.name} is sized from samples that are (tensor, target), and the sites have "
            "none like that. Check the data, or pass your own nn.Module."
        )
    check_count("outputs", outputs)
    return schema["shape"], outputs, options


def whole_options(model: Model, **defaults: int) -> dict[str, int]:
    for name, value in model.options.items():
        if name not in defaults:
            known = ", ".join(defaults)
            raise FedspanError(f"{model.name} has no option {name!r}. It takes {known}.")
        check_count(name, value)
    return defaults | dict(model.options)
