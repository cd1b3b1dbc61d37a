"""What a trained model remembers of its run, so that it means the same wherever it goes."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from endpoint_functions.data.sources.request import RULES
from endpoint_functions.models import Model
from endpoint_functions.objectives import Objective
from endpoint_functions.wire.messages import Json

SCHEMA_ATTRIBUTE = "_fedspan_schema"
_RECORD_ATTRIBUTE = "_fedspan_origin"
_UNPICKLED = {"objective": "_fedspan_objective", "fingerprints": "_fedspan_fingerprints"}


@dataclass(frozen=True)
class Origin:
    """The run that a model came from: its classes, preprocessing and objective.

    `Run` attaches it to every model that it builds, and `train`, `evaluate` and `check` look for
    it. It lies on the module as plain JSON, so it follows copies, and a pickled model needs no
    fedspan to open.
    """

    schema: Json
    objective_name: str | None = None  # None for an objective of the user's own
    model: Json | None = None  # the `Model` that it was built from
    widths: list[int] | None = None  # `widths_of` the model as it was trained
    by_name: bool = False  # it is unchanged, so a site can build it from `model`
    rules: int = 1  # by which its run held rows out. A model that 0.2 pickled does not say
    objective: Objective | None = None  # known only in the process that trained it
    fingerprints: Json | None = None  # of its run's data, which a pickle of it should not tell of

    @property
    def named(self) -> Model | None:
        if self.model is None:
            return None
        return Model(self.model["name"], self.model["pretrained"], **self.model["options"])

    def attach(self, module: nn.Module) -> None:
        record = {k: v for k, v in vars(self).items() if k not in ("schema", *_UNPICKLED)}
        attributes = vars(module)
        attributes[SCHEMA_ATTRIBUTE], attributes[_RECORD_ATTRIBUTE] = self.schema, record
        attributes |= {own: _NeverPickled(getattr(self, n)) for n, own in _UNPICKLED.items()}


class _NeverPickled:
    """Shared by copies, and None in a pickle: a user's objective may be one that has no pickle."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> "_NeverPickled":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def origin_of(model: object) -> Origin | None:
    """That of the model, or else of the first trained model that it is built around."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        attributes = vars(module)
        if attributes.get(SCHEMA_ATTRIBUTE):
            held = {n: getattr(attributes.get(own), "value", None) for n, own in _UNPICKLED.items()}
            record = attributes.get(_RECORD_ATTRIBUTE, {})
            return Origin(attributes[SCHEMA_ATTRIBUTE], **record | held)
    return None


def rules_for(model: object, resumed: Json | None = None) -> int:
    """A trained model keeps its run's, or it would be measured on rows that it was trained on."""
    if resumed and "schema" in resumed:
        return stored_rules(resumed)
    origin = origin_of(model)
    return origin.rules if origin else RULES


def stored_rules(info: Json) -> int:
    return int(info.get("rules", 1))


def widths_of(model: nn.Module) -> list[int]:
    """Each parameter's first size, which for a layer is its number of outputs."""
    return [0 if is_lazy(weight) else len(weight) for weight in _layer_weights(model)]


def _layer_weights(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if is_lazy(weight) or weight.ndim]
