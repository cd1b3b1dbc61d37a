"""What Python objects hold, so that a change to them can be found, undone and made again."""

import logging
import pickle
import random
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from endpoint_functions.common.tensor_hooks import hooks_of, set_hooks

ABSENT = ...
"""In a change to a dict, the value of a key that was removed."""
_PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})
_LARGEST_ARRAY, _LONGEST_PATH = 1 << 24, 1000
_MARKS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def is_known(module: str | None) -> bool:
    """Whether code of this module is torch's or fedspan's, which keeps no state of a step."""
    return (module or "").partition(".")[0] in ("torch", "endpoint_functions")


def is_standard(module: str | None) -> bool:
    return (module or "").partition(".")[0] in sys.stdlib_module_names


class Snapshot:
    """All that can be reached from some objects, each part under a path that its copies share.

    It notes what containers hold, where generators stand, and each tensor's `requires_grad` and
    hooks, but no tensor's values. With `follows_code`, it also notes what functions refer to.
    """

    def __init__(self, *, follows_code: bool = False) -> None:
        self.objects: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self.tensors: dict[str, Tensor] = {}
        self.outside: set[int] = set()
        """The ids of the objects that functions lead to, and which no copy would replace."""
        self._follows_code, self._in_code = follows_code, 0
        self._held: dict[str, Any] = {}
        self._dicts: list[dict[Any, Any]] = []
        self._lists: list[Any] = []
        self._others: list[str] = []
        self._names: dict[tuple[int, str], tuple[Any, object]] = {}
        self._outline: tuple[list[Any], list[Any]] | None = None

    def add(self, value: Any, path: str) -> None:
        if type(value) in _PLAIN or len(path) > _LONGEST_PATH:
            return
        if self._in_code:
            self.outside.add(id(value))
        if id(value) in self.paths:
            return
        while path in self.objects:
            path += "'"
        self.objects[path], self.paths[id(value)], self._outline = value, path, None
        if (held := _read(value)) is not None:
            self._held[path] = held
            if isinstance(value, Tensor):
                self.tensors[path] = value
            elif isinstance(value, dict):
                self._dicts.append(value)
            elif isinstance(value, list | deque | set):
                self._lists.append(value)
            else:
                self._others.append(path)
        for step, part in _parts(value):
            self.add(part, path + step)
        if self._follows_code and isinstance(value, FunctionType):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            closure = {}
            for name, cell in cells:
                with suppress(ValueError):  # it is empty
                    closure[name] = cell.cell_contents
            self.add_code(value.__code__, value.__globals__, closure)

    def add_code(self, code: CodeType, namespace: dict[str, Any], given: dict[str, Any]) -> None:
        """What a function names: its globals, their attributes, and what its closure was given."""
        if is_known(namespace.get("__name__")) or is_standard(namespace.get("__name__")):
            return
        self._in_code += 1
        self._add_names(namespace, code.co_names, set())
        for name, value in given.items():
            self.add(value, name)
        self._in_code -= 1

    def add_class(self, kind: type, names: tuple[str, ...]) -> None:
        self._in_code += 1
        self._add_attributes(kind, names, set())
        self._in_code -= 1

    def _add_names(self, namespace: Any, names: tuple[str, ...], visited: set[int]) -> None:
        for name in names:
            if (value := namespace.get(name, ABSENT)) is ABSENT:
                continue
            self._names.setdefault((id(namespace), name), (namespace, value))
            if isinstance(value, ModuleType | type):
                self._add_attributes(value, names, visited)
            elif not isinstance(value, FunctionType):  # it is added if it is called
                self.add(value, name)

    def _add_attributes(self, owner: Any, names: tuple[str, ...], visited: set[int]) -> None:
        for each in owner.__mro__ if isinstance(owner, type) else [owner]:
            home = each.__module__ if isinstance(each, type) else each.__name__
            if id(each) not in visited and not is_known(home) and home not in ("sys", "builtins"):
                visited.add(id(each))
                self._add_names(vars(each), names, visited)

    def first_change(self) -> str | None:
        """The name of something that is no longer as it was."""
        for (_, name), (namespace, value) in self._names.items():
            if not _same(namespace.get(name, ABSENT), value):
                return name
        for path, change in self.changes().items():
            return shown(path, next(iter(change)) if isinstance(change, dict) else None)
        return None

    def changes(self) -> dict[str, Any]:
        """By path, what each changed part holds now. Of a dict, only the changed keys."""
        found = {}
        for path in self._suspects():
            now, before = _read(self.objects[path]), self._held[path]
            if isinstance(now, dict):
                keys = {**before, **now}
                now = {key: now.get(key, ABSENT) for key in keys}
                now = {k: v for k, v in now.items() if not _same(v, before.get(k, ABSENT))}
                if now:
                    found[path] = now
            elif not _same(now, before):
                found[path] = now
        return found

    def restore(self) -> bool:
        """Put everything back, and say whether there was need."""
        suspects = self._suspects()
        for path in suspects:
            _write(self.objects[path], self._held[path])
        if len(suspects) > len(self._others):
            self._outline = self._read_outline()  # a tensor keeps its emptied dict of hooks
        return len(suspects) > len(self._others)

    def apply(self, changes: dict[str, Any]) -> None:
        """Make the `changes` of a copy."""
        for path in changes.keys() & self._held.keys():
            own, change = self.objects[path], changes[path]
            if isinstance(own, dict):
                change = {k: v for k, v in {**own, **change}.items() if v is not ABSENT}
            _write(own, change)

    def is_untouched(self) -> bool:
        """Whether all containers and tensors are. Nearly always so, and found without a loop."""
        if self._outline is None:
            self._outline = self._read_outline(self._held)
        (shape, items), (was_shape, were_items) = self._read_outline(), self._outline
        return shape == was_shape and all(map(is_, items, were_items))

    def _suspects(self) -> list[str]:
        return self._others if self.is_untouched() else list(self._held)

    def _read_outline(self, held: dict[str, Any] | None = None) -> tuple[list[Any], list[Any]]:
        dicts, lists, tensors = self._dicts, self._lists, self.tensors.values()
        marks: list[Any] = list(map(_MARKS, tensors))
        if held is not None:
            dicts, lists = ([held[self.paths[id(own)]] for own in side] for side in (dicts, lists))
            if not all(_same(_read(own), held[path]) for path, own in self.tensors.items()):
                marks = []
        shape = [*map(len, dicts), *map(len, lists), *marks]
        values = map(dict.values, filter(None, dicts))
        return shape, [*chain.from_iterable(values), *chain.from_iterable(lists)]


def shown(path: str, key: object = None) -> str:
    """As the user would write it."""
    return re.sub(r"'|\._(modules|buffers|parameters)\b", "", path + _step(key))


def _step(key: object) -> str:
    return f".{key}" if isinstance(key, str) else ""


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for place, (key, item) in enumerate(list(value.items())):
            yield _step(key) or f"[{place}]", item  # a hook's key differs between processes
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{place}]", item) for place, item in enumerate(value))
    elif isinstance(value, MethodType | BuiltinMethodType):
        if not isinstance(value.__self__, ModuleType):
            yield ".__self__", value.__self__
    elif isinstance(value, partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, Tensor):
        yield from ((f".{name}", getattr(value, name)) for name in _OF_TENSORS)
    elif hasattr(value, "__dict__") and _is_opened(value):
        yield "", vars(value)


_OF_TENSORS = ("__dict__", "_backward_hooks", "_post_accumulate_grad_hooks")


def _is_opened(value: object) -> bool:
    """Files, locks and loggers belong to the process, and not to whoever refers to them."""
    if isinstance(value, nn.Module | SimpleNamespace | Namespace):
        return True
    if isinstance(value, type | ModuleType | logging.Filterer | logging.LoggerAdapter):
        return False
    home = type(value).__module__
    return not (is_standard(home) or home.startswith("endpoint_functions.train"))


def _read(value: Any) -> Any:
    """What it holds, or None if that cannot change or cannot be told."""
    match value:
        case dict():
            return dict(value)
        case list() | deque() | set():
            return list(value)
        case Tensor():
            return value.requires_grad, hooks_of(value)
        case np.ndarray() if value.nbytes <= _LARGEST_ARRAY and not value.dtype.hasobject:
            return value.tobytes()
        case torch.Generator():
            return value.get_state().numpy().tobytes()
        case np.random.Generator():
            return pickle.dumps(value.bit_generator.state)
        case np.random.RandomState():
            return pickle.dumps(value.get_state(legacy=False))
        case random.Random() if not isinstance(value, random.SystemRandom):
            return pickle.dumps(value.getstate())
    return None


def _write(value: Any, held: Any) -> None:
    now = _read(value)
    if isinstance(value, dict | list | deque | set):
        is_dict = isinstance(value, dict)
        one, other = ([*own, *own.values()] if is_dict else own for own in (now, held))
        if len(one) != len(other) or not all(map(is_, one, other)):
            value.clear()
            (value.update if isinstance(value, dict | set) else value.extend)(held)
    elif _same(now, held):
        return
    elif isinstance(value, Tensor):
        value.requires_grad_(held[0])
        set_hooks(value, held[1])
    elif isinstance(value, np.ndarray):
        value[...] = np.frombuffer(held, value.dtype).reshape(value.shape)
    elif isinstance(value, torch.Generator):
        value.set_state(torch.frombuffer(bytearray(held), dtype=torch.uint8))
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = pickle.loads(held)
    else:
        (value.setstate if isinstance(value, random.Random) else value.set_state)(
            pickle.loads(held)
        )


def _same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) in (list, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return type(one) in _PLAIN and bool(one == other)
