"""Nested lists, tuples and dicts as JSON, which has no tuples and only text for keys.

A tuple is {"tuple": [...]}, and a dict {"dict": [[key, value], ...]}. Any other object in the JSON
is its writer's own, so no value of a user's can be taken for one.
"""

from collections.abc import Callable
from typing import Any


def to_json(value: Any, other: Callable[[Any], Any]) -> Any:
    """`other` writes all else, subclasses too, as those may behave in their own way."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [to_json(item, other) for item in value]
    if type(value) is tuple:
        return {"tuple": to_json(list(value), other)}
    if type(value) is dict:
        return {"dict": to_json(list(map(list, value.items())), other)}
    return other(value)


def from_json(value: Any, other: Callable[[dict[str, Any]], Any]) -> Any:
    match value:
        case list():
            return [from_json(item, other) for item in value]
        case {"tuple": list(items)}:
            return tuple(from_json(items, other))
        case {"dict": list(pairs)}:
            return dict(from_json(pairs, other))
    return other(value) if isinstance(value, dict) else value
