"""The lines of a Table 1: a block for each column, with a cell for each site and for the pool."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from endpoint_functions.statistics.figures import NONE, Bounds
from orchestrator.describe.distribution import Estimate
from orchestrator.describe.summary import ColumnAtSites, Summary

MOST_CATEGORIES = 12
BARS = 24
WITHHELD = "*"


@dataclass(frozen=True)
class Cell:
    text: str = ""
    share: float | None = None
    """Drawn as a bar under the text."""
    bars: Sequence[float] = ()
    """A histogram's heights, from 0 to 1, over an axis that the whole line shares."""


@dataclass(frozen=True)
class Line:
    heading: str
    cells: Sequence[Cell]
    starts_block: bool = False
    axis: tuple[str, str] | None = field(default=None, kw_only=True)
    """The ends of the axis, in a line of histograms."""


def lines_of(column: ColumnAtSites, sites: Sequence[str], ranges: bool = True) -> Iterator[Line]:
    """Without `ranges`, a quantile is given as its best estimate."""
    pooled = column.pooled
    summaries = [*(column.sites[site] for site in sites), pooled]
    absent = [Cell("no such column" if site in column.lacking else "") for site in sites]
    yield Line(column.name, [*absent, Cell()], starts_block=True)
    if pooled.has_categories:
        yield from _categories(summaries)
    elif "numbers" in pooled.kinds:
        yield from _numbers(summaries, ranges)
    else:
        yield Line("values", [_count(own.count, own.count, own.missing) for own in summaries])
    if pooled.missing != NONE:
        yield Line("missing", [_count(own.missing, own.count, own.missing) for own in summaries])


def written(count: Bounds) -> str:
    if count.exact is not None:
        return f"{count.exact:,}"
    return f"{count.least:,}-{count.most:,}" if count.least else f"<{count.most + 1:,}"


def _categories(summaries: Sequence[Summary]) -> Iterator[Line]:
    pooled = summaries[-1].categories
    commonest = sorted(pooled, key=lambda name: -pooled[name].least)[:MOST_CATEGORIES]
    for name in sorted(commonest, key=list(pooled).index):
        yield Line(name, [_count(own.category(name), own.count) for own in summaries])
    if len(pooled) > len(commonest):
        yield Line(f"and {len(pooled) - len(commonest):,} more", [Cell()] * len(summaries))
    if any(own.unnamed.least for own in summaries if own.categories):
        yield Line("not named", [_count(own.unnamed, own.count) for own in summaries])


def _count(count: Bounds, *whole: Bounds) -> Cell:
    size = sum(part.middle for part in whole)
    if not count.least or not size:
        return Cell(written(count))
    share = min(1.0, count.middle / size)
    if count.most - count.least > 0.05 * size:  # too vague for a percentage
        return Cell(written(count))
    return Cell(f"{written(count)} ({share:.0%})", share)


def _numbers(summaries: Sequence[Summary], ranges: bool) -> Iterator[Line]:
    means, medians = [], []
    for own in summaries:
        quartiles = [own.quantiles[share] for share in (0.5, 0.25, 0.75)]
        quartiles = [one and (one if ranges else Estimate(one.value, 0)) for one in quartiles]
        means.append(_estimates("{} ({})", [own.mean, own.std], own))
        medians.append(_estimates("{} [{}, {}]", quartiles, own))
    yield Line("mean (SD)", means)
    yield Line("median [IQR]", medians)
    edges = summaries[-1].distribution.edges
    if len(edges) > 1:
        points = np.linspace(edges[0], edges[-1], BARS + 1)[1:]
        cells = []
        for own in summaries:
            shares = np.diff(own.distribution.closed().share_up_to(points), prepend=0)
            cells.append(Cell(bars=(shares / shares.max()).tolist() if shares.any() else ()))
        yield Line("histogram", cells, axis=(f"{edges[0]:g}", f"{edges[-1]:g}"))


def _estimates(form: str, estimates: Sequence[Estimate | None], summary: Summary) -> Cell:
    known = [estimate for estimate in estimates if estimate]
    if not known:
        return Cell(WITHHELD if summary.count != NONE and summary.kinds != {"text"} else "")
    # Two or three digits of the spread, so that a year or a pH keeps those that matter.
    scale = summary.std.value if summary.std else 0.0
    scale = scale or max(abs(estimate.value) for estimate in known)
    decimals = max(0, 1 - math.floor(math.log10(scale / 3))) if scale else 0

    texts = (_true_digits(estimate, decimals) if estimate else WITHHELD for estimate in estimates)
    return Cell(form.format(*texts))


def _true_digits(estimate: Estimate, decimals: int) -> str:
    """Digits that hold wherever the true figure lies: these, one fewer, or else a range."""
    value, error, within = estimate
    low, high = within or (value - error, value + error)

    def number(value: float, decimals: int) -> str:
        return f"{value:z,.{decimals}f}" if decimals < 7 and abs(value) < 1e12 else f"{value:.4g}"

    for fewer in (decimals, max(decimals - 1, 0)):
        if number(low, fewer) == number(high, fewer):
            return number(low, fewer)
    ends = math.floor(low * 10**decimals + 1e-6), math.ceil(high * 10**decimals - 1e-6)
    whole = decimals and not any(end % 10**decimals for end in ends)
    return ("-" if low >= 0 and decimals < 7 else " to ").join(
        number(end / 10**decimals, 0 if whole else decimals) for end in ends
    )
