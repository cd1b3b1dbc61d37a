"""The two questions that need no model: `call` and `describe`."""

from collections.abc import Iterable, Mapping, Sequence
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
from orchestrator.schedules.base import TWELVE_HOURS
from orchestrator.session import session as sessions
from orchestrator.session.exchange import AbsentError, Exchange
from orchestrator.session.roster import SiteSession
from orchestrator.session.session import Session
from orchestrator.shipping import pack, resolved
from orchestrator.training.setup import install_setup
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
    sent, answers = _send(session, {site: tasks[site] for site in session.sites}), {}
    for exchange in session.as_ended(sent):
        try:
            answers[exchange] = exchange.reply and results.from_tensors(exchange.result or {})
        except BadReplyError as error:
            exchange.fail(error)
    _raise_failures("the call failed", [exchange.error for exchange in sent if exchange.error])
    return {exchange.site.name: answers[exchange] for exchange in sent}


def describe_sites(session: Session, min_count: int, objective: Any) -> Description:
    min_count = limit_for(session, check_count("min_count", min_count))
    chosen = None if objective is None else as_objective(resolved(objective))
    for site in session.sites:
        install_setup(session, site, chosen)
    task = describing(min_count, TWELVE_HOURS, by_objective=objective is not None)
    pool = session.pool
    found = pool.totals(_send(session, dict.fromkeys(pool.members or session.sites, task)))
    _raise_failures("the data could not be described", [e for own in found for e in own.failures])
    first = {
        one.site.name: one for own in found for one in reversed([*own.earlier, *own.exchanges])
    }
    figures = {s.name: _figures(first[s.name]) for s in session.sites if s.name in first}
    return Description(figures, None if found[0].site else found[0].entries["columns"])


def limit_for(session: Session, asked: int = FEWEST_SAMPLES) -> int:
    """A study's `min_count` takes the place of the default, and of a lower one."""
    limits = [site.spec.study.min_count for site in session.sites if site.spec.study]
    return max(limits) if limits and asked <= max(FEWEST_SAMPLES, *limits) else asked


def describing(
    min_count: int, deadline: float, *, by_objective: bool, most_samples: int | None = None
) -> Task:
    arguments = {"min_count": min_count, "by_objective": by_objective, "most_samples": most_samples}
    return Task(kind="describe", arguments=arguments, deadline=deadline)


def figures_by_site(
    session: Session, sites: Iterable[SiteSession], task: Task
) -> dict[str, SiteFigures]:
    """What each says on its own, if it answers."""
    ended = {one.site: one for one in session.as_ended(_send(session, dict.fromkeys(sites, task)))}
    return {s.name: _figures(ended[s]) for s in session.sites if s in ended and ended[s].entries}


def _figures(exchange: Exchange) -> SiteFigures:
    if "columns" not in exchange.entries:
        raise BadReplyError(f"{exchange.site.label} sent a description without its columns")
    figures: SiteFigures = exchange.entries["columns"]
    return figures


def _send(session: Session, tasks: Mapping[SiteSession, Task]) -> list[Exchange]:
    wait = sessions.OFFLINE_SECONDS
    return [session.send(site, task, offline_seconds=wait) for site, task in tasks.items()]


def _raise_failures(headline: str, errors: Sequence[SiteError]) -> None:
    if errors:
        raise failure_of(headline, list(map(_without_training_advice, errors)))


def _without_training_advice(error: SiteError) -> SiteError:
    text = str(error)
    if isinstance(error, AbsentError):
        text = text.replace("the schedule's deadline", "deadline=")
    return SiteError(text, error.remote_traceback, error.who)
