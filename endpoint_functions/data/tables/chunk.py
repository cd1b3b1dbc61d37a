"""Some rows of a table, as named columns."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from endpoint_functions.common.errors import FedspanError, did_you_mean
from endpoint_functions.data.sources.names import normalize_name

MOST_COLUMNS = 100_000
LONGEST_LINE = 2**24
CHUNK_CELLS = 2**17

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    """Some rows of one file. Cells are text, except in formats that have types."""

    file: Path
    rows: Sequence[int]  # as an editor numbers them
    columns: dict[str, Sequence[Any]]  # by normalized name, in the file's order
    delimiter: str | None = None
    headings: Mapping[str, str] = field(default_factory=dict)  # each name as the file writes it
    categorical: Collection[str] = ()  # columns that a DataFrame types as categories
    prepared: bool = False  # the rows are those that `prepare` returned

    @property
    def where(self) -> str:
        return f"{self.file} after prepare" if self.prepared else str(self.file)

    def column(self, name: str) -> Sequence[Any]:
        if normalize_name(name) not in self.columns:
            raise FedspanError(
                f"{self.where} has no column {name!r}.{did_you_mean(name, self.columns)} "
                f"Its columns are: {', '.join(islice(self.columns, 30))}."
            )
        return self.columns[normalize_name(name)]

    def error(self, index: int, column: str, cause: str) -> FedspanError:
        return FedspanError(f"{self.where}, row {self.rows[index]}, column {column!r}: {cause}")


def column_names(file: object, header: Sequence[str]) -> list[str]:
    if len(header) > MOST_COLUMNS:
        raise too_many_columns(file)
    names = [normalize_name(name) for name in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            first = names.index(name)
            raise FedspanError(
                f"{file}: columns {first + 1} and {names.index(name, first + 1) + 1} have the same "
                "name. Rename one; if the file has no header, give Data(header=[NAMES])."
            )
    return names


def too_many_columns(file: object) -> FedspanError:
    return FedspanError(f"{file} has over {MOST_COLUMNS:,} columns, the limit. Use .npy files.")


def chunk_rows(width: int) -> int:
    return min(8192, max(16, CHUNK_CELLS // max(width, 1)))


def batched(rows: Iterator[T], most: int, characters: Callable[[T], int]) -> Iterator[list[T]]:
    """Lists of `most` rows, or of fewer where the rows are very long."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += characters(row)
        if len(batch) == most or size > LONGEST_LINE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
