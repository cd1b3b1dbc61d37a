"""One file of CSV, TSV, Excel, JSON, JSON Lines or Parquet, streamed as chunks."""

import json
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from endpoint_functions.common.bounded_json import refuse_deep
from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.sources.files import open_text, suffix
from endpoint_functions.data.sources.formats import SPREADSHEETS
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables import delimited
from endpoint_functions.data.tables.cells import text
from endpoint_functions.data.tables.chunk import (
    LONGEST_LINE,
    Chunk,
    batched,
    chunk_rows,
    column_names,
)
from endpoint_functions.data.tables.delimited import HEAD_ROWS, Row
from endpoint_functions.data.tables.header import headings

LARGEST_JSON = 2**31  # a .json file is parsed whole, unlike JSON Lines
LARGEST_SPREADSHEET = 2**29  # unpacked; it is parsed whole too

Record = tuple[int, Any, int]  # its row, its value and its length


def file_chunks(
    file: Path, request: Request, expected: Collection[str], quoted: bool | None
) -> Iterator[Chunk]:
    """Each format asks only for its own options, so that the others are refused."""
    if suffix(file) in (".parquet", ".pq"):
        yield from _parquet(file)
    elif suffix(file) in SPREADSHEETS:
        rows = _sheet(file, request)
        sample = [list(map(text, row.cells)) for row in rows[:HEAD_ROWS]]
        yield from _grid(file, *headings(file, iter(rows), sample, request, expected), request)
    elif suffix(file) == ".json":
        records = read_json(file, request.encoding)
        if not isinstance(records, list):
            raise FedspanError(f"{file} must hold a list of records, one for each sample.")
        yield from _records(file, ((row, record, 0) for row, record in enumerate(records, 1)))
    else:
        with open_text(file, "", request.encoding) as stream:
            lines = _lines(stream, file)
            if suffix(file) in (".jsonl", ".ndjson"):
                yield from _records(file, _json_lines(file, lines))
            else:
                delimiter, sample, cut = delimited.read(file, lines, request.flag("quoted", quoted))
                written, cut = headings(file, cut, sample, request, expected)
                yield from _grid(file, written, cut, request, delimiter)


def read_json(file: Path, encoding: str = "utf-8") -> Any:
    with open_text(file, "", encoding) as stream:
        if (
            file.stat().st_size > LARGEST_JSON
            or len(content := stream.read(LARGEST_JSON + 1)) > LARGEST_JSON
        ):
            raise FedspanError(
                f"{file} is over {LARGEST_JSON // 2**30} GiB, the limit for one JSON file. Cut it "
                "into several, or use JSON Lines."
            )
    return _parse(content, file, 0, "one record a line needs the suffix .jsonl")


def _lines(stream: TextIO, file: Path) -> Iterator[str]:
    while line := stream.readline(LONGEST_LINE + 1):
        if len(line) > LONGEST_LINE:
            raise FedspanError(f"{file} has a line over {LONGEST_LINE:,} characters, the limit.")
        yield line


def _json_lines(file: Path, lines: Iterable[str]) -> Iterator[Record]:
    rule = "a .jsonl file has one whole object a line, and a list of them needs the suffix .json"
    for row, line in enumerate(lines, 1):
        if line.strip():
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


def _grid(
    file: Path,
    written: list[str],
    rows: Iterator[Row],
    request: Request,
    delimiter: str | None = None,
) -> Iterator[Chunk]:
    names = column_names(file, written)
    as_written = dict(zip(names, written, strict=True))
    batches = batched(rows, chunk_rows(len(names)), lambda row: row.characters)
    for number, batch in enumerate(batches):
        cells = [_fitted(file, row, len(names)) for row in batch]
        columns: dict[str, Sequence[Any]] = {}
        for position, column in enumerate(zip(*cells, strict=True)):
            if names[position]:
                columns[names[position]] = column
            elif position and (filled := sum(bool(text(cell)) for cell in column)):
                # Unnamed and first is a row index.
                if number == 0 and 2 * filled >= len(column):
                    raise FedspanError(
                        f"{file}: column {position + 1} has values but no name. Name it."
                    )
                request.warn(
                    f"stray cells in columns that have no name are left out of {file.name}. "
                    "Check that no cell was cut in two by a delimiter"
                )
        yield Chunk(file, [row.line for row in batch], columns, delimiter, as_written)


def _fitted(file: Path, row: Row, width: int) -> list[Any]:
    cells = row.cells
    if len(cells) == width:
        return cells
    if len(cells) < width or any(map(text, cells[width:])):
        raise FedspanError(
            f"{file}, row {row.line}: there are {len(cells)} cells under a header of {width}. "
            "Complete or remove the row, and quote cells that contain the delimiter."
        )
    return cells[:width]


def _records(file: Path, records: Iterator[Record]) -> Iterator[Chunk]:
    names: dict[str, str] = {}
    for batch in batched(records, 1024, lambda record: record[2]):
        spelled: dict[tuple[str, ...], list[str]] = {}
        rows = []
        for line, record, _ in batch:
            if not isinstance(record, dict):
                raise FedspanError(f"{file}, row {line}: each record must be a JSON object.")
            keys = tuple(record)
            if keys not in spelled:
                spelled[keys] = column_names(file, keys)
            rows.append(dict(zip(spelled[keys], record.values(), strict=True)))
        if not names:
            for name, key in zip(chain(*spelled.values()), chain(*spelled), strict=True):
                names.setdefault(name, key)
        lines = [line for line, _, _ in batch]
        for line, row in zip(lines, rows, strict=True):
            if extra := row.keys() - names.keys():
                raise FedspanError(
                    f"{file}, row {line}: the key {min(extra)!r} is in none of the first 1,024 "
                    "records. Add it to the first, as null."
                )
        columns: dict[str, Sequence[Any]] = {n: [row.get(n) for row in rows] for n in names}
        yield Chunk(file, lines, columns, headings=names)


def _parquet(file: Path) -> Iterator[Chunk]:
    arrow = require("pyarrow", "parquet")
    try:
        with require("pyarrow.parquet", "parquet").ParquetFile(file) as table:
            kept = [name for name in table.schema_arrow.names if not name.startswith("__index_")]
            names, done = dict(zip(column_names(file, kept), kept, strict=True)), 0
            for batch in table.iter_batches(chunk_rows(len(kept)), columns=kept):
                cells = [column.to_pylist() for column in batch.columns]
                rows = range(done + 1, done + 1 + len(batch))
                yield Chunk(file, rows, dict(zip(names, cells, strict=True)), headings=names)
                done += len(batch)
    except arrow.ArrowException as error:
        raise FedspanError(f"{file} is damaged or is not a Parquet file. Copy it again.") from error


def _sheet(file: Path, request: Request) -> list[Row]:
    """The rows that are not empty, of the sheet that the option names or the only one in use."""
    pandas, sheet = require("pandas", "tables"), request.option("sheet")
    require("openpyxl", "tables")
    try:
        with zipfile.ZipFile(file) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > LARGEST_SPREADSHEET:
            raise FedspanError(
                f"{file} unpacks to over {LARGEST_SPREADSHEET // 2**20} MiB, the limit for a "
                "spreadsheet. Save it as CSV."
            )
        sheets = pandas.read_excel(
            file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except (KeyError, SyntaxError, ValueError, zipfile.BadZipFile) as error:
        raise FedspanError(
            f"{file} is damaged, has a password, or is not an Excel workbook. Save it again."
        ) from error
    used = [frame for name, frame in sheets.items() if frame.size and sheet in (None, name)]
    if len(used) > 1 or (sheet is not None and not used):
        raise FedspanError(
            f"{file}: which of its {len(sheets)} sheets holds the data? Give its name, as its tab "
            'shows it: Data(sheet="...").'
        )
    rows = enumerate(used[0].to_numpy().tolist() if used else [], 1)
    return [Row(line, cells) for line, cells in rows if any(map(text, cells))]
