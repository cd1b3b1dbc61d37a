"""Reading a table's cells as numbers, in either decimal convention and never by a guess."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.files import suffix
from endpoint_functions.data.sources.formats import SPREADSHEETS
from endpoint_functions.data.sources.missing import MISSING, MISSING_NUMBER
from endpoint_functions.data.tables.chunk import Chunk

LARGEST = 1e150  # the variance of larger numbers overflows
_PLAIN = str.maketrans({"\u2212": "-", "\u2019": "'"})
_FORMS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?[0-9])([1-9][0-9]{{0,2}}([{other} '][0-9]{{3}})+|[0-9]*)"
        rf"([{mark}][0-9]*)?([eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
# Meant as a number, though it may not be one: 12%, $5, (3), <0.1, inf.
_NUMERIC = re.compile(r"[-+(<>$€£¥ ]*([.,]?[0-9][0-9.,' ]*([eE][-+]?[0-9]+)?|inf)[%$€£¥) ]*", re.I)


def text(cell: object) -> str:
    """Without the spaces, and the NULs of a fixed-width export, around it."""
    written = "" if cell is None else unicodedata.normalize("NFKC", str(cell))
    return written.translate(_PLAIN).strip().strip("\0").strip()


def is_missing(cell: object) -> bool:
    return text(cell).lower() in MISSING


def lacks_number(cell: object) -> bool:
    return text(cell).lower() in MISSING_NUMBER


def holds_numbers(cells: Sequence[Any]) -> bool:
    """Whether the cells are meant as numbers. A stray word among them is then an error."""
    known = list(islice((text(cell) for cell in cells if not lacks_number(cell)), 256))
    return 2 * sum(bool(_NUMERIC.fullmatch(cell)) for cell in known) >= len(known)


class NotANumberError(FedspanError):
    """A cell is not a number under either decimal mark, or is too large."""


class Numbers:
    """Reads one file's numeric columns, by the decimal mark that its first chunk shows."""

    def __init__(self, first: Chunk, names: Iterable[str], decimal: str | None) -> None:
        if decimal not in (None, ".", ","):
            raise FedspanError(f'decimal is "." or ",", not {decimal!r}.')
        self.file = first.file
        self.mark = decimal or ("." if first.delimiter is None else _shown(first, names))
        # A number that Excel kept as text was often typed with another country's marks.
        self._asks = decimal is None and suffix(first.file) in SPREADSHEETS
        # Where commas part the cells they are not decimal marks, so 1.234 is safe to read.
        self.plain = self.mark == "." or (self.mark is None and first.delimiter != ";")

    def read(self, chunk: Chunk, name: str) -> NDArray[np.float64]:
        """The column, with NaN for what is missing."""
        cells = chunk.column(name)
        typed = chunk.delimiter is None
        written = "".join(c for c in cells if isinstance(c, str)) if typed else "".join(cells)
        # NumPy reads a whole column quickly, but takes 1_0 for 10 and knows only the point.
        if "_" not in written and (self.plain or "." not in written):
            commas = self.mark == "," and not typed
            pointed = [cell.replace(",", ".") for cell in cells] if commas else cells
            with suppress(OverflowError, TypeError, ValueError):
                values = np.array(pointed, np.float64)
                if values.ndim == 1 and not (np.abs(values) > LARGEST).any():
                    return values
        return np.array([self._one(chunk, name, i, cell) for i, cell in enumerate(cells)])

    def _one(self, chunk: Chunk, name: str, index: int, cell: object) -> float:
        written = text(cell)
        if written.lower() in MISSING_NUMBER:
            return math.nan
        marks = self.mark or ("." if self.plain and "," not in written else ".,")
        if not isinstance(cell, str):
            marks = "."  # as Python writes it
        readings = {_value(written, mark) for mark in marks if _FORMS[mark].fullmatch(written)}
        if len(readings) > 1 or (self._asks and isinstance(cell, str) and _has_comma(written)):
            raise chunk.error(
                index,
                name,
                "the mark in this number could be a decimal mark or part thousands. "
                'Say which with Data(decimal=",") or Data(decimal=".").',
            )
        if not readings or abs(value := readings.pop()) > LARGEST:
            mark = f" with the decimal mark {self.mark!r}" if self.mark else ""
            error = chunk.error(
                index,
                name,
                f"this is not a plain, finite number{mark}, below {LARGEST:g}. Correct it, or "
                "list the column in Data(categorical=[...]) or Data(ignore=[...]).",
            )
            raise NotANumberError(*error.args)
        return value


def _has_comma(written: str) -> bool:
    return "," in written and any(form.fullmatch(written) for form in _FORMS.values())


def _value(written: str, mark: str) -> float:
    return float(re.sub(rf"[^-+0-9eE{mark}]", "", written).replace(",", "."))


def _shown(chunk: Chunk, names: Iterable[str]) -> str | None:
    """The mark of most of those cells that can be read in only one way."""
    votes = dict.fromkeys(_FORMS, 0)
    for name in names:
        for cell in map(text, chunk.column(name)):
            marks = [mark for mark, form in _FORMS.items() if form.fullmatch(cell)]
            if len(marks) == 1:
                votes[marks[0]] += 1
                if votes[marks[0]] == 100:
                    return marks[0]
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None
