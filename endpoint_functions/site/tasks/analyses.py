"""`regress`, `survival`, and the groups of `describe` and `evaluate`. None is private."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.data.description import recipe_of, relabelling_of
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.entries import Entry
from endpoint_functions.entries.analyses import ColumnsByGroup, LifeTables
from endpoint_functions.entries.columns import Described
from endpoint_functions.entries.sums import Sums
from endpoint_functions.objectives import Objective
from endpoint_functions.site.kind import Kind
from endpoint_functions.site.worker import Worker
from endpoint_functions.statistics.columns import ColumnStore
from endpoint_functions.statistics.regression import Design, count_of
from endpoint_functions.statistics.survival import FollowUp
from endpoint_functions.statistics.variables import Variables, check_columns
from endpoint_functions.study.analyses import MOST_ANSWERS, MOST_COEFFICIENTS, Analysis
from endpoint_functions.study.terms import Closed, Study, sha256_of
from endpoint_functions.wire.messages import Count, Json

_Numbers = Annotated[list[float], Field(max_length=MOST_COEFFICIENTS)]


class Arguments(Closed, frozen=True):
    analysis: Analysis
    min_count: Annotated[int, Field(ge=1)]


class Step(Arguments, frozen=True):
    terms: list[list[str]]
    levels: dict[str, list[str]]
    centre: _Numbers
    at: _Numbers
    clustered: bool
    origins: dict[str, float] = {}  # noqa: RUF012
    variances: _Numbers = []  # noqa: RUF012
    rows: Count = 0
    """With `variances`, what the first sum has shown of all sites."""


def outline(worker: Worker, share: int) -> None:
    worker.reply.entries["outline"] = asdict(_design(worker, _admitted(worker, Arguments)).outline)


def step(worker: Worker, share: int) -> None:
    if share:  # a site's clients are one table
        return
    asked = _admitted(worker, Step)
    design, model = _design(worker, asked), (asked.terms, asked.levels, asked.origins)
    variances = asked.variances or [0.0] * len(asked.at)
    if not len(asked.at) == len(asked.centre) == len(variances) == count_of(*model[:2]):
        raise RefusalError("its coefficients do not fit the model")
    if asked.variances or not worker.site.secure_sum:
        design.refuse_outliers(model, variances, asked.rows)
    sums = design.sums(model, asked.centre, asked.at, clustered=asked.clustered)
    worker.reply.entries["sums"] = sums


def survival(worker: Worker, share: int) -> None:
    asked, recipe = _admitted(worker, Arguments), recipe_of(worker.site.clients[0])
    by, limits = asked.analysis.by, (asked.min_count, _min_patients(worker))
    curves = worker.remembered(_key(asked), lambda: FollowUp(_table(worker), recipe, by, *limits))
    worker.reply.entries["curves"] = curves


def describe_groups(worker: Worker, share: int) -> None:
    asked, store = _admitted(worker, Arguments), _table(worker)
    check_columns(store, [by := normalize_name(asked.analysis.by or "")])
    worker.reply.entries["groups"] = by, Described(store, asked.min_count)


def name_groups(worker: Worker, share: int) -> None:
    asked = _admitted(worker, Arguments)
    by = normalize_name(asked.analysis.by or "")
    rows = Variables(_table(worker, also=by), [by])
    worker.reply.entries["names"] = rows.nameable(by, rows.categories(by), asked.min_count)


def _table(worker: Worker, also: str = "") -> ColumnStore:
    from endpoint_functions.statistics.sources import gathered  # slow to import

    clients = worker.site.clients
    with worker.timing_load():
        store = worker.closing.enter_context(gathered(clients, Objective(), also=also))
    if not also and (store.lacks_relabelling or any(map(relabelling_of, clients))):
        raise RefusalError(
            "its relabel speaks of class numbers, which only a run has. Name the classes as the "
            "table writes them, as in relabel={'mild': 'yes'}"
        )
    return store


def _design(worker: Worker, asked: Arguments) -> Design:
    def read() -> Design:
        recipe, site = recipe_of(worker.site.clients[0]), str(worker.site.first_client)
        limits = asked.min_count, _min_patients(worker)
        return Design(_table(worker), recipe, asked.analysis, site, *limits)

    design: Design = worker.remembered(_key(asked), read)
    return design


def _key(asked: Arguments) -> tuple[str, int]:
    return asked.analysis.model_dump_json(), asked.min_count


def _min_patients(worker: Worker) -> int:
    policy = worker.workspace.policy
    return policy.approved.study.min_samples if policy else 0


def check_pooled(worker: Worker) -> None:
    policy, site = worker.workspace.policy, worker.site
    if policy and (not site.trains or (len(policy.peers) > 1 and not site.secure_sum)):
        raise RefusalError("it takes part in an analysis only with all the sites that train")


def _admitted(worker: Worker, shape: type[Arguments]) -> Any:
    """The arguments. A locked site counts its answers, as each at other numbers tells more."""
    asked = shape(**worker.task.arguments)
    if policy := worker.workspace.policy:
        check_pooled(worker)
        name = sha256_of([policy.approved.study.code, asked.analysis.model_dump()])
        with (policy.records / f"answers-{name}").open("ab", buffering=0) as tally:
            tally.write(b".")
            if tally.tell() > MOST_ANSWERS:
                raise RefusalError(
                    f"it has given the {MOST_ANSWERS} answers that it allows for this analysis. "
                    "Ask it to approve a new study, as one with another last day"
                )
    return asked


def _under_study(method: str, arguments: Json, study: Study) -> Json:
    """Under another limit other rows might count, and two answers would differ by a few."""
    study.check_names(Analysis(**arguments["analysis"] | {"method": method}))
    return arguments | {"min_count": study.min_count}


def _kind(name: str, run: Callable[[Worker, int], None], method: str, **more: Any) -> Kind:
    return Kind(
        name=name,
        run=run,
        arguments=more.pop("arguments", Arguments),
        opens=more.pop("opens", True),
        **more,
        in_secure_sum=True,
        in_study=lambda study: any(one.method == method for one in study.analyses),
        under_study=partial(_under_study, method),
    )


_OUTLINE = Entry(
    "the names of the model's columns and categories, each of which at least {min_count} patients "
    "have; whether patients have several rows; and whether the site is too small to take part"
)
_SUMS = Sums(
    "how many rows it used and dropped, and sums over those rows of the outcome, of the model's "
    "columns and of their products, weighted by the researcher's coefficients. With the term "
    "'site', those show the site's own size, means and events"
)
_CURVES = LifeTables(
    "the names of groups with at least {min_count} patients, and round times with that many "
    "events between them; how many patients are at risk, have the event and are lost between "
    "such times, and how often a loss came before an event there; and the log-rank test's sums "
    "over all times"
)
_GROUPS = ColumnsByGroup(
    "each column's mean, deviation, histogram and categories within each group, with no count "
    "below {min_count} in the result"
)
_NAMES = Entry("the names of groups with at least {min_count} patients")
KINDS = [
    _kind("regress", outline, "regress", occasion="For `regress`", entries={"outline": _OUTLINE}),
    _kind(
        "fit",
        step,
        "regress",
        occasion="For each step of `regress`",
        entries={"sums": _SUMS},
        arguments=Step,
        opens=False,
    ),
    _kind("survival", survival, "survival", occasion="For `survival`", entries={"curves": _CURVES}),
    _kind(
        "compare",
        describe_groups,
        "describe",
        occasion="For `describe` by group",
        entries={"groups": _GROUPS},
    ),
    _kind(
        "group",
        name_groups,
        "evaluate",
        occasion="For an evaluation by group",
        entries={"names": _NAMES},
    ),
]
