"""Sending the two tasks that answer with a result, and opening what comes back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from endpoint_functions.code.unpack import blob_name
from endpoint_functions.common.checks import check_count, check_number
from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.data.survey.disclosure import FEWEST_SAMPLES
from endpoint_functions.objectives import as_objective
from endpoint_functions.statistics.figures import SiteFigures
from endpoint_functions.wire import results
from endpoint_functions.wire.messages import Task
from orchestrator.describe.description import Description
from orchestrator.describe.summed import describe_pool
from orchestrator.schedules.base import TWELVE_HOURS
from orchestrator.session import session as sessions
from orchestrator.session.exchange import AbsentError, Exchange
from orchestrator.session.roster import SiteSession
from orchestrator.session.session import Session
from orchestrator.shipping import pack, resolved
from orchestrator.training.setup import install_setup
from orchestrator.transport.replies import parse
from orchestrator.transport.site_errors import SiteError, failure_of


def call_sites(
    session: Session, function: Any, arguments: Sequence[Any], deadline: float
) -> dict[str, Any]:
    deadline, function = check_number("deadline", deadline, positive=True), resolved(function)
    if not callable(function):
        raise FedspanError(
            f"call needs a function, not this {type(function).__name__}. Write "
            "call(function, *args), without calling the function yourself"
        )
    task = Task(kind="call", result_limit=results.MOST_BYTES, deadline=deadline)
    tasks = {}
    if open_sites := [site for site in session.sites if not site.spec.public_key]:
        package = pack((function, tuple(arguments)))
        code = session.store.put_bytes(blob_name(package.sha256), package.payload)
        tasks = dict.fromkeys(open_sites, replace(task, arguments={"code": package.sha256}))
    for site in session.sites:
        install_setup(session, site, None, with_data=False)
        if site in tasks:
            session.install(site, {"call_code": code})
        else:
            from orchestrator.studies.stating import stated_call  # an open run needs no study

            tasks[site] = replace(task, arguments=stated_call(function, arguments, site.spec.study))
    in_order = {site: tasks[site] for site in session.sites}
    return _from_all("the call failed", *_ask_each(session, in_order, lambda value: value))


def describe_sites(session: Session, min_count: int, objective: Any) -> Description:
    min_count = limit_for(session, check_count("min_count", min_count))
    chosen = None if objective is None else as_objective(resolved(objective))
    for site in session.sites:
        install_setup(session, site, chosen)
    task = describing(min_count, TWELVE_HOURS, by_objective=objective is not None)
    sites = session.secure_sum.sites if session.secure_sum else session.sites
    figures = _from_all("the data could not be described", *ask(session, sites, task, as_figures))
    if session.secure_sum:
        return describe_pool(session, task, figures, min_count)
    return Description(figures, min_count)


def limit_for(session: Session, asked: int = FEWEST_SAMPLES) -> int:
    """A study's `min_count` takes the place of the default, and of a lower one."""
    limits = [site.spec.study.min_count for site in session.sites if site.spec.study]
    return max(limits) if limits and asked <= max(FEWEST_SAMPLES, *limits) else asked


def describing(
    min_count: int, deadline: float, *, by_objective: bool, most_samples: int | None = None
) -> Task:
    arguments = {"min_count": min_count, "by_objective": by_objective, "most_samples": most_samples}
    limit = results.MOST_OUTLINE_BYTES
    return Task(kind="describe", arguments=arguments, result_limit=limit, deadline=deadline)


def as_figures(value: object) -> SiteFigures:
    figures = parse(SiteFigures, value)
    for column in figures.columns.values():
        cells = [*column.categories.values(), *(size for _, _, size in column.histogram)]
        counts = [figures.samples, column.count, column.missing, column.unnamed, *cells]
        ordered = all(
            low is None or high is None or low <= high for low, high, _ in column.histogram
        )
        numeric = column.kind != "codes" or all(map(_is_number, column.categories))
        if not (ordered and numeric and all(least <= most for least, most in counts)):
            raise BadReplyError("its figures contradict each other")
    return figures


def ask(
    session: Session, sites: Iterable[SiteSession], task: Task, check: Callable[[Any], Any]
) -> tuple[dict[str, Any], dict[str, SiteError]]:
    """The results that passed `check`, and the errors, both by site and in the sites' order."""
    return _ask_each(session, dict.fromkeys(sites, task), check)


def _ask_each(
    session: Session, tasks: Mapping[SiteSession, Task], check: Callable[[Any], Any]
) -> tuple[dict[str, Any], dict[str, SiteError]]:
    wait = sessions.OFFLINE_SECONDS
    sent = [session.send(site, task, offline_seconds=wait) for site, task in tasks.items()]
    found = {exchange: _result(exchange, check) for exchange in session.as_ended(sent)}
    answers = {exchange.site.name: found[exchange] for exchange in sent if not exchange.error}
    return answers, {exchange.site.name: exchange.error for exchange in sent if exchange.error}


def _result(exchange: Exchange, check: Callable[[Any], Any]) -> Any:
    if exchange.error:
        return None
    try:
        return check(results.from_tensors(exchange.result or {}))
    except BadReplyError as error:
        exchange.fail(error)
        return None


def _from_all(
    headline: str, answers: dict[str, Any], errors: dict[str, SiteError]
) -> dict[str, Any]:
    if errors:
        raise failure_of(headline, list(map(_without_training_advice, errors.values())))
    return answers


def _without_training_advice(error: SiteError) -> SiteError:
    text = str(error)
    if isinstance(error, AbsentError):
        text = text.replace("the schedule's deadline", "deadline=")
    return SiteError(text, error.remote_traceback, error.who)


def _is_number(name: str) -> bool:
    try:
        return abs(float(name)) <= 1e151
    except ValueError:
        return False
