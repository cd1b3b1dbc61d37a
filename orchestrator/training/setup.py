"""What sites are given before any work: their own settings with the survey, and then the job."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from endpoint_functions import models
from endpoint_functions.code.unpack import PYTHON, blob_name, other_python
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.hashing import digest
from endpoint_functions.common.weights import live_tensors
from endpoint_functions.entries.summary import with_total
from endpoint_functions.job.description import job_to_json, site_to_json
from endpoint_functions.job.parts import Job, SiteSetup
from endpoint_functions.learners import Learner
from endpoint_functions.objectives import Objective, as_objective
from endpoint_functions.objectives.lightning import LightningSteps
from endpoint_functions.train.optimization import kept_bytes
from endpoint_functions.wire.messages import Json, Task, stamped
from endpoint_functions.wire.roles import TensorRoles
from orchestrator.algorithms import Algorithm
from orchestrator.results.kept_schema import kept_schema
from orchestrator.results.model_building import has_new_head, pretrained_backbone
from orchestrator.results.origin import origin_of
from orchestrator.session import session as sessions
from orchestrator.session.exchange import Exchange
from orchestrator.session.roster import SiteSession
from orchestrator.session.session import Session
from orchestrator.shipping import Package, pack
from orchestrator.storage.blobs import BlobStore, StoredTensors
from orchestrator.transport.site_errors import failure_of, with_site_prefix

MODEL_COPIES = 6
"""In a workspace or the run folder, during a run."""
STATE_VERSIONS = 3
"""Of a client's state: the checkpoint's, the current one, and the one being written."""


def send_surveys(
    session: Session,
    objective: Objective,
    deadline: float,
    algorithm: Algorithm | None = None,
    **arguments: bool,
) -> list[Exchange]:
    """Greet every site, and ask what data it holds."""
    for site in session.sites:
        install_setup(session, site, objective, algorithm)
    survey = Task(kind="survey", arguments=arguments, deadline=deadline)
    return [
        session.send(site, survey, offline_seconds=sessions.OFFLINE_SECONDS)
        for site in session.sites
    ]


def install_setup(
    session: Session,
    site: SiteSession,
    objective: Objective | None,
    algorithm: Algorithm | None = None,
    *,
    with_data: bool = True,
) -> None:
    """Make a site's own settings part of every later task for it.

    Only a run has an algorithm, and some questions need no objective.
    """
    setup = SiteSetup(
        clients=site.spec.clients if with_data else (),
        first_client=site.clients.start,
        training=site.training,
        objective=objective or as_objective("classification"),
        learner=algorithm.learner if algorithm else Learner(),
        device=site.spec.device,
        trains=site.spec.trains,
        pools_clients=site.spec.role == "pool",
        secure_sum=site in session.pool.members,
        privacy=session.privacy if site.spec.trains else None,
        privacy_plan=session.privacy_plan,
    )
    try:
        if site.spec.public_key:
            from orchestrator.studies.stating import stated_setup  # an open run needs no study

            any_objective = objective is None
            description = stated_setup(
                setup, site.spec.study, algorithm, any_objective=any_objective
            )
            package = None
        else:
            description, code = site_to_json(setup)
            package = pack(code) if code else None
    except FedspanError as error:
        raise with_site_prefix(site.label, error) from None
    session.install(site, _store(session.store, "site", description, package))


def complete_surveys(session: Session) -> None:
    """Sites that answer as one have sent only names so far. Get their numbers, for the schema."""
    exchanges, session.surveys = session.surveys, {}
    for totals in session.pool.totals(exchanges.values()):
        if failures := totals.failures:
            raise failure_of("the data could not be surveyed", failures)
        if totals.site is None:
            surveys = {one.site: one.site.survey for one in totals.exchanges if one.site.survey}
            summaries = with_total(
                [own.summary for own in surveys.values()], totals.entries["summary"]
            )
            for (site, survey), summary in zip(surveys.items(), summaries, strict=True):
                site.survey = survey.model_copy(update={"summary": summary})


def agree_schema(session: Session, objective: Objective, model: Any) -> Json:
    """What the sites' data calls for. A model that was trained before keeps what it can."""
    sites = [site for site in session.sites if site.spec.shapes_schema] or list(session.sites)
    summaries = {site.label: site.survey.summary for site in sites if site.survey}
    if origin := origin_of(model):
        return kept_schema(model, origin, summaries, objective)
    return models.agree(summaries, objective, model)


def schema_to_evaluate(session: Session, objective: Objective, model: Any) -> Json:
    """A score under other classes or columns would mean nothing, so sites refuse such data."""
    origin = origin_of(model)
    if origin and not has_new_head(model, origin):
        own = origin.schema
        if own.get("given") or objective.target in (None, own.get("target", "tokens")):
            return own
    complete_surveys(session)
    return agree_schema(session, objective, model)


def install_job(
    session: Session,
    sites: Iterable[SiteSession],
    job: Job,
    frozen: StoredTensors,
    objective: Objective,
) -> None:
    """Make the job part of every later task for these sites."""
    may_save_traffic = job.backbone is None and not session.all_local
    if may_save_traffic and (backbone := pretrained_backbone(job, frozen, objective)):
        job = replace(job, backbone=backbone)
        rest = {name: frozen[name] for name in frozen if name not in backbone.hashes}
        frozen = session.store.put(f"{frozen.name}-{digest(list(rest))}", rest)
    sites = list(sites)
    for site in sites:
        if site.spec.study:
            _install_approved_job(session, site, job, frozen, objective)
    if open_sites := [site for site in sites if not site.spec.study]:
        _install_open_job(session, open_sites, job, frozen)


def _install_approved_job(
    session: Session, site: SiteSession, job: Job, frozen: StoredTensors, objective: Objective
) -> None:
    from orchestrator.studies.stating import stated_job

    assert site.spec.study is not None
    blobs = _store(session.store, "job", stated_job(job, site.spec.study, objective), None)
    session.install(site, blobs | {"frozen": frozen.name}, job.roles)


def _install_open_job(
    session: Session, sites: Iterable[SiteSession], job: Job, frozen: StoredTensors
) -> None:
    description, code = job_to_json(job)
    package = pack(code, hollow=live_tensors(job.model).values()) if code else None
    blobs = _store(session.store, "job", description, package) | {"frozen": frozen.name}
    for site in sites:
        if package and package.bytecode and site.hello:
            theirs = ".".join(site.hello.python.split(".")[:2])
            if theirs != PYTHON:
                refusal = other_python(package.bytecode, PYTHON, theirs)
                raise FedspanError(f"{site.label}: {refusal}")
        session.install(site, blobs, job.roles)


def _store(
    store: BlobStore, part: str, description: Json, package: Package | None
) -> dict[str, str]:
    """The blobs of a description and its code. Edited code gives both of them new names."""
    blobs = {}
    if package:
        description = description | {"code": package.sha256}
        blobs[f"{part}_code"] = store.put_bytes(blob_name(package.sha256), package.payload)
    text = json.dumps(description, separators=(",", ":")).encode()
    blobs[part] = store.put_bytes(f"{part}-{hashlib.sha256(text).hexdigest()}", text)
    return blobs


def store_weights(
    job: Job, store: BlobStore, suffix: str = ""
) -> tuple[StoredTensors, StoredTensors]:
    """The model's first version, and the tensors that travel only once."""
    tensors, roles = live_tensors(job.model), job.roles
    shared = {name: tensors[name] for name in roles.shared}
    by_name = job.backbone.hashes if job.backbone else {}
    once = {name: tensors[name] for name in (*roles.frozen, *roles.kept) if name not in by_name}
    return store.put(stamped(0, f"model{suffix}"), shared), store.put(f"frozen{suffix}", once)


def space_needed(shared: StoredTensors, frozen: StoredTensors) -> int:
    return MODEL_COPIES * shared.path.stat().st_size + frozen.path.stat().st_size


def space_for_optimizers(site: SiteSession, roles: TensorRoles, objective: Objective) -> int:
    """What `keep_optimizer` adds at a site."""
    each = kept_bytes(site.training, roles, models_own=isinstance(objective, LightningSteps))
    return STATE_VERSIONS * len(site.clients) * each if site.spec.trains else 0
