"""Some rows of a table, as named columns."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from endpoint_functions.common.errors import FedspanError, did_you_mean
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import Cells

MOST_COLUMNS = 100_000
LONGEST_LINE = 2**24
CHUNK_CELLS = 2**20
CELLS_AT_ONCE = 2**15  # of short columns that are worked on as one array
HEAD_ROWS = 200


class Row(NamedTuple):
    """One of the first rows of a grid, from which its layout is told."""

    line: int  # on which it starts
    end: int  # the line on which it ends
    cells: list[str]


@dataclass(frozen=True)
class Chunk:
    """Some rows of one file. Cells are text, except in formats that have types."""

    file: Path
    rows: Sequence[int] | Rows  # as an editor numbers them
    columns: dict[str, Cells]  # by normalized name, in the file's order
    delimiter: str | None = None
    headings: Mapping[str, str] = field(default_factory=dict)  # each name as the file writes it
    categorical: Collection[str] = ()  # columns that a DataFrame types as categories
    flags: Collection[str] = ()  # those that it types as True and False, which are 1 and 0 here
    prepared: bool = False  # the rows are those that `prepare` returned

    @property
    def where(self) -> str:
        return f"{self.file} after prepare" if self.prepared else str(self.file)

    def column(self, name: str) -> Cells:
        key = name if name in self.columns else normalize_name(name)
        if key not in self.columns:
            raise FedspanError(
                f"{self.where} has no column {name!r}.{did_you_mean(name, self.columns)} "
                f"Its columns are: {', '.join(islice(self.columns, 30))}."
            )
        return self.columns[key]

    def listed(self, option: str, request: Request) -> list[str]:
        """The columns that an option lists. It is an error if the table lacks one."""
        names = [normalize_name(name) for name in request.names(option)]
        for name in names:
            self.column(name)
        return names

    def error(self, index: int, column: str, cause: str) -> FedspanError:
        return FedspanError(f"{self.where}, row {self.rows[index]}, column {column!r}: {cause}")

    def refuse(self, wrong: Any, column: str, cause: str) -> None:
        """Raise for the first row that is `wrong`, if any is."""
        if wrong.any():
            raise self.error(int(wrong.argmax()), column, cause)


def column_names(file: object, header: Collection[str]) -> list[str]:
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
    """Work is done a column at a time, so a wide table's chunks are larger, up to a point."""
    return max(16, CHUNK_CELLS // max(min(width, 512), width // 4, 32))


def read_line(stream: TextIO, file: Path) -> str:
    if len(line := stream.readline(LONGEST_LINE + 1)) > LONGEST_LINE:
        raise FedspanError(f"{file} has a line over {LONGEST_LINE:,} characters, the limit.")
    return line


def usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=1)
