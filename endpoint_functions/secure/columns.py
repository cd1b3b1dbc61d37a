"""A site's description in two parts: an outline that leaves by site, and numbers that are summed.

What is *wanted* is JSON: "columns" lists their names, "named" has by public key and column the
categories that each site has named, and "edges" has by column the edges of a histogram.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.data.survey.summaries import moments
from endpoint_functions.secure.fixed_point import from_wide, to_wide
from endpoint_functions.statistics.figures import NONE, ColumnFigures, SiteFigures
from endpoint_functions.statistics.store import Column
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.tensors import Spec, Tensors, layout_of


class Cell(NamedTuple):
    values: int
    people: int
    """At least this many have them."""


class ColumnSums(NamedTuple):
    known: Cell
    missing: int
    numbers: int
    """How many of its values are no text."""
    holders: int
    total: Fraction
    squares: Fraction
    categories: dict[str, Cell]
    bins: list[Cell]


def outline(figures: SiteFigures) -> Json:
    """Its columns' names and kinds, and the categories that it may name. Every count is zero."""
    columns = {
        name: ColumnFigures(own.kind, NONE, NONE, categories=dict.fromkeys(own.categories, NONE))
        for name, own in figures.columns.items()
    }
    return asdict(SiteFigures(NONE, columns, figures.labels, figures.is_table))


def check_names(wanted: Json, figures: SiteFigures, key: str, sites: Sequence[str]) -> None:
    """Some site must vouch for each category, or any name could be looked up in the pool."""
    own = {(name, text) for name, column in figures.columns.items() for text in column.categories}
    asked = {(name, text) for name, texts in wanted["named"].get(key, {}).items() for text in texts}
    if not (asked <= own and wanted["named"].keys() <= set(sites)):
        raise RefusalError(
            "it was asked to count a category that no site has named. If its data has just "
            "changed, describe it again"
        )


def layout(wanted: Json) -> dict[str, Spec]:
    return layout_of(encode([], 0, wanted))


def encode(columns: Iterable[tuple[str, Column]], samples: int, wanted: Json) -> dict[str, Tensor]:
    def sums(name: str, column: Column) -> tuple[list[int], list[Fraction]]:
        return _tallies(column, _categories(wanted, name), wanted["edges"].get(name)), _powers(
            column
        )

    found = {name: sums(name, column) for name, column in columns if name in wanted["columns"]}
    tallies: list[int] = [samples]
    powers: list[Fraction] = []
    for name in wanted["columns"]:
        own = found.get(name) or sums(name, Column(np.empty(0), missing=samples))
        tallies += own[0]
        powers += own[1]
    return {
        "tallies": torch.tensor(tallies),
        "powers": to_wide(powers, "a column's sum of squares"),
    }


def decode(totals: Tensors, wanted: Json) -> tuple[int, dict[str, ColumnSums]]:
    """The pool's samples, and its sums by column."""
    if totals["tallies"].min() < 0:
        raise ValueError("a count is negative")
    tallies, powers = iter(totals["tallies"].tolist()), iter(from_wide(totals["powers"]))

    def cell() -> Cell:
        return Cell(next(tallies), next(tallies))

    samples, columns = next(tallies), {}
    for name in wanted["columns"]:
        edges = wanted["edges"].get(name)
        columns[name] = ColumnSums(
            known=cell(),
            missing=next(tallies),
            numbers=next(tallies),
            holders=next(tallies),
            total=next(powers),
            squares=next(powers),
            categories={text: cell() for text in _categories(wanted, name)},
            bins=[cell() for _ in range(len(edges) + 1 if edges else 0)],
        )
    return samples, columns


def _categories(wanted: Json, column: str) -> list[str]:
    return sorted({text for own in wanted["named"].values() for text in own.get(column, ())})


def _tallies(column: Column, categories: Sequence[str], edges: Sequence[float] | None) -> list[int]:
    """In the order in which `decode` reads them."""
    count, is_text = len(column.values), column.names is not None
    tallies = [count, column.people(0, count), column.missing, 0 if is_text else count]
    tallies.append(column.holders or 0)
    for text in categories:
        chosen = column.values == _value_of(text, column)
        people = chosen.sum() if column.owners is None else len(np.unique(column.owners[chosen]))
        tallies += [int(chosen.sum()), int(people)]
    if edges:
        places = np.searchsorted(edges, [] if is_text else column.values, side="right")
        # A person counts in one bin only, so that bins can be joined without counting any twice.
        firsts = places
        if column.owners is not None and not is_text:
            firsts = places[np.unique(column.owners, return_index=True)[1]]
        both = [np.bincount(own, minlength=len(edges) + 1) for own in (places, firsts)]
        tallies += np.column_stack(both).flatten().tolist()
    return tallies


def _value_of(category: str, column: Column) -> float:
    try:
        return float(category) if column.names is None else column.names.index(category)
    except ValueError:
        return np.nan


def _powers(column: Column) -> list[Fraction]:
    numbers = column.values if column.names is None else np.empty(0)
    count, mean, variance = map(Fraction, moments(numbers))
    return [count * mean, count * (variance + mean * mean)]
