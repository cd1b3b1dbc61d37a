"""What happens before the first round of a launch."""

import math
import platform
import shutil
import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.hashing import digest
from endpoint_functions.data.loading import forget, opened
from endpoint_functions.data.targets.encoders import ClassEncoder
from endpoint_functions.job.parts import Job
from endpoint_functions.objectives.lightning import LightningSteps, refuse_what_cannot_run
from endpoint_functions.train import generation
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.roles import TensorRoles
from endpoint_functions.wire.tensors import Tensors
from orchestrator.results.frozen_base import all_frozen, stored_facts, with_base_by_name
from orchestrator.results.model_building import make_job
from orchestrator.results.origin import origin_of
from orchestrator.results.stored_objective import objective_facts
from orchestrator.schedules.base import Schedule
from orchestrator.session.exchange import AbsentError, Exchange, OfflineError
from orchestrator.session.roster import Roster, SiteSession
from orchestrator.session.session import Session
from orchestrator.storage.files import CLIENTS, read_json
from orchestrator.storage.folder import RunFolder
from orchestrator.storage.state import State
from orchestrator.support.formatting import size
from orchestrator.support.progress import log
from orchestrator.training import pooling
from orchestrator.training.changes import refuse_redrawn
from orchestrator.training.config import RunConfig
from orchestrator.training.privacy import suited_job
from orchestrator.training.resuming import resume
from orchestrator.training.settings import describe_tensors
from orchestrator.training.setup import (
    agree_schema,
    complete_surveys,
    install_job,
    send_surveys,
    space_for_optimizers,
    space_needed,
    store_weights,
)
from orchestrator.transport.site_errors import SiteError, failure_of

_GREETING_FACTS = ("python", "torch", "host", "workspace", "device")
COLD_START_SECONDS = 120.0
"""However short the deadline of a round, workers get this long to start and open their data."""


def await_sites(session: Session, config: RunConfig) -> None:
    """Wait for every site's survey, or for a quorum's once the grace has passed since the first."""
    schedule, sites = config.schedule, session.sites
    needed = min(schedule.min_count(sites.clients), sites.clients)
    deadline = schedule.deadline + COLD_START_SECONDS
    surveys = send_surveys(session, config.objective, deadline, config.algorithm)
    surveyed, grace_ends = 0, math.inf
    while session.pending:
        timeout = grace_ends - time.monotonic() if surveyed >= needed else math.inf
        survey = session.next_ended(session.pending, timeout)
        if survey is None:
            break
        site, error = survey.site, survey.error
        if site.hello and site.survey:
            surveyed += len(site.clients) if site.spec.trains else 0
            grace_ends = min(grace_ends, time.monotonic() + max(schedule.grace, 10))
            site.status.state, site.status.device = "done", site.hello.device
            for text in filter(None, [site.hello.problem, *site.survey.guesses]):
                log.warning("%s: %s", site.label, text)
        elif error and not _may_join_later(error, schedule):
            site.status.state = "failed"
            raise error
    session.drop_all()
    missing = [_why_missing(survey) for survey in surveys if survey.site.survey is None]
    if surveyed < needed:
        raise failure_of("too few sites answered to begin", missing)
    session.pool.check_sites()
    if missing:
        log.warning("%s", failure_of("the run begins without these, which may join", missing))
    elif not any(site.training_clients for site in sites):
        raise FedspanError("no site has a training sample. Check each site's data")


def _may_join_later(error: SiteError, schedule: Schedule) -> bool:
    if isinstance(error, OfflineError):
        return schedule.tolerates_absence
    return isinstance(error, AbsentError)


def _why_missing(survey: Exchange) -> SiteError:
    if isinstance(survey.error, OfflineError):
        return survey.error
    advice = "Look at it with `fedspan check`"
    return SiteError(f"{survey.site.label} has not answered, and may be queued. {advice}")


def prepare(
    config: RunConfig, settings: Json, session: Session, folder: RunFolder
) -> tuple[Job, Tensors]:
    """Build the model and give the sites the job. A new run gets its first checkpoint."""
    algorithm, objective = config.algorithm, config.objective
    pooling.check_same_data(session.sites)
    if folder.state:
        schema = folder.info["schema"]
    else:
        complete_surveys(session)
        schema = agree_schema(session, objective, config.model)
    make = partial(
        make_job, config.model, objective=objective, learner=algorithm.learner, seed=config.seed
    )
    job = suited_job(config.privacy, config.model, schema, make)
    job = with_base_by_name(job, objective, folder.info if folder.state else None)
    _check_roles(job.roles, config)
    if any(site.training.generate for site in session.sites):
        generation.check_schema(job.schema)
    for site in session.sites if isinstance(objective, LightningSteps) else ():
        if not site.training.loop:
            refuse_what_cannot_run(job.model, compiles=site.training.compile)
    whole = algorithm.has_global_model and not job.roles.kept
    found = {
        "settings": settings,
        "facts": _facts(session.sites, job.roles),
        "fingerprints": _fingerprints(config, session.sites),
        "sites": [site_facts(site) for site in session.sites],
        "model": asdict(job.named) if job.named else None,
        **objective_facts(objective),
        "schema": job.schema,
        **stored_facts(job),
        "secure_sum": config.secure_sum,
        "whole": whole,
        "personal": not whole or algorithm.learner.personal,
    }
    if folder.state:
        resume(config, session, folder, job.roles, found)
    else:
        if (origin := origin_of(config.model)) and not config.test:
            refuse_redrawn(origin.fingerprints, session.sites, "give the site another name")
        folder.update_info(**found)
    state = folder.state or State(*store_weights(job, folder.store))
    install_job(session, session.sites, job, state.frozen, objective)
    optimizers = {site: space_for_optimizers(site, job.roles, objective) for site in session.sites}
    _warn_of_space(optimizers, state, folder.path)
    versions = {name: metadata.version(name) for name in ("fedspan", "torch")}
    folder.update_info(
        status="running", error=None, versions={"python": platform.python_version()} | versions
    )
    write_clients(folder, session.sites, {})
    if not folder.state:
        folder.stage(state, None)
        folder.commit()
    return job, all_frozen(job, state.frozen)


def _check_roles(roles: TensorRoles, config: RunConfig) -> None:
    if not (roles.shared or roles.kept):
        raise FedspanError("the model has nothing to train. Set requires_grad on some weights")
    tested_apart = [f"at site {site.name!r}" for site in config.sites if site.role == "test"]
    if roles.kept and (config.test or tested_apart):
        where = "on test=" if config.test else tested_apart[0]
        raise FedspanError(
            f"each client keeps part of the model, so there is no whole one to try {where}. "
            "Leave it out, and each client is evaluated on its own held-out data"
        )


def _facts(sites: Roster, roles: TensorRoles) -> dict[str, str]:
    """What only the model and the survey tell, in the manner of the settings."""
    facts = {"tensors": describe_tensors(roles)}
    for site in sites:
        if survey := site.survey:
            facts[f"{site.label}: samples"] = f"{sum(survey.train)} #{digest(survey.train)[:8]}"
    return facts


def _fingerprints(config: RunConfig, sites: Roster) -> Json:
    found = {site.label: site.survey.fingerprints for site in sites if site.survey}
    if config.test:
        forget()  # its files may have changed since the last run
        try:
            found["test="] = {"0": opened(config.test, config.objective).fingerprint}
        except FedspanError as error:
            raise FedspanError(f"test: {error}") from error
    return found


def _warn_of_space(optimizers: Mapping[SiteSession, int], state: State, folder: Path) -> None:
    models = space_needed(state.model, state.frozen)
    places = [
        (site.label, site.hello.free_bytes, models + kept)
        for site, kept in optimizers.items()
        if site.hello
    ]
    for place, free, wanted in [
        *places,
        ("the run folder", shutil.disk_usage(folder).free, models),
    ]:
        if free < wanted:
            log.warning("%s has less than the %s free that the run may need", place, size(wanted))


def write_clients(folder: RunFolder, roster: Roster, metrics: Mapping[int, Json]) -> None:
    path = folder.path / CLIENTS
    resumed = folder.state and path.exists()
    rows: list[Json] = read_json(path) if resumed else []
    rows += [{} for _ in range(len(rows), max(site.clients.stop for site in roster))]
    classes = ClassEncoder((folder.info | folder.proposed)["schema"].get("classes", []))
    for site in roster:
        for position, client in enumerate(site.clients):
            rows[client] |= {"client": site.client_name(client), "site": site.name}
            rows[client].pop("role", None)
            if survey := site.survey:
                rows[client]["samples"] = survey.train[position]
                rows[client]["test_samples"] = survey.test[position]
                if survey.validation:
                    rows[client]["validation_samples"] = survey.validation[position]
                if site.spec.role == "test":
                    held = survey.validation[position] if survey.validation else 0
                    every = survey.train[position] + held + survey.test[position]
                    rows[client] |= {"role": "test", "samples": 0, "test_samples": every}
                found = survey.labels[position] if survey.labels else {}
                rows[client]["labels"] = classes.counts(found)
    for client, own in metrics.items():
        rows[client] |= own
    folder.write(CLIENTS, rows)


def site_facts(site: SiteSession) -> Json:
    """What describes a site, and finds it again. An identity's secret is not among them."""
    spec, hello = site.spec, site.hello
    return {
        "name": spec.name,
        "clients": len(site.clients),
        "index": spec.index,
        "first_client": spec.first_client,
        "role": spec.role,
        "place": spec.place,
        "local": spec.is_local,
        "endpoint": spec.endpoint_id,
        "login": spec.login and spec.login.key,
        "locked": spec.public_key is not None,
        "public_key": spec.public_key,
        "study": spec.study_code,
        "identity": spec.identity,
        "endpoint_config": spec.endpoint_config and dict(spec.endpoint_config),
        "workers": site.workers,
        "workspace": spec.workspace,
        "store": spec.store,
        **{key: getattr(hello, key) for key in _GREETING_FACTS if hello},
    }
