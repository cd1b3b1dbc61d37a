"""The gate of the fast paths: a step is watched once, and passes only if it is shown to be safe.

A replayed step runs no Python, and batched clients run it once for all. So both need Python that
decides nothing: it may not read a tensor's values, draw numbers, do input or output, or change what
it can reach. Each path adds a rule about the operations on tensors.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dis import get_instructions
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from endpoint_functions.train.snapshot import Snapshot, is_known, is_standard

_OUTSIDE_WORLD = frozenset({"time", "datetime", "posix", "io", "_io", "_socket"})
_READS_VALUES = "it reads a tensor's values in Python, as .item() or an `if` does"


class Call(NamedTuple):
    """One operation on tensors."""

    operation: Any
    arguments: dict[str, Any]
    """By the names in its schema, with the defaults."""
    inputs: list[Tensor]
    results: list[Tensor]

    @property
    def name(self) -> str:
        return str(self.operation.overloadpacket.__name__)

    @property
    def written(self) -> list[Tensor]:
        return tensors_in([self.arguments[name] for name in _written(self.operation)])

    def has(self, tag: Any) -> bool:
        return tag in self.operation.tags

    @property
    def draws(self) -> bool:
        """Attention is marked as random even where it has no dropout."""
        chance = self.arguments.get("dropout_p", self.arguments.get("dropout", 1))
        return self.has(torch.Tag.nondeterministic_seeded) and bool(chance)


Rule = Callable[[Call], str | None]
"""Gives its objection to an operation, if it has one."""


@cache
def _defaults(operation: Any) -> dict[str, Any]:
    return {part.name: part.default_value for part in operation._schema.arguments}


@cache
def _written(operation: Any) -> list[str]:
    parts = operation._schema.arguments
    return [part.name for part in parts if part.alias_info and part.alias_info.is_write]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class Watch(TorchDispatchMode):
    """What was seen of a step. It only looks on, so the step is an ordinary one."""

    def __init__(self, rule: Rule) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.snapshot = Snapshot(follows_code=True)
        """All that the step's Python could reach."""
        self.objection: str | None = None
        self.called: set[str] = set()
        """The names of the functions."""
        self._rule, self._inner = rule, set[CodeType]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend a second importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profiler = sys.getprofile()
        sys.setprofile(None)  # none of this is the step's own Python
        try:
            result = func(*args, **(kwargs or {}))
            if self.objection is None and func.namespace != "profiler":
                defaults = _defaults(func)
                named = defaults | dict(zip(defaults, args, strict=False)) | (kwargs or {})
                call = Call(func, named, tensors_in(list(named.values())), tensors_in(result))
                self.objection = _depends_on_values(call) or self._rule(call)
        finally:
            sys.setprofile(profiler)
        return result

    def notice_call(self, frame: FrameType, event: str, function: Any) -> None:
        """As a profiler, it sees each function just before that runs."""
        code, home = frame.f_code, frame.f_globals.get("__name__")
        if event == "c_call":
            self.called.add(function.__name__)
            self.objection = self.objection or _is_impure(function, home)
        elif event == "call":
            self.called.add(code.co_name)
            if is_known(home) or is_standard(home):
                return
            self._inner.update(own for own in code.co_consts if isinstance(own, CodeType))
            # The closure of a function that the step itself has defined ends with the step.
            local, outer = frame.f_locals, () if code in self._inner else code.co_freevars
            closure = {name: local[name] for name in outer if name in local}
            self.snapshot.add_code(code, frame.f_globals, closure)
            if code.co_argcount:
                first = local.get(code.co_varnames[0])
                self.snapshot.add_class(
                    first if isinstance(first, type) else type(first), code.co_names
                )
            self.objection = self.objection or _rebinds(code, outer)


@contextmanager
def watching(roots: Mapping[str, object], rule: Rule) -> Iterator[Watch]:
    """Afterwards, the watch has the `objection` to what ran within this, if there is one."""
    watch = Watch(rule)
    profiler: Any = sys.getprofile()
    for name, root in roots.items():
        watch.snapshot.add(root, name)
    # Otherwise the backward pass of a GPU, with its hooks, would run on another thread.
    with torch.autograd.set_multithreading_enabled(False), watch:
        collects = gc.isenabled()
        gc.disable()  # or any library's finalizers and callbacks could pass for part of the step
        sys.setprofile(watch.notice_call)
        try:
            yield watch
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if profiler is not None and not callable(profiler):
                profiler.enable()  # cProfile's
            if collects:
                gc.enable()
    if watch.objection is None and (changed := watch.snapshot.first_change()):
        watch.objection = f"it changes {changed}"


def _depends_on_values(call: Call) -> str | None:
    if call.has(torch.Tag.data_dependent_output):
        return _READS_VALUES
    if call.name.startswith(("index", "_index")) and "indices" in call.arguments:
        has_mask = any(own.dtype == torch.bool for own in tensors_in(call.arguments["indices"]))
        fills = "values" in call.arguments and call.arguments["values"].numel() == 1
        return "it selects with a boolean mask" if has_mask and not fills else None
    if call.has(torch.Tag.dynamic_output_shape) and not call.arguments.get("output_size"):
        return f"the shape of its {call.name} depends on the data"
    return None


def _is_impure(function: Any, caller: str | None) -> str | None:
    owner, name = function.__self__, function.__name__
    if isinstance(owner, Tensor):
        return _READS_VALUES if name in ("tolist", "numpy") else None
    if is_known(caller):
        return None
    kind = owner if isinstance(owner, type) else type(owner)
    home = function.__module__ or kind.__module__
    if home == "random":
        return "it draws from Python's `random`"
    is_impure = name == "print" or (name == "next" and not is_standard(caller))
    return f"it calls {name}()" if is_impure or home in _OUTSIDE_WORLD else None


def _rebinds(code: CodeType, outer: tuple[str, ...]) -> str | None:
    for step in get_instructions(code):
        is_outer = step.opname == "STORE_DEREF" and step.argval in outer
        if is_outer or step.opname == "STORE_GLOBAL":
            return f"it changes {step.argval}"
    return None


class StaysOnDevice:
    """The rule of replay: all work is the device's, and writes only to new tensors or to `own`."""

    def __init__(self, device: torch.device, own: Iterable[Tensor]) -> None:
        self._device, self._writable = device, set(map(_memory, own))
        self.used: dict[int, Tensor] = {}
        """Tensors from before the step. A graph has their addresses, so they must outlive it."""

    def __call__(self, call: Call) -> str | None:
        inputs = call.inputs
        if any(own.layout != torch.strided for own in (*inputs, *call.results)):
            return "it uses sparse tensors"
        if call.name == "lift_fresh":
            return "it makes a tensor of Python's values, as torch.tensor() does"
        places = {own.device for own in (*inputs, *call.results)}
        if call.name in ("_to_copy", "copy_") and len(places) > 1:
            return "it moves a tensor between the CPU and the device"
        if call.draws and (self._device not in places or call.arguments.get("generator")):
            return "it draws from a generator other than the device's"
        if call.draws and "rnn" in call.name:
            return "the dropout of its recurrent layer keeps a state of its own"
        for own in inputs:
            if _memory(own) not in self._writable:
                self.used.setdefault(_memory(own), own.detach())
        if call.name != "set_" and any(
            own.numel() and _memory(own) in self.used for own in call.written
        ):
            return "it writes to a weight, or to a tensor that is not in the state dict"
        self._writable |= set(map(_memory, call.results)) - self.used.keys()
        return None


def _memory(tensor: Tensor) -> int:
    """The same for a tensor's views, on a device that shows where they are."""
    has_address = tensor.device.type != "lazy" and tensor.layout == torch.strided
    return (has_address and tensor.untyped_storage().data_ptr()) or id(tensor)


_ALONG = {
    *("_softmax", "_log_softmax", "_safe_softmax", "sum", "mean", "amax", "amin", "max", "min"),
    *("var", "std", "var_mean", "logsumexp", "linalg_vector_norm", "cumsum", "glu", "cat", "stack"),
    *("slice", "select", "split", "split_with_sizes", "unbind", "transpose", "flip", "unfold"),
}
"""They work along the dimensions that they are given."""
_IN_ORDER = {
    *("view", "_unsafe_view", "squeeze", "unsqueeze", "expand", "detach", "alias", "clone"),
    *("_to_copy", "copy_", "zeros_like", "ones_like", "empty_like", "masked_fill", "masked_fill_"),
    *("hardswish", "hardswish_", "hardtanh", "hardtanh_", "leaky_relu_", "elu_", "gelu", "silu_"),
    *("leaky_relu", "elu", "softplus", "hardsigmoid", "mish", "log_sigmoid_forward", "bmm"),
}
"""They keep the values' order or work on each alone, as do those that torch calls pointwise."""
_LAYERS = {
    **dict.fromkeys(("convolution", "native_layer_norm", "native_group_norm"), "input"),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), "input"),
    "addmm": "mat1",
    "mm": "self",
    "embedding": "indices",
    "_prelu_kernel": "self",
    "_transformer_encoder_layer_fwd": "src",
    "_native_batch_norm_legit_no_training": "input",
}
"""They treat each row of this argument alike, whatever the others are."""


class KeepsRowsApart:
    """The rule of shared batches: no sample's values, nor its place, can reach another sample.

    Each tensor that stems from the batch must hold the samples in order along its first dimension.
    """

    def __init__(self, batch: Tensor, forbidden: Iterable[Tensor] = ()) -> None:
        self._rows, self._forbidden = len(batch), set(map(_memory, forbidden))
        self._of_batch = {_memory(batch): batch}  # held, so that no address is used again
        self.program: list[object] = []
        """The operations with their plain arguments, but for those that only give a shape."""

    def stems_from_batch(self, tensor: Tensor) -> bool:
        return _memory(tensor) in self._of_batch

    def __call__(self, call: Call) -> str | None:
        if any(_memory(own) in self._forbidden for own in call.inputs):
            return "it uses a weight outside its layer"
        if call.draws:
            return "it draws random numbers"
        if call.name != "detach":
            plain = {
                k: v
                for k, v in call.arguments.items()
                if k not in ("size", "N") and not tensors_in(v)
            }
            constants = [own.tolist() for own in call.results if call.name == "lift_fresh"]
            self.program.append((call.name, repr(plain), constants))
        if not all(map(self.stems_from_batch, call.written)):
            return "it writes to a tensor that all the samples share"
        if not any(map(self.stems_from_batch, call.inputs)):
            return None
        result = call.results[0] if call.results else None
        if result is None or not self._has_rows(result) or not self._is_by_row(call, result):
            return f"its {call.name} may mix the samples of a batch"
        self._of_batch |= {_memory(own): own for own in call.results}
        return None

    def _has_rows(self, tensor: Tensor) -> bool:
        return bool(tensor.ndim and len(tensor) and len(tensor) % self._rows == 0)

    def _is_by_row(self, call: Call, result: Tensor) -> bool:
        name, arguments, inputs = call.name, call.arguments, call.inputs
        own = list(filter(self.stems_from_batch, inputs))
        shared = [each for each in inputs if not self.stems_from_batch(each)]
        if not all(map(self._has_rows, own)):
            return False
        if name in _LAYERS:
            is_only = len(own) == 1 and own[0] is arguments[_LAYERS[name]]
            spans_rows = len(arguments.get("normalized_shape", ())) == result.ndim
            spans_rows |= name == "addmm" and arguments["self"].shape[:-1].numel() > 1
            return is_only and not (spans_rows or arguments.get("training"))
        if name == "index":
            columns = tensors_in(arguments["indices"])
            return arguments["indices"][0] is None and len(columns) == len(shared) == 1
        if "pool" in name or name.startswith(("upsample", "reflection_pad", "replication_pad")):
            return not shared and len(result) == len(own[0])
        if name == "constant_pad_nd":
            return len(arguments["pad"]) < 2 * result.ndim
        if name == "permute":
            return bool(arguments["dims"][0] % result.ndim == 0)
        if name in _ALONG and not call.has(torch.Tag.pointwise):
            named = [arguments.get(key) for key in ("dim", "dims", "dim0", "dim1", "dimension")]
            dims = [n for each in named for n in (each if isinstance(each, list) else [each])]
            ndim = result.ndim if name == "stack" else own[0].ndim
            is_whole = name == "slice" and result.shape == own[0].shape
            along = [n % ndim for n in dims if n is not None]
            return is_whole or (not shared and bool(along) and 0 not in along)
        if "view" in name or "squeeze" in name:
            return name in _IN_ORDER
        if name in _IN_ORDER or "scaled_dot_product" in name or call.has(torch.Tag.pointwise):
            are_aligned = all((each.ndim, len(each)) == (result.ndim, len(result)) for each in own)
            return are_aligned and all(each.ndim < result.ndim or len(each) == 1 for each in shared)
        return False
