"""A table whose columns are the inputs."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterable

import numpy as np

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.names import (
    MISSING,
    Categorical,
    CategoricalBuilder,
    class_name,
)
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.splits.keys import Keys, keys_of, mixed
from endpoint_functions.data.tables.cells import Shortcuts, is_missing, spelling, text
from endpoint_functions.data.tables.chunk import CELLS_AT_ONCE
from endpoint_functions.data.tables.chunks import Chunk, Table
from endpoint_functions.data.tables.inputs import InputsBuilder
from endpoint_functions.data.tables.labels import TableLabels
from endpoint_functions.data.tables.numbers import Numbers, column_kinds

_DATE = re.compile(r"\d{1,4}[-/. ]+(\d\d?|[a-z]{3,9})[-/., ]+\d{1,4}\b|[a-z]{3,9}\.? \d\d?,? \d{4}")
_TEXT_KEYS: Shortcuts = {
    "^([0-9]*[A-Za-z]|[0-9]{5})([-/_]?[0-9A-Za-z])*$": lambda codes: list(
        map(zlib.crc32, "\n".join(codes).lower().replace("_", " ").encode().splitlines())
    ),
    "^[0-9]{4}-[0-9]{2}-[0-9]{2}( [ -~]*)?$": lambda _: 0,
}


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
    for name in first.listed("categorical", request):
        if name in taken:
            request.warn(f"categorical lists {name!r}, which is no input: it is ignored or a group")
    kinds = column_kinds(table, first, names, request)
    inputs, keys = InputsBuilder(kinds, request, labels.numeric_columns), []
    for chunk in chunks:
        inputs.add(chunk)
        labels.add(chunk, inputs.numbers)
        groups.add(chunk)
        if request.wants_row_keys:
            keys.append(_keys(chunk, inputs.numbers) if request.rules > 1 else _first_keys(chunk))
    row_keys = np.concatenate(keys) if keys else None
    return RawData(inputs.field(table.path), labels.field(), groups.columns(), row_keys=row_keys)


class Groups:
    """What says whose a sample is, gathered for `RawData.columns`."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.names = {name: CategoricalBuilder() for name in request.grouping}

    def add(self, chunk: Chunk) -> None:
        for name, names in self.names.items():
            owners = chunk.column(name).named(lambda cell: class_name(text(cell)))
            if "" in owners.names:
                empty = owners.codes == owners.names.index("")
                chunk.refuse(empty, name, "the group is missing. Fill it in.")
            if not MISSING.isdisjoint(map(str.lower, owners.names)):
                self._request.warn(
                    f"the column {name!r} is missing in some rows, which count as one group"
                )
            names.add(owners)

    def columns(self) -> dict[str, Categorical]:
        return {name: names.build() for name, names in self.names.items()}


def _keys(chunk: Chunk, numbers: Numbers) -> Keys:
    """From all of a row's values, however the table was saved and whichever columns are used."""
    keys = np.zeros(len(chunk.rows), np.uint64)
    names, step = list(chunk.columns), max(1, CELLS_AT_ONCE // max(len(keys), 1))
    for start in range(0, len(names), step):
        some = names[start : start + step]
        columns = [numbers.values(chunk, name) for name in some]
        values = np.array(columns) if step > 1 else columns[0][None]
        # Formats and their readers differ in the last digits of a fraction.
        with np.errstate(over="ignore"):
            rounded = np.where(values == np.floor(values), values, values.astype(np.float32))
        rounded += 0.0  # so that -0 is 0
        bits = rounded.view(np.uint64)
        counts, is_word = ~np.isnan(values), np.isinf(values)
        for place in np.flatnonzero(is_word.any(axis=1)):
            words = np.flatnonzero(is_word[place])
            own = chunk.columns[some[place]].take(words).apply(_text_key, np.uint64, _TEXT_KEYS)
            bits[place][words], counts[place][words] = own, own > 0
        bits = mixed(bits, keys_of(some)[:, None])
        bits *= counts
        for own in bits:
            keys += own
    return keys


def _text_key(cell: object) -> int:
    """0 for a date, which a spreadsheet writes anew in its own way, or may be the export's."""
    plain = text(cell).casefold()
    if plain.isalnum():
        return zlib.crc32(plain.encode())
    if _DATE.match(plain):
        return 0
    plain = plain.rstrip(".").replace("_", " ")
    return zlib.crc32(" ".join(plain.split()).encode(errors="replace"))


def _first_keys(chunk: Chunk) -> Keys:
    """Those of the rules numbered 1, by which stored runs were folded."""
    columns = [
        chunk.columns[name].apply(lambda cell: "" if is_missing(cell) else spelling(cell), object)
        for name in sorted(chunk.columns)
    ]
    rows = (json.dumps(row).encode() for row in zip(*columns, strict=True))
    return np.frombuffer(b"".join(hashlib.blake2b(r, digest_size=8).digest() for r in rows), "<u8")
