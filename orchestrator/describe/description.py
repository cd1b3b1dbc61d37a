"""What `Federation.describe` returns."""

import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from endpoint_functions.statistics.figures import SiteFigures
from orchestrator.describe.distribution import total
from orchestrator.describe.summary import Summary, by_column
from orchestrator.describe.table import WITHHELD, Cell, Line, lines_of, written
from orchestrator.describe.warnings import warnings_of
from orchestrator.views.names import key_lines, key_of, short_names, site_names
from orchestrator.views.pages import render
from orchestrator.views.table import INDENT, Table, aligned

MOST_COLUMNS_SHOWN = 100
MOST_SITES_SHOWN = 12
_LONGEST_NAME = 40
_BLOCKS = " ▁▂▃▄▅▆▇█"


class Description(Table):
    """The sites' data in figures. It displays as a table, with plots in a notebook.

    `rows` has a plain dict for each column at each site, and for the pool, whose `site` is None. A
    withheld figure is None. `errors` has a dict for each of those rows, with how far its mean,
    deviation and quantiles can be from the true ones. `warnings` name what differs between sites.
    """

    _RANGES = True

    def __init__(self, sites: Mapping[str, SiteFigures], pool: SiteFigures | None = None) -> None:
        """With the `pool` of a secure sum, the sites' own figures are only outlines."""
        known = {"all sites together": pool} if pool else sites
        self._samples = {site: figures.samples for site, figures in known.items()}
        self._sites, self._columns = [] if pool else list(sites), by_column(known)
        self._min_count = max(figures.min_count for figures in known.values())
        self._short, shown = site_names(self._sites), self._sites[:MOST_SITES_SHOWN]
        super().__init__((), [*self._small_print(), *key_lines(self._short, shown)])
        self.errors: list[dict[str, Any]] = []
        for column in self._columns:
            for site, summary in [*(() if pool else column.sites.items()), (None, column.pooled)]:
                key = {"site": site, "column": column.name}
                self.append(key | _row(summary))
                self.errors.append(key | _estimated(summary, "error"))
        self.warnings = warnings_of(by_column(sites)) if pool else []
        self.warnings += warnings_of(self._columns)

    def __repr__(self) -> str:
        headings, lines = self._table()
        grid = [["", *headings]]
        given = list(dict.fromkeys(line.heading for line in lines))
        short = dict(zip(given, short_names(given, _LONGEST_NAME), strict=True))
        for line in lines:
            name = " to ".join(line.axis) if line.axis else short[line.heading]
            grid.append([name if line.starts_block else f"  {name}", *map(_text, line.cells)])
        table = aligned(grid, shutil.get_terminal_size((120, 0)).columns)
        warnings = [f"Warning: {text}" for text in self.warnings]
        return "\n".join([table, "", *self._notes, *warnings])

    def _repr_html_(self) -> str:
        headings, lines = self._table()
        key = key_of(self._short, self._sites[:MOST_SITES_SHOWN])
        values = {"notes": self._small_print(), "warnings": self.warnings, "key": key}
        return render("description.html", headings=headings, lines=lines, **values)

    def _grid(self) -> Sequence[Sequence[str]]:
        headings, lines = self._table()
        named = (
            [("" if line.starts_block else INDENT) + line.heading, *(c.text for c in line.cells)]
            for line in lines
            if not line.axis
        )
        return [["", *headings], *named]

    _cells = _grid  # its rows hold lists and dicts, which suit no spreadsheet

    def _table(self) -> tuple[list[str], list[Line]]:
        sites = self._sites[:MOST_SITES_SHOWN]
        sizes = [*(self._samples[site] for site in sites), total(self._samples.values())]
        lines = [Line("samples", [Cell(written(size)) for size in sizes], starts_block=True)]
        for column in self._columns[:MOST_COLUMNS_SHOWN]:
            lines += lines_of(column, sites, self._RANGES)
        return [*(self._short[site] for site in sites), "pooled"], lines

    def _small_print(self) -> list[str]:
        notes = [
            f"Counts below {self._min_count} are withheld, with the figures that would give them "
            f"away: a range or {WITHHELD} stands for those.",
            "Medians and quartiles are read from histograms, so some are ranges.",
        ]
        if not self._sites:
            notes.append("These figures come from a secure sum over the sites that train.")
        if len(self._columns) > MOST_COLUMNS_SHOWN or len(self._samples) > MOST_SITES_SHOWN:
            notes.append(
                f"At most {MOST_COLUMNS_SHOWN} columns and {MOST_SITES_SHOWN} sites are shown. "
                "`.rows` has all."
            )
        return notes


def _row(summary: Summary) -> dict[str, Any]:
    bins = [
        {"low": low, "high": high, "count": size.exact} for low, high, size in summary.histogram
    ]
    return {
        "count": summary.count.exact,
        "missing": summary.missing.exact,
        **_estimated(summary, "value"),
        "histogram": bins or None,
        "categories": {name: size.exact for name, size in summary.categories.items()} or None,
    }


def _estimated(summary: Summary, field: str) -> dict[str, Any]:
    quantiles = {share: getattr(found, field, None) for share, found in summary.quantiles.items()}
    return {
        "mean": getattr(summary.mean, field, None),
        "std": getattr(summary.std, field, None),
        "quantiles": quantiles if any(summary.quantiles.values()) else None,
    }


def _text(cell: Cell) -> str:
    pairs = (cell.bars[start : start + 2] for start in range(0, len(cell.bars), 2))
    heights = list(map(sum, pairs))
    return cell.text or "".join(_BLOCKS[round(8 * height / max(heights))] for height in heights)
