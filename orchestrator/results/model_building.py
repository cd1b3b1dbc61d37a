"""From whatever the user passed as a model to an `nn.Module`."""

from typing import Any

import torch
from torch import nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.seeding import seeded
from endpoint_functions.common.weights import live_tensors, unwrap
from endpoint_functions.job.parts import Job
from endpoint_functions.learners import Learner
from endpoint_functions.models import Model, build_model
from endpoint_functions.models.backbone import FrozenBackbone, hash_of
from endpoint_functions.models.copies import own_copy, with_shapes
from endpoint_functions.objectives import Objective
from endpoint_functions.objectives.lightning import LightningSteps
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.roles import TensorRoles
from endpoint_functions.wire.tensors import Tensors
from orchestrator.results.origin import SCHEMA_ATTRIBUTE, Origin, origin_of, widths_of
from orchestrator.shipping import resolved

__all__ = ["SCHEMA_ATTRIBUTE", "own_copy"]


def as_model(value: Any) -> Any:
    """A module, a `Model`, or something to call for a module."""
    value = resolved(value)
    if isinstance(value, str):
        return Model(value)
    if isinstance(value, nn.Module):
        return unwrap(value)
    if not (isinstance(value, Model) or callable(value)):
        raise FedspanError(
            "model must be an nn.Module, a function or class that builds one, or a name such as "
            f"'lenet', not this {type(value).__name__}"
        )
    return value


def build(model: Any, schema: Json, objective: Objective, seed: int) -> nn.Module:
    """A user's own module is returned as it is, and must only be read."""
    with seeded(seed):
        if isinstance(model, nn.Module):
            return with_shapes(model, schema)
        built = build_model(model, schema, objective) if isinstance(model, Model) else model()
        if not isinstance(built, nn.Module):
            raise FedspanError(
                f"the model's function returned a {type(built).__name__}. "
                "It must return an nn.Module"
            )
        return with_shapes(unwrap(built), schema)


def make_job(
    model: Any, schema: Json, objective: Objective, learner: Learner | None = None, seed: int = 0
) -> Job:
    """A check or an evaluation has no learner and no seed."""
    module = build(model, schema, objective, seed)
    if objective.target is None:
        _refuse_regression_on_classes(module, schema, objective)
    roles = TensorRoles.of(module, (learner or Learner()).kept)
    return Job(module, roles, schema, seed, named=_name_of(model, schema))


def _refuse_regression_on_classes(model: nn.Module, schema: Json, objective: Objective) -> None:
    """The loss would be given each number's place among the classes, and not the number."""
    classes = list(map(str, schema.get("classes", ())))
    are_numbers = all(name.lstrip("-").isdecimal() for name in classes)
    if len(classes) < 3 or not are_numbers or classes == list(map(str, range(len(classes)))):
        return
    if _number_of_outputs(model, schema) == 1:
        how = "Objective.named('lightning')(target='values')"
        if not isinstance(objective, LightningSteps):
            how = "an Objective whose target is 'values'"
        raise FedspanError(
            f"the labels are whole numbers, which are read as {len(classes)} classes, and the "
            f"model has one output. To learn them as numbers, pass as objective= {how}. To learn "
            "their places among the classes, give it the target 'classes'"
        )


def _name_of(model: Any, schema: Json) -> Model | None:
    """What a site can build the model from. A name and another schema would build another."""
    if isinstance(model, Model):
        return model
    origin = origin_of(model)
    return origin.named if origin and origin.by_name and origin.schema == schema else None


def has_new_head(model: nn.Module, origin: Origin) -> bool:
    """Whether a trained model has been given another number of outputs."""
    widths = widths_of(model)
    if origin.widths is None or widths == origin.widths:
        return False
    outputs = _number_of_outputs(model, origin.schema)
    if outputs is None:
        return widths[-1:] != origin.widths[-1:]
    return outputs not in (origin.schema.get("outputs"), *origin.widths[-1:])


def _number_of_outputs(model: nn.Module, schema: Json) -> int | None:
    try:
        with torch.no_grad(), seeded(0):
            output = own_copy(model).eval()(torch.zeros(2, *schema["shape"]))
            return 1 if output.ndim == 1 else int(output.shape[1])
    except Exception:  # it takes or gives something other than one tensor
        return None


def pretrained_backbone(job: Job, frozen: Tensors, objective: Objective) -> FrozenBackbone | None:
    """The frozen tensors that a site can load by name: those that no seed changes."""
    if not (job.named and job.named.pretrained and job.roles.frozen):
        return None
    try:
        again = live_tensors(build(job.named, job.schema, objective, job.seed ^ 1))
    except FedspanError:  # a run's model has outlived the weights that it began from
        return None
    hashes = {name: hash_of(frozen[name]) for name in job.roles.frozen}
    same = {name: known for name, known in hashes.items() if hash_of(again[name]) == known}
    return FrozenBackbone(job.named, same) if same else None
