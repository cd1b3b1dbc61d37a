"""`Federation.evaluate`: measuring finished models, outside any run."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from endpoint_functions.common.errors import FedspanError, suggestion
from endpoint_functions.objectives import Objective
from endpoint_functions.objectives.base import prepared
from endpoint_functions.wire.messages import Assignment, Json, Task
from orchestrator.results.model_building import make_job
from orchestrator.results.origin import origin_of
from orchestrator.schedules.base import TWELVE_HOURS
from orchestrator.session.roster import SiteSession
from orchestrator.session.session import Session
from orchestrator.support.progress import log
from orchestrator.training.changes import refuse_redrawn
from orchestrator.training.evaluation import CPU, DROWNED, is_noised, pool_counts
from orchestrator.training.setup import install_job, schema_to_evaluate, send_surveys, store_weights
from orchestrator.transport.site_errors import failure_of

Measure = Callable[[list[str] | None], Json]
"""Of all samples, or of those with one value in a column, as in ["sex", "female"]."""
_IF_NONE = {
    "test": "no site has held-out data. Give Data a holdout or a test split, let the site's "
    "function return (train, test), or pass on='all'",
    "validation": "no site has validation data. Give Data(validation=0.1)",
    "all": "no site has a sample. Check each site's data",
}


def evaluate_models(
    session: Session, models: Mapping[str, Any], objective: Objective, on: str
) -> dict[str, Json]:
    """Each model's metrics: pooled, and by site under "sites". The data is opened once."""
    return {name: measure(None) for name, measure in each_installed(session, models, objective, on)}


def each_installed(
    session: Session, models: Mapping[str, Any], objective: Objective, on: str
) -> Iterator[tuple[str, Measure]]:
    """Each model's name, and what measures it until the next is taken."""
    if on not in _IF_NONE:
        raise FedspanError(f"there is no part {on!r} to evaluate on. {suggestion(on, _IF_NONE)}")
    for survey in session.as_ended(
        send_surveys(session, objective, TWELVE_HOURS, may_be_empty=True)
    ):
        survey.answer()
        site = survey.site
        empty = len(site.clients) - len(site.clients_with("all"))
        if empty and not site.spec.study:  # a locked site may only be withholding its counts
            whose = f" at {empty:,} of its clients" if len(site.clients) > 1 else ""
            log.warning("%s has no samples to evaluate%s", site.label, whose)
    session.pool.check_sites()
    for number, (name, model) in enumerate(models.items()):
        yield name, _installed(session, model, objective, on, str(number))
        session.store.keep_only(session.blobs_in_use())


def _installed(session: Session, model: Any, objective: Objective, on: str, suffix: str) -> Measure:
    parts = {site: "all" if site.spec.role == "test" else on for site in session.sites}
    holders = [
        site
        for site in session.sites
        if any(other.clients_with(parts[other]) for other in session.pool.together_with(site))
    ]
    if not holders:
        raise FedspanError(_IF_NONE[on])
    schema = schema_to_evaluate(session, objective, model)
    if (origin := origin_of(model)) and on != "all":
        refuse_redrawn(origin.fingerprints, holders, "pass on='all'")
    job = make_job(model, schema, objective)
    weights, frozen = store_weights(job, session.store, suffix)
    install_job(session, holders, job, frozen, objective)
    asked = {site: parts[site] for site in holders}
    return partial(_measured, session, prepared(objective, schema, CPU), asked, weights.name)


def _measured(
    session: Session,
    objective: Objective,
    parts: Mapping[SiteSession, str],
    weights: str,
    group: list[str] | None,
) -> Json:
    tasks = []
    for site, part in parts.items():
        if group and not site.spec.trains:  # it is in no total
            continue
        task = Task(
            kind="evaluate",
            arguments={
                "parts": {"validation" if part == "validation" else "test": part},
                "with_table": any(map(is_noised, parts)),
                "group": group,
            },
            groups={"model": weights},
            deadline=TWELVE_HOURS,
        )
        tasks.append((site, task, [Assignment(client) for client in site.clients_with(part)]))
    sent = [session.send(*task) for task in tasks]
    evaluation = pool_counts(objective, session.pool.totals(sent))
    if failures := evaluation.failures:
        raise failure_of("the evaluation failed", failures)
    if evaluation.is_drowned:
        raise FedspanError(DROWNED)
    rows = []
    for site, metrics in evaluation.by_site.items():
        role = {"role": "test"} if site.spec.role == "test" else {}
        rows += [{"site": site.name, **role, **metrics}] if metrics else []
    return {**evaluation.metrics, "sites": rows}
