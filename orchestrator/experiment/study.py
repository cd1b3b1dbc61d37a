"""The study that an experiment with locked sites amounts to."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.job.approved import architecture_of, fixed_training, is_free
from endpoint_functions.job.parts import SiteSetup
from endpoint_functions.learners import Learner
from endpoint_functions.models import Model, needs
from endpoint_functions.objectives import as_objective
from endpoint_functions.study.analyses import Analysis
from endpoint_functions.study.file import checked_study
from endpoint_functions.study.terms import Study
from endpoint_functions.study.values import references
from endpoint_functions.train.settings import Training, overridden
from endpoint_functions.wire.messages import Json
from orchestrator.algorithms import Algorithm
from orchestrator.describe.queries import analysis_of
from orchestrator.experiment.schema import ANALYSES, Experiment, SiteTable, StudyTable
from orchestrator.shipping import is_reference, resolve, resolved
from orchestrator.shipping.modules import sources_of
from orchestrator.shipping.naming import Namer
from orchestrator.shipping.references import BY_PATH, module_name
from orchestrator.site import spec_of
from orchestrator.studies.stating import named_algorithm, named_parts
from orchestrator.support.home import researcher_key
from orchestrator.training.config import RunConfig
from orchestrator.transport.site_spec import SiteSpec


def study_of(experiment: Experiment, config: RunConfig) -> Study:
    """It follows from the file, its code and the researcher's key, so `run` finds the same one."""
    table = experiment.study or StudyTable()
    files_named = {
        module_name(text) for text in _texts(experiment.model_dump()) if is_reference(text)
    }
    namer = Namer({*files_named, *sources_of(files_named)})
    analyses = [
        analysis_of(method, **own.model_dump())
        for method in ANALYSES
        for own in getattr(experiment, method)
    ]
    has_model = "model" in experiment.model_fields_set or bool(experiment.evaluate) or not analyses
    if not has_model and "objective" not in experiment.model_fields_set:
        config = replace(config, objective=as_objective(_objective_of(analyses)))
    parts = _parts(config, config.training, namer)
    specs = [spec_of(site) for site in config.sites]
    _refuse_what_cannot_run(config, specs, table.min_samples)
    fields: Json = {
        "researcher": researcher_key().public,
        "expires": table.expires,
        "min_samples": table.min_samples,
        "min_count": table.min_count,
        **_model(config.model, namer),
        "objective": parts["objective"],
        "algorithm": named_algorithm(config.algorithm),
        "learner": parts["learner"],
        "personal": _is_personal(config.algorithm),
        "asks": _asks(config.algorithm.learner),
        "training": fixed_training(parts["training"]),
        "secure_sum": config.secure_sum,
        "privacy": config.privacy and config.privacy.to_json(),
        "calls": [namer.value(resolve(reference)) for reference in table.calls],
        "analyses": analyses,
        "has_model": has_model,
        "sites": [
            _site(spec, listed, experiment, config, namer)
            for spec, listed in zip(specs, experiment.sites, strict=True)
            if spec.public_key
        ],
        "others": [spec.name for spec in specs if not spec.public_key],
    }
    for site in () if has_model else fields["sites"]:  # an analysis drops rows, and fills no gap
        site["data"].setdefault("missing", "mean")
    try:
        return checked_study(fields | {"files": _files(fields)})
    except FedspanError as error:
        raise FedspanError(f"this cannot be a study: {error}") from None


def _objective_of(analyses: list[Analysis]) -> str:
    """A site reads its outcome as for this when it approves."""
    kinds = {one.family or one.method for one in analyses}
    if kinds & {"cox", "survival"}:
        return "survival"
    return "regression" if kinds & {"linear", "poisson"} else "classification"


def _refuse_what_cannot_run(config: RunConfig, specs: list[SiteSpec], min_samples: int) -> None:
    """Or the sites would approve a study that fails, and keep the reason to themselves."""
    if config.objective.target == "returns":
        raise FedspanError(
            "a locked site reads its own files, and runs no environment. Use open sites for this "
            "objective"
        )
    for spec in specs:
        most = overridden(config.training, spec.training).max_samples
        if spec.public_key and spec.trains and most and most < min_samples:
            raise FedspanError(
                f"max_samples is {most}, and site {spec.name!r} would refuse any update from fewer "
                f"than {min_samples} samples. Raise it, or lower study.min_samples"
            )


def _parts(config: RunConfig, training: Training, namer: Namer) -> Json:
    setup = SiteSetup((), 0, training, config.objective, config.algorithm.learner, None)
    return named_parts(setup, namer)


def _model(model: Any, namer: Namer) -> Json:
    architecture = architecture_of(needs(model).get("schema", {}))
    if not isinstance(model, Model):
        return {"model": namer.value(model), "architecture": architecture}
    named = {"name": model.name, "options": dict(model.options)}
    return {"model": named, "pretrained": model.pretrained, "architecture": architecture}


def _is_personal(algorithm: Algorithm) -> bool:
    keeps_parts = type(algorithm.learner).kept is not Learner.kept
    return keeps_parts or algorithm.learner.personal or not algorithm.has_global_model


def _asks(learner: Learner) -> list[str]:
    methods = inspect.getmembers(type(learner), inspect.isfunction)
    return [name for name, _ in methods if name[0] != "_" and not hasattr(Learner, name)]


def _site(
    spec: SiteSpec, table: SiteTable, experiment: Experiment, config: RunConfig, namer: Namer
) -> Json:
    sources = table.data or experiment.data
    options = sources[0].model_dump(exclude_none=True) if sources else {}
    if len(sources) > 1 or options.keys() & {"clients", "partition", "parts"}:
        raise FedspanError(
            f"site {spec.name!r} is locked, and its data is one client that nobody else may "
            "divide. Give it one table of options, without clients or partition"
        )
    if spec.store and spec.store["kind"] != "files":
        raise FedspanError(f"site {spec.name!r} is locked, so its store is a folder or a URL")
    common = _parts(config, config.training, namer)["training"]
    own = _parts(config, overridden(config.training, spec.training), namer)["training"]
    return {
        "name": spec.name,
        "address": f"{spec.endpoint_id}:{spec.public_key}",
        "role": spec.role,
        "data": {name: namer.value(resolved(value)) for name, value in options.items()},
        "training": {
            name: value
            for name, value in own.items()
            if value != common[name] and not (is_free(name, value) and is_free(name, common[name]))
        },
        "store": spec.store and spec.store["url"],
        "identity": spec.identity,
    }


def _files(fields: Json) -> dict[str, str]:
    """The modules that the study names, and those of the user's that they import."""
    named = {reference.partition(":")[0] for reference in _code_in(fields)}
    files = {}
    for name, source in sources_of(named).items():
        if name.startswith(BY_PATH):  # the study's code would then depend on the file's folder
            raise FedspanError(
                f"a locked site imports {source.path} by its name, which is not a Python name or "
                "is another module's. Rename the file, as to study_code.py"
            )
        path = name.replace(".", "/") + ("/__init__.py" if source.is_package else ".py")
        try:
            files[path] = source.text.decode()
        except UnicodeDecodeError:
            raise FedspanError(f"{source.path} is not UTF-8 text. Save it as UTF-8") from None
    return files


def _code_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("code"), str):
        yield from references(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _code_in(item)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
