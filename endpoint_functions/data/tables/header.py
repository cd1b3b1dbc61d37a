"""The names of a grid's columns: finding the header under a title, and telling it from data."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import holds_numbers, is_missing, lacks_number, text
from endpoint_functions.data.tables.delimited import Row, usual_width

_NUMBER = re.compile(r"\s*[-+]?[0-9.,]*[0-9]([eE][-+]?[0-9]+)?\s*")
_NAME_THEM = "give Data(header=[NAMES]), or header=False to call the columns 1, 2, 3..."


def headings(
    file: Path,
    rows: Iterator[Row],
    sample: list[list[str]],
    request: Request,
    expected: Collection[str],
) -> tuple[list[str], Iterator[Row]]:
    """The columns' names and the rows of data. A row with an `expected` name is a header."""
    header = request.option("header")
    if header is False:
        return [str(number + 1) for number in range(usual_width(sample))], rows
    if isinstance(header, list | tuple):
        names = list(map(str, header))
        return names, _without_repeat(rows, names)
    if header not in (None, True, 0):
        raise FedspanError(
            f"header is a list of names, True or False, not {header!r}. A title above the header "
            "is passed over without being told."
        )
    found = _below_title(file, rows, sample)
    if found is None:
        return [], rows
    position, row = found
    names = list(map(text, row.cells))
    if header is None and _is_data(names, sample[position + 1 :], expected):
        raise FedspanError(
            f"{file}, row {row.line}: the first full row looks like data, not like the columns' "
            f"names. If the file has no header, {_NAME_THEM} If it has, give header=True."
        )
    return names, rows


def _without_repeat(rows: Iterator[Row], names: list[str]) -> Iterator[Row]:
    """The same `header=` serves sites whose files have that header and those that have none."""
    first = next(rows, None)
    if first is None:
        return rows
    written = [normalize_name(text(cell)) for cell in first.cells]
    repeats = written == list(map(normalize_name, names))
    return rows if repeats and not holds_numbers(names) else chain([first], rows)


def _filled(cells: list[str]) -> set[int]:
    return {position for position, cell in enumerate(cells) if cell.strip()}


def _below_title(
    file: Path, rows: Iterator[Row], sample: list[list[str]]
) -> tuple[int, Row] | None:
    """Read past the title: rows that leave most of the table's columns empty."""
    width = usual_width(sample)
    full = [cells for cells in sample if len(cells) == width]
    uses = Counter(position for cells in full for position in _filled(cells))
    used = {position for position, count in uses.items() if 4 * count >= len(full)}
    needed = used - {0}  # a row index has no name
    for position, row in enumerate(rows):
        cells = list(map(text, row.cells))
        filled = _filled(cells)
        if needed <= filled or len(filled) > max(2, len(used) // 2):
            return position, row
        if any(_NUMBER.fullmatch(cell) for cell in cells[2:]):
            break  # data with gaps, so the header has gaps too
    if not sample:
        return None
    raise FedspanError(f"{file} has no header that names every column. Add one, or {_NAME_THEM}")


def _is_data(cells: list[str], below: list[list[str]], expected: Collection[str]) -> bool:
    names = list(filter(None, cells))
    counting = names == [str(number) for number in range(len(names))]
    if counting or {"label", "target"} & set(map(normalize_name, names)):
        return False
    if 2 * sum(bool(_NUMBER.fullmatch(name)) for name in names) >= len(names):
        return True
    if any(normalize_name(name) in expected for name in names):
        return False
    rows = [row for row in below if len(row) == len(cells)]
    like_data = False
    for name, column in zip(cells, zip(*rows, strict=True), strict=False):
        if is_missing(name) or all(map(lacks_number, column)):
            continue
        if not holds_numbers(column):
            like_data |= name in map(text, column)
        elif holds_numbers([name]):
            like_data = True
        else:
            return False  # a word above numbers
    return like_data
