"""A table's input columns, gathered chunk by chunk."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.names import as_written, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.sources.spill import Spill
from endpoint_functions.data.tables.cells import Numbers, text
from endpoint_functions.data.tables.chunks import Chunk
from endpoint_functions.data.tables.columns import UNKNOWN, Categories, Columns
from endpoint_functions.data.tables.encoders import TableEncoder
from endpoint_functions.data.tables.kinds import Kind

MOST_CATEGORIES = 1000
_MOST_SPELLINGS = 10 * MOST_CATEGORIES  # remembered of a column; the rest count as unknown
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
        self._numeric = [*(name for name in kinds if kinds[name] == "numbers"), *numeric_labels]
        missing = request.option("missing")
        if missing not in (None, "mean"):
            raise FedspanError(f'missing can only be "mean", not {missing!r}.')
        self._fills = missing is not None or model is not None
        self._numbers: Numbers | None = None
        self._spill = Spill(np.float64)

    def add(self, chunk: Chunk) -> Numbers:
        """Returns the reader of this chunk's numbers."""
        if self._numbers is None or chunk.file != self._numbers.file:
            self._numbers = Numbers(chunk, self._numeric, self._request.option("decimal"))
            self._warn_of_padded_codes(chunk)
        columns = [
            self._values(chunk, name, self._numbers)
            if kind == "numbers"
            else self._codes(chunk, name)
            for name, kind in self._kinds.items()
        ]
        self._spill.append(np.stack(columns, axis=1))
        return self._numbers

    def field(self, path: Path) -> Columns:
        for name, categories in self._categories.items():
            if not categories.declared and categories.has_near_twins and categories.shared():
                self._warn_of_merging(name)
        matrix, names = self._spill.finish(), list(self._kinds)
        return Columns(matrix, names, self._categories, self._request, path, self._fills)

    def _values(self, chunk: Chunk, name: str, numbers: Numbers) -> NDArray[np.float64]:
        values = numbers.read(chunk, name)
        if not self._fills and np.isnan(values).any():
            cause = 'the number is missing. Fill it in, or use Data(missing="mean").'
            raise chunk.error(int(np.isnan(values).argmax()), name, cause)
        return values

    def _codes(self, chunk: Chunk, name: str) -> NDArray[np.float64]:
        categories, cells = self._categories[name], chunk.columns[name]
        for index, cell in enumerate(cells if chunk.delimiter is None else ()):
            if isinstance(cell, list | dict | bytes):
                raise chunk.error(index, name, f"a cell must hold one number or text. {_LEAVE_OUT}")
        written = list(map(text, cells))
        codes = {
            cell: categories.add(self._kept(name, as_written(cell)), count)
            for cell, count in Counter(written).items()
        }
        if categories.declared and len(categories.counts) > MOST_CATEGORIES:
            raise FedspanError(
                f"{chunk.where}, column {name!r}: there are over {MOST_CATEGORIES:,} different "
                f"texts, the limit for categories. {_LEAVE_OUT}"
            )
        return np.array([codes[cell] for cell in written], np.float64)

    def _kept(self, name: str, spelling: str) -> str:
        if self._model is not None:
            return UNKNOWN if self._model.place(name, spelling) < 0 else spelling
        seen = self._categories[name].counts
        return spelling if spelling in seen or len(seen) < _MOST_SPELLINGS else UNKNOWN

    def _warn_of_padded_codes(self, chunk: Chunk) -> None:
        for name, kind in self._kinds.items():
            cells = chunk.columns[name] if kind == "numbers" else ()
            whole = {cell for cell in cells if isinstance(cell, str) and cell.isdigit()}
            if len({cell.lstrip("0") for cell in whole}) < len(whole):
                self._warn_of_merging(name)

    def _warn_of_merging(self, name: str) -> None:
        self._request.warn(
            f"the column {name!r} has values that differ only in letter case or leading zeros, "
            f"and they count as one. To keep them apart, give Data(categorical=[{name!r}])"
        )
