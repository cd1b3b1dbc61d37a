"""Columns that Arrow holds. It finds their different cells, and parses their plain numbers.

Import this where a table is read, so that a site without tables does not load Arrow.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from endpoint_functions.data.samples import Rows
from endpoint_functions.data.tables.cells import Cells, Shortcuts
from endpoint_functions.data.tables.chunk import CELLS_AT_ONCE

_MANY = 100  # different cells, below which a shortcut costs more than it saves
_TO_FLOATS = pc.CastOptions.unsafe(pa.float64())  # it may round a long integer
_SWAPPED_MARKS = bytes.maketrans(b".,", b",.")
_PLAIN_NUMBER = r"^-?([0-9]+\.?|\.[0-9])[0-9]*([eE][-+]?[0-9]{1,2})?$"


def cells_of(array: Any) -> Cells:
    if isinstance(array, pa.ChunkedArray):
        array = _in_one(array)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_large_string(array.type):
        array = array.cast(pa.string())
    if pa.types.is_string(array.type):
        return _Texts(array)
    if pa.types.is_integer(array.type) or array.type in (pa.float32(), pa.float64()):
        return _Typed(array)
    return Cells(array.to_pylist())


def _in_one(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def text_columns(table: Any) -> list[Cells]:
    """Each call to Arrow costs as much as many cells do, so short columns are parsed together."""
    arrays, rows = [_in_one(column) for column in table.columns], len(table)
    if not rows or (step := CELLS_AT_ONCE // rows) < 2:
        return list(map(_Texts, arrays))
    columns: list[Cells] = []
    for start in range(0, len(arrays), step):
        whole = _Texts(pa.concat_arrays(own := arrays[start : start + step]))
        columns += (_Texts(one, whole, place * rows) for place, one in enumerate(own))
    return columns


def float_cells(values: NDArray[np.float64]) -> Cells:
    """NaN is a missing cell. They stay as they are, so they need no parsing."""
    values = np.ascontiguousarray(values)
    buffers = np.packbits(values == values, bitorder="little"), values
    cells = _Typed(pa.Array.from_buffers(pa.float64(), len(values), [*map(pa.py_buffer, buffers)]))
    cells._parsed = dict.fromkeys(".,", values)
    return cells


def take(array: Any, rows: Rows) -> Any:
    """These rows of an array or a table. `pa.array` would import pandas."""
    return array.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)]))


class _Typed(Cells):
    _cells: Any

    def __getitem__(self, index: Any) -> Any:
        found = self._cells[index]
        return found.to_pylist() if isinstance(index, slice) else found.as_py()

    def __iter__(self) -> Iterator[Any]:
        start = 0
        while start < len(self):  # in growing steps, as most callers want only the first few
            yield from self[start : 4 * start + 4]
            start = 4 * start + 4

    @cached_property
    def distinct(self) -> tuple[Rows, list[Any]]:
        codes, different = self._encoded
        return codes, different.to_pylist()

    @cached_property
    def _encoded(self) -> tuple[Rows, Any]:
        encoded = self._cells.dictionary_encode("encode")
        return _values(encoded.indices, np.int32).astype(np.int64), encoded.dictionary

    def take(self, rows: Rows) -> Cells:
        return self if len(rows) == len(self) else type(self)(take(self._cells, rows))

    def may_be_padded(self) -> bool:
        return False

    def _marked(self) -> Iterator[str]:
        return iter(())

    def _parse(self, mark: str) -> NDArray[np.float64]:
        values = _floats(self._cells)
        return np.where(_bits(self._cells, 0), values, np.nan) if self._cells.null_count else values


class _Texts(_Typed):
    """With `whole`, they are also those of its cells that begin at `start`."""

    def __init__(self, cells: Any, whole: Cells | None = None, start: int = 0) -> None:
        super().__init__(cells)
        self._whole, self._start = whole, start

    def apply(
        self, rule: Callable[[Any], Any], dtype: type, shortcuts: Shortcuts | None = None
    ) -> NDArray[Any]:
        codes, different = self._encoded
        if not shortcuts or len(different) < _MANY:
            return super().apply(rule, dtype)
        found: NDArray[Any] = np.empty(len(different), dtype)
        cells, is_left = _Typed(different), np.ones(len(different), bool)
        for pattern, shortcut in shortcuts.items():
            matched = np.flatnonzero(_matching(different, pattern))
            found[matched], is_left[matched] = shortcut(cells.take(matched)), False
        found[is_left] = np.fromiter(map(rule, cells.take(np.flatnonzero(is_left))), dtype)
        return found[codes]

    def may_be_padded(self) -> bool:
        data, starts = np.frombuffer(self._bytes + b"  ", np.uint8), self._offsets[:-1]
        zeros = starts[self._offsets[1:] > starts + 1] - starts[:1]
        return bool((data[zeros[data[zeros] == ord("0")] + 1] >= ord("0")).any())

    def blank(self, rows: Rows) -> Rows:
        offsets = self._offsets
        last = np.frombuffer(self._bytes or b" ", np.uint8)[offsets[rows + 1] - offsets[0] - 1]
        is_visible = (offsets[rows + 1] > offsets[rows]) & (last > ord(" ")) & (last < 128)
        return rows[:0] if is_visible.all() else super().blank(rows[~is_visible])

    def _marked(self) -> Iterator[str]:
        data = self._bytes
        cells = self if b"." in data or b"," in data else ()
        return (cell for cell in cells if cell and ("." in cell or "," in cell))

    def _parse(self, mark: str) -> NDArray[np.float64]:
        if self._whole is not None:
            return self._whole.parsed(mark)[self._start : self._start + len(self)]
        offsets = self._offsets - self._offsets[0]
        data = self._bytes if mark == "." else self._bytes.translate(_SWAPPED_MARKS)
        filled = offsets[1:] > offsets[:-1]
        if self._cells.null_count:
            filled &= _bits(self._cells, 0)

        def only(chosen: NDArray[np.bool_]) -> Any:
            buffers = np.packbits(chosen, bitorder="little"), offsets, data
            return pa.Array.from_buffers(pa.string(), len(self), list(map(pa.py_buffer, buffers)))

        def cast(chosen: NDArray[np.bool_]) -> NDArray[np.float64]:
            values = _floats(only(chosen))
            if chosen.all():
                return values
            values = values.copy()
            others = np.flatnonzero(~chosen)
            values[others] = np.where(filled[others], np.inf, np.nan)
            return values

        # Words such as NA do not end in a digit, so a column with gaps is still parsed whole.
        last = np.frombuffer(data or b" ", np.uint8).take(offsets[1:] - 1)
        chosen = filled & (last - np.uint8(ord("0")) < 10)
        with suppress(ValueError):
            if chosen[row := chosen.argmax()]:  # to fail on a whole column of names is slow
                float(data[offsets[row] : offsets[row + 1]])
            return cast(chosen)
        return cast(chosen & _matching(only(chosen), _PLAIN_NUMBER))

    @cached_property
    def _offsets(self) -> NDArray[np.int32]:
        array = self._cells
        return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)

    @cached_property
    def _bytes(self) -> bytes:
        return bytes(memoryview(self._cells.buffers()[2])[self._offsets[0] : self._offsets[-1]])


def _matching(array: Any, pattern: str) -> NDArray[np.bool_]:
    found = pc.match_substring_regex(array, pattern)
    return _bits(found, 1) & _bits(found, 0) if found.null_count else _bits(found, 1)


def _floats(array: Any) -> NDArray[np.float64]:
    return _values(pc.call_function("cast", [array], _TO_FLOATS), np.float64)


def _values(array: Any, dtype: type) -> NDArray[Any]:
    """What lies in a null's place is arbitrary."""
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def _bits(array: Any, buffer: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)
    bits = np.unpackbits(packed, count=array.offset + len(array), bitorder="little")
    return bits[array.offset :].view(bool)
