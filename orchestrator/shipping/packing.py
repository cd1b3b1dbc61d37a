"""Pickling the user's objects for a site, together with the source of their modules."""

import base64
import functools
import gc
import hashlib
import importlib
import io
import json
import operator
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from endpoint_functions.code import unpack
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.tensor_hooks import hooks_of
from endpoint_functions.common.weights import is_dense
from endpoint_functions.wire.tensors import raw_bytes
from orchestrator.shipping.modules import imported_by, sources_of

_CLASS_MAKERS = ("_make_skeleton_class", "_make_skeleton_enum")


@dataclass(frozen=True)
class Package:
    payload: bytes
    sha256: str
    bytecode: tuple[str, ...]  # what no file defines, and so needs this minor version of Python


def pack(value: object, *, hollow: Iterable[Tensor] = ()) -> Package:
    """Pickle `value` for a `CodeLoader`. Tensors in `hollow` arrive as zeros, at no cost."""
    unpack.packing_processes.add(os.getpid())
    body = io.BytesIO()
    pickler = _Pickler(body, hollow)
    try:
        pickler.dump(value)
    except Exception as error:  # a __reduce__ may raise anything
        raise FedspanError(_refusal(pickler.latest[0], error)) from error
    bytecode = tuple(sorted(pickler.bytecode))
    header = {
        "format": unpack.FORMAT,
        "python": unpack.PYTHON,
        "bytecode": bytecode,
        "sources": {
            name: [source.path, base64.b64encode(source.text).decode(), source.is_package]
            for name, source in sources_of(pickler.modules).items()
        },
    }
    payload = json.dumps(header).encode() + b"\n" + body.getbuffer()
    return Package(payload, hashlib.sha256(payload).hexdigest(), bytecode)


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self.reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO, hollow: Iterable[Tensor]) -> None:
        super().__init__(file, protocol=5)
        self.modules: set[str] = set()
        self.bytecode: set[str] = set()
        self.latest: list[object] = [None]
        self._hollow = {_memory_of(tensor): tensor for tensor in hollow}
        self._globals: dict[int, _Call] = {}
        self._data: dict[Hashable, _Call] = {}

    def reducer_override(self, value: Any) -> Any:
        self.latest[0] = value
        if isinstance(value, Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            return _reduce_parametrized(value)
        if isinstance(value, CodeType):
            # Cloudpickle may blank the file's name, by which a traceback finds the user's line.
            maker, args = self.dispatch_table[CodeType](value)
            naming = operator.methodcaller("replace", co_filename=value.co_filename)
            return naming, (_Call(maker, *args),)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            # Cloudpickle knows only plain modules, and torch.backends.cudnn is of a subclass.
            if type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
                return importlib.import_module, (value.__name__,)
        elif isinstance(value, type | FunctionType):
            return self._reduce_code(value)
        elif isinstance(value, functools._lru_cache_wrapper):
            home = value.__wrapped__.__module__
            if home == "__main__":  # it would be pickled as a name that the worker lacks
                cache = _Call(functools.partial(functools.lru_cache, **value.cache_parameters()))
                return operator.call, (cache, value.__wrapped__)
            self.modules.add(home)
        return super().reducer_override(value)

    def _reduce_code(self, value: type | FunctionType) -> Any:
        if isinstance(value.__module__, str):
            self.modules.add(value.__module__)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:  # by name
            return reduced
        maker, args, *rest = reduced
        if isinstance(value, FunctionType):
            self.modules.update(imported_by(value.__code__))
            args = (args[0], self._shared_globals(value, args[1]), *args[2:])
        elif maker.__name__ in _CLASS_MAKERS:
            args = (*args[:-2], _Call(unpack.class_identity, args[-2]), args[-1])
        else:
            return reduced
        self.bytecode.add(_outermost_name(value))
        return maker, args, *rest

    def _shared_globals(self, function: FunctionType, basics: dict[str, Any]) -> _Call:
        """Cloudpickle would give a script's functions another dict of globals in each package."""
        script = id(function.__globals__)
        if script not in self._globals:
            self._globals[script] = _Call(unpack.script_globals, str(script), basics)
        return self._globals[script]

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor) and not tensor.is_meta:
            is_parameter = isinstance(tensor, nn.Parameter)
            args = self._data_of(tensor), is_parameter, tensor.requires_grad and tensor.is_leaf
            hooks = hooks_of(tensor) if tensor.requires_grad and tensor.is_leaf else ([], [])
            attributes = (
                vars(tensor) | {unpack.HOOKS: hooks} if any(hooks) else vars(tensor)
            ) or None
            return unpack.make_tensor, args, attributes, None, None, unpack.set_attributes
        if isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return NotImplemented
        if tensor.is_cpu and tensor._base is None:
            return NotImplemented
        return tensor.detach().to("cpu", copy=True).__reduce_ex__(5)

    def _data_of(self, tensor: Tensor) -> _Call:
        """Only the elements that the tensor shows, and once for all tensors that show the same."""
        memory = _memory_of(tensor)
        if memory not in self._data:
            hollow = memory in self._hollow
            raw = None if hollow else pickle.PickleBuffer(raw_bytes(tensor).numpy().data)
            stride = torch.empty_like(tensor, device="meta").stride()
            shape = tuple(tensor.shape)
            self._data[memory] = _Call(unpack.make_data, tensor.dtype, shape, stride, raw)
        return self._data[memory]


def _memory_of(tensor: Tensor) -> Hashable:
    if not (tensor.is_cpu or tensor.is_cuda) or not tensor.numel() or not is_dense(tensor):
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view


def _reduce_parametrized(module: Any) -> tuple[Any, ...]:
    """torch refuses to pickle these, because it makes their class on the fly."""
    plain: Any = parametrize.type_before_parametrizations(module)
    state = plain.__getstate__(module)
    # weight_norm adds a closure that reads old checkpoints; it would have to travel as bytecode.
    hooks = state["_load_state_dict_pre_hooks"]
    state["_load_state_dict_pre_hooks"] = type(hooks)(
        (key, hook)
        for key, hook in hooks.items()
        if getattr(hook.hook, "__name__", "") != "_weight_norm_compat_hook"
    )
    return unpack.make_parametrized, (plain, list(module.parametrizations)), state


def _outermost_name(value: type | FunctionType) -> str:
    """`Net` for Net.forward, and `build.<locals>.<lambda>` as it is."""
    scope, marker, local = value.__qualname__.rpartition("<locals>.")
    return scope + marker + local.partition(".")[0]


def _refusal(culprit: object, error: Exception) -> str:
    holders = (holder for holder in gc.get_referrers(culprit) if isinstance(holder, dict))
    names = (key for holder in holders for key, item in list(holder.items()) if item is culprit)
    name = next((key for key in names if isinstance(key, str) and key.isidentifier()), None)
    what = f"a {type(culprit).__name__}" + (f" named {name!r}" if name else "")
    return (
        f"{what} cannot be sent to a site ({error}). It is held by your model, data, objective or "
        "loop, or is a global that one of them uses. Create it inside the function that needs it"
    )
