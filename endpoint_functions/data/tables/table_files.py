"""One file of CSV, TSV, Excel, JSON, JSON Lines or Parquet, streamed as chunks."""

import json
import math
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from endpoint_functions.common.bounded_json import refuse_deep
from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.files import OptionNeededError, open_text, suffix
from endpoint_functions.data.sources.formats import SPREADSHEETS
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import Cells, columns_of, layouts_of, text
from endpoint_functions.data.tables.chunk import (
    HEAD_ROWS,
    LONGEST_LINE,
    MOST_COLUMNS,
    Chunk,
    Row,
    chunk_rows,
    column_names,
    read_line,
    too_many_columns,
)
from endpoint_functions.data.tables.header import headings

LARGEST_JSON = 2**31  # a .json file is parsed whole, unlike JSON Lines
LARGEST_SPREADSHEET = 2**29  # unpacked; its texts are held whole
_MOST_SHEET_ROWS = 2**20  # Excel's own limit
_NAMING_RECORDS = 1024

Record = tuple[int, Any, int]  # its row, its value and its length
SheetRow = tuple[int, Sequence[Any]]
Block = tuple[Sequence[int] | Rows, list[Cells]]


def file_chunks(
    file: Path, request: Request, expected: Collection[str], quoted: bool | None
) -> Iterator[Chunk]:
    """Each format asks only for its own options, so that the others are refused."""
    if suffix(file) in (".parquet", ".pq"):
        yield from _parquet(file)
    elif suffix(file) in SPREADSHEETS:
        yield from _sheet(file, request, expected)
    elif suffix(file) == ".json":
        records = read_json(file, request.encoding)
        if not isinstance(records, list):
            raise FedspanError(f"{file} must hold a list of records, one for each sample.")
        yield from record_chunks(file, records)
    elif suffix(file) in (".jsonl", ".ndjson"):
        with open_text(file, "", request.encoding) as stream:
            yield from _records(file, _json_lines(file, stream))
    else:
        from endpoint_functions.data.tables.delimited import Delimited

        with open_text(file, "", request.encoding) as stream:
            grid = Delimited(file, stream, request.flag("quoted", quoted))
            written, below = headings(file, grid.head, request, expected)
            blocks = grid.blocks(below, max(len(written), 1))
            yield from _grid(file, written or [""], blocks, request, grid.delimiter)


def _grid(
    file: Path,
    written: list[str],
    blocks: Iterable[Block],
    request: Request,
    delimiter: str | None = None,
) -> Iterator[Chunk]:
    names = column_names(file, written)
    as_written = dict(zip(names, written, strict=True))
    for number, (rows, block) in enumerate(blocks):
        columns = {}
        for position, (name, cells) in enumerate(zip(names, block, strict=True)):
            if name:
                columns[name] = cells
            elif position and (filled := len(cells) - len(cells.blank(np.arange(len(cells))))):
                # Unnamed and first is a row index.
                if number == 0 and 2 * filled >= len(cells):
                    raise FedspanError(
                        f"{file}: column {position + 1} has values but no name. Name it."
                    )
                request.warn(
                    f"stray cells in columns that have no name are left out of {file.name}. "
                    "Check that no cell was cut in two by a delimiter"
                )
        yield Chunk(file, rows, columns, delimiter, as_written)


def _parquet(file: Path) -> Iterator[Chunk]:
    import pyarrow.parquet

    from endpoint_functions.data.tables.arrow import cells_of

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            kept = [name for name in table.schema_arrow.names if not name.startswith("__index_")]
            names, done = dict(zip(column_names(file, kept), kept, strict=True)), 0
            for batch in table.iter_batches(chunk_rows(len(kept)), columns=kept, use_threads=False):
                columns = dict(zip(names, map(cells_of, batch.columns), strict=True))
                yield Chunk(file, range(done + 1, done + 1 + len(batch)), columns, headings=names)
                done += len(batch)
    except pyarrow.ArrowException:  # its text may quote a cell
        raise FedspanError(f"{file} is damaged or is not a Parquet file. Copy it again.") from None


def _sheet(file: Path, request: Request, expected: Collection[str]) -> Iterator[Chunk]:
    rows = _sheet_rows(file, request.option("sheet"))
    first = list(islice(rows, HEAD_ROWS))
    widest = max((len(cells) for _, cells in first), default=0)
    head = [Row(n, n, [*map(text, cells), *[""] * (widest - len(cells))]) for n, cells in first]
    written, below = headings(file, head, request, expected)
    width = max((place for place, name in enumerate(written, 1) if name), default=0)

    def fitted(cells: Sequence[Any]) -> list[Any]:
        """However far to the right stray cells lie, they take one column."""
        return [*cells[:width], *repeat(None, width - len(cells)), len(cells) > width or None]

    def blocks() -> Iterator[Block]:
        rest = ((line, fitted(cells)) for line, cells in chain(first, rows) if line > below)
        while batch := list(islice(rest, chunk_rows(width))):
            lines, cells = zip(*batch, strict=True)
            yield lines, list(map(Cells, zip(*cells, strict=True)))

    return _grid(file, [*written[:width], ""], blocks(), request)


def _sheet_rows(file: Path, name: str | None) -> Iterator[SheetRow]:
    """Of the sheet that is named, or the only one in use."""
    openpyxl = require("openpyxl", "tables")
    errors = dict.fromkeys(openpyxl.cell.cell.ERROR_CODES, math.nan)
    try:
        with zipfile.ZipFile(file) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > LARGEST_SPREADSHEET:
            raise FedspanError(
                f"{file} unpacks to over {LARGEST_SPREADSHEET // 2**20} MiB, the limit for a "
                "spreadsheet. Save it as CSV."
            )
        options = {"read_only": True, "data_only": True, "keep_links": False}
        with file.open("rb") as stream, closing(openpyxl.load_workbook(stream, **options)) as book:
            named = (sheet for sheet in book.worksheets if name in (None, sheet.title))
            used = [sheet for sheet in named if next(_filled_rows(sheet), None)]
            if len(used) > 1 or (name is not None and not used):
                raise OptionNeededError(
                    f"{file}: which of its {len(book.worksheets)} sheets holds the data? Give its "
                    'name, as its tab shows it: Data(sheet="...").',
                    "sheet",
                )
            for line, cells in _filled_rows(used[0]) if used else ():
                yield line, list(map(errors.get, cells, cells))
    except (LookupError, SyntaxError, ValueError, zipfile.BadZipFile):  # they may quote a cell
        raise FedspanError(
            f"{file} is damaged, has a password, or is not an Excel workbook. Save it again."
        ) from None


def _filled_rows(sheet: Any) -> Iterator[SheetRow]:
    """Each as far as its last cell that is filled."""
    sheet.reset_dimensions()  # or every row is padded to the farthest cell of all
    for line, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if line > _MOST_SHEET_ROWS:
            raise ValueError("too many rows")
        width = len(cells)
        while width and (cells[width - 1] is None or not text(cells[width - 1])):
            width -= 1
        if width:
            yield line, cells[:width]


def read_json(file: Path, encoding: str = "utf-8") -> Any:
    blocks, size = [], 0
    with open_text(file, "", encoding) as stream:
        while block := stream.read(2**20):
            blocks.append(block)
            size += len(block)
            if max(size, file.stat().st_size) > LARGEST_JSON:
                raise FedspanError(
                    f"{file} is over {LARGEST_JSON // 2**30} GiB, the limit for one JSON file. Cut "
                    "it into several, or use JSON Lines."
                )
    content = "".join(blocks)
    del blocks
    return _parse(content, file, 0, "one record a line needs the suffix .jsonl")


def _json_lines(file: Path, stream: TextIO) -> Iterator[Record]:
    rule = "a .jsonl file has one whole object a line, and a list of them needs the suffix .json"
    for row, line in enumerate(iter(lambda: read_line(stream, file), ""), 1):
        if not line.isspace():
            record = _parse(line, file, row - 1, rule)
            if isinstance(record, list):
                raise FedspanError(f"{file}, line {row}: this is a list; {rule}.")
            yield row, record, len(line)


def _parse(content: str, file: Path, lines_above: int, rule: str) -> Any:
    try:
        refuse_deep(content.encode(errors="replace"))
        return json.loads(content.rstrip())
    except json.JSONDecodeError as error:
        cause = f"line {lines_above + error.lineno}: not valid JSON ({error.msg})"
    except ValueError:
        cause = f"line {lines_above + 1}: the JSON is nested too deeply, or a number is too long"
    raise FedspanError(f"{file}, {cause}. Repair it; {rule}.")


def record_chunks(file: Path, records: Sequence[Any]) -> Iterator[Chunk]:
    """Of records that are all in memory."""
    return _records(file, zip(range(1, len(records) + 1), records, repeat(0)), len(records))


def _records(
    file: Path, records: Iterator[Record], naming: int = _NAMING_RECORDS
) -> Iterator[Chunk]:
    """The columns are the keys of the first `naming` records."""
    first = _batch(file, records, naming, LONGEST_LINE)
    names: dict[str, str] = {}
    for keys in dict.fromkeys(tuple(record) for _, record, _ in first):
        for name, key in zip(column_names(file, list(map(str, keys))), keys, strict=True):
            names.setdefault(name, str(key))
        if len(names) > MOST_COLUMNS:
            raise too_many_columns(file)
    records = chain(first, records)
    while batch := _batch(file, records, chunk_rows(len(names)), LONGEST_LINE // 8):
        lines, rows, _ = zip(*batch, strict=True)
        layouts = layouts_of(rows)
        for keys, row in layouts.items():
            if extra := {*column_names(file, list(map(str, keys)))} - names.keys():
                raise FedspanError(
                    f"{file}, row {lines[row]}: the key {min(extra)!r} is in none of the first "
                    f"{naming:,} records. Add it to the first, as null."
                )
        found, absent = columns_of(rows, layouts), Cells([None] * len(rows))
        yield Chunk(file, lines, {name: found.get(name, absent) for name in names}, headings=names)


def _batch(file: Path, records: Iterator[Record], most: int, characters: int) -> list[Record]:
    """Fewer where the records are very long."""
    batch, size = [], 0
    for line, record, length in islice(records, most):
        if not isinstance(record, dict | Mapping):
            raise FedspanError(f"{file}, row {line}: each record must be a JSON object, or a dict.")
        batch.append((line, record, length))
        if (size := size + length) > characters:
            break
    return batch
