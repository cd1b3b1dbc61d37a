"""The one accumulator of columns: taken in by the block, and tallied one at a time."""

import copy
import math
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.spill import no_room
from endpoint_functions.data.tables.encoders import category_key, category_name, has_near_twins

IN_MEMORY_BYTES = 16 * 2**20
MOST_TEXTS = 1000
"""A column with more different texts has no categories, unless the user declared them."""

Block = NDArray[Any] | Categorical | Sequence[str]
"""Some of a column's cells: numbers with NaN for what is missing, or texts with ""."""
Floats = NDArray[np.float64]


class Cell(NamedTuple):
    values: int
    people: int
    """At least this many have them."""


class Outliers(NamedTuple):
    people: int = 0
    weight: int = 0
    """How many usual people have as much of the variance as they."""


class Cells(NamedTuple):
    """Where a column's numbers lie: stretches in order, none empty, each with both its ends."""

    lows: Floats
    highs: Floats
    values: Rows
    people: Rows
    """Each counts in one cell only, so that cells can be joined without counting any twice."""
    step: float = 0.0
    """They cannot be cut more finely."""

    @staticmethod
    def on_grid(edges: Sequence[float], values: Rows, people: Rows) -> "Cells":
        """From the counts below the first edge, at it, between it and the next, and so on."""
        lows = np.r_[-np.inf, np.column_stack([edges, np.nextafter(edges, np.inf)]).ravel()]
        highs = np.r_[np.column_stack([np.nextafter(edges, -np.inf), edges]).ravel(), np.inf]
        kept, step = values > 0, 0.999 * (edges[1] - edges[0])
        return Cells(lows[kept], highs[kept], values[kept], people[kept], step)


@dataclass
class Tally:
    """All that the rule for small cells needs of a column, of one site or of a secure sum."""

    kind: Literal["numbers", "codes", "text"]
    known: Cell
    missing: int
    holders: int
    mean: float = 0.0
    variance: float = 0.0
    closest: float = 0.0
    """The least distance between two different values."""
    categories: dict[str, Cell] = field(default_factory=dict)
    """Those whose names may leave, if they are large enough."""
    unnamed: list[Cell] = field(default_factory=list)
    """The others."""
    with_gaps: int = 0
    """How many people the missing values are of."""
    least_named: int = 0
    """The size that a category is known to have once it is named."""
    cells: Cells | None = None
    outliers: Outliers = field(default_factory=Outliers)

    @property
    def usual_square(self) -> float:
        """A person's squared distances from the mean, on average."""
        return self.variance * self.known.values / max(self.known.people, 1)

    @property
    def std(self) -> float:
        """The sample's deviation, with n - 1."""
        return math.sqrt(self.variance * self.known.values / max(self.known.values - 1, 1))


@dataclass(frozen=True)
class Column:
    """The values that are not missing. A text is its position in `names`."""

    values: Floats
    missing: int = 0
    names: Sequence[str] | None = None
    """None for numbers, and empty where there were too many texts to remember."""
    declared: bool = False
    owners: Rows | None = None
    """Whose each value is, where one person may have several."""
    holders: int = 0
    """How many people there are, where each may have any number of values, as with tags."""
    with_gaps: int | None = None
    """How many people the missing values are of, if not one each."""

    @property
    def gaps(self) -> Cell:
        return Cell(self.missing, self.missing if self.with_gaps is None else self.with_gaps)

    def values_of(self, categories: Sequence[str]) -> list[float]:
        """Of all sites' categories, however it spells them. NaN for one that it lacks."""
        if self.names is None:
            return list(map(number_in, categories))
        return [math.nan if at < 0 else at for at in places_among(self.names, categories)]

    def cell(self, chosen: NDArray[np.bool_] | slice = slice(None)) -> Cell:
        count = len(self.values[chosen])
        return Cell(count, count if self.owners is None else len(np.unique(self.owners[chosen])))

    def count_by(self, places: Any, size: int) -> tuple[Rows, Rows]:
        """The values and the people in each cell, from the cell of each value."""
        firsts = slice(None) if self.owners is None else np.unique(self.owners, True)[1]
        return np.bincount(places, minlength=size), np.bincount(places[firsts], minlength=size)

    def cells(self) -> Cells:
        """One for each different value."""
        distinct, counts = np.unique(self.values, return_counts=True)
        if self.owners is None:
            return Cells(distinct, distinct, counts, counts)
        places = distinct.searchsorted(self.values)
        return Cells(distinct, distinct, *self.count_by(places, len(distinct)))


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
        self.is_table = True
        self.lacks_relabelling = False
        self._columns: dict[str, _Stored] = {}
        self._owners: list[tuple[range, Rows]] = []
        self._chosen: NDArray[np.bool_] | None = None
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115

    def add(
        self,
        size: int,
        block: Mapping[str, Block],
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

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def columns(self) -> Iterator[tuple[str, Column]]:
        return ((name, self.column(name)) for name in self._columns)

    def column(self, name: str) -> Column:
        stored = self._columns.get(name) or _Stored()
        values = np.concatenate([np.empty(0), *(self._read(*piece) for piece in stored.pieces)])
        values, names = _in_one_spelling(stored, values)
        known, whose, holders, with_gaps = ~np.isnan(values), None, 0, None
        if stored.pieces and (self._owners or stored.several or self._chosen is not None):
            samples = np.concatenate([_as_rows(rows) for _, rows in stored.pieces])
            known &= True if self._chosen is None else self._chosen[samples]
            if self._owners or stored.several:
                owners = self.owners()
                whose, holders = owners[samples][known], len(np.unique(owners)) * stored.several
                gaps = np.ones(len(owners), bool) if self._chosen is None else self._chosen.copy()
                gaps[samples[known]] = False
                with_gaps = None if stored.several else len(np.unique(owners[gaps]))
        missing = 0 if stored.several else self.samples - int(known.sum())
        return Column(values[known], missing, names, stored.declared, whose, holders, with_gaps)

    def aligned(self, name: str) -> Column:
        """A table's column with one value for each sample, which is NaN where it is missing."""
        stored, values = self._columns[name], np.full(self.samples, np.nan)
        for start, rows in stored.pieces:
            values[_as_rows(rows)] = self._read(start, rows)
        values, names = _in_one_spelling(stored, values)
        return Column(values, 0, names, stored.declared)

    def owners(self) -> Rows:
        """A number for whose each sample is."""
        owners = np.arange(self.samples if self._chosen is None else len(self._chosen))
        for samples, own in self._owners:
            owners[samples.start : samples.stop] = own
        return owners

    def where(self, name: str, category: str, among: Sequence[str]) -> "ColumnStore":
        """The samples of one category, whose columns can be read while this store is open."""
        column, part = self.aligned(name), copy.copy(self)
        part._chosen = column.values == column.values_of(among)[among.index(category)]
        part.samples = int(part._chosen.sum())
        return part

    def close(self) -> None:
        self._file.close()

    def _append(self, name: str, cells: Block, samples: range | Rows, declared: bool) -> None:
        stored = self._columns.setdefault(name, _Stored())
        stored.declared &= declared
        if isinstance(cells, np.ndarray):
            values = np.where(np.abs(cells) <= 1e150, cells, np.nan).astype(np.float64, copy=False)
        else:
            values = _coded(
                stored, cells if isinstance(cells, Categorical) else Categorical.of(cells)
            )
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
            self._file.write(values.data)
        except OSError as error:
            raise no_room(error.strerror) from error

    def _read(self, start: int, samples: range | Rows) -> NDArray[np.float64]:
        self._file.seek(start)
        return np.frombuffer(self._file.read(8 * len(samples)))


def _coded(stored: _Stored, texts: Categorical) -> NDArray[np.float64]:
    codes = stored.codes

    def code(text: str) -> int:
        return -1 if not text else 0 if codes is None else codes.setdefault(text, len(codes))

    found = texts.numbered(code)
    if codes is not None and len(codes) > MOST_TEXTS and not stored.declared:
        stored.codes = None
    return np.where(found < 0, np.nan, found)


def _in_one_spelling(stored: _Stored, values: Floats) -> tuple[Floats, list[str] | None]:
    """Texts that differ only in case are the commonest of them, unless they were declared."""
    names = list(stored.codes or ()) if stored.is_text else None
    if not names or stored.declared or not has_near_twins(names):
        return values, names
    known = ~np.isnan(values)
    codes = values[known].astype(np.int64)
    order = np.argsort(np.bincount(codes, minlength=len(names)), kind="stable")
    commonest = {category_name(names[n]): names[n] for n in order}
    merged = Categorical.of(commonest[category_name(name)] for name in names)
    values[known] = merged.codes[codes]
    return values, list(merged.names)


def places_among(levels: Sequence[str], names: Sequence[str]) -> list[int]:
    """Or -1. Letter case counts only where either list tells two of its own apart by it."""
    key = str if has_near_twins(levels) or has_near_twins(names) else category_key
    places = {key(level): place for place, level in enumerate(levels)}
    return [places.get(key(name), -1) for name in names]


def _as_rows(samples: range | Rows) -> Rows:
    return np.arange(samples.start, samples.stop) if isinstance(samples, range) else samples


def number_in(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
