"""Between chunks and pandas, which is imported only for `prepare`."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.sources.names import TRUTH, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import Cells, is_missing, text
from endpoint_functions.data.tables.chunk import Chunk, chunk_rows, column_names
from endpoint_functions.data.tables.numbers import Numbers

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
    typed = list(zip(names, frame.dtypes, strict=True))
    flags = {name for name, dtype in typed if dtype.kind == "b"}
    categorical = {name for name, dtype in typed if dtype.name == "category"}
    step = chunk_rows(len(names))
    for start in range(0, len(frame), step):
        part = frame.iloc[start : start + step]
        columns = dict(zip(names, (_cells(series) for _, series in part.items()), strict=True))
        rows = range(start + 1, start + 1 + len(part))
        yield Chunk(file, rows, columns, None, headings, categorical, flags)


def _cells(series: Any) -> Cells:
    import pyarrow

    from endpoint_functions.data.tables.arrow import cells_of, float_cells

    if series.dtype == np.float64:
        return float_cells(series.to_numpy())
    if series.dtype.kind == "b":
        series = series.astype("Int8")
    # Arrow would make one type of mixed objects, such as floats of long identifiers.
    kind = pyarrow.string() if series.dtype == object else None
    with suppress(pyarrow.ArrowException, TypeError, UnicodeError):
        return cells_of(pyarrow.array(series, kind, from_pandas=True))
    cells = series.astype(object).where(series.notna(), None).tolist()
    return Cells([cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells])


def as_frame(read: Callable[[], Iterator[Chunk]], request: Request) -> Any:
    """A whole table under its own headings. A column is numbers if all its cells are.

    Others stay as they are written, so that `prepare` can mend a "<0.1".
    """
    pandas = require("pandas", "tables")
    codes = {*map(normalize_name, request.listed("categorical")), *request.grouping}
    parts: dict[str, list[NDArray[Any]]] = {}
    numbers, late = Numbers((), request), {}  # by column, how many chunks it was numbers for
    for position, chunk in enumerate(read()):
        if position == 0:
            headings, parts = chunk.headings, {name: [] for name in chunk.columns}
        numbers.names = [name for name in parts if name not in late]
        for name, own in parts.items():
            if name not in late and _stays_text(chunk, name, numbers, name in codes):
                late[name] = position
            own.append(_as_written(chunk, name) if name in late else numbers.read(chunk, name))
    for position, chunk in enumerate(islice(read(), max(late.values(), default=0))):
        for name in (name for name in late if position < late[name]):
            parts[name][position] = _as_written(chunk, name)
    columns = {}
    for name in list(parts):
        values = np.concatenate(parts.pop(name))
        is_text = name in late
        columns[headings[name]] = (
            pandas.Series(values).infer_objects() if is_text else _narrowed(values)
        )
    return pandas.DataFrame(columns)


def _as_written(chunk: Chunk, name: str) -> NDArray[Any]:
    return chunk.columns[name].apply(_value, object)


def _value(cell: object) -> object:
    if is_missing(cell):
        return np.nan
    return cell.strip() if isinstance(cell, str) else cell


def _stays_text(chunk: Chunk, name: str, numbers: Numbers, are_codes: bool) -> bool:
    """Words, with True and False, and identifiers or codes that would not stay apart as numbers."""
    wrong = np.flatnonzero(np.isinf(numbers.values(chunk, name)))
    if len(wrong) and not numbers.is_ambiguous(chunk, name, wrong[0]):
        return True
    cells, values = chunk.columns[name], numbers.read(chunk, name)
    if any(text(cell).isdigit() for cell in cells.take(np.flatnonzero(values >= _EXACT))):
        return True
    flags = cells.take(np.flatnonzero((values == 0) | (values == 1))).distinct[1]
    if any(isinstance(cell, str) and text(cell).lower() in TRUTH for cell in flags):
        return True
    return are_codes and any(_PADDED.fullmatch(text(cell)) for cell in cells.distinct[1])


def _narrowed(values: NDArray[np.float64]) -> NDArray[Any]:
    whole = (values == np.floor(values)).all() and (np.abs(values) < _EXACT).all()
    return values.astype(np.int64) if whole else values
