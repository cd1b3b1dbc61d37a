"""What a cell means, whichever format it came from, and a column of cells.

An export's script copies from here, so nothing here needs more than NumPy.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.names import (
    MISSING,
    MISSING_NUMBER,
    TRUTH,
    Categorical,
    as_written,
    normalize_name,
)

LARGEST = 1e150  # the variance of larger numbers overflows
_PLAIN = str.maketrans({"\u2212": "-", "\u2019": "'"})
_FORMS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?[0-9])([1-9][0-9]{{0,2}}([{other} '][0-9]{{3}})+|[0-9]*)"
        rf"([{mark}][0-9]*)?([eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
_AS_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
# Meant as a number, though it may not be one: 12%, $5, (3), <0.1, inf.
_NUMERIC = re.compile(
    r"(?![0-9]{1,4}\. ?[0-9]{1,2}\. ?[0-9]{1,4}\.?$)"  # but not a date such as 31.01.2024
    r"[-+(<>$€£¥ ]*([.,]?[0-9][0-9.,' ]*([eE][-+]?[0-9]+)?|inf)[%$€£¥) ]*",
    re.I,
)

# By a pattern in Arrow's syntax, what a rule gives for all the texts in which it is found. It
# spares a column of identifiers or times the rule's work for each row.
Shortcuts = Mapping[str, Callable[[Iterable[str]], Any]]
_NO_NUMBER: Shortcuts = {"[0-9].?[A-DF-Za-df-z:]|[A-DF-Za-df-z].?[0-9]": lambda _: math.inf}


def text(cell: object) -> str:
    """Without the spaces, and the NULs of a fixed-width export, around it."""
    written = "" if cell is None else str(cell)
    if not written.isascii():
        written = unicodedata.normalize("NFKC", written).translate(_PLAIN)
    return written.strip().strip("\0").strip()


def spelling(cell: object) -> str:
    """A category or label as the table writes it."""
    return as_written(text(cell))


def is_missing(cell: object) -> bool:
    return text(cell).lower() in MISSING


def lacks_number(cell: object) -> bool:
    return text(cell).lower() in MISSING_NUMBER


def number(cell: object, mark: str) -> float:
    """With this decimal mark. NaN where it is missing, and infinity where it is no number."""
    written = text(cell)
    if not isinstance(cell, str):
        mark = "."  # as Python writes it
    elif not cell.isascii() and "No" in map(unicodedata.category, cell):
        return math.inf  # `text` would make 103 of ten cubed
    if _FORMS[mark].fullmatch(written):
        value = float(written.translate(_AS_PYTHON[mark]))
        return value if abs(value) <= LARGEST else math.inf
    word = written.lower()
    return math.nan if word in MISSING_NUMBER else float(TRUTH.get(word, math.inf))


def holds_numbers(cells: Iterable[Any]) -> bool:
    """Whether the cells are meant as numbers. A stray word among them is then an error."""
    known = list(islice((text(cell) for cell in cells if not lacks_number(cell)), 256))
    return 2 * sum(bool(_NUMERIC.fullmatch(cell)) for cell in known) >= len(known)


class Cells(Sequence[Any]):
    """Some rows of one column. The rules above apply once to each different cell."""

    def __init__(self, cells: Sequence[Any]) -> None:
        self._cells = cells
        self._parsed: dict[str, NDArray[np.float64]] = {}

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, index: Any) -> Any:
        return self._cells[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cells)

    @cached_property
    def distinct(self) -> tuple[Rows, list[Any]]:
        """Each row's position among the different cells, and those in the order they appear."""
        try:
            positions = {cell: position for position, cell in enumerate(dict.fromkeys(self))}
        except TypeError:  # lists and objects
            return np.arange(len(self)), list(self)
        return np.fromiter(map(positions.__getitem__, self), np.int64, len(self)), list(positions)

    def take(self, rows: Rows) -> "Cells":
        """These rows, which are in order."""
        if len(rows) == len(self):
            return self
        return Cells(list(map(self._cells.__getitem__, rows.tolist())))

    def blank(self, rows: Rows) -> Rows:
        """Those of these rows that have no text."""
        return rows.compress(self.take(rows).apply(lambda cell: not text(cell), bool))

    def may_be_padded(self) -> bool:
        """Whether a cell could be digits with a leading zero."""
        return True

    def apply(
        self, rule: Callable[[Any], Any], dtype: type, shortcuts: Shortcuts | None = None
    ) -> NDArray[Any]:
        codes, cells = self.distinct
        return np.fromiter(map(rule, cells), dtype, len(cells))[codes]

    def named(self, rule: Callable[[Any], str]) -> Categorical:
        """The names are in the order in which they appear."""
        seen: dict[str, int] = {}
        codes = self.apply(lambda cell: seen.setdefault(rule(cell), len(seen)), np.int64)
        return Categorical(codes, list(seen))

    def numbers(self, mark: str) -> NDArray[np.float64]:
        """Each cell's `number`."""
        values = self.parsed(mark)
        if (is_other := np.abs(values) > LARGEST).any():
            rest, values = np.flatnonzero(is_other), values.copy()
            values[rest] = self.take(rest).apply(lambda c: number(c, mark), np.float64, _NO_NUMBER)
        return values

    def parsed(self, mark: str) -> NDArray[np.float64]:
        """The numbers and gaps that need no rule of ours, with infinity for the other cells."""
        if mark not in self._parsed:
            self._parsed[mark] = self._parse(mark)
        return self._parsed[mark]

    def decimal_mark(self) -> tuple[str | None, set[str]]:
        """That of the first number with only one reading, or else the marks in those with two."""
        open_marks = set()
        for cell in self._marked():
            point, comma = number(cell, "."), number(cell, ",")
            if math.isinf(point) != math.isinf(comma):
                return "," if math.isinf(point) else ".", set()
            if math.isfinite(point) and point != comma:
                open_marks.add("," if "," in text(cell) else ".")
        return None, open_marks

    def _marked(self) -> Iterator[str]:
        cells = self if any(issubclass(kind, str) for kind in self._types) else ()
        return (cell for cell in cells if isinstance(cell, str) and ("." in cell or "," in cell))

    def _parse(self, mark: str) -> NDArray[np.float64]:
        try:
            if self._types <= {float, int, type(None)}:
                return np.array(self._cells, np.float64)
        except OverflowError:
            pass
        return np.full(len(self), np.inf)

    @cached_property
    def _types(self) -> set[type]:
        return set(map(type, self))


def layouts_of(records: Sequence[Mapping[Any, Any]]) -> dict[tuple[Any, ...], int]:
    """The different rows of keys, each with the first record that has it."""
    layouts: dict[tuple[Any, ...], int] = {}
    for row, keys in enumerate(map(tuple, records)):
        layouts.setdefault(keys, row)
    return layouts


def columns_of(
    records: Sequence[Mapping[Any, Any]], layouts: Collection[tuple[Any, ...]] = ()
) -> dict[str, Cells]:
    """By normalized name. A key that a record lacks is a missing cell."""
    layouts = layouts or layouts_of(records)
    names = {key: normalize_name(str(key)) for keys in layouts for key in keys}
    if len(layouts) == 1:
        cells = list(chain.from_iterable(record.values() for record in records))
        return {name: Cells(cells[i :: len(names)]) for i, name in enumerate(names.values())}
    columns: dict[str, list[Any]] = {name: [None] * len(records) for name in names.values()}
    for row, record in enumerate(records):
        for key, cell in record.items():
            columns[names[key]][row] = cell
    return {name: Cells(cells) for name, cells in columns.items()}
