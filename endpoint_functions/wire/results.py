"""A task's result as one tensor file: JSON values, tensors and NumPy arrays, and never a pickle.

The value's outline is JSON, kept as a tensor of bytes.
"""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.common.values import from_json, to_json
from endpoint_functions.common.weights import is_dense
from endpoint_functions.wire.tensors import Tensors

MOST_BYTES = 2 * 2**30
MOST_OUTLINE_BYTES = 64 * 2**20
MOST_TENSORS = 100_000
_OUTLINE = "outline"
_PLAIN = (bool, int, float, str)
_ALLOWED = (
    "A result holds only None, numbers, text, lists, tuples, dicts, tensors and NumPy arrays of "
    "numbers. Convert it first, as with frame.to_dict('list') or model.state_dict()"
)


def as_tensors(value: object) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    try:
        text = json.dumps(_outline(value, tensors), separators=(",", ":")).encode()
    except RecursionError:
        raise FedspanError("the result holds itself, or is nested too deeply") from None
    if len(text) > MOST_OUTLINE_BYTES or len(tensors) > MOST_TENSORS:
        raise FedspanError(
            f"the result has over {MOST_OUTLINE_BYTES // 2**20} MiB of JSON values or over "
            f"{MOST_TENSORS:,} tensors, the limits. Return many numbers as one tensor or array"
        )
    return {_OUTLINE: torch.frombuffer(bytearray(text), dtype=torch.uint8), **tensors}


def from_tensors(tensors: Tensors) -> Any:
    """The value again, in memory of its own. The file came from a site, so it is not trusted."""
    unused = set(tensors) - {_OUTLINE}

    def build(part: dict[str, Any]) -> Any:
        kind = "array" if "array" in part else "tensor"
        name = part[kind]
        unused.remove(name)  # each once, or a small file could fill the memory
        tensor = tensors[name].clone()
        return tensor.numpy() if kind == "array" else tensor

    try:
        outline = tensors[_OUTLINE]
        if outline.nbytes > MOST_OUTLINE_BYTES:
            raise ValueError
        return from_json(json.loads(outline.numpy().tobytes()), build)
    except (KeyError, RecursionError, RuntimeError, TypeError, ValueError):
        raise BadReplyError("its result is not made of JSON values and tensors") from None


def _outline(value: Any, tensors: dict[str, Tensor]) -> Any:
    return to_json(value, lambda item: _other(item, tensors))


def _other(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if isinstance(value, _PLAIN):
        return value
    for plain in (list, tuple, dict):
        if isinstance(value, plain):
            return _outline(plain(value), tensors)
    name, kind = str(len(tensors)), type(value).__name__
    if isinstance(value, Tensor) and is_dense(value) and not value.is_meta:
        tensors[name] = value.detach()
        return {"tensor": name}
    if isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
        kind = f"NumPy array of {value.dtype.name}"
        if value.dtype.kind in "biufc" and value.dtype.char not in "gG":
            native = np.require(value, value.dtype.newbyteorder("="), ["C", "W"])
            tensors[name] = torch.from_numpy(native)
            return {"array": name}
    if isinstance(value, Tensor):
        kind = "tensor that is not dense"
    raise FedspanError(f"the result holds a {kind}, which cannot leave the site. {_ALLOWED}")
