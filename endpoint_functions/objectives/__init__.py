"""What is learned: how a batch gives a loss and metrics.

A new objective is a subclass of `Objective` in a file of its own, and a line in `OBJECTIVES`. Its
`target` tells the readers what to make of a site's files (see `data.readers.RULES`).
`batches.predict` calls any model on any batch, and `histograms` holds scores as counts.
"""

from torch import nn

from endpoint_functions.common.errors import FedspanError, did_you_mean
from endpoint_functions.common.names import canonical, import_by_name
from endpoint_functions.objectives.base import Objective
from endpoint_functions.objectives.custom import CustomLoss

__all__ = ["OBJECTIVES", "CustomLoss", "Objective", "as_objective", "name_of"]

OBJECTIVES = {
    "classification": "classification:Classification",
    "regression": "regression:Regression",
    "multilabel": "multilabel:MultiLabel",
    "causal_lm": "language:Causal",
    "masked_lm": "language:Masked",
    "detection": "detection:Detection",
    "segmentation": "segmentation:Segmentation",
    "speech_recognition": "ctc:SpeechRecognition",
    "survival": "survival:Survival",
    "dqn": "dqn:DQN",
    "lightning": "lightning:LightningSteps",
}


def as_objective(value: object) -> Objective:
    if isinstance(value, Objective):
        return value
    if isinstance(value, str):
        for name, reference in OBJECTIVES.items():
            if canonical(name) == canonical(value):
                objective: Objective = import_by_name(__name__, reference)()
                return objective
        raise FedspanError(
            f"there is no objective named {value!r}.{did_you_mean(value, OBJECTIVES)} "
            f"The names are: {', '.join(OBJECTIVES)}."
        )
    if isinstance(value, type) and issubclass(value, Objective | nn.Module):
        raise FedspanError(f"objective needs an instance: write {value.__name__}().")
    if callable(value):
        return CustomLoss(value)
    raise FedspanError(
        "objective must be a name, a function (output, target) -> mean loss, or an Objective, "
        f"not this {type(value).__name__}."
    )


def name_of(objective: Objective) -> str | None:
    """The name that builds it, if it is a built-in one."""
    place = f"{type(objective).__module__}:{type(objective).__name__}"
    return next(
        (name for name, reference in OBJECTIVES.items() if place == f"{__name__}.{reference}"), None
    )
