"""Instruction data in a table: a prompt and a response, or a chat's messages, in each row."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.fields import RawData, TrainTest
from endpoint_functions.data.sources.missing import MISSING
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.sources.request import Request, located
from endpoint_functions.data.tables.chunks import Chunk, chunks
from endpoint_functions.data.tables.reader import Groups
from endpoint_functions.data.text.chat import ANSWERING, Dialogue
from endpoint_functions.data.text.dialogues import Dialogues
from endpoint_functions.data.text.store import TextStore

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAPE = 'a chat is a list of messages such as {"role": "user", "content": "Hello"}. Write it so.'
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
    read_chunk = _chats if request.names("messages") else _pairs

    def records() -> Iterator[str]:
        for chunk in chunks(path, request):
            groups.add(chunk)
            yield from (json.dumps(row, ensure_ascii=False) for row in read_chunk(chunk, request))

    return RawData(Dialogues(TextStore(records()), request, path), None, groups.columns())


def _names(request: Request, option: str) -> list[str]:
    return [normalize_name(name) for name in request.names(option)]


def _pairs(chunk: Chunk, request: Request) -> Iterator[Dialogue]:
    """Several columns, such as an instruction and its input, are joined as lines."""
    for index in range(len(chunk.rows)):
        pair = []
        for role in ("prompt", "response"):
            names = _names(request, role)
            lines = [_text(chunk.column(name)[index], chunk, index, name) for name in names]
            if not (content := "\n".join(filter(str.strip, lines))):
                raise chunk.error(index, names[0], "it is empty. Fill it in, or remove the row.")
            if role == "response" and content.strip().lower() in MISSING:
                request.warn(_PERHAPS_MISSING)
            pair.append({"role": role, "content": content})
        yield pair


def _text(cell: Any, chunk: Chunk, index: int, column: str) -> str:
    if isinstance(cell, list | dict | bytes):
        raise chunk.error(index, column, "this must be text. For chats, use Data(messages=...).")
    return "" if cell is None else _with_plain_line_ends(str(cell))


def _chats(chunk: Chunk, request: Request) -> Iterator[Dialogue]:
    [column] = _names(request, "messages")
    for index, cell in enumerate(chunk.column(column)):
        try:
            chat = _chat(cell)
        except FedspanError as error:
            raise chunk.error(index, column, str(error)) from None
        yield chat


def _chat(cell: Any) -> Dialogue:
    try:
        messages = json.loads(cell) if isinstance(cell, str) else cell  # as a CSV file holds it
    except (ValueError, RecursionError):
        raise FedspanError(_SHAPE) from None
    if not isinstance(messages, list):
        raise FedspanError(_SHAPE)
    chat = [_message(message, number) for number, message in enumerate(messages, 1)]
    if not any(message["role"] in ANSWERING for message in chat):
        raise FedspanError("no message is the assistant's. Add its answer, or remove the row.")
    return chat


def _message(written: Any, number: int) -> dict[str, str]:
    if not isinstance(written, dict):
        raise FedspanError(_SHAPE)
    message = {normalize_name(key): value for key, value in written.items() if value is not None}
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not isinstance(content, str | int | float):
        raise FedspanError(_SHAPE)
    if len(message) > 2:
        raise FedspanError(
            f"message {number} has keys beside role and content, which are not read. Write what "
            "they say into the content, and remove them."
        )
    role, content = normalize_name(role), _with_plain_line_ends(str(content))
    if role not in _ROLES:
        raise FedspanError(f"the role of message {number} must be one of {', '.join(_ROLES)}.")
    if role in ANSWERING and not content.strip():
        raise FedspanError(f"message {number} is an empty answer. Fill it in, or remove it.")
    return {"role": role, "content": content}


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
