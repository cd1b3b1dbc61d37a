"""A table whose columns are the inputs."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.names import (
    Categorical,
    CategoricalBuilder,
    as_written,
    class_name,
)
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import is_missing, text
from endpoint_functions.data.tables.chunks import Chunk, Table
from endpoint_functions.data.tables.inputs import InputsBuilder
from endpoint_functions.data.tables.kinds import column_kinds, named_columns
from endpoint_functions.data.tables.labels import TableLabels


def read_columns(table: Table, first: Chunk, chunks: Iterable[Chunk], taken: list[str]) -> RawData:
    """Each row of `chunks` is a sample. Every column that is not `taken` or a label is an input."""
    request = table.request
    labels, groups = TableLabels(first, request, taken), Groups(request)
    unused = {*taken, *labels.columns}
    names = [name for name in first.columns if name not in unused]
    if not names:
        raise FedspanError(
            f"{first.where} has no column to learn from beside its label. Check that commas, "
            "semicolons or tabs part its cells."
        )
    for name in named_columns("categorical", first, request):
        if name in taken:
            request.warn(f"categorical lists {name!r}, which is no input: it is ignored or a group")
    kinds = column_kinds(table, first, names)
    inputs = InputsBuilder(kinds, request, labels.numeric_columns)
    for chunk in chunks:
        labels.add(chunk, inputs.add(chunk))
        groups.add(chunk)
    field = inputs.field(table.path)
    return RawData(field, labels.field(), groups.columns(), row_keys=groups.row_keys())


class Groups:
    """What says whose a sample is, gathered for `RawData.columns` and `RawData.row_keys`."""

    def __init__(self, request: Request) -> None:
        self._request, self._keys = request, bytearray()
        self.names = {name: CategoricalBuilder() for name in request.grouping}

    def add(self, chunk: Chunk) -> None:
        for name, names in self.names.items():
            owners = [class_name(text(cell)) for cell in chunk.column(name)]
            if "" in owners:
                raise chunk.error(owners.index(""), name, "the group is missing. Fill it in.")
            if any(map(is_missing, set(owners))):
                self._request.warn(
                    f"the column {name!r} is missing in some rows, which count as one group"
                )
            names.extend(owners)
        if self._request.wants_row_keys:
            self._keys += _row_keys(chunk)

    def columns(self) -> dict[str, Categorical]:
        return {name: names.build() for name, names in self.names.items()}

    def row_keys(self) -> NDArray[np.uint64] | None:
        return np.frombuffer(self._keys, "<u8") if self._request.wants_row_keys else None


def _row_keys(chunk: Chunk) -> bytes:
    """Eight bytes a row, from all its cells, whatever the order and the types of the columns."""
    columns = []
    for name in sorted(chunk.columns):
        cells = list(map(text, chunk.columns[name]))
        spelled = {cell: "" if is_missing(cell) else as_written(cell) for cell in set(cells)}
        columns.append([spelled[cell] for cell in cells])
    rows = (json.dumps(row).encode() for row in zip(*columns, strict=True))
    return b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows)
