"""A description as an entry: a site's own figures, or its columns' tallies for a secure sum.

What is *wanted* of a sum is JSON: "kinds" has what the sites call each column, "named" has by
public key and column the categories that a site has named, and "grids" has by column a histogram's
edges and the pool's figures, by which a site knows its outliers. The first sum gives the moments,
and the second the histograms that suit them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.common.errors import BadReplyError, RefusalError
from endpoint_functions.data.survey.summaries import moments
from endpoint_functions.entries import Entry, Peers
from endpoint_functions.secure.fixed_point import from_powers, from_wide, powers, to_wide
from endpoint_functions.statistics.columns import (
    Cell,
    Cells,
    Column,
    ColumnStore,
    Outliers,
    Tally,
    number_in,
)
from endpoint_functions.statistics.figures import NONE, SiteFigures
from endpoint_functions.statistics.small_cells import (
    FAR,
    figures_of,
    least_named,
    outliers_of,
    outline_of,
    shown_count,
    site_figures,
)
from endpoint_functions.statistics.variables import joined
from endpoint_functions.wire.messages import Json, as_json, parse
from endpoint_functions.wire.tensors import Tensors


@dataclass(frozen=True)
class Described:
    """At the site, the columns that have not yet lost their small cells."""

    store: ColumnStore
    min_count: int


class Columns(Entry):
    """Its value is `Described`, or `SiteFigures` that leave as they are, also in a secure sum."""

    is_summed = True

    def write(self, value: Described | SiteFigures) -> Json:
        return as_json(_figures(value))

    def read(self, sent: Any) -> SiteFigures:
        figures = parse(SiteFigures, sent)
        for column in figures.columns.values():
            cells = [*column.categories.values(), *(size for _, _, size in column.histogram)]
            counts = [figures.samples, column.count, column.missing, column.unnamed, *cells]
            ordered = all(
                low is None or high is None or low <= high for low, high, _ in column.histogram
            )
            numeric = column.kind != "codes" or all(
                abs(number_in(name)) <= 1e151 for name in column.categories
            )
            if not (ordered and numeric and all(least <= most for least, most in counts)):
                raise BadReplyError("its figures contradict each other")
        return figures

    def outline(self, value: Described | SiteFigures) -> Json:
        """Its columns' names and kinds, and the categories that it may name. No count is in it."""
        return as_json(_outline(value))

    def wanted(self, outlines: Mapping[str, SiteFigures]) -> Json | None:
        if any(own.samples != NONE for own in outlines.values()):
            return None
        kinds: dict[str, list[str]] = {}
        vouchers: dict[tuple[str, str], str] = {}
        for key, own in outlines.items():
            for name, column in own.columns.items():
                kinds[name] = sorted({*kinds.get(name, ()), column.kind})
                vouchers |= {(name, category): key for category in column.categories}
        named: Json = {}
        for name in kinds:
            columns = (own.columns[name] for own in outlines.values() if name in own.columns)
            for category in joined(list(column.categories) for column in columns):
                named.setdefault(vouchers[name, category], {}).setdefault(name, []).append(category)
        return {
            "kinds": kinds,
            "named": named,
            "grids": {},
            "labels": sorted({name for own in outlines.values() for name in own.labels}),
            "is_table": all(own.is_table for own in outlines.values()),
            "min_count": max(own.min_count for own in outlines.values()),
        }

    def encode(self, value: Described, wanted: Json, peers: Peers) -> dict[str, Tensor]:
        check_named(value, wanted, peers)
        return tallied(value.store, wanted)

    def decode(self, totals: Tensors, wanted: Json) -> SiteFigures:
        least = wanted["min_count"]
        columns = {name: figures_of(tally, least) for name, tally in _tallies(totals, wanted)}
        samples = shown_count(int(totals["counts"][0]), least)
        return SiteFigures(samples, columns, wanted["labels"], wanted["is_table"], least)

    def finer(self, totals: Tensors, wanted: Json) -> Json | None:
        """Edges at multiples of a power of ten, at least ten to a deviation."""
        grids = {}
        for name, tally in () if wanted["grids"] else _tallies(totals, wanted):
            if tally.kind == "numbers" and tally.std > 1e-12 * abs(tally.mean):
                power = math.floor(math.log10(tally.std / 10))
                ends = (tally.mean + side * FAR * tally.std for side in (-1, 1))
                first, last = (round(end / 10.0**power) for end in ends)
                edges = [float(f"{multiple}e{power}") for multiple in range(first, last + 1)]
                grids[name] = {"edges": edges, "pool": [tally.mean, tally.usual_square]}
        return wanted | {"grids": grids} if grids else None


def _outline(value: Described | SiteFigures) -> SiteFigures:
    return value if isinstance(value, SiteFigures) else outline_of(value.store, value.min_count)


def _figures(value: Described | SiteFigures) -> SiteFigures:
    return value if isinstance(value, SiteFigures) else site_figures(value.store, value.min_count)


def categories_in(wanted: Json, column: str) -> list[str]:
    return sorted({text for own in wanted["named"].values() for text in own.get(column, ())})


def check_named(value: Described, wanted: Json, peers: Peers) -> None:
    """Some site must vouch for each category, or any name could be looked up in the pool."""
    own, asked = _outline(value).columns, wanted["named"].get(peers.own, {})
    if not wanted["named"].keys() <= set(peers.all) or not all(
        name in own and own[name].categories.keys() >= set(texts) for name, texts in asked.items()
    ):
        raise RefusalError(
            "it was asked to count a category that no site has named. If its data has just "
            "changed, describe it again"
        )


def tallied(store: ColumnStore, wanted: Json) -> dict[str, Tensor]:
    counts, sums = [store.samples], []
    for name in wanted["kinds"]:
        column = store.column(name)
        counts += _counts(column, categories_in(wanted, name), wanted["grids"].get(name))
        sums += powers(*moments(column.values if column.names is None else np.empty(0)))
    return {"counts": torch.tensor(counts), "powers": to_wide(sums, "a sum of squares")}


def _counts(column: Column, categories: Sequence[str], grid: Json | None) -> list[int]:
    """In the order in which `_tallies` reads them."""
    counts = [*column.cell(), *column.gaps, column.holders]
    for value in column.values_of(categories):
        counts += column.cell(column.values == value)
    if grid:  # an edge is a cell of its own, as round values are the ones that many share
        numbers, edges = column if column.names is None else Column(np.empty(0)), grid["edges"]
        counts += outliers_of(numbers, *grid["pool"])
        places = sum(np.searchsorted(edges, numbers.values, side) for side in ("left", "right"))
        counts += np.concatenate(numbers.count_by(places, 2 * len(edges) + 1)).tolist()
    return counts


def _tallies(totals: Tensors, wanted: Json) -> Iterator[tuple[str, Tally]]:
    if totals["counts"].min() < 0:
        raise ValueError("a count is negative")
    counts, sums = iter(totals["counts"][1:].tolist()), from_wide(totals["powers"])
    for place, (name, kinds) in enumerate(wanted["kinds"].items()):
        known, gaps = Cell(next(counts), next(counts)), Cell(next(counts), next(counts))
        holders = next(counts)
        named = {text: Cell(next(counts), next(counts)) for text in categories_in(wanted, name)}
        numbers, mean, variance = from_powers(*sums[3 * place : 3 * place + 3])
        tally = Tally("codes", known, gaps.values, holders, mean, variance, categories=named)
        # Whoever has a named value may have another too, so the fewest people are assumed.
        rest = (whole - sum(own[n] for own in named.values()) for n, whole in enumerate(known))
        tally.unnamed, tally.with_gaps = [Cell(*rest)], gaps.people
        tally.closest = tally.std
        if numbers < known.values:
            tally.kind, tally.least_named = "text", least_named(len(named))
        elif "numbers" in kinds or "codes" not in kinds:
            tally.kind = "numbers"
        if grid := wanted["grids"].get(name):
            tally.outliers, edges = Outliers(next(counts), next(counts)), grid["edges"]
            size = 2 * len(edges) + 1
            tally.cells = Cells.on_grid(edges, *np.fromiter(counts, int, 2 * size).reshape(2, size))
        yield name, tally
