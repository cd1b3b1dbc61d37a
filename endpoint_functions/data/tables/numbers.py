"""Which of a table's columns hold numbers, and with which decimal mark: never by a guess."""

from collections.abc import Collection, Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.files import suffix
from endpoint_functions.data.sources.formats import SPREADSHEETS
from endpoint_functions.data.sources.names import TRUTH, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import (
    LARGEST,
    Cells,
    holds_numbers,
    lacks_number,
    number,
    text,
)
from endpoint_functions.data.tables.chunk import Chunk

Kind = Literal["numbers", "text", "blank"]


def kind_of(cells: Cells, request: Request) -> Kind:
    """By the first cells that are filled."""
    head = cells if len(cells) < 4096 else cells.take(np.arange(256))  # a wrong mark parses slowly
    for mark in ".,":
        first = head.parsed(mark)[:256]
        if 2 * np.isfinite(first).sum() >= len(first):
            return "numbers"
    filled = (cell for cell in cells.distinct[1] if not lacks_number(cell))
    if not (words := {text(cell).lower() for cell in islice(filled, 256)}):
        return "blank"
    if request.rules > 1 and words <= {*TRUTH, *TRUTH.values()}:
        return "numbers"
    return "numbers" if holds_numbers(cells) else "text"


def column_kinds(
    table: Iterable[Chunk], first: Chunk, names: Collection[str], request: Request
) -> dict[str, Kind]:
    """A column that begins blank takes a second pass, as far as its first cells."""
    listed = {*first.listed("categorical", request), *first.categorical}
    kinds: dict[str, Kind] = {name: "text" if name in listed else "blank" for name in names}
    for chunk in chain([first], islice(table, 1, None)):
        for name in [name for name in names if kinds[name] == "blank"]:
            kinds[name] = kind_of(chunk.columns[name], request)
        if "blank" not in kinds.values():
            break
    return kinds


class Numbers:
    """Reads a table's columns as numbers, chunk by chunk.

    A column has the decimal mark that its own cells show. Where they could have either, as 1.234
    can, it has the one that the file's other columns among `names` agree on.
    """

    def __init__(self, names: Collection[str], request: Request) -> None:
        self.names, self._request = names, request
        self._given = request.option("decimal")
        if self._given not in (None, ".", ","):
            raise FedspanError(f'decimal is "." or ",", not {self._given!r}.')
        self._file: Path | None = None
        self._chunk: Chunk | None = None
        self._marks: dict[str, str] = {}
        self._shown: set[str] = set()
        self._open: dict[str, set[str]] = {}
        self._values: dict[str, NDArray[np.float64]] = {}

    def read(self, chunk: Chunk, name: str) -> NDArray[np.float64]:
        """The column, with NaN for what is missing."""
        values = self.values(chunk, name)
        if not (wrong := np.isinf(values)).any():
            return values
        if self.is_ambiguous(chunk, name, index := int(wrong.argmax())):
            raise chunk.error(
                index,
                name,
                "the mark in this number could be a decimal mark or part thousands. "
                'Say which with Data(decimal=",") or Data(decimal=".").',
            )
        mark = self._given or self._marks.get(normalize_name(name))
        shown = f" with the decimal mark {mark!r}" if mark else ""
        raise chunk.error(
            index,
            name,
            f"this is not a plain, finite number{shown}, below {LARGEST:g}. Correct it, mend it "
            "with Data(prepare=...), or list the column in Data(categorical=[...]) or "
            "Data(ignore=[...]).",
        )

    def values(self, chunk: Chunk, name: str) -> NDArray[np.float64]:
        """As `read`, with infinity for a cell that it would refuse."""
        if chunk is not self._chunk:
            self._begin(chunk)
        if name not in self._values:
            cells = chunk.column(name)
            mark = self._given or self._own_mark(chunk, name) or self._borrowed_mark(chunk, name)
            values = cells.numbers(mark or ".")
            if mark is None and self._open[name]:
                values = np.where(np.abs(values - cells.numbers(",")) > 0, np.inf, values)
            self._values[name] = values
        return self._values[name]

    def is_ambiguous(self, chunk: Chunk, name: str, index: int) -> bool:
        return bool(np.isfinite([number(chunk.column(name)[index], m) for m in ".,"]).all())

    def _begin(self, chunk: Chunk) -> None:
        if chunk.file != self._file:
            self._file, self._marks, self._shown = chunk.file, {}, set()
        self._chunk, self._open, self._values = chunk, {}, {}
        if not self._given:
            self._shown.update(filter(None, (self._own_mark(chunk, name) for name in self.names)))

    def _own_mark(self, chunk: Chunk, name: str) -> str | None:
        if name not in self._marks and name not in self._open:
            mark, self._open[name] = chunk.column(name).decimal_mark()
            if mark:
                self._marks[name] = mark
        return self._marks.get(name)

    def _borrowed_mark(self, chunk: Chunk, name: str) -> str | None:
        """It binds the column, so that a later cell which shows the other mark is refused."""
        if not self._open[name]:
            return None
        likely = self._request.remembered.get("decimal"), self._usual(chunk, name)
        if len(marks := self._shown or set(filter(None, likely))) == 1:
            [self._marks[name]] = marks
        return self._marks.get(name)

    def _usual(self, chunk: Chunk, name: str) -> str | None:
        """Programs write a point, and so do people whose commas part the cells."""
        if self._request.rules == 1:
            has_point = chunk.delimiter != ";"
        else:
            has_point = chunk.delimiter in (",", None) and suffix(chunk.file) not in SPREADSHEETS
        return "." if has_point and "," not in self._open[name] else None
