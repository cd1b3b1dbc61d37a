"""Instruction data in a table: a prompt and a response, or a chat's messages, in each row."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.fields import RawData, TrainTest
from endpoint_functions.data.sources.names import MISSING, normalize_name
from endpoint_functions.data.sources.request import Request, located
from endpoint_functions.data.tables.chunks import Chunk, chunks
from endpoint_functions.data.tables.reader import Groups
from endpoint_functions.data.text.chat import Dialogue
from endpoint_functions.data.text.chat_formats import (
    plain_line_ends,
    read_chat,
    read_completion,
    with_tools,
    without_nulls,
)
from endpoint_functions.data.text.dialogues import Dialogues
from endpoint_functions.data.text.store import TextStore

_PERHAPS_MISSING = (
    "some responses are only NA, NULL or the like, and are learned as answers. If they mean that "
    "the response is missing, remove their rows"
)


def read(request: Request) -> TrainTest:
    if request.target != "tokens":
        raise FedspanError(
            'prompt, response and messages are for a language model. Use objective="causal_lm".'
        )
    named = [len(request.names(option)) for option in ("prompt", "response", "messages")]
    if named != [0, 0, 1] and not (named[0] and named[1:] == [1, 0]):
        raise FedspanError(
            "name the columns of instruction data with Data(prompt=..., response=...), or else "
            "with Data(messages=...). Only the prompt may be several columns."
        )
    if set(map(normalize_name, request.names("response"))) & set(_names(request, "prompt")):
        raise FedspanError("one column cannot be both the prompt and the response. Name two.")
    located(request)
    return request.each_split(lambda path: _source(path, request))


def _source(path: Path, request: Request) -> RawData:
    groups = Groups(request)

    def records() -> Iterator[str]:
        for chunk in chunks(path, request):
            groups.add(chunk)
            yield from (json.dumps(row, ensure_ascii=False) for row in _dialogues(chunk, request))

    return RawData(Dialogues(TextStore(records()), request, path), None, groups.columns())


def _names(request: Request, option: str) -> list[str]:
    return [normalize_name(name) for name in request.names(option)]


def _dialogues(chunk: Chunk, request: Request) -> Iterator[Dialogue]:
    names = [name for key in ("messages", "prompt", "response") for name in _names(request, key)]
    columns = [chunk.column(name) for name in names]
    offered = chunk.column("tools") if "tools" in chunk.columns else [None] * len(chunk.rows)
    for index, row in enumerate(zip(*columns, offered, strict=True)):
        *cells, tools = map(without_nulls, row) if chunk.file.suffix == ".parquet" else row
        try:
            if request.names("messages"):
                chat: Dialogue | None = read_chat(*cells)
            else:
                chat = read_completion(*cells) if len(cells) == 2 else None
        except FedspanError as error:
            raise chunk.error(index, " or ".join(names), str(error)) from None
        named = dict(zip(names, cells, strict=True))
        yield with_tools(chat, tools) if chat else _pair(named, chunk, index, request)


def _pair(cells: dict[str, Any], chunk: Chunk, index: int, request: Request) -> Dialogue:
    """Several columns, such as an instruction and its input, are joined as lines."""
    pair = []
    for role in ("prompt", "response"):
        names = _names(request, role)
        lines = [_text(cells[name], chunk, index, name) for name in names]
        if not (content := "\n".join(filter(str.strip, lines))):
            raise chunk.error(index, names[0], "it is empty. Fill it in, or remove the row.")
        if role == "response" and content.strip().lower() in MISSING:
            request.warn(_PERHAPS_MISSING)
        pair.append({"role": role, "content": content})
    return pair


def _text(cell: Any, chunk: Chunk, index: int, column: str) -> str:
    if isinstance(cell, list | dict | bytes):
        raise chunk.error(index, column, "this must be text. For chats, use Data(messages=...).")
    return "" if cell is None else plain_line_ends(str(cell))
