"""Preprocessing a table's rows: numbers are scaled, and categories become one-hot."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.text import printable
from endpoint_functions.data.preprocessor import Encoder, Json
from endpoint_functions.data.sources.names import (
    TRUTH,
    TRUTH_TWINS,
    Categorical,
    class_name,
    normalize_name,
    plain_form,
)
from endpoint_functions.data.survey.summaries import UNFILLED, scaling
from endpoint_functions.data.tables.cells import is_missing, text


class TableRows(NamedTuple):
    """Raw rows. Columns are spelled by `normalize_name`, and categories by `as_written`."""

    columns: list[str]  # of numbers, in any order
    numbers: NDArray[np.float64]  # (rows, columns), with NaN for what is missing
    categories: Mapping[str, Categorical]
    blank: Collection[str] = ()  # those of `categories` that may as well be missing numbers


@dataclass(frozen=True)
class TableEncoder(Encoder):
    """An input is `columns` in order, then one place for each of `categories`.

    A missing number counts as `fill`. A category that no site had marks no place, and the
    category "" is a missing cell. Categories match whatever their letter case and leading zeros,
    except in a column where those tell two of them apart.
    """

    kind = "table"

    shape: list[int]
    columns: list[str]
    categories: dict[str, list[str]]
    mean: list[float]
    std: list[float]
    fill: list[float]

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "TableEncoder":
        kinds, apart = total["same"].get("column", {}), total["add"].get("exact spellings", ())
        texts = sorted(name for name in total["most"] if kinds.get(name) == "text")
        columns = sorted({*total["moments"], *total["most"]} - {*texts}, key=column_order)
        triples = [total["moments"].get(name, [0, 0.0, 0.0]) for name in columns]
        mean, std = scaling(triples, total["same"]["normalize"])
        fill, _ = scaling(triples, normalize=True)
        for name, (centre, deviation) in total["same"].get("scale", {}).items():
            place = columns.index(name)
            mean[place], std[place], fill[place] = float(centre), float(deviation), float(centre)
        for name, (count, *_) in zip(columns, triples, strict=True):
            is_known = count or name in total["same"].get("scale", ())
            if not is_known and UNFILLED in total.get("withheld", ()):
                raise FedspanError(
                    f"under privacy, a missing {printable(name)!r} is filled with the mean of the "
                    "held-out samples, and no site has one. Give a holdout, or the column's known "
                    "mean and deviation with Data(scale=...)."
                )
        categories = {}
        for name in texts:
            values = total["most"][name]
            known = set(values if name in apart else map(plain_form, map(category_name, values)))
            categories[name] = sorted(each for each in known if TRUTH.get(each) not in known)
        width = len(columns) + sum(map(len, categories.values()))
        if not width:
            notices = "; ".join(total.get("withheld", ()))
            raise FedspanError(f"no column is left to learn from: {printable(notices, 1000)}.")
        return cls([width], columns, categories, mean, std, fill)

    def encode(self, rows: TableRows) -> Tensor:
        numbers = rows.numbers
        if rows.columns != self.columns or rows.categories.keys() != self.categories.keys():
            self.refuse_other_columns(rows.columns, rows.categories, "this table", rows.blank)
            position = {name: position for position, name in enumerate(rows.columns)}
            with_gap = np.column_stack([numbers, np.full(len(numbers), np.nan)])
            numbers = with_gap[:, [position.get(name, -1) for name in self.columns]]
        mean, std, fill = self._scaling
        scaled = (np.where(np.isnan(numbers), fill, numbers) - mean) / std
        if (overflows := (np.abs(scaled) > np.finfo(np.float32).max).any(axis=0)).any():
            raise FedspanError(
                f"the column {self.columns[overflows.argmax()]!r} has a number too large for a "
                "model's 32-bit input. Correct it."
            )
        inputs = np.zeros((len(numbers), *self.shape), np.float32)
        inputs[:, : len(self.columns)] = scaled
        for name in self.categories.keys() & rows.categories.keys():
            places = rows.categories[name].numbered(partial(self.place, name))
            inputs[np.flatnonzero(places >= 0), places[places >= 0]] = 1
        return torch.from_numpy(inputs)

    def refuse_other_columns(
        self,
        numeric: Iterable[str],
        categorical: Iterable[str],
        where: object,
        blank: Collection[str] = (),
    ) -> None:
        """A blank column may be of either kind, and one that has no category may be absent."""
        gaps = set(blank) & set(self.columns)
        optional = {name for name, known in self.categories.items() if not known}
        different = {*numeric, *gaps} ^ set(self.columns)
        different = different or (set(categorical) ^ set(self.categories)) - gaps - optional
        if different:
            raise FedspanError(
                f"{where} and the sites' tables differ in the column {min(different)!r}. Give them "
                "the same columns, and list one that holds codes in Data(categorical=[...])."
            )

    def place(self, column: str, category: str) -> int:
        """Where in an input this category is marked, or -1."""
        places = self._places[column]
        spelling = category if column in self._exact else category_name(category)
        if spelling not in places:
            spelling = TRUTH_TWINS.get(spelling) or plain_form(spelling)
        # A schema of version 0.1 has a place for each spelling of missing, so those come first.
        return places.get(spelling, places.get("", -1) if is_missing(category) else -1)

    @cached_property
    def _exact(self) -> set[str]:
        return {name for name, known in self.categories.items() if has_near_twins(known)}

    @cached_property
    def _places(self) -> dict[str, dict[str, int]]:
        places, start = {}, len(self.columns)
        for name, known in sorted(self.categories.items()):
            places[name] = {category: place for place, category in enumerate(known, start)}
            start += len(known)
        return places

    @cached_property
    def _scaling(self) -> NDArray[np.float64]:
        return np.array([self.mean, self.std, self.fill], np.float64)


def category_name(cell: object) -> str:
    """One spelling for a category, whatever its letter case and spacing."""
    return normalize_name(class_name(text(cell)))


def category_key(name: str) -> str:
    """Equal for one category, in whichever format each site saved it."""
    return TRUTH.get(plain := plain_form(category_name(name)), plain)


def has_near_twins(spellings: Iterable[str]) -> bool:
    """Whether two of these, such as AA and Aa, would count as one category."""
    named = {spelling for spelling in spellings if not is_missing(spelling)}
    return len(set(map(category_name, named))) < len(named)


def column_order(name: str) -> tuple[str, str]:
    """An order that no site's file decides, and in which pixel2 comes before pixel10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name
