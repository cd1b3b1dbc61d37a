"""What decides a run's result, in words. A resumed run must have the same.

The words are stored, so they hold only public names, and each option has a key of its own.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from endpoint_functions.common.hashing import digest
from endpoint_functions.data import Data
from endpoint_functions.data.description import holds_samples, recipe_of
from endpoint_functions.objectives import Objective, name_of
from endpoint_functions.objectives.custom import CustomLoss
from endpoint_functions.objectives.lightning import LightningSteps
from endpoint_functions.train.settings import optimizer_settings_given, overridden
from endpoint_functions.wire.roles import TensorRoles
from orchestrator.shipping import fingerprint
from orchestrator.site import spec_of
from orchestrator.training.changes import changed_settings, refuse
from orchestrator.training.config import RunConfig

# These change how fast a round is, not what it gives.
_FREE = ("eval_batch_size", "evaluate_local", "compile", "replay", "checkpointing", "generate")


def settings_of(config: RunConfig) -> dict[str, str]:
    settings = {
        "model": fingerprint(config.model),
        **_with_options("algorithm", config.algorithm),
        **_with_options("schedule", config.schedule),
        "objective": _objective(config.objective),
        "compression": repr(config.compression),
        "seed": repr(config.seed),
        "test": _data([config.test]) if config.test else "None",
        "sites": repr([site.name for site in config.sites]),
        **{f"training.{key}": fingerprint(each) for key, each in vars(config.training).items()},
    }
    if isinstance(config.objective, LightningSteps):
        given = optimizer_settings_given(config.training)
        settings["the optimizer"] = "Training's" if given else "the module's"
    if config.secure_sum:
        settings["secure_sum"] = "True"
    if privacy := config.privacy:
        settings["privacy"] = f"by {privacy.unit}"
        options = {key: value for key, value in vars(privacy).items() if key != "unit"}
        settings |= {f"privacy.{key}": repr(value) for key, value in options.items()}
    for site in config.sites:
        settings[f"site {site.name}: data"] = _data(spec_of(site).clients)
        if site.role != "train":
            settings[f"site {site.name}: role"] = site.role
        for key, each in vars(overridden(config.training, site.training)).items():
            if (described := fingerprint(each)) != settings[f"training.{key}"]:
                settings[f"site {site.name}: training.{key}"] = described
    return {key: each for key, each in settings.items() if not key.endswith(_FREE)}


def describe_tensors(roles: TensorRoles) -> str:
    shared, kept = (
        [(name, list(spec.shape), str(spec.dtype)) for name, spec in layout.items()]
        for layout in (roles.shared, roles.kept)
    )
    return digest(shared, roles.parameters, kept, roles.frozen, roles.aliases)


def refuse_changes(
    saved: Mapping[str, str], now: Mapping[str, str], *, accepted: bool = False
) -> None:
    refuse(changed_settings(saved, now), accepted=accepted)


def _with_options(key: str, value: Any) -> dict[str, str]:
    if not type(value).__module__.startswith("orchestrator."):
        return {key: fingerprint(value)}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    left_out = {"learner", *(each.name for each in fields if not each.compare)}
    options = {name: each for name, each in vars(value).items() if name not in left_out}
    return {key: type(value).__name__} | {
        f"{key}.{name}": fingerprint(each) for name, each in options.items() if name[0] != "_"
    }


def _objective(objective: Objective) -> str:
    own = objective.function if isinstance(objective, CustomLoss) else objective
    return name_of(objective) or fingerprint(own)


def _data(clients: Sequence[Data]) -> str:
    sources = {
        id(recipe_of(each)): recipe_of(each).source for each in clients if not holds_samples(each)
    }
    code = [fingerprint(source) for source in sources.values() if callable(source)]
    more = f" and {len(clients) - 1} more" * (len(clients) > 1)
    return f"{clients[0]!r}{more} #{digest(clients, code)[:8]}"
