"""A table's input columns, gathered chunk by chunk."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.names import TRUTH, Categorical, normalize_name, plain_form
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.sources.spill import Spill
from endpoint_functions.data.tables.cells import is_missing, spelling
from endpoint_functions.data.tables.chunks import Chunk
from endpoint_functions.data.tables.columns import UNKNOWN, Categories, Columns, listing
from endpoint_functions.data.tables.encoders import TableEncoder
from endpoint_functions.data.tables.numbers import Kind, Numbers, kind_of

MOST_CATEGORIES = 1000
_MOST_SPELLINGS = 10 * MOST_CATEGORIES  # remembered of a column; the rest count as unknown
_CHECKED_FOR_CODES = 2048
_LEAVE_OUT = "Leave it out with Data(ignore=[...])."


class InputsBuilder:
    """Give it every chunk with `add`, then take its `field`.

    With the `model` that is to predict for them, gaps are allowed and only its categories are kept.
    """

    def __init__(
        self,
        kinds: Mapping[str, Kind],
        request: Request,
        numeric_labels: Collection[str] = (),  # they too show the decimal mark
        model: TableEncoder | None = None,
    ) -> None:
        self._kinds, self._request, self._model = kinds, request, model
        listed = set(map(normalize_name, request.names("categorical")))
        self._categories = {
            name: Categories(declared=name in listed, blank=kind == "blank")
            for name, kind in kinds.items()
            if kind != "numbers"
        }
        numeric = [name for name in kinds if kinds[name] == "numbers"]
        self.numbers = Numbers([*numeric, *numeric_labels], request)
        missing = request.option("missing")
        if missing not in (None, "mean"):
            raise FedspanError(f'missing can only be "mean", not {missing!r}.')
        self._fills = missing is not None or model is not None
        self._file: Path | None = None
        self._empty = set(kinds)
        self._spill = Spill(np.float64)

    def add(self, chunk: Chunk) -> None:
        if chunk.file != self._file and self._model is None:
            self._file = chunk.file
            self._warn_of_padded_codes(chunk)
        columns = [
            self._values(chunk, name) if kind == "numbers" else self._codes(chunk, name)
            for name, kind in self._kinds.items()
        ]
        self._spill.append(np.array(columns, np.float64).T)

    def field(self, path: Path) -> Columns:
        for name, categories in self._categories.items():
            has_twins = not categories.declared and categories.has_near_twins
            if has_twins and self._model is None and categories.shared():
                self._warn_of_merging(name)
        if self._model is not None:
            self._warn_of_lost_inputs()
        matrix, names = self._spill.finish(), list(self._kinds)
        return Columns(matrix, names, self._categories, self._request, path, self._fills)

    def _values(self, chunk: Chunk, name: str) -> NDArray[np.float64]:
        values = self.numbers.read(chunk, name)
        if name in self._empty and not np.isnan(values).all():
            self._empty.remove(name)
        if not self._fills:
            cause = 'the number is missing. Fill it in, or use Data(missing="mean").'
            chunk.refuse(np.isnan(values), name, cause)
        return values

    def _codes(self, chunk: Chunk, name: str) -> Rows:
        categories, cells = self._categories[name], chunk.columns[name]
        if chunk.delimiter is None:
            nested = cells.apply(lambda cell: isinstance(cell, list | dict | bytes), bool)
            chunk.refuse(nested, name, f"a cell must hold one number or text. {_LEAVE_OUT}")
        found = cells.named(spelling)
        if not all(map(is_missing, found.names)):
            self._empty.discard(name)
        codes = [
            categories.add(self._kept(name, written), count)
            for written, count in zip(found.names, np.bincount(found.codes).tolist(), strict=True)
        ]
        if categories.declared and len(categories.counts) > MOST_CATEGORIES:
            raise FedspanError(
                f"{chunk.where}, column {name!r}: there are over {MOST_CATEGORIES:,} different "
                f"texts, the limit for categories. {_LEAVE_OUT}"
            )
        return np.array(codes)[found.codes]

    def _kept(self, name: str, written: str) -> str:
        if self._model is not None:
            return UNKNOWN if self._model.place(name, written) < 0 else written
        seen = self._categories[name].counts
        return written if written in seen or len(seen) < _MOST_SPELLINGS else UNKNOWN

    def _warn_of_lost_inputs(self) -> None:
        if self._empty:
            self._request.warn(
                f"every cell of {listing(sorted(self._empty))} is missing, so the predictions are "
                "made without that input"
            )
        unknown = {name for name, found in self._categories.items() if UNKNOWN in found.counts}
        if unknown := unknown - self._empty:
            self._request.warn(
                f"some values of {listing(sorted(unknown))} are none of the categories that the "
                "model was trained on, and it predicts without them. Check their spelling"
            )

    def _warn_of_padded_codes(self, chunk: Chunk) -> None:
        for name, kind in self._kinds.items():
            if kind != "numbers" or not chunk.columns[name].may_be_padded():
                continue
            values = self.numbers.values(chunk, name)[:_CHECKED_FOR_CODES]
            rows = np.flatnonzero(values == np.floor(values))
            cells = chunk.columns[name].take(rows).distinct[1] if len(rows) else ()
            whole = {cell for cell in cells if isinstance(cell, str) and cell.isdigit()}
            if len({cell.lstrip("0") for cell in whole}) < len(whole):
                self._warn_of_merging(name)

    def _warn_of_merging(self, name: str) -> None:
        self._request.warn(
            f"the column {name!r} has values that differ only in letter case or leading zeros, "
            f"and they count as one. To keep them apart, give Data(categorical=[{name!r}])"
        )


def blocks(
    chunks: Iterator[Chunk], request: Request, identifiers: Collection[str]
) -> Iterator[tuple[int, dict[str, NDArray[np.float64] | Categorical]]]:
    """Each chunk's size and columns, to be described. Any cell may be missing: NaN, or the name "".

    Identifiers are text, and other columns are read as for training.
    """
    first = next(chunks)
    ignored = set(first.listed("ignore", request)).difference(identifiers)
    listed = {*identifiers, *first.listed("categorical", request), *first.categorical}
    kinds: dict[str, Kind] = {
        name: "text" if name in listed else "blank" for name in first.columns if name not in ignored
    }
    numbers = Numbers((), request)
    for chunk in chain([first], chunks):
        for name in [name for name in kinds if kinds[name] == "blank"]:
            kinds[name] = kind_of(chunk.columns[name], request)
        numbers.names = [name for name in kinds if kinds[name] == "numbers"]
        yield (
            len(chunk.rows),
            {
                name: chunk.columns[name].named(partial(_described, name in chunk.flags))
                if kind == "text"
                else as_typed(numbers.read(chunk, name))
                for name, kind in kinds.items()
            },
        )


def _described(is_flag: bool, cell: object) -> str:
    """A category as every format would give it."""
    if is_missing(cell):
        return ""
    name = str(bool(cell)) if is_flag else plain_form(spelling(cell))
    return name.capitalize() if name.lower() in TRUTH else name


def as_typed(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """A float32 that stands for a short decimal, such as 0.1, becomes that decimal."""
    with np.errstate(all="ignore"):
        rows = np.flatnonzero((values.astype(np.float32) == values) & (values != np.floor(values)))
        narrow = values[rows]
        scale = 10.0 ** (5 - np.floor(np.log10(np.abs(narrow))))
        short = np.round(narrow * scale) / scale
    if len(rows):
        values = values.copy()
        values[rows] = np.where(short.astype(np.float32) == narrow, short, narrow)
    return values
