"""What `Federation.describe(by=)` returns: Table 1 by group."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from endpoint_functions.data.sources.names import natural_order
from endpoint_functions.statistics.figures import SiteFigures
from orchestrator.describe.description import Description
from orchestrator.describe.summary import ColumnAtSites, Summary
from orchestrator.describe.table import WITHHELD
from orchestrator.support.formatting import listed
from orchestrator.views.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ByGroup(Description):
    """The groups stand where sites would. Their total follows from what is shown of each."""

    __repr__, _repr_html_ = Table.__repr__, Table._repr_html_
    _RANGES = False

    def __init__(self, by: str, groups: Mapping[str, SiteFigures], notes: Sequence[str]) -> None:
        super().__init__(
            {
                name: replace(own, columns={c: own.columns[c] for c in own.columns if c != by})
                for name, own in sorted(groups.items(), key=lambda item: natural_order(item[0]))
            }
        )
        self._by, self.warnings = by, []
        self._differences = {column.name: _difference(column) for column in self._columns}
        for row in (*self, *self.errors):
            row["group"], row["site"] = row["site"], None
        for row in self:
            row["smd"] = None if row["group"] else self._differences[row["column"]]
        mean = ", as a mean over all pairs of groups" if len(groups) > 2 else ""
        doubts = dict.fromkeys(self._differences, 0.0)
        for column in (own for own in self._columns if not own.pooled.has_categories):
            for own in (*column.sites.values(), column.pooled):
                errors = (
                    one.error for share, one in own.quantiles.items() if one and 0.1 < share < 0.9
                )
                doubts[column.name] = max([doubts[column.name], *errors])
        within = listed([f"{float(f'{d:.2g}'):g} for {name}" for name, d in doubts.items() if d])
        self._notes[1:2] = [f"Medians and quartiles may be off by up to {within}."] * bool(within)
        self._notes += [
            f"SMD is the absolute standardized difference{mean}.",
            f"Rows whose {by} is missing or rare are left out.",
            *notes,
        ]

    def plot(self) -> "Figure":
        """Draw the standardized differences."""
        from orchestrator.views.plots.estimates import forest

        known = {name: own for name, own in self._differences.items() if own is not None}
        lines = [(n, [known[n]], f"{known[n]:.2f}") for n in sorted(known, key=lambda n: -known[n])]
        title = f"Absolute standardized difference by {self._by}"
        return forest(lines, title, [], null=0).shown_with_its_cell()

    def _grid(self) -> Sequence[Sequence[str]]:
        (_, *groups, _), samples, *lines = super()._grid()
        known = {n: WITHHELD if d is None else f"{d:.2f}" for n, d in self._differences.items()}
        headings = ["", *(f"{self._by} = {group}" for group in groups), "overall", "SMD"]
        return [headings, [*samples, ""], *([*line, known.get(line[0], "")] for line in lines)]

    _cells = _grid


def _difference(column: ColumnAtSites) -> float | None:
    """Yang and Dalton's for categories. None where a figure that it needs is withheld."""
    moments = [_moments(own, column.pooled) for own in column.sites.values()]
    if len(known := [own for own in moments if own]) < max(2, len(moments)):
        return None
    distances = []
    for (one, spread), (other, others_spread) in combinations(known, 2):
        gap, pooled = one - other, (spread + others_spread) / 2
        solved = np.linalg.lstsq(pooled, gap, rcond=1e-12)[0]
        is_finite = np.allclose(pooled @ solved, gap)
        distances.append(math.sqrt(abs(gap @ solved)) if is_finite else math.inf)
    return sum(distances) / len(distances) if math.inf not in distances else None


def _moments(own: Summary, pooled: Summary) -> tuple[np.ndarray, np.ndarray] | None:
    if not pooled.has_categories:
        return own.mean and own.std and (np.array([own.mean.value]), np.diag([own.std.value**2]))
    counts = [own.category(name).exact for name in pooled.categories]
    if None in counts or not own.count.exact:
        return None
    shares = np.array(counts) / own.count.exact
    return shares, np.diag(shares) - np.outer(shares, shares)
