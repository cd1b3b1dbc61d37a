"""Which of a table's columns hold numbers, and which text."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Literal

from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import holds_numbers, lacks_number
from endpoint_functions.data.tables.chunks import Chunk, Table

Kind = Literal["numbers", "text", "blank"]


def named_columns(option: str, first: Chunk, request: Request) -> list[str]:
    """The columns that an option lists. It is an error if the table lacks one."""
    names = [normalize_name(name) for name in request.names(option)]
    for name in names:
        first.column(name)
    return names


def column_kinds(table: Table, first: Chunk, names: Collection[str]) -> dict[str, Kind]:
    """By each column's first cells that are filled, however far down those are."""
    listed = {*named_columns("categorical", first, table.request), *first.categorical}
    kinds: dict[str, Kind] = {name: "text" if name in listed else "blank" for name in names}
    for chunk in chain([first], _after_first(table)):
        for name in [name for name in names if kinds[name] == "blank"]:
            if not all(map(lacks_number, chunk.columns[name])):
                kinds[name] = "numbers" if holds_numbers(chunk.columns[name]) else "text"
        if "blank" not in kinds.values():
            break
    return kinds


def _after_first(table: Iterable[Chunk]) -> Iterator[Chunk]:
    """A second pass, which opens nothing until it is needed."""
    yield from islice(table, 1, None)
