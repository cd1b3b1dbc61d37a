"""The one rule for what may be said of a column: in a description, a secure sum and a survey.

Small cells lose their names and join one remainder. Its size would follow from the total, so one
large cell is withheld with it. That one is chosen by its place and never by being the least or the
largest, which would bound it by the cells that are shown.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from endpoint_functions.data.sources.names import natural_order
from endpoint_functions.data.survey.disclosure import (
    FEWEST_SAMPLES,
    MANY_SAMPLES,
    shared_categories,
)
from endpoint_functions.data.survey.summaries import moments, pool
from endpoint_functions.statistics.columns import (
    Cell,
    Cells,
    Column,
    ColumnStore,
    Outliers,
    Tally,
)
from endpoint_functions.statistics.figures import NONE, Bin, Bounds, ColumnFigures, SiteFigures

MOST_CODES = 10
MOST_FRACTIONAL_CODES = 6
MOST_BINS = 200
FAR = 5
"""A value this many deviations from the mean is an outlier."""
_STEPS_ACROSS = 200
_TAIL = 0.025
_FEWEST_MIXED_BINS = 3


def site_figures(store: ColumnStore, min_count: int) -> SiteFigures:
    columns = {name: figures_of(tally_of(column), min_count) for name, column in store.columns()}
    samples, labels = shown_count(store.samples, min_count), sorted(store.labels & columns.keys())
    return SiteFigures(samples, columns, labels, store.is_table, min_count)


def outline_of(store: ColumnStore, min_count: int) -> SiteFigures:
    """The kinds and categories of `site_figures`, which need no histogram, and no count."""
    columns = {}
    for name, column in store.columns():
        own = figures_of(replace(tally_of(column), cells=None), min_count)
        categories = dict.fromkeys(own.categories, NONE)
        columns[name] = ColumnFigures(own.kind, NONE, NONE, categories=categories)
    labels = sorted(store.labels & columns.keys())
    return SiteFigures(NONE, columns, labels, store.is_table, min_count)


def tally_of(column: Column) -> Tally:
    cells, names = column.cells(), column.names
    tally = Tally(
        "text", column.cell(), column.missing, column.holders, with_gaps=column.gaps.people
    )
    if names is None:
        _, tally.mean, tally.variance = moments(column.values)
        tally.closest = float(np.diff(cells.lows).min()) if len(cells.lows) > 1 else 0.0
        tally.kind, tally.cells = "codes" if _are_codes(cells) else "numbers", cells
        if column.owners is not None:
            tally.outliers = outliers_of(column, tally.mean, tally.usual_square)
    if tally.kind == "numbers" or not (names is None or names):
        tally.unnamed = [tally.known]
        return tally
    found = {
        repr(value + 0.0).removesuffix(".0") if names is None else names[int(value)]: (
            Cell(count, count) if column.owners is None else column.cell(column.values == value)
        )
        for value, count in zip(cells.lows.tolist(), cells.values.tolist(), strict=True)
    }
    may_leave: Collection[str] = found
    if names and not column.declared:
        counts = {name: cell.values for name, cell in found.items()}
        may_leave = set(shared_categories(counts, tally.known.values + column.missing))
        tally.least_named = least_named(len(found))
    tally.categories = {name: cell for name, cell in found.items() if name in may_leave}
    tally.unnamed = [cell for name, cell in found.items() if name not in may_leave]
    return tally


def outliers_of(column: Column, mean: float, usual_square: float) -> Outliers:
    """By all of each one's rows. Those of several sites add up, given their pool's figures."""
    squares = (column.values - mean) ** 2
    if column.owners is not None:
        squares = np.bincount(np.unique(column.owners, return_inverse=True)[1], squares).astype(
            float
        )
    far = squares[squares > FAR**2 * usual_square] if usual_square else squares[:0]
    return Outliers(far.size, math.ceil((far / usual_square).sum()))


def least_named(texts: int) -> int:
    """What `shared_categories` asks of a name in a column with this many."""
    return max(FEWEST_SAMPLES, min(texts, MANY_SAMPLES))


def _are_codes(cells: Cells) -> bool:
    """With so few values, the mean and the deviation could be solved for their counts."""
    distinct = cells.lows
    if not 3 < len(distinct) <= MOST_CODES:
        return len(distinct) <= 3
    whole = not (distinct % 1).any()
    if whole and np.ptp(distinct) <= MOST_CODES:
        return True
    counts = dict(zip(map(str, distinct), cells.values.tolist(), strict=True))
    few = whole or len(distinct) <= MOST_FRACTIONAL_CODES
    return few and bool(shared_categories(counts, cells.values.sum()))


def figures_of(tally: Tally, min_count: int) -> ColumnFigures:
    count, missing = tally.known.values, tally.missing
    total, small = count + missing, Bounds(0, min_count - 1)
    if _is_small(total, min_count):
        return ColumnFigures("withheld", small, small)
    if not count:
        return ColumnFigures("empty", NONE, Bounds.exactly(missing))
    if total < 2 * min_count and (_is_small(missing, min_count) or count < min_count):
        return ColumnFigures("withheld", Bounds(0, total), Bounds(0, total))
    if count < min_count:
        return ColumnFigures("withheld", small, small.taken_from(total))
    gaps = shown_count(missing, _fewest_rows(tally, min_count))
    figures = ColumnFigures("withheld", gaps.taken_from(total), gaps)
    if tally.known.people < min_count:
        return figures
    if tally.kind == "numbers":
        return _of_numbers(tally, replace(figures, kind="numbers"), min_count)
    categories, unnamed = _categories(tally, min_count)
    figures = replace(figures, kind=tally.kind, categories=categories, unnamed=unnamed)
    if tally.kind == "text":
        return replace(figures, kind="categories") if categories else figures
    return figures if unnamed != NONE or gaps.exact is None else _with_moments(tally, figures)


def moments_of(figures: ColumnFigures) -> list[float]:
    """A count, mean and variance that scale the column, and follow from its figures alone."""
    count = figures.count.middle
    if figures.mean is not None and figures.std is not None:
        return [count, figures.mean, figures.std**2 * (count - 1) / count]
    triple = [0, 0.0, 0.0]
    for low, high, size in figures.bins:
        if ends := [end for end in (low, high) if end is not None]:
            triple = pool(triple, [size.middle, sum(ends) / len(ends), 0.0])
    return triple


def shown_count(count: int, min_count: int) -> Bounds:
    return Bounds(0, min_count - 1) if _is_small(count, min_count) else Bounds.exactly(count)


def _is_small(count: int, min_count: int) -> bool:
    return 0 < count < min_count


def _fewest_rows(tally: Tally, min_count: int) -> int:
    """Below how many missing values are a small cell. A few people may have many of them."""
    if tally.missing < min_count or tally.with_gaps >= min_count:
        return min_count
    usual = min_count * tally.known.values // max(tally.known.people, 1)
    return 1 << max(tally.missing, usual).bit_length()


def _categories(tally: Tally, min_count: int) -> tuple[dict[str, Bounds], Bounds]:
    """Those that are named, and how many values are in none of them."""
    named, unnamed = {}, list[int]()

    def leave_unnamed(count: int, is_of_few: bool) -> None:
        unnamed.extend([count - 1, 1] if is_of_few and count else [count])

    for count, people in tally.unnamed:
        leave_unnamed(count, people < min_count)
    for name in sorted(tally.categories, key=lambda name: (natural_order(name), name)):
        count, people = tally.categories[name]
        if tally.holders and _is_small(tally.holders - people, min_count):
            leave_unnamed(count, True)  # the few without this tag are a small cell too
        elif people >= min_count:
            named[name] = count
        else:
            leave_unnamed(count, True)
    min_count = _fewest_rows(tally, min_count)
    shown = {name: Bounds.exactly(count) for name, count in named.items()}
    few_missing = tally.missing if _is_small(tally.missing, min_count) else 0
    if not few_missing and not any(_is_small(count, min_count) for count in unnamed):
        return shown, Bounds.exactly(sum(unnamed))
    remainder = sum(unnamed) + few_missing
    for name, count in named.items():
        together = remainder + count
        if _covers(count, remainder, min_count, max(min_count, tally.least_named)):
            rest = Bounds(0, min_count - 1)
            if remainder >= min_count:
                rest = Bounds(min_count, together - min_count)
            shown[name] = rest.taken_from(together)
            return shown, Bounds(0, rest.most) if few_missing else rest
        del shown[name]
        remainder = together
    least = remainder - min_count + 1 if few_missing else remainder
    return {}, Bounds(least, remainder) if remainder else NONE


def _covers(count: int, remainder: int, min_count: int, least: int) -> bool:
    """Whether their sum would be the same for any small remainder and a cell of `least` or more."""
    return count > least and count + remainder >= least + min_count


def _of_numbers(tally: Tally, figures: ColumnFigures, min_count: int) -> ColumnFigures:
    if (cells := tally.cells) is None:  # a secure sum of one value
        return _with_moments(tally, figures)
    count, fewest = tally.known.values, max(min_count, FEWEST_SAMPLES)
    bins = _histogram(cells, fewest) if tally.known.people >= fewest else []
    is_solvable = sum(low != high or low is None for low, high, _ in bins) < _FEWEST_MIXED_BINS
    is_solvable &= any(low == high and low is not None for low, high, _ in bins)
    if figures.count.exact is None:
        bins = _hide_missing(bins, tally.missing, _fewest_rows(tally, min_count))
    figures = replace(figures, histogram=bins)
    commonest, near = cells.values.max(), np.abs(cells.lows - tally.mean) < FAR * tally.std
    near &= np.isfinite(cells.highs)
    squares = (cells.values[near] * (cells.lows[near] - tally.mean) ** 2).sum()
    few_are_far = not near.all() and cells.people[~near].sum() < min_count
    few_differ = commonest >= min_count and _is_small(count - commonest, min_count)
    few_values = len(cells.values) <= 3 and cells.values.min() < min_count
    few_carry = few_are_far and 2 * squares < count * tally.variance
    people, weight = tally.outliers
    few_carry |= people < min_count and 2 * weight > tally.known.people
    if few_differ or few_values or few_carry:
        return figures  # the mean and the deviation would give those few away
    return _with_moments(tally, figures, is_solvable)


def _with_moments(tally: Tally, figures: ColumnFigures, is_solvable: bool = False) -> ColumnFigures:
    """Where nearly every bin is one value, an exact mean would tell what is inside the others."""
    if figures.count.exact is not None and not is_solvable:
        return replace(figures, mean=tally.mean, std=tally.std)
    # And the exact mean of whole numbers is a fraction, whose denominator is the withheld count.
    blur = max(tally.closest, tally.std if is_solvable else 0)
    digits = -math.ceil(math.log10(max(2 * blur / max(figures.count.least, 1), 1e-200)))
    mean, std = round(tally.mean, digits), round(tally.std, digits)
    return replace(figures, mean=mean, std=std, rounding=10.0**-digits / 2)


def _hide_missing(bins: Sequence[Bin], missing: int, min_count: int) -> list[Bin]:
    """The bins would add up to the count, and so tell how few values are missing."""
    count = 0
    for place, (_, high, size) in enumerate(bins):
        count += size.least
        if _covers(count, missing, min_count, max(min_count, FEWEST_SAMPLES)):
            low = bins[0].low if place == 0 else None
            if place:
                high = bins[place + 1].low if place + 1 < len(bins) else None
            hidden = Bounds(0, min_count - 1).taken_from(count + missing)
            return [Bin(low, high, hidden), *bins[place + 1 :]]
    return []


def _histogram(cells: Cells, fewest: int) -> list[Bin]:
    """Bins of at least `fewest` people. A value that many share is one of its own, if it can be.

    Edges are round, and the outer bins are open unless many share their end.
    """
    lows, highs, last = cells.lows, cells.highs, len(cells.lows)
    # A memoryview gives Python's integers, which are quicker to compare one at a time.
    values, people = (np.r_[0, own.cumsum()].data for own in (cells.values, cells.people))
    count = values[-1]
    least = max(fewest, count // MOST_BINS)
    tail = min(max(least - 1, int(_TAIL * count)), count - 1)
    first, final = (bisect_right(values, rank) - 1 for rank in (tail, count - 1 - tail))
    span = max(0.0, float(lows[final] - highs[first]))
    finest = max(span / min(_STEPS_ACROSS, count), cells.step)
    is_shared = (lows == highs) & (cells.people >= fewest) & (cells.values >= least)
    shared = np.flatnonzero(is_shared).tolist()

    def edges(start: int, stop: int) -> list[tuple[int, float]]:
        """Where to cut these cells. Roundest first, so that like sites come to share edges."""
        if values[stop] - values[start] < 2 * least:
            return []
        sums = (values, least), (people, fewest)
        earliest = max([bisect_left(own, own[start] + n, start, stop) for own, n in sums])
        latest = min([bisect_right(own, own[stop] - n, start, stop) - 1 for own, n in sums])
        within = shared[bisect_left(shared, start) : bisect_left(shared, stop)]
        commonest = sorted(within, key=lambda at: values[at] - values[at + 1])
        beside = [(cut, cut) for at in commonest for cut in (at, at + 1)]
        for low, high in [*beside, (earliest, latest)]:
            if not earliest <= low <= high <= latest:
                continue
            if (edge := roundest(float(highs[low - 1]), float(lows[high]), finest)) is not None:
                cut = int(lows.searchsorted(edge))
                return [*edges(start, cut), (cut, edge), *edges(cut, stop)]
        return []

    marks: list[tuple[int, float | None]] = [(0, None), *edges(0, last), (last, None)]
    bins = []
    for (start, low), (stop, high) in pairwise(marks):
        if is_shared[start]:
            low = float(lows[start])
        if lows[start] == highs[stop - 1]:
            low = high = float(lows[start])
        bins.append(Bin(low, high, Bounds.exactly(values[stop] - values[start])))
    return bins


def roundest(above: float, up_to: float, finest: float) -> float | None:
    """A multiple of the largest of 1, 5, 10, 50... that has one there, none below `finest`."""
    largest = math.floor(math.log10(max(abs(above), abs(up_to), 1e-200))) + 1
    for power in range(largest, largest - 15, -1):
        for digit in (5, 1):
            step = digit * 10.0**power
            if step < finest:
                return None
            first, last = math.floor(above / step), math.ceil(up_to / step)
            for multiple in sorted({(first + last) // 2, first + 1, last}):
                if above < (edge := round(multiple * step, -power)) <= up_to:
                    return edge
    return None
