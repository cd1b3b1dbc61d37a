"""A table's chunks as blocks of columns. No label is needed, and any cell may be missing."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from endpoint_functions.data.sources.names import as_written
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import (
    Numbers,
    holds_numbers,
    is_missing,
    lacks_number,
    text,
)
from endpoint_functions.data.tables.chunk import Chunk
from endpoint_functions.data.tables.kinds import named_columns
from endpoint_functions.statistics.columns import Block


def blocks(
    chunks: Iterator[Chunk], request: Request, identifiers: Collection[str]
) -> Iterator[tuple[int, dict[str, Block]]]:
    """Each chunk's size and columns. Identifiers are text, and others go by their first cells."""
    first = next(chunks)
    ignored = set(named_columns("ignore", first, request)).difference(identifiers)
    names = [name for name in first.columns if name not in ignored]
    listed = [*identifiers, *named_columns("categorical", first, request), *first.categorical]
    is_numeric = dict.fromkeys(listed, False)
    numbers = None
    for chunk in chain([first], chunks):
        for name in names:
            if name not in is_numeric and not all(map(lacks_number, chunk.columns[name])):
                is_numeric[name] = holds_numbers(chunk.columns[name])
        if numbers is None or chunk.file != numbers.file:
            numeric = [name for name in names if is_numeric.get(name)]
            numbers = Numbers(chunk, numeric, request.option("decimal"))
        block: dict[str, Block] = {}
        for name in names:
            if name not in is_numeric:
                block[name] = np.full(len(chunk.rows), np.nan)
            elif is_numeric[name]:
                block[name] = numbers.read(chunk, name)
            else:
                block[name] = _texts(chunk.columns[name])
        yield len(chunk.rows), block


def _texts(cells: Sequence[Any]) -> list[str]:
    written = list(map(text, cells))
    spelled = {cell: "" if is_missing(cell) else as_written(cell) for cell in set(written)}
    return [spelled[cell] for cell in written]
