"""Text in a table's column or a LEAF file: labelled documents, or a language model's text."""

from array import array
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.named import leaf
from endpoint_functions.data.sources.fields import RawData, TrainTest
from endpoint_functions.data.sources.names import Categorical, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import Cells
from endpoint_functions.data.tables.chunks import Chunk, chunks
from endpoint_functions.data.tables.identifiers import with_whole_patients
from endpoint_functions.data.tables.labels import TableLabels
from endpoint_functions.data.tables.reader import Groups
from endpoint_functions.data.text.documents import Documents
from endpoint_functions.data.text.passages import Passages, cut
from endpoint_functions.data.text.store import TextStore

# Real reviews can be empty. But a row of units or totals would become a class of its own.
_NOT_A_SAMPLE = "the first or last row has no text, like a row of units or totals. Remove it."
_NOT_TEXT = "a cell must hold text. Check Data(text=...); for chats, use Data(messages=...)."


def read(request: Request) -> TrainTest:
    reader = _running_text if request.target == "tokens" else _labelled
    return request.each_split(lambda path: reader(path, request))


def texts_in(path: Path, request: Request) -> Iterator[str]:
    """The text of each row of a table that need not have labels."""
    for chunk in _chunks(path, request, labelled=False):
        _refuse_unnamed(chunk, request)
        yield from _texts(chunk, _text_columns(request))


def _labelled(path: Path, request: Request) -> RawData:
    rows = _chunks(path, request)
    first, names = next(rows), _text_columns(request)
    for name in names:
        first.column(name)
    labels, groups = TableLabels(first, request, [*names, *request.grouping]), Groups(request)
    if set(labels.columns) & set(names):
        raise FedspanError("one column cannot be both the text and the label. Name two.")

    def texts() -> Iterator[str]:
        for chunk in chain([first], rows):
            labels.add(chunk)
            groups.add(chunk)
            found = list(_texts(chunk, names))
            if chunk is first and not found[0]:
                raise chunk.error(0, names[0], _NOT_A_SAMPLE)
            yield from found
        if not found[-1]:
            raise chunk.error(-1, names[0], _NOT_A_SAMPLE)

    return RawData(Documents(_stored(texts(), path), request), labels.field(), groups.columns())


def _running_text(path: Path, request: Request) -> RawData:
    names, groups, counts = _text_columns(request), Groups(request), array("q")

    def passages() -> Iterator[str]:
        for chunk in _chunks(path, request):
            _refuse_unnamed(chunk, request)
            groups.add(chunk)
            for text in _texts(chunk, names):
                found = list(cut([text], request))
                counts.append(len(found))
                yield from found

    field = Passages(_stored(passages(), path), request)
    columns = {
        name: Categorical(np.repeat(owners.codes, counts), owners.names)
        for name, owners in groups.columns().items()
    }
    return RawData(field, None, columns)


def _refuse_unnamed(chunk: Chunk, request: Request) -> None:
    if not request.names("text") and "text" not in chunk.columns:
        raise FedspanError(
            f"which column of {chunk.file} is the text? Name it: Data(text=...). Instruction data "
            "takes Data(prompt=..., response=...) or Data(messages=...)."
        )


def _text_columns(request: Request) -> list[str]:
    return [normalize_name(name) for name in request.names("text")] or ["text"]


def _chunks(path: Path, request: Request, labelled: bool = True) -> Iterator[Chunk]:
    """A LEAF file is a table with the columns user, x and y."""
    done = 0
    for file, user, x, y in leaf.users(path, request, labelled):
        texts = [cell[-1] if isinstance(cell, list) and len(cell) == 5 else cell for cell in x]
        rows = range(done + 1, done + 1 + len(x))  # of Sent140's five fields, the last is the text
        yield Chunk(file, rows, {"user": Cells([user] * len(x)), "x": Cells(texts), "y": Cells(y)})
        done += len(x)
    if not done:
        yield from with_whole_patients(chunks(path, request), request)


def _texts(chunk: Chunk, names: list[str]) -> Iterator[str]:
    """Several columns, such as a title and a body, are joined as lines."""
    for index, cells in enumerate(zip(*map(chunk.column, names), strict=True)):
        for name, cell in zip(names, cells, strict=True):
            if isinstance(cell, list | dict | bytes):
                raise chunk.error(index, name, _NOT_TEXT)
        lines = (str(cell).strip() for cell in cells if cell is not None)
        yield "\n".join(filter(None, lines)).replace("\r\n", "\n").replace("\r", "\n")


def _stored(texts: Iterator[str], path: Path) -> TextStore:
    store = TextStore(texts)
    if not store.size:
        raise FedspanError(f"the text column of {path} is empty. Check Data(text=...).")
    return store
