"""The pretrained base under a LoRA adapter, which a run folder names and does not hold.

run.json has it under "base": the "hashes" of its tensors, and its "folder" if it came from one.
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.weights import live_tensors
from endpoint_functions.job.parts import Job
from endpoint_functions.models import Model
from endpoint_functions.models.backbone import FrozenBackbone, hash_of
from endpoint_functions.models.four_bits import as_rounded, is_quantized
from endpoint_functions.objectives import Objective
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.tensors import Tensors
from orchestrator.results.model_building import pretrained_backbone


def with_base_by_name(job: Job, objective: Objective, resumed: Json | None) -> Job:
    """A LoRA job, with its base as the `backbone`. `resumed` is run.json, if the run has begun."""
    if not (job.named and job.named.options.get("lora")):
        return job
    if resumed is None:
        return replace(job, backbone=pretrained_backbone(job, live_tensors(job.model), objective))
    if not resumed.get("base"):  # its folder holds the base
        return job
    hashes = resumed["base"]["hashes"]
    check_base(job.model, job.named.name, hashes)
    return replace(job, backbone=FrozenBackbone(job.named, hashes))


def stored_facts(job: Job) -> Json:
    """The keys of run.json that say which tensors the folder holds, and where the rest are."""
    if job.backbone is None:
        return {"aliases": job.roles.aliases, "base": None}
    hashes, place = job.backbone.hashes, Path(job.backbone.model.name).expanduser()
    return {
        "aliases": {alias: name for alias, name in job.roles.aliases.items() if name not in hashes},
        "base": {"hashes": hashes, "folder": str(place.resolve()) if place.is_dir() else None},
    }


def all_frozen(job: Job, stored: Tensors) -> Tensors:
    """The frozen tensors in the folder, and those of the base."""
    if job.backbone:
        tensors = live_tensors(job.model)
        stored = ChainMap({name: tensors[name] for name in job.backbone.hashes}, stored)  # type: ignore[arg-type]
    return as_rounded(job.model, stored) if is_quantized(job.named) else stored


def stored_model(info: Json) -> Model | None:
    """The run's named model. A base in a folder is found from any working directory."""
    if info["model"] is None:
        return None
    name, base = info["model"]["name"], info.get("base")
    if base and base["folder"] and str(Path(name).expanduser().resolve()) != base["folder"]:
        name = base["folder"]
    return Model(name, info["model"]["pretrained"], **info["model"]["options"])


def check_base(model: nn.Module, name: str, hashes: Mapping[str, str]) -> None:
    tensors = live_tensors(model)
    for key, expected in hashes.items():
        if key not in tensors or hash_of(tensors[key]) != expected:
            raise FedspanError(
                f"this copy of the pretrained {name} is not the one that the run's adapter was "
                f"trained on: they differ in {key}. Use the same weights and library versions"
            )
