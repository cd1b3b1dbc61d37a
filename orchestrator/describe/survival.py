"""`Federation.survival`: curves and the log-rank test, from the sites' summed life tables."""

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


class Survival(Table):
    """Kaplan-Meier curves. It displays as a table, and `save` writes it.

    `rows` has a dict for each `group` and `time`, with `survival`, its 95% band from `low` to
    `high`, and how many are still `at_risk` after that time. `log_rank` has the test's `statistic`,
    `degrees` and `p`, or is None with one group. `used`, `dropped` and `left_out` are as for a
    regression.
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
        life_table = "Patients lost within a step count for half of it, as in a life table."
        notes = [
            f"It used {counted(self.used, 'patient')}, and dropped {self.dropped:,} for {why}.",
            f"Each step covers at least {counted(least, 'event')}.",
            *[life_table] * any(table[2].any() for table in tables.values()),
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
        rows = (
            {"group": group, **row}
            for group, grid in curves.grids.items()
            for row in _curve(grid, tables[group], least)
        )
        super().__init__(rows, notes)

    def plot(self) -> "Figure":
        """Draw the curves with their bands, and the numbers at risk below."""
        from orchestrator.views.plots.estimates import survival_curves

        return survival_curves(self, self._time, self._by, self._notes).shown_with_its_cell()

    def _grid(self) -> Sequence[Sequence[str]]:
        lines = [[self._by or "", self._time, "At risk", "Survival (95% CI)"]]
        for row in self:
            at_risk = f"<{self._least}" if row["at_risk"] is None else f"{row['at_risk']:,}"
            band = "{survival:.3f} ({low:.3f} to {high:.3f})".format(**row) if row["time"] else "1"
            lines.append(
                ["" if row["time"] else row["group"], f"{row['time']:.10g}", at_risk, band]
            )
        return lines


def _curve(grid: Sequence[float], table: Floats, least: int) -> Iterator[dict[str, Any]]:
    """One who is lost within an interval counts for half of it. The band is Greenwood's log-log."""
    entering, events, lost = table[0], table[1, :-1], table[2, :-1]
    exposed = entering[:-1] - lost / 2
    with np.errstate(all="ignore"):
        survival = np.r_[1, np.cumprod(1 - events / exposed)]
        variance = np.r_[0, np.cumsum(events / (exposed * (exposed - events)))]
        power = np.exp(special.ndtri(0.975) * np.sqrt(variance) / -np.log(survival))
    power[~np.isfinite(power)] = 1
    for time, left, share, own in zip([0.0, *grid], entering, survival, power, strict=True):
        band = {"survival": share, "low": share**own, "high": share ** (1 / own)}
        at_risk = None if 0 < left < least else int(left)
        yield {"time": time, "at_risk": at_risk} | {key: float(band[key]) for key in band}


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
