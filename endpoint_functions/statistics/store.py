"""A site's columns, taken in by the block and given out one at a time."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.spill import no_room

IN_MEMORY_BYTES = 16 * 2**20
MOST_TEXTS = 1000
"""A column with more different texts has no categories, unless the user declared them."""

Cells = NDArray[Any] | Sequence[str]
"""Numbers with NaN for what is missing, or texts with ""."""


@dataclass(frozen=True)
class Column:
    """The values that are not missing. A text is its position in `names`."""

    values: NDArray[np.float64]
    missing: int = 0
    names: Sequence[str] | None = None
    """None for numbers, and empty where there were too many texts to remember."""
    declared: bool = False
    owners: Rows | None = None
    """Whose each value is, where one person may have several."""
    holders: int | None = None
    """How many people there are, where each may have any number of values, as with tags."""

    def sorted(self) -> "Column":
        if self.owners is None:
            return replace(self, values=np.sort(self.values))
        order = np.argsort(self.values)
        return replace(self, values=self.values[order], owners=self.owners[order])

    def people(self, start: int, stop: int) -> int:
        return stop - start if self.owners is None else len(np.unique(self.owners[start:stop]))

    def starts(self) -> NDArray[np.intp]:
        """Where each different value begins, once sorted."""
        return np.flatnonzero(np.diff(self.values, prepend=-np.inf))

    def runs(self) -> dict[float, range]:
        """The positions of each different value, once sorted."""
        marks = pairwise([*self.starts().tolist(), len(self.values)])
        return {float(self.values[start]): range(start, stop) for start, stop in marks}


@dataclass
class _Stored:
    pieces: list[tuple[int, range | Rows]] = field(default_factory=list)
    """Each one's place in the file, and its samples."""
    is_text: bool | None = None
    codes: dict[str, int] | None = field(default_factory=dict)
    declared: bool = True
    several: bool = False
    """Whether a sample has any number of values, as with tags."""


class ColumnStore:
    """`sources` fills it, and each column is then read on its own.

    It owns a scratch file with no name, so memory holds one column at most and no copy of the
    samples outlives it. A column that some blocks lack is missing there.
    """

    def __init__(self) -> None:
        self.samples = 0
        self.labels: set[str] = set()
        self._columns: dict[str, _Stored] = {}
        self._owners: list[tuple[range, Rows]] = []
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115

    def add(
        self,
        size: int,
        block: Mapping[str, Cells],
        declared: Collection[str] = (),
        owners: Rows | None = None,
    ) -> None:
        """`size` more samples. `declared` are the columns whose texts the user named as classes."""
        samples = range(self.samples, self.samples + size)
        self.samples += size
        if owners is not None:
            self._owners.append((samples, owners))
        for name, cells in block.items():
            self._append(name, cells, samples, name in declared)

    def add_lists(self, name: str, texts: Sequence[str], lengths: Rows, declared: bool) -> None:
        """Several texts for each of the latest samples."""
        samples = np.repeat(np.arange(self.samples - len(lengths), self.samples), lengths)
        self._append(name, texts, samples, declared)
        self._columns[name].several = True

    def columns(self) -> Iterator[tuple[str, Column]]:
        owners = np.arange(self.samples)
        for samples, own in self._owners:
            owners[samples.start : samples.stop] = own
        for name, stored in self._columns.items():
            values = np.concatenate([np.empty(0), *(self._read(*piece) for piece in stored.pieces)])
            known = ~np.isnan(values)
            whose = None
            if stored.pieces and (self._owners or stored.several):
                whose = owners[np.concatenate([rows for _, rows in stored.pieces])][known]
            missing = 0 if stored.several else self.samples - int(known.sum())
            names = list(stored.codes or ()) if stored.is_text else None
            holders = len(np.unique(owners)) if stored.several else None
            yield name, Column(values[known], missing, names, stored.declared, whose, holders)

    def close(self) -> None:
        self._file.close()

    def _append(self, name: str, cells: Cells, samples: range | Rows, declared: bool) -> None:
        stored = self._columns.setdefault(name, _Stored())
        stored.declared &= declared
        if isinstance(cells, np.ndarray):
            values = np.where(np.abs(cells) <= 1e150, cells, np.nan).astype(np.float64)
        else:
            values = _coded(stored, cells)
        if np.isnan(values).all():
            return
        is_text = not isinstance(cells, np.ndarray)
        if stored.is_text not in (None, is_text):
            raise FedspanError(
                f"the column {name!r} holds numbers in one of its files and text in another. "
                "Make them alike, or list it in Data(categorical=[...])."
            )
        stored.is_text = is_text
        stored.pieces.append((self._file.tell(), samples))
        try:
            self._file.write(values.tobytes())
        except OSError as error:
            raise no_room(error.strerror) from error

    def _read(self, start: int, samples: range | Rows) -> NDArray[np.float64]:
        self._file.seek(start)
        return np.frombuffer(self._file.read(8 * len(samples)))


def _coded(stored: _Stored, texts: Sequence[str]) -> NDArray[np.float64]:
    codes = stored.codes
    if codes is None:
        return np.array([0 if text else np.nan for text in texts], np.float64)
    found = [codes.setdefault(text, len(codes)) if text else np.nan for text in texts]
    if len(codes) > MOST_TEXTS and not stored.declared:
        stored.codes = None
    return np.array(found, np.float64)
