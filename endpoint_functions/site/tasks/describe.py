"""`Federation.describe`: the figures of the site's data that may leave it."""

from endpoint_functions.entries.columns import Columns, Described
from endpoint_functions.objectives import Objective
from endpoint_functions.site.kind import ANY_UNIT, Kind, every_study
from endpoint_functions.site.worker import Worker
from endpoint_functions.study.differences import differences, refusal_of
from endpoint_functions.study.terms import Closed, Study
from endpoint_functions.wire.messages import Count, Json

_COLUMNS = Columns(
    "the description that was shown at approval: each column's name, mean, deviation, histogram "
    "and categories, with no count below {min_count}. That includes the label"
)


class Arguments(Closed, frozen=True):
    min_count: Count
    by_objective: bool
    """Otherwise the labels decide how files are read."""
    most_samples: Count | None


def describe(worker: Worker, share: int) -> None:
    if policy := worker.workspace.policy:
        worker.reply.entries["columns"] = _COLUMNS.read(
            policy.profile.answers["describe"]["columns"]
        )
        return
    # It imports every kind of data, which a run does not need.
    from endpoint_functions.statistics.sources import gathered

    asked, site = Arguments(**worker.task.arguments), worker.site
    objective = site.objective if asked.by_objective else Objective()
    with worker.timing_load():
        store = worker.closing.enter_context(gathered(site.clients, objective, asked.most_samples))
    worker.reply.entries["columns"] = Described(store, asked.min_count)


def _under_study(arguments: Json, study: Study) -> Json:
    """It has only the one that was shown at approval, which a higher limit would not hold to."""
    if arguments["min_count"] > study.min_count:
        found = differences({"min_count": study.min_count}, {"min_count": arguments["min_count"]})
        raise refusal_of(found, study.code)
    return arguments


KINDS = [
    Kind(
        name="describe",
        run=describe,
        arguments=Arguments,
        occasion="For `describe` and `check`",
        entries={"columns": _COLUMNS},
        opens=True,
        private_by=ANY_UNIT,
        in_secure_sum=True,
        in_study=every_study,
        under_study=_under_study,
    )
]
