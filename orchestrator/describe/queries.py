"""Questions that need no model: `call`, `describe`, and what all analyses share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from endpoint_functions.code.unpack import blob_name
from endpoint_functions.common.checks import check_count, check_number
from endpoint_functions.common.errors import BadReplyError, FedspanError, suggestion
from endpoint_functions.data.sources.names import as_written, normalize_name
from endpoint_functions.data.survey.disclosure import FEWEST_SAMPLES
from endpoint_functions.entries.analyses import assembled
from endpoint_functions.objectives import Objective, as_objective
from endpoint_functions.statistics.figures import SiteFigures
from endpoint_functions.study.analyses import Analysis, Family
from endpoint_functions.wire import results
from endpoint_functions.wire.messages import Task, parse
from orchestrator.describe.description import Description
from orchestrator.describe.groups import ByGroup
from orchestrator.schedules.base import TWELVE_HOURS
from orchestrator.session import session as sessions
from orchestrator.session.exchange import AbsentError, Exchange
from orchestrator.session.pool import Totals
from orchestrator.session.roster import SiteSession
from orchestrator.session.session import Session
from orchestrator.shipping import pack, resolved
from orchestrator.support.formatting import sites_named
from orchestrator.training.config import check_type
from orchestrator.training.setup import install_setup
from orchestrator.transport.site_errors import SiteError, failure_of, with_site_prefix


def call_sites(
    session: Session, function: Any, arguments: Sequence[Any], deadline: float, *, data: bool
) -> Any:
    deadline, function = check_number("deadline", deadline, positive=True), resolved(function)
    if not callable(function):
        raise FedspanError(
            f"call needs a function, not this {type(function).__name__}. Write "
            "call(function, *args), without calling the function yourself"
        )
    check_type("data", data, bool, "True")
    sites, asked = session.pool.members or list(session.sites), {}
    if open_sites := [site for site in sites if not site.spec.public_key]:
        package = pack((function, tuple(arguments)))
        code = session.store.put_bytes(blob_name(package.sha256), package.payload)
        asked = {site: {"code": package.sha256, "data": data} for site in open_sites}
    for site in sites:
        install_setup(session, site, None, with_data=data or bool(session.pool.members))
        if site in asked:
            session.install(site, {"call_code": code})
        else:
            from orchestrator.studies.stating import stated_call  # an open run needs no study

            asked[site] = stated_call(function, arguments, site.spec.study) | {"data": data}
    task = Task(kind="call", result_limit=results.MOST_BYTES, deadline=deadline)
    if session.pool.members:
        _totals(session, sites, Task(kind="greet", deadline=deadline), "the call failed")
        task = replace(task, kind="sum", arguments=asked[sites[0]])
        return assembled(session.pool.add_up(task, "the call failed")["result"])
    sent, answers = _send(session, {s: replace(task, arguments=asked[s]) for s in sites}), {}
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
    sites = session.pool.members or session.sites
    found = _totals(session, sites, task, "the data could not be described")
    first = {
        one.site.name: one for own in found for one in reversed([*own.earlier, *own.exchanges])
    }
    figures = {s.name: _figures(first[s.name]) for s in session.sites if s.name in first}
    return Description(figures, None if found[0].site else found[0].entries["columns"])


def describe_groups(session: Session, analysis: Analysis, min_count: int) -> Description:
    question = Question(session, analysis, min_count)
    found, by = question.ask("compare"), normalize_name(analysis.by or "")
    groups = {g: own for g, own in found[0].entries["groups"].items() if own.samples.least}
    if not groups:
        raise no_groups(by)
    return ByGroup(by, groups, sitting_out(question.left_out({})))


def no_groups(by: str) -> FedspanError:
    return FedspanError(
        f"by needs a column with a few values that many patients share, and {by!r} has none. List "
        "it in Data(categorical=[...]), or make classes of it with Data(prepare=...)"
    )


def analysis_of(method: str, **given: Any) -> Analysis:
    """From a user's arguments."""
    if method == "regress" and given["family"] not in get_args(Family):
        family = str(given["family"])
        raise FedspanError(f"there is no family {family!r}. {suggestion(family, get_args(Family))}")
    if isinstance(terms := given.get("terms"), str):
        raise FedspanError(f'terms is a list such as ["age", "age:sex"], not the text {terms!r}')
    if isinstance(terms, Iterable):
        given["terms"] = list(terms)
    if isinstance(reference := given.get("reference"), Mapping):
        given["reference"] = {name: as_written(level) for name, level in reference.items()}
    fields = {name: value for name, value in given.items() if value is not None}
    return parse(Analysis, fields | {"method": method}, FedspanError, f"the call of {method}")


class Question:
    """One analysis, put to the sites that train."""

    def __init__(self, session: Session, analysis: Analysis, min_count: int) -> None:
        self._session, self._analysis = session, analysis
        self.sites = [site for site in session.sites if site.spec.trains]
        self.min_count = limit_for(session, check_count("min_count", min_count))
        self.failed = f"{analysis.method} failed"
        if not self.sites:
            raise FedspanError("an analysis leaves out test sites, and there are no others")
        for study in filter(None, (site.spec.study for site in self.sites)):
            study.check_names(analysis)
            if self.min_count != study.min_count:
                raise FedspanError(f"the study fixes min_count at {study.min_count}. Leave it out")

    def task(self, kind: str, **more: Any) -> Task:
        arguments = {"analysis": self._analysis.model_dump(), "min_count": self.min_count}
        return Task(kind=kind, arguments=arguments | more, deadline=TWELVE_HOURS)

    def ask(self, kind: str, objective: Objective | None = None) -> list[Totals]:
        """The session's first task."""
        for site in self.sites:
            install_setup(self._session, site, objective)
        return _totals(self._session, self.sites, self.task(kind), self.failed)

    def left_out(self, reasons: Mapping[SiteSession, str]) -> dict[str, str]:
        """By name, why each site that is not in the result is not."""
        if len(reasons) == len(self.sites):
            errors = [with_site_prefix(s.label, FedspanError(why)) for s, why in reasons.items()]
            raise failure_of("no site can take part", errors)
        tests = {site: "only for testing" for site in self._session.sites if not site.spec.trains}
        return {site.name: why for site, why in {**reasons, **tests}.items()}


def sitting_out(left_out: Mapping[str, str]) -> list[str]:
    names = {why: [n for n in left_out if left_out[n] == why] for why in left_out.values()}
    return [f"It leaves out {sites_named(own, 20)} ({why})." for why, own in names.items()]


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


def _totals(
    session: Session, sites: Iterable[SiteSession], task: Task, headline: str
) -> list[Totals]:
    found = session.pool.totals(_send(session, dict.fromkeys(sites, task)))
    _raise_failures(headline, [error for own in found for error in own.failures])
    return found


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
