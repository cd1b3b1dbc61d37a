"""Models by name, sized from what the sites report.

A `base.Family` claims some names, says what they need of the data, and builds them from the schema,
whose "shape" is one input's and whose "outputs" is the number of classes, tags or targets. A new
family is a subclass in a file of its own, and a line in `FAMILIES`. They are asked in order, and
each is imported only if those before it declined, so `claims` should import nothing heavy until it
must.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from endpoint_functions.common.errors import FedspanError, did_you_mean
from endpoint_functions.common.names import import_by_name
from endpoint_functions.data import agree_schema
from endpoint_functions.models.base import Family, Model
from endpoint_functions.models.batch_norm import in_form
from endpoint_functions.models.hugging_face import HuggingFace, needs_of_module
from endpoint_functions.models.lora import freezes_base, split_lora, with_lora
from endpoint_functions.objectives import Objective

__all__ = ["Model", "agree", "build_model", "needs", "stage_weights"]

FAMILIES = [
    "small:Small",
    "gpt:BuiltInGPT",
    "deepspeech:BuiltInDeepSpeech",
    "torchvision_classifiers:TorchvisionClassifiers",
    "torchvision_dense:Detectors",
    "torchvision_dense:Segmenters",
    "timm_classifiers:TimmClassifiers",
    "hugging_face:HuggingFace",
]
_HEAD_IS_ADDED = "lora_adds_head"
"""In a run of version 0.2, which lacks this key, `modules_to_save` took the head's place."""


def build_model(model: Model, schema: dict[str, Any], objective: Objective) -> nn.Module:
    # A saved run names its family, because the folder that it came from may be gone.
    family = _family(model, schema.get("family"))
    plain, lora = split_lora(model)
    network = in_form(family.build(plain, schema, objective), schema.get("batch_norm"))
    if lora is None:
        return network
    head = family.head(network, objective)
    if schema.get(_HEAD_IS_ADDED):
        lora = lora | {
            "modules_to_save": list(dict.fromkeys([*(lora.get("modules_to_save") or ()), *head]))
            or None
        }
    return with_lora(network, lora, head)


def needs(model: object) -> dict[str, Any]:
    """What a model asks of the data (see `Family.needs`)."""
    model = Model(model) if isinstance(model, str) else model
    if not isinstance(model, Model):
        return needs_of_module(model)
    family, (plain, lora) = _family(model), split_lora(model)
    if (quantize := model.options.get("quantize")) is not None and not (
        quantize == "nf4" and freezes_base(lora) and isinstance(family, HuggingFace)
    ):
        raise FedspanError(
            "quantize='nf4' packs the frozen base of a Hugging Face model, as in "
            "Model(name, pretrained=True, lora=8, quantize='nf4')."
        )
    wanted = family.needs(family.as_frozen_base(plain) if freezes_base(lora) else plain)
    if lora and "modules_to_save" in lora:
        wanted = wanted | {"schema": wanted.get("schema", {}) | {_HEAD_IS_ADDED: True}}
    return wanted


def agree(
    summaries: Mapping[str, dict[str, Any]], objective: Objective, model: object
) -> dict[str, Any]:
    """The schema for this model, from each site's summary of its data."""
    return agree_schema(summaries, objective, needs(model))


def stage_weights(model: Model) -> None:
    """Download a model's pretrained weights, so that building it needs no network."""
    _family(model).stage(split_lora(model)[0])


def _family(model: Model, saved: str | None = None) -> Family:
    asked = []
    for reference in FAMILIES:
        family: Family = import_by_name(__name__, reference)()
        if family.claims(model.name) if saved is None else reference.startswith(f"{saved}:"):
            return family
        asked.append(family)
    known = [name for family in asked for name in family.names()]
    raise FedspanError(
        f"there is no model named {model.name!r}.{did_you_mean(model.name, known)} Use logistic, "
        "svm, mlp, lenet, cnn, a torchvision name such as resnet18, timm/NAME, or your own: an "
        "nn.Module, or FILE.py:CLASS."
    )
