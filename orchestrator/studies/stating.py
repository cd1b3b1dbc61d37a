"""What a locked site is told in place of a setup and a job: names to compare with its study."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.job.approved import built, fixed_training, is_free, module_of
from endpoint_functions.job.description import job_to_json, site_to_json
from endpoint_functions.job.parts import Job, SiteSetup
from endpoint_functions.models import Model, build_model
from endpoint_functions.objectives import Objective
from endpoint_functions.study.terms import Study
from endpoint_functions.study.values import shown
from endpoint_functions.wire.messages import Json
from orchestrator.algorithms import Algorithm
from orchestrator.shipping.naming import Namer

_CHANGING = ("training", "in_features", "in_channels", "num_features")
_NOT_SENT = ("format", "data", "trains", "pools_clients", "training")


def namer_for(study: Study | None) -> Namer:
    return Namer.of_files(study.modules, study.files) if study else Namer(())


def named_parts(setup: SiteSetup, namer: Namer) -> Json:
    """A setup's description, with names where that has code."""
    description, code = site_to_json(setup)
    training = description["training"]
    return description | {
        "training": {name: namer.described(value, code) for name, value in training.items()},
        **{part: namer.described(description[part], code) for part in ("objective", "learner")},
    }


def named_algorithm(algorithm: Algorithm) -> Json:
    """Without its rate, which is free, and without what is no plain value."""
    options = {
        name: value
        for name, value in vars(algorithm).items()
        if type(value) in (bool, int, float, str) and name != "server_lr" and name[0] != "_"
    }
    return {"name": type(algorithm).__name__, "options": options}


def stated_setup(
    setup: SiteSetup, study: Study | None, algorithm: Algorithm | None, *, any_objective: bool
) -> Json:
    """Outside a run, whatever the user did not choose is left to the study."""
    parts = named_parts(setup, namer_for(study))
    training = parts["training"]
    free = {name: value for name, value in training.items() if is_free(name, value)}
    terms: Json = {"role": "train" if setup.trains else "test"}
    terms |= {name: parts.pop(name) for name in ("objective", "learner", "secure_sum", "privacy")}
    if algorithm is None:
        left_open = ["learner", *(name for name in ("secure_sum", "privacy") if not terms[name])]
        left_open += ["objective"] if any_objective else []
        terms = {name: value for name, value in terms.items() if name not in left_open}
        training = fixed_training(training)
    else:
        terms["algorithm"] = named_algorithm(algorithm)
    terms |= {f"training.{name}": value for name, value in training.items() if name not in free}
    rest = {name: value for name, value in parts.items() if name not in _NOT_SENT}
    return {"terms": terms, "training": free, "free": rest}


def stated_job(job: Job, study: Study, objective: Objective) -> Json:
    description, _ = job_to_json(job)
    if job.named is None:
        other = {"name": f"another {type(job.model).__name__}", "options": {}}
        description["model"] = study.model if _is_the_studys(job, study, objective) else other
    return description


def stated_call(function: Any, arguments: Sequence[Any], study: Study | None) -> Json:
    namer = namer_for(study)
    return {"function": namer.value(function), "values": namer.value(list(arguments))}


def _is_the_studys(job: Job, study: Study, objective: Objective) -> bool:
    """The site builds the model itself, so one that only has the same tensors must not pass."""
    model: Json = study.model
    if "name" in model:  # as for `run.model`, which is a module and no longer a name
        named = Model(model["name"], False, **model["options"])
        try:
            own = module_of(partial(build_model, named, job.schema, objective), seed=0)
        except FedspanError:  # it does not suit the schema that this other model asked for
            return False
        return _structure(job.model) == _structure(own)
    if not namer_for(study).has(str(model.get("code"))):
        raise FedspanError(
            "the study's model is in a file that was not imported here. A locked site runs no "
            f"code from a cell or script: give the model as {shown(study.model)}"
        )
    return _structure(job.model) == _structure(module_of(built(model), seed=0))


def _structure(model: nn.Module) -> list[object]:
    """Each layer's class and plain settings, as they are once a lazy layer has its sizes."""

    def facts(layer: nn.Module) -> object:
        kind = getattr(layer, "cls_to_become", None) or type(layer)
        plain = {
            name: value
            for name, value in vars(layer).items()
            if isinstance(value, bool | int | float | str | tuple)
            and name not in _CHANGING
            and name[0] != "_"
        }
        return kind.__module__, kind.__qualname__, repr(plain)

    return [(name, facts(layer)) for name, layer in model.named_modules()]
