"""Chats as OpenAI, ShareGPT and TRL write them, brought to the form that chat templates take.

Errors name a message by its number, and quote nothing of it.
"""

import json
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.text.chat import REASONING, Dialogue, answers

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_TEXT_KEYS = ("name", "tool_call_id", *REASONING)
_KEYS = ("role", "content", "weight", "tool_calls", "function_call", *_TEXT_KEYS)
_SHAPE = 'a chat is a list of messages such as {"role": "user", "content": "Hello"}. Write it so.'


def read_chat(cell: Any) -> Dialogue:
    return _with_an_answer(_messages(_decoded(cell)))


def read_completion(prompt: Any, completion: Any) -> Dialogue | None:
    """TRL's pair, if either half is a list of messages. Only the completion is learned."""
    halves = [_decoded(prompt), _decoded(completion)]
    # As text, one half may be a task about a chat. A CSV file has both halves as text.
    if not (all(map(_is_chat, halves)) or _is_chat(prompt) or _is_chat(completion)):
        return None
    asked, answered = (
        _messages(half if _is_chat(half) else [{"role": role, "content": cell}])
        for half, cell, role in zip(
            halves, (prompt, completion), ("user", "assistant"), strict=True
        )
    )
    return _with_an_answer([message | {"weight": 0} for message in asked] + answered)


def with_tools(dialogue: Dialogue, cell: Any) -> Dialogue:
    """The functions that the model was offered, if the cell lists any, go on the first message."""
    listed = _decoded(cell)
    if not (listed and isinstance(listed, list) and all(map(_is_function, listed))):
        return dialogue
    tools = [{"type": "function", "function": tool.get("function", tool)} for tool in listed]
    return [dialogue[0] | {"tools": tools}, *dialogue[1:]]


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoded(cell: Any) -> Any:
    """A CSV file holds a list as JSON. Other text gives None."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return None


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def _is_function(value: Any) -> bool:
    function = value.get("function", value) if isinstance(value, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _with_an_answer(chat: Dialogue) -> Dialogue:
    if not answers(chat):
        raise FedspanError(
            "no message is the assistant's, with a weight other than 0. Add its answer, or remove "
            "the row."
        )
    return chat


def _messages(listed: Any) -> Dialogue:
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise FedspanError(_SHAPE)
    return [_message(each, f"message {number}") for number, each in enumerate(listed, 1)]


def _message(written: dict[str, Any], which: str) -> dict[str, Any]:
    named = ((normalize_name(key), value) for key, value in written.items())
    given = {_SHAREGPT_KEYS.get(key, key): value for key, value in named if value not in (None, [])}
    if not isinstance(speaker := given.get("role"), str):
        raise FedspanError(_SHAPE)
    if given.keys() - _KEYS:
        raise FedspanError(
            f"{which} has keys beside those that are read: {', '.join(_KEYS)}. Remove the others, "
            "as with Data(prepare=...)."
        )
    if (speaker := normalize_name(speaker)) not in _ROLES:
        raise FedspanError(f"the role of {which} must be one of {', '.join(_ROLES)}.")
    if given.get("weight", 1) not in (0, 1):
        raise FedspanError(f"the weight of {which} must be 1 to learn it, or 0 not to.")
    calls = given.get("tool_calls") or given.get("function_call")
    if speaker == "function_call":
        calls = given.pop("content", "")
    message: dict[str, Any] = {"role": _ROLES[speaker]}
    message["content"] = _text(given.get("content", None if calls is None else ""), which)
    message |= {key: _text(given[key], which) for key in _TEXT_KEYS if key in given}
    if calls is not None:
        calls = _decoded(calls)
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, which) for call in listed]
    if given.get("weight") == 0:
        message["weight"] = 0
    if answers([message]) and not (message["content"].strip() or calls):
        raise FedspanError(f"{which} is an empty answer. Fill it in, or remove it.")
    return message


def _text(content: Any, which: str) -> str:
    if isinstance(content, str | int | float):
        return plain_line_ends(str(content))
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise FedspanError(_SHAPE)
    if not all(isinstance(part.get("text"), str) for part in content):
        raise FedspanError(
            f"{which} has a part that is not text, such as an image, which a language model "
            "cannot read. Remove it, or the row."
        )
    return plain_line_ends("".join(part["text"] for part in content))


def _call(call: Any, which: str) -> dict[str, Any]:
    """OpenAI writes the arguments as JSON in a text, which a template would quote once more."""
    function = call.get("function", call) if _is_function(call) else {}
    arguments = _decoded(function.get("arguments") or {})
    if not (function and isinstance(arguments, dict)):
        raise FedspanError(
            f"a tool call in {which} needs a name, and a JSON object as its arguments. Correct it."
        )
    made = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"], **made} if call.get("id") else made
