"""A site's table as an analysis reads it: whole rows, outcomes, and categories that may leave."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from endpoint_functions.common.errors import RefusalError, suggestion
from endpoint_functions.data.description import Recipe
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.names import FLAGS, Categorical, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.survey.disclosure import FEW_CATEGORIES, shared_categories
from endpoint_functions.data.tables.encoders import category_key, has_near_twins
from endpoint_functions.data.targets.survival import BAD_EVENT, BAD_TIME, bad_times
from endpoint_functions.statistics.columns import Column, ColumnStore, Floats, places_among


def named_by(recipe: Recipe, option: str) -> list[str]:
    return list(map(normalize_name, Request("", options=recipe.options).listed(option)))


def survival_columns(recipe: Recipe) -> list[str]:
    time, event = named_by(recipe, "time"), named_by(recipe, "event")
    if len(time) != 1 or len(event) != 1:
        raise RefusalError("survival needs two columns. Name them: Data(time=..., event=...)")
    return time + event


def check_columns(store: ColumnStore, names: Iterable[str]) -> None:
    if not store.is_table:
        raise RefusalError("an analysis needs a table, and its data is none")
    for name in names:
        if name not in store.names:
            raise RefusalError(
                f"it has no column {name!r}, or ignores it. {suggestion(name, store.names)}"
            )


class Variables:
    """The rows in which none of some columns is missing. No error of its quotes a cell."""

    def __init__(self, store: ColumnStore, names: Sequence[str]) -> None:
        check_columns(store, names)
        self.columns = {name: store.aligned(name) for name in names}
        known = {name: ~np.isnan(column.values) for name, column in self.columns.items()}
        whole = np.logical_and.reduce(list(known.values()))
        self.empty = [name for name in names if not known[name].any()]
        self.rows = int(whole.sum())
        self.dropped = store.samples - self.rows
        for name, column in self.columns.items() if self.dropped else ():
            self.columns[name] = replace(column, values=column.values[whole])
        distinct, owners = np.unique(store.owners()[whole], return_inverse=True)
        self.patients = len(distinct)
        self.owners: Rows | None = owners if self.patients < self.rows else None
        """Each row's patient, if some have several."""

    def patients_by(self, codes: Rows) -> Rows:
        if self.owners is not None:
            codes = np.unique(codes * self.patients + self.owners) // self.patients
        return np.bincount(codes, minlength=2)

    def numbers(self, name: str) -> Floats:
        if self.columns[name].names is not None:
            raise RefusalError(f"its column {name!r} must hold numbers, and has text or categories")
        return self.columns[name].values

    def times_and_events(self, time: str, event: str) -> tuple[Floats, Floats]:
        if bad_times(times := self.numbers(time)).any():
            raise RefusalError(f"in its column {time!r}, {BAD_TIME}. Correct it")
        found = categories_of(self.columns[event])
        if found is None or not FLAGS.keys() >= set(map(str.lower, found.names)):
            raise RefusalError(
                f"in its column {event!r}, {BAD_EVENT}. Turn other codes into these with "
                "Data(prepare=...)"
            )
        return times, np.array([FLAGS[name.lower()] for name in found.names], float)[found.codes]

    def categories(self, name: str) -> Categorical:
        if (found := categories_of(self.columns[name])) is None:
            raise RefusalError(
                f"its column {name!r} has over {FEW_CATEGORIES} different values, which are no "
                "categories. Leave it out, or make classes of it with Data(prepare=...)"
            )
        return found

    def nameable(self, name: str, found: Categorical, min_count: int) -> list[str]:
        """The categories that many patients share, by the rule for descriptions."""
        sizes = dict(zip(found.names, self.patients_by(found.codes).tolist(), strict=False))
        column = self.columns[name]
        is_free = column.declared or column.names is None
        shared = sizes if is_free else shared_categories(sizes, self.patients)
        return [level for level in shared if sizes[level] >= min_count]


def categories_of(column: Column) -> Categorical | None:
    """None if there are too many."""
    distinct, codes = np.unique(column.values, return_inverse=True)
    if len(distinct) > FEW_CATEGORIES or column.names == []:
        return None
    texts = [
        repr(value + 0.0).removesuffix(".0") if column.names is None else column.names[int(value)]
        for value in distinct.tolist()
    ]
    return Categorical.of(texts).take(codes)


def categories_with_gaps(column: Column) -> Categorical:
    """A missing value has the code -1."""
    known, codes = ~np.isnan(column.values), np.full(len(column.values), -1)
    if (found := categories_of(replace(column, values=column.values[known]))) is None:
        raise RefusalError(f"its column has over {FEW_CATEGORIES} values, and makes no groups")
    codes[known] = found.codes
    return Categorical(codes, found.names)


def joined(spellings: Iterable[Sequence[str]]) -> list[str]:
    """All sites' categories in order, each as the first to have it spells it."""
    lists = list(spellings)
    key = str if any(map(has_near_twins, lists)) else category_key
    first = {key(level): level for own in reversed(lists) for level in own}
    return list(Categorical.of(first.values()).names)


def place_among(levels: Sequence[str], level: str) -> int:
    """Or -1."""
    return places_among(levels, [level])[0]


def placed(found: Categorical, levels: Sequence[str]) -> Rows:
    return np.array(places_among(levels, found.names), np.int64)[found.codes]
