"""`Federation.survival`: curves and the log-rank test, from the sites' summed counts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.description import recipe_of
from endpoint_functions.entries.analyses import Curves
from endpoint_functions.statistics.columns import Floats
from endpoint_functions.statistics.variables import named_by
from endpoint_functions.study.analyses import Analysis
from orchestrator.describe.queries import Question, sitting_out
from orchestrator.session.session import Session
from orchestrator.support.formatting import counted, p_value
from orchestrator.views.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CLOSE = 0.01
"""A figure that may be further from the pooled rows' is shown as a range."""


class Survival(Table):
    """Kaplan-Meier curves. It displays as a table, and `save` writes it.

    `rows` has a dict for each `group` and `time`, with `survival`, its 95% band from `low` to
    `high`, and how many are still `at_risk` after that time. The pooled rows' own estimate is
    certain to lie from `least` to `most`. `log_rank` has the test's `statistic`, `degrees` and `p`,
    or is None with one group. `used`, `dropped` and `left_out` are as for a regression.
    """

    def __init__(
        self, curves: Curves, left_out: Mapping[str, str], least: int, time: str, by: str | None
    ) -> None:
        sums = {name: own.numpy() for name, own in curves.sums.items()}
        tables = {group: sums[str(number)] for number, group in enumerate(curves.grids)}
        self.used = int(sum(table[0, 0] for table in tables.values()))
        self.dropped, self.left_out = int(sums["dropped"]), dict(left_out)
        self.log_rank = _log_rank(sums["excess"], sums["covariance"])
        self._time, self._by, self._least = time, by, least
        why = "a missing value or a rare group" if by else "a missing value"
        rows = [
            {"group": group, **row}
            for group, grid in curves.grids.items()
            for row in _curve(grid, tables[group], least)
        ]
        notes = [
            f"It used {counted(self.used, 'patient')}, and dropped {self.dropped:,} for {why}.",
            f"Each step covers at least {counted(least, 'event')}.",
            *_exactness(list(map(_doubt, rows))),
            *(
                f"The group {group!r} has too few at any one site for a curve."
                for group, grid in curves.grids.items()
                if not grid
            ),
            *sitting_out(left_out),
        ]
        if test := self.log_rank:
            p = p_value(test["p"])
            notes[:0] = [
                f"Log-rank test, stratified by site: chi-squared {test['statistic']:.2f} on "
                f"{counted(test['degrees'], 'degree')} of freedom, p {'= ' * (p[0] != '<')}{p}."
            ]
        super().__init__(rows, notes)

    def plot(self) -> "Figure":
        """Draw the curves with their bands, and the numbers at risk below."""
        from orchestrator.views.plots.estimates import survival_curves

        ranges = [row for row in self if _doubt(row) > CLOSE]
        return survival_curves(
            self, ranges, self._time, self._by, self._notes
        ).shown_with_its_cell()

    def _grid(self) -> Sequence[Sequence[str]]:
        lines = [[self._by or "", self._time, "At risk", "Survival (95% CI)"]]
        for row in self:
            at_risk = f"<{self._least}" if row["at_risk"] is None else f"{row['at_risk']:,}"
            share = f"{row['survival']:.3f}"
            if _doubt(row) > CLOSE:
                ends = math.floor(100 * row["least"]), math.ceil(100 * row["most"])
                share = "\N{EN DASH}".join(f"{end / 100:.2f}" for end in ends)
            band = f"{share} ({row['low']:.3f} to {row['high']:.3f})" if row["time"] else "1"
            lines.append(
                ["" if row["time"] else row["group"], f"{row['time']:.10g}", at_risk, band]
            )
        return lines


def _doubt(row: Mapping[str, Any]) -> float:
    return float(max(row["survival"] - row["least"], row["most"] - row["survival"]))


def _exactness(doubts: Sequence[float]) -> Iterator[str]:
    if (most := max(doubt for doubt in doubts if doubt <= CLOSE)) > 1e-9:
        yield f"A single figure is within {math.ceil(1000 * most) / 1000} of the pooled rows' own."
    if max(doubts) > CLOSE:
        yield "A range or a bar shows where it lies, as the order of events and losses is hidden."


def _curve(grid: Sequence[float], table: Floats, least: int) -> Iterator[dict[str, Any]]:
    """An interval's factor depends on how many pairs of a loss and an event have the loss first.

    Of the pairs within a site that is known, and the others are taken to be like them. The band is
    Greenwood's log-log.
    """
    entering, (events, lost, event_first, loss_first) = table[0, :-1], table[1:, :-1]
    unknown = events * lost - event_first - loss_first

    def lowest(pairs: Floats) -> Any:
        """All the losses come together, and so only before the last events."""
        late, left = pairs / lost.clip(min=1), entering - events - lost
        return (entering - events + late) / entering * np.where(late, left / (left + late), 1)

    def highest(pairs: Floats) -> Any:
        """Every event has as many losses before it."""
        return 1 - events / (entering - pairs / events)

    with np.errstate(all="ignore"):
        likely = loss_first + unknown * (loss_first + 1) / (loss_first + event_first + 2)
        factors = (lowest(likely) + highest(likely)) / 2
        curves = np.cumprod([factors, lowest(loss_first + unknown), highest(loss_first)], 1)
        variance = np.cumsum((1 - factors) ** 2 / (factors * events))
        power = np.exp(special.ndtri(0.975) * np.sqrt(variance) / -np.log(curves[0]))
    power[~np.isfinite(power)] = 1
    columns = np.c_[np.ones(5), [*curves, curves[0] ** power, curves[0] ** (1 / power)]]
    for time, left, own in zip([0.0, *grid], table[0], columns.T.tolist(), strict=True):
        figures = dict(zip(("survival", "least", "most", "low", "high"), own, strict=True))
        yield {"time": time, "at_risk": None if 0 < left < least else int(left)} | figures


def _log_rank(excess: Floats, covariance: Floats) -> dict[str, Any] | None:
    """Groups that share no site are not compared, which costs a degree of freedom."""
    values, vectors = np.linalg.eigh(covariance)
    known = values > 1e-9 * max(1, values[-1])
    if not (degrees := int(known.sum())):
        return None
    statistic = float(((excess @ vectors)[known] ** 2 / values[known]).sum())
    return {
        "statistic": statistic,
        "degrees": degrees,
        "p": float(special.chdtrc(degrees, statistic)),
    }


def survival(session: Session, analysis: Analysis, min_count: int) -> Survival:
    question = Question(session, analysis, min_count)
    found = question.ask("survival")
    outlines = found[0].earlier[: len(question.sites)] or [
        o for own in found for o in own.exchanges
    ]
    small = [one.site for one in outlines if one.entries["curves"].sits_out]
    left_out = question.left_out(dict.fromkeys(small, "too few patients"))
    curves: Curves = found[0].entries["curves"]
    if not any(curves.grids.values()):
        raise FedspanError(
            f"no site has {question.min_count} events{' in one group' * bool(analysis.by)}, so no "
            "curve could hide single patients. Check the data's event, or use fewer groups"
        )
    (time,) = named_by(recipe_of(question.sites[0].spec.clients[0]), "time")
    return Survival(curves, left_out, question.min_count, time, analysis.by)
