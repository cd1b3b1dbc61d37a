"""Survival at one site: a grid that hides small counts, the counts on it, and the log-rank sums."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.data.description import Recipe
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.names import Categorical, normalize_name
from endpoint_functions.data.splits.holdout import Mask
from endpoint_functions.statistics.columns import ColumnStore, Floats
from endpoint_functions.statistics.small_cells import roundest
from endpoint_functions.statistics.variables import Variables, placed, survival_columns

EVERYONE = "all"
MOST_TIMES = 50


class FollowUp:
    """Each patient's time, event and group. A site with too few has no `grids`, and sits out."""

    def __init__(
        self, store: ColumnStore, recipe: Recipe, by: str | None, min_count: int, min_patients: int
    ) -> None:
        outcome, groups = survival_columns(recipe), [normalize_name(by)] if by else []
        if {*groups} & {*outcome}:
            raise RefusalError(f"{by!r} is the outcome, so it cannot make the groups too")
        rows = Variables(store, [*outcome, *groups])
        if rows.owners is not None:
            raise RefusalError(
                "survival curves need one row for each patient, and some have several. Keep each "
                "one's first with Data(prepare=...)"
            )
        self._min_count, self._dropped = min_count, rows.dropped
        self._times, self._events = rows.times_and_events(*outcome)
        self._groups, named = Categorical(np.zeros(rows.rows, np.int64), [EVERYONE]), [EVERYONE]
        for name in groups:
            self._groups = rows.categories(name)
            named = rows.nameable(name, self._groups, min_count)
        self.sits_out = rows.rows < max(min_count, min_patients)
        self.grids = {name: self._grid(name) for name in (() if self.sits_out else named)}
        """For each group that it may name, round times with enough of its own events between."""

    def _grid(self, group: str) -> list[float]:
        own = self._groups.codes == self._groups.names.index(group)
        times, events = np.sort(self._times[own]), np.sort(self._times[own & (self._events > 0)])
        least = max(self._min_count, math.ceil(len(events) / MOST_TIMES))
        if len(events) < least:
            return []

        def cuts(start: float, stop: float, inside: Floats) -> list[float]:
            """Roundest first, so that groups come to share times, and none is one patient's."""
            if len(inside) < 2 * least:
                return []
            earliest, latest = np.nextafter([inside[least - 1], inside[-least]], 0)
            if not (cut := roundest(earliest, latest, (stop - start) / 10)):
                return []
            before, after = np.split(inside, [inside.searchsorted(cut, "right")])
            return [*cuts(start, cut, before), cut, *cuts(cut, stop, after)]

        # It ends where many end together, or else while enough are left.
        latest = min(np.nextafter(times[-self._min_count], 0), 1.25 * events[-1])
        end = roundest(max(np.nextafter(events[least - 1], 0), 0.8 * latest), latest, latest / 20)
        if self._min_count <= (times == times[-1]).sum() and times[-1] <= 1.25 * events[-1]:
            end = float(times[-1])
        return [*cuts(0, end, events[events <= end]), end] if end else []

    def sums(self, grids: Mapping[str, Sequence[float]]) -> dict[str, Floats]:
        """For each group by its number, a life table. A group that nobody has named is dropped."""
        groups = placed(self._groups, list(grids))
        kept = (groups >= 0) & (not self.sits_out)
        times, events, groups = self._times[kept], self._events[kept] > 0, groups[kept]
        dropped = 0 if self.sits_out else self._dropped + (~kept).sum()
        sums = {"dropped": np.array(dropped, float), **_log_rank(times, events, groups, len(grids))}
        for number, grid in enumerate(grids.values()):
            sums[str(number)] = self._life_table(
                times[groups == number], events[groups == number], grid
            )
        return sums

    def _life_table(self, times: Floats, events: Mask, grid: Sequence[float]) -> Floats:
        """How many enter each interval, and of those the events and the ones lost on the way.

        Then the pairs of an event and a loss in which the event came first, and the other pairs.
        """
        places, size = np.searchsorted(grid, times), len(grid) + 1
        at_end = times == np.r_[grid, np.inf][places]
        # Those whose follow-up ends with the interval were at risk all through it.
        at_end &= np.bincount(places, at_end, size)[places] >= self._min_count
        lost, edges = ~events & ~at_end, np.r_[-np.inf, grid, np.inf]
        ends = (edges[places], times, edges[places + 1])
        pairs = np.diff(np.sort(times[events]).searchsorted(ends, "right"), axis=0) * lost
        table = np.array([np.bincount(places, own, size) for own in (events, lost, *pairs)])
        table[:, -1] = 0  # what happens after the last time is not told
        return np.vstack([np.bincount(places, minlength=size)[::-1].cumsum()[::-1], table])


def _log_rank(times: Floats, events: Mask, groups: Rows, size: int) -> dict[str, Floats]:
    """Observed less expected events, and their covariance. Each is a sum over all times."""
    moments, deaths = np.unique(times[events], return_counts=True)
    by_group = (np.sort(times[groups == number]) for number in range(size))
    at_risk = np.array([len(own) - own.searchsorted(moments) for own in by_group], float)
    everyone = at_risk.sum(0)
    shares, spread = at_risk / everyone, deaths * (everyone - deaths) / (everyone - 1).clip(min=1)
    return {
        "excess": np.bincount(groups[events], minlength=size) - shares @ deaths,
        "covariance": np.diag(shares @ spread) - (shares * spread) @ shares.T,
    }
