"""`Federation.evaluate(by=)`: a model's metrics for each value of a column."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.survey.disclosure import FEWEST_SAMPLES
from endpoint_functions.objectives import Objective
from endpoint_functions.statistics.variables import joined
from endpoint_functions.study.analyses import Analysis
from endpoint_functions.wire.messages import Json, parse
from endpoint_functions.wire.replies import Text
from orchestrator.describe.queries import Question, no_groups, sitting_out
from orchestrator.session.session import Session
from orchestrator.support.formatting import figure, metrics_in, title, with_interval
from orchestrator.training.evaluate_once import each_installed
from orchestrator.views.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Metrics(Table):
    """A row for each group and metric."""

    def _grid(self) -> Sequence[Sequence[str]]:
        cells = {(row["metric"], row["group"]): _cell(row)[1] for row in self}
        metrics, groups = (list(dict.fromkeys(key[n] for key in cells)) for n in (0, 1))
        lines = ([title(name), *(cells.get((name, own), "") for own in groups)] for name in metrics)
        return [["", *groups], *lines]


class Subgroups(dict[str, Json]):
    """Each group's metrics by its name."""

    def __init__(self, by: str, groups: Mapping[str, Json], notes: Sequence[str]) -> None:
        super().__init__(groups)
        self._notes, self._table = notes, _Metrics((), notes)
        for group, own in groups.items():
            for name in sorted(metrics_in([own]), key=lambda name: not name.endswith("_samples")):
                low, high = own.get(f"{name}_interval") or (None, None)
                row = {"group": f"{by} = {group}", "metric": name, "value": own[name]}
                self._table.append(row | {"low": low, "high": high})

    def save(self, path: str | os.PathLike[str]) -> None:
        self._table.save(path)

    def plot(self) -> "Figure":
        """Draw the metrics that have intervals, or else the loss."""
        from orchestrator.views.plots.estimates import forest

        rows = [row for row in self._table if row["low"] is not None]
        rows = rows or [row for row in self._table if row["metric"].endswith("_loss")]
        lines: list[tuple[str, Sequence[float], str]] = []
        for metric in dict.fromkeys(row["metric"] for row in rows):
            lines.append((title(metric), [], ""))
            lines += [(f"  {row['group']}", *_cell(row)) for row in rows if row["metric"] == metric]
        return forest(lines, "", self._notes).shown_with_its_cell()

    def __repr__(self) -> str:
        return repr(self._table)

    def _repr_html_(self) -> str:
        return self._table._repr_html_()


def _cell(row: Json) -> tuple[list[float], str]:
    numbers = [row[key] for key in ("value", "low", "high") if row[key] is not None]
    return numbers, with_interval(*numbers) if len(numbers) == 3 else figure("", numbers[0])


def evaluate_groups(
    session: Session, analysis: Analysis, models: Mapping[str, Any], objective: Objective, on: str
) -> dict[str, Subgroups]:
    question, by, found = Question(session, analysis, FEWEST_SAMPLES), str(analysis.by), {}
    answers = (one for totals in question.ask("group", objective) for one in totals.exchanges)
    if not (names := joined(parse(list[Text], one.entries.get("names")) for one in answers)):
        raise no_groups(by)
    for model, measure in each_installed(session, models, objective, on):
        groups, least = {}, question.min_count
        for name in names:
            measured = measure([by, name, *(other for other in names if other != name)])
            metrics = {key: value for key, value in measured.items() if key != "sites"}
            if metrics.get("test_samples", metrics.get("validation_samples", 0)) >= least:
                groups[name] = metrics
        if not groups:
            raise FedspanError(f"no group has {least} samples to evaluate on. Hold out more")
        notes = [
            "Intervals are of 95%.",
            *(f"{name!r} has too few samples to be shown." for name in names if name not in groups),
            *sitting_out(question.left_out({})),
        ]
        found[model] = Subgroups(by, groups, notes)
    return found
