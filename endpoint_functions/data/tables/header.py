"""The names of a grid's columns: finding the header under a title, and telling it from data."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.files import OptionNeededError
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import holds_numbers, is_missing, lacks_number, text
from endpoint_functions.data.tables.chunk import Row, usual_width

_NUMBER = re.compile(r"\s*[-+]?[0-9.,]*[0-9]([eE][-+]?[0-9]+)?\s*")
_NAME_THEM = "give Data(header=[NAMES]), or header=False to call the columns 1, 2, 3..."


def headings(
    file: Path, head: list[Row], request: Request, expected: Collection[str]
) -> tuple[list[str], int]:
    """The columns' names, and the line below which the data begins.

    A row with an `expected` name is a header.
    """
    header = request.option("header")
    if header is False:
        return [str(number + 1) for number in range(usual_width(head))], 0
    if isinstance(header, list | tuple):
        names = list(map(str, header))
        return names, head[0].end if head and _repeats(head[0], names) else 0
    if header not in (None, True, 0):
        raise FedspanError(
            f"header is a list of names, True or False, not {header!r}. A title above the header "
            "is passed over without being told."
        )
    if not head:
        return [], 0
    position = _below_title(file, head)
    names = list(map(text, head[position].cells))
    if header is None and _is_data(names, [row.cells for row in head[position + 1 :]], expected):
        raise OptionNeededError(
            f"{file}, row {head[position].line}: the first full row looks like data, not like the "
            f"columns' names. If the file has no header, {_NAME_THEM} If it has, give header=True.",
            "header",
        )
    return names, head[position].end


def _repeats(row: Row, names: list[str]) -> bool:
    """The same `header=` serves sites whose files have that header and those that have none."""
    written = [normalize_name(text(cell)) for cell in row.cells]
    return written == list(map(normalize_name, names)) and not holds_numbers(names)


def _filled(cells: list[str]) -> set[int]:
    return {position for position, cell in enumerate(cells) if cell.strip()}


def _below_title(file: Path, head: list[Row]) -> int:
    """The first row past the title: rows that leave most of the table's columns empty."""
    width = usual_width(head)
    full = [row.cells for row in head if len(row.cells) == width]
    uses = Counter(chain.from_iterable(map(_filled, full)))
    used = {position for position, count in uses.items() if 4 * count >= len(full)}
    needed = used - {0}  # a row index has no name
    for position, row in enumerate(head):
        cells = list(map(text, row.cells))
        filled = _filled(cells)
        if needed <= filled or len(filled) > max(2, len(used) // 2):
            return position
        if any(_NUMBER.fullmatch(cell) for cell in cells[2:]):
            break  # data with gaps, so the header has gaps too
    raise OptionNeededError(
        f"{file} has no header that names every column. Add one, or {_NAME_THEM}", "header"
    )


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
