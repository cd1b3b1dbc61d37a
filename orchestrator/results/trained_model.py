"""A run's model, built again and filled with its weights."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.weights import live_tensors
from endpoint_functions.models import Model
from endpoint_functions.models.four_bits import as_rounded, is_quantized, packed_layers
from endpoint_functions.objectives import Objective
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.tensors import Tensors
from orchestrator.results.frozen_base import check_base, stored_model
from orchestrator.results.model_building import as_model, build, own_copy
from orchestrator.results.origin import Origin, stored_rules, widths_of
from orchestrator.results.stored_objective import stored_objective
from orchestrator.storage.weights import read_personal_weights


def trained_model(
    template: Any, info: Json, weights: Tensors, objective: Objective | None
) -> nn.Module:
    """`template` is what the user passed as the model, if anything. It is left as it is."""
    named = stored_model(info)
    if template is None and named is None:
        raise FedspanError(
            "this run trained a model of your own, and a run folder holds no code. "
            "Pass it in: Run.load(folder, model=Net)"
        )
    template = named if template is None else as_model(template)
    if named and info.get("base"):
        named = template if isinstance(template, Model) else named
        model, from_base = _with_base(template, named, info), info["base"]["hashes"]
    else:
        model, from_base = _built(template, info, pretrained=False), {}
    _fill(model, weights, info["aliases"], from_base)
    if is_quantized(named):
        rounded = as_rounded(model, live_tensors(model))
        for name, layer in packed_layers(model).items():
            layer.weight.data = rounded[name].contiguous()
    origin = Origin(
        dict(info["schema"]),
        objective_name=info["objective"],
        model=asdict(named) if named else None,
        widths=widths_of(model),
        rules=stored_rules(info),
        objective=objective,
        fingerprints=info.get("fingerprints"),
    )
    origin.attach(model)
    return model.eval()


@torch.no_grad()
def personal_model(shared: nn.Module, folder: Path, client: int) -> nn.Module:
    own, model = read_personal_weights(folder, client), own_copy(shared)
    tensors = live_tensors(model)
    for name in own:
        tensors[name].copy_(own[name])
    return model


def _built(template: Any, info: Json, *, pretrained: bool) -> nn.Module:
    if isinstance(template, nn.Module):
        template = own_copy(template)
    if isinstance(template, Model):
        template = Model(template.name, pretrained, **template.options)
    # The run's own seed, so that what a tensor file cannot hold is drawn as it was in training.
    seed = int(info["settings"]["seed"])
    return build(template, info["schema"], stored_objective(info), seed).cpu()


def _with_base(template: Any, named: Model, info: Json) -> nn.Module:
    try:
        model = _built(template, info, pretrained=True)
        check_base(model, named.name, info["base"]["hashes"])
    except FedspanError as error:
        raise FedspanError(
            f"this run holds only its adapter, and needs its base: {str(error).rstrip('.')}. If "
            f"the base has moved, name it: Run.load(folder, model={named!r}), with its new place"
        ) from error
    return model


@torch.no_grad()
def _fill(
    model: nn.Module, weights: Tensors, aliases: Mapping[str, str], from_base: Collection[str]
) -> None:
    _size_buffers(model, weights)
    tensors = live_tensors(model)
    in_place = {id(tensors[name]) for name in from_base}  # under whichever names they are tied
    tensors = {name: tensor for name, tensor in tensors.items() if id(tensor) not in in_place}
    for name in (*tensors, *weights):
        saved = aliases.get(name, name)
        if (
            name not in tensors
            or saved not in weights
            or tensors[name].shape != weights[saved].shape
        ):
            raise FedspanError(
                f"this model differs from the run's in {name}. Pass the one that was trained"
            )
    for name, tensor in tensors.items():
        tensor.copy_(weights[aliases.get(name, name)])


def _size_buffers(model: nn.Module, weights: Tensors) -> None:
    """Observers and caches hold a placeholder until the first forward pass sizes their buffers."""
    for name, buffer in model.named_buffers():
        if name in weights and buffer.numel() <= 1 and buffer.shape != weights[name].shape:
            buffer.resize_(weights[name].shape)
