"""From whatever the user passed as a model to an `nn.Module`."""

import copy
from typing import Any

import torch
from torch import nn

from endpoint_functions.errors import FedspanError
from endpoint_functions.models import Model, build_model
from endpoint_functions.objectives import Objective, as_objective
from endpoint_functions.weights import unwrap
from endpoint_functions.wire.messages import Json
from orchestrator.site import resolved

SCHEMA_ATTRIBUTE = "_fedspan_schema"
"""A trained model remembers its classes and preprocessing, for `Federation.evaluate`."""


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
    if isinstance(model, nn.Module):
        return model
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        built = build_model(model, schema, objective) if isinstance(model, Model) else model()
    if not isinstance(built, nn.Module):
        raise FedspanError(
            f"the model's function returned a {type(built).__name__}. It must return an nn.Module"
        )
    return unwrap(built)


def own_copy(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).cpu()


def rebuild(model: Any, info: Json) -> nn.Module:
    """A module that a run's weights may be written into."""
    if model is None and info["model"] is None:
        raise FedspanError(
            "this run trained a model of your own, and a run folder holds no code. "
            "Pass it in: Run.load(folder, model=Net)"
        )
    model = as_model(Model.from_json(info["model"]) if model is None else model)
    if isinstance(model, nn.Module):
        return own_copy(model)
    if isinstance(model, Model):  # the weights are all in the run, so none are downloaded
        model = Model(model.name, False, **model.options)
    return build(
        model, info["schema"], as_objective(info["objective"] or "classification"), 0
    ).cpu()
