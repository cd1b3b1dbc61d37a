"""Between chunks and pandas, which is imported only for `prepare`."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import NotANumberError, Numbers, is_missing, text
from endpoint_functions.data.tables.chunk import Chunk, chunk_rows, column_names

_PADDED = re.compile(r"0[0-9]+")
_EXACT = 2**53  # above this, floats confuse neighbouring identifiers


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def with_frames(request: Request, train: Any, test: Any = None) -> Request:
    """The same request, with DataFrames in place of a source's files."""
    frames = {Path("the DataFrame"): train}
    if test is not None:
        frames[Path("the test DataFrame")] = test
    if not all(map(is_frame, frames.values())):
        raise FedspanError("of (train, test), only one is a DataFrame. Return two of a kind.")
    return replace(request, frames=frames)


def frame_chunks(frame: Any, file: Path) -> Iterator[Chunk]:
    """A named index is a column. True and False are 1 and 0, and what is missing is None."""
    if indices := [name for name in frame.index.names if name not in (None, *frame.columns)]:
        frame = frame.reset_index(indices)
    written = list(map(str, frame.columns))
    names = column_names(file, written)
    headings = dict(zip(names, written, strict=True))
    typed = zip(names, frame.dtypes, strict=True)
    categorical = {name for name, dtype in typed if dtype.name == "category"}
    step = chunk_rows(len(names))
    for start in range(0, len(frame), step):
        part = frame.iloc[start : start + step]
        columns: dict[str, Sequence[Any]] = {
            name: _cells(series) for name, (_, series) in zip(names, part.items(), strict=True)
        }
        rows = range(start + 1, start + 1 + len(part))
        yield Chunk(file, rows, columns, None, headings, categorical)


def _cells(series: Any) -> list[Any]:
    if series.dtype.kind == "b":
        series = series.astype("Int8")
    cells = series.astype(object).where(series.notna(), None).tolist()
    if series.dtype != object:
        return list(cells)
    return [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]


def as_frame(read: Callable[[], Iterator[Chunk]], request: Request) -> Any:
    """A whole table under its own headings. A column is numbers if all its cells are.

    Others stay as they are written, so that `prepare` can mend a "<0.1".
    """
    pandas = require("pandas", "tables")
    first = next(read())
    columns: dict[str, Any] = _numeric_columns(read(), request)
    others: dict[str, list[Any]] = {name: [] for name in first.columns if name not in columns}
    for chunk in read() if others else ():
        for name, cells in others.items():
            cells.extend(map(_value, chunk.columns[name]))
    columns |= {name: pandas.Series(cells) for name, cells in others.items()}
    return pandas.DataFrame({first.headings[name]: columns[name] for name in first.columns})


def _value(cell: object) -> object:
    if is_missing(cell):
        return np.nan
    return cell.strip() if isinstance(cell, str) else cell


def _numeric_columns(chunks: Iterator[Chunk], request: Request) -> dict[str, NDArray[Any]]:
    codes = {*map(normalize_name, request.listed("categorical")), *request.grouping}
    parts: dict[str, list[NDArray[np.float64]]] = {}
    numbers = None
    for chunk in chunks:
        if numbers is None:
            parts = {name: [] for name in chunk.columns}
        if numbers is None or chunk.file != numbers.file:
            numbers = Numbers(chunk, parts, request.option("decimal"))
        for name in list(parts):
            try:
                parts[name].append(numbers.read(chunk, name))
            except NotANumberError:
                del parts[name]
            else:
                if _loses_digits(chunk.columns[name], parts[name][-1], name in codes):
                    del parts[name]
    return {name: _narrowed(np.concatenate(parts.pop(name))) for name in list(parts)}


def _loses_digits(cells: Sequence[Any], values: NDArray[np.float64], are_codes: bool) -> bool:
    """Whether these are identifiers or codes, which would not stay apart as numbers."""
    if any(text(cells[index]).isdigit() for index in np.flatnonzero(values >= _EXACT).tolist()):
        return True
    return are_codes and any(_PADDED.fullmatch(text(cell)) for cell in cells)


def _narrowed(values: NDArray[np.float64]) -> NDArray[Any]:
    whole = (values == np.floor(values)).all() and (np.abs(values) < _EXACT).all()
    return values.astype(np.int64) if whole else values
