"""From a column's sums over all sites to its figures, by the rules that each site applies alone."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from endpoint_functions.data.sources.names import natural_order
from endpoint_functions.data.survey.disclosure import FEWEST_SAMPLES, MANY_SAMPLES
from endpoint_functions.secure.columns import Cell, ColumnSums
from endpoint_functions.statistics.columns import counted_figures, too_few_figures, with_moments
from endpoint_functions.statistics.figures import NONE, Bin, Bounds, ColumnFigures, Kind
from endpoint_functions.statistics.histogram import MOST_BINS
from endpoint_functions.statistics.suppression import hide_missing, is_small, release_categories

_DEVIATIONS = 5
"""How far the edges reach on either side of the mean."""


def edges_for(sums: ColumnSums, kinds: Collection[Kind]) -> list[float]:
    """The same for all sites: multiples of a power of ten, at least ten to a deviation."""
    if not _is_measured(sums, kinds):
        return []
    mean, std = _mean_and_std(sums)
    if std <= 1e-12 * abs(mean):
        return []
    power = math.floor(math.log10(std / 10))
    first, last = (round((mean + side * _DEVIATIONS * std) / 10.0**power) for side in (-1, 1))
    return [float(f"{multiple}e{power}") for multiple in range(first, last + 1)]


def figures_of(
    sums: ColumnSums, kinds: Collection[Kind], edges: Sequence[float], min_count: int
) -> ColumnFigures:
    """`kinds` are what the sites call the column."""
    count, missing = sums.known.values, sums.missing
    if withheld := too_few_figures(count, missing, min_count):
        return withheld
    counted = counted_figures(count, missing, min_count)
    if sums.known.people < min_count:
        return counted
    if _is_measured(sums, kinds):
        return _of_numbers(sums, counted, edges, min_count)
    figures = _with_categories(sums, counted, min_count)
    if sums.numbers < count:
        return replace(figures, kind="categories" if figures.categories else "text")
    figures = replace(figures, kind="codes")
    if figures.unnamed != NONE or figures.count.exact is None:
        return figures
    return _with_moments(sums, figures)


def _is_measured(sums: ColumnSums, kinds: Collection[Kind]) -> bool:
    is_numeric = 0 < sums.numbers == sums.known.values
    return is_numeric and ("numbers" in kinds or "codes" not in kinds)


def _mean_and_std(sums: ColumnSums) -> tuple[float, float]:
    mean = sums.total / sums.numbers
    squares = max(float(sums.squares - mean * sums.total), 0.0)
    return float(mean), math.sqrt(squares / max(sums.numbers - 1, 1))


def _with_moments(sums: ColumnSums, figures: ColumnFigures) -> ColumnFigures:
    mean, std = _mean_and_std(sums)
    return with_moments(figures, mean, std, closest=std)


def _with_categories(sums: ColumnSums, counted: ColumnFigures, min_count: int) -> ColumnFigures:
    named = {}
    unnamed = [sums.known.values - sum(cell.values for cell in sums.categories.values())]
    for name in sorted(sums.categories, key=lambda name: (natural_order(name), name)):
        cell = sums.categories[name]
        if sums.holders and is_small(sums.holders - cell.people, min_count):
            unnamed += [cell.values - 1, 1]  # the few without this tag are a small cell too
        elif cell.people >= min_count:
            named[name] = cell.values
        else:
            unnamed.append(cell.values)
    least_named = min_count
    if sums.numbers < sums.known.values:  # a site asks more of a text before it names it
        least_named = max(min_count, FEWEST_SAMPLES, min(len(sums.categories), MANY_SAMPLES))
    categories, rest = release_categories(named, unnamed, sums.missing, min_count, least_named)
    return replace(counted, categories=categories, unnamed=rest)


def _of_numbers(
    sums: ColumnSums, counted: ColumnFigures, edges: Sequence[float], min_count: int
) -> ColumnFigures:
    count, fewest = sums.known.values, max(min_count, FEWEST_SAMPLES)
    bins = _joined(sums.bins, edges, fewest) if edges and sums.known.people >= fewest else []
    if counted.count.exact is None:
        bins = hide_missing(bins, sums.missing, min_count)
    figures = replace(counted, kind="numbers", histogram=bins)
    filled = [cell.values for cell in sums.bins if cell.values] or [count]
    few_values = len(filled) <= 3 and min(filled) < min_count
    if few_values or is_small(count - max(filled), min_count):  # the mean would give them away
        return figures
    return _with_moments(sums, figures)


def _joined(cells: Sequence[Cell], edges: Sequence[float], fewest: int) -> list[Bin]:
    """Bins of at least `fewest` people each, cut at the roundest edges. The outer ones are open."""
    values = [0, *accumulate(cell.values for cell in cells)]
    people = [0, *accumulate(cell.people for cell in cells)]
    least, step = values[-1] // MOST_BINS, edges[1] - edges[0]

    def is_large(start: int, stop: int) -> bool:
        return people[stop] - people[start] >= fewest and values[stop] - values[start] >= least

    def cuts(start: int, stop: int) -> Iterator[int]:
        able = [n for n in range(start + 1, stop) if is_large(start, n) and is_large(n, stop)]
        if able:
            cut = max(able, key=lambda n: _roundness(round(edges[n - 1] / step)))
            yield from (*cuts(start, cut), cut, *cuts(cut, stop))

    ends = [None, *edges, None]
    return [
        Bin(ends[start], ends[stop], Bounds.exactly(values[stop] - values[start]))
        for start, stop in pairwise([0, *cuts(0, len(cells)), len(cells)])
    ]


def _roundness(multiple: int) -> int:
    return sum(multiple % divisor == 0 for divisor in (5, 10, 50, 100, 500, 1000))
