"""From one column's values to the figures that may leave."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.data.sources.names import natural_order
from endpoint_functions.data.survey.disclosure import (
    FEWEST_SAMPLES,
    MANY_SAMPLES,
    shared_categories,
)
from endpoint_functions.statistics.figures import NONE, Bounds, ColumnFigures
from endpoint_functions.statistics.histogram import histogram
from endpoint_functions.statistics.store import Column
from endpoint_functions.statistics.suppression import (
    hide_missing,
    is_small,
    release_categories,
    small,
)

MOST_CODES = 10
MOST_FRACTIONAL_CODES = 6


def too_few_figures(count: int, missing: int, min_count: int) -> ColumnFigures | None:
    """All that may be said of a column with too few values, or None if it has enough."""
    total = count + missing
    if is_small(total, min_count):
        return ColumnFigures("withheld", small(min_count), small(min_count))
    if not count:
        return ColumnFigures("empty", NONE, Bounds.exactly(missing))
    if total < 2 * min_count and (is_small(missing, min_count) or count < min_count):
        return ColumnFigures("withheld", Bounds(0, total), Bounds(0, total))
    if count < min_count:
        return ColumnFigures("withheld", small(min_count), small(min_count).taken_from(total))
    return None


def counted_figures(count: int, missing: int, min_count: int) -> ColumnFigures:
    gaps = small(min_count) if is_small(missing, min_count) else Bounds.exactly(missing)
    return ColumnFigures("withheld", gaps.taken_from(count + missing), gaps)


def figures_of(column: Column, min_count: int) -> ColumnFigures:
    count = len(column.values)
    if withheld := too_few_figures(count, column.missing, min_count):
        return withheld
    counted = counted_figures(count, column.missing, min_count)
    column = column.sorted()
    if column.people(0, count) < min_count:
        return counted
    if column.names is not None:
        return _of_text(column, counted, min_count)
    starts = column.starts()
    if len(starts) <= MOST_CODES and _are_codes(column, starts):
        return _of_codes(column, counted, min_count)
    return _of_numbers(column, counted, min_count)


def _of_text(column: Column, counted: ColumnFigures, min_count: int) -> ColumnFigures:
    if not column.names:
        return replace(counted, kind="text", unnamed=counted.count)
    cells = {column.names[int(code)]: run for code, run in column.runs().items()}
    may_leave: Collection[str] = cells
    if not column.declared:
        counts = {name: len(run) for name, run in cells.items()}
        may_leave = set(shared_categories(counts, len(column.values) + column.missing))
    figures = _with_categories(column, counted, cells, may_leave, min_count)
    return replace(figures, kind="categories" if figures.categories else "text")


def _are_codes(column: Column, starts: NDArray[np.intp]) -> bool:
    """With so few values, the mean and the deviation could be solved for their counts."""
    distinct = column.values[starts]
    whole = not (distinct % 1).any()
    if len(distinct) <= 3 or (whole and np.ptp(distinct) <= MOST_CODES):
        return True
    if not whole and len(distinct) > MOST_FRACTIONAL_CODES:
        return False
    counts = {str(value): len(run) for value, run in column.runs().items()}
    return bool(shared_categories(counts, len(column.values)))


def _of_codes(column: Column, counted: ColumnFigures, min_count: int) -> ColumnFigures:
    cells = {repr(value + 0.0).removesuffix(".0"): run for value, run in column.runs().items()}
    figures = replace(_with_categories(column, counted, cells, cells, min_count), kind="codes")
    if figures.unnamed != NONE or figures.count.exact is None:
        return figures
    return _with_moments(column, figures)


def _with_categories(
    column: Column,
    counted: ColumnFigures,
    cells: Mapping[str, range],
    may_leave: Collection[str],
    min_count: int,
) -> ColumnFigures:
    named, unnamed = {}, []
    for name in sorted(cells, key=lambda name: (natural_order(name), name)):
        run = cells[name]
        people = column.people(run.start, run.stop)
        if column.holders and is_small(column.holders - people, min_count):
            unnamed += [len(run) - 1, 1]  # the few without this tag are a small cell too
        elif name in may_leave and people >= min_count:
            named[name] = len(run)
        else:
            unnamed.append(len(run))
    least_named = min_count
    if column.names and not column.declared:  # `shared_categories` asks more of a name
        least_named = max(min_count, FEWEST_SAMPLES, min(len(cells), MANY_SAMPLES))
    categories, rest = release_categories(named, unnamed, column.missing, min_count, least_named)
    return replace(counted, categories=categories, unnamed=rest)


def _of_numbers(column: Column, counted: ColumnFigures, min_count: int) -> ColumnFigures:
    values, fewest = column.values, max(min_count, FEWEST_SAMPLES)

    def is_shared(start: int, stop: int) -> bool:
        return column.people(start, stop) >= fewest

    bins = histogram(values, fewest, is_shared) if is_shared(0, len(values)) else []
    if counted.count.exact is None:
        bins = hide_missing(bins, column.missing, min_count)
    figures = replace(counted, kind="numbers", histogram=bins)
    commonest = int(np.diff(column.starts(), append=len(values)).max())
    if commonest >= min_count > len(values) - commonest:  # the mean would give the rest away
        return figures
    return _with_moments(column, figures)


def _with_moments(column: Column, figures: ColumnFigures) -> ColumnFigures:
    values = column.values
    mean, std = float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else 0.0
    gaps = np.diff(values[column.starts()])
    return with_moments(figures, mean, std, closest=float(gaps.min()) if len(gaps) else 0.0)


def with_moments(figures: ColumnFigures, mean: float, std: float, closest: float) -> ColumnFigures:
    """`closest` is the least distance between two different values."""
    if figures.count.exact is not None:
        return replace(figures, mean=mean, std=std)
    # The exact mean of whole numbers is a fraction, whose denominator is the withheld count.
    digits = -math.ceil(math.log10(max(2 * closest / figures.count.least, 1e-200)))
    rounding = 10.0**-digits / 2
    return replace(figures, mean=round(mean, digits), std=round(std, digits), rounding=rounding)
