"""Patches: tensors coded as a change from tensors that the other side already holds.

A patch is a safetensors file with one tensor of bytes, a zstd stream. For each coded tensor the
stream holds its codec's name and then that codec's arrays. The reader asks for exactly as many
bytes as the layout that it expects calls for, so a patch cannot make it allocate more.
The stream has zstd's own checksum, and the header has ours.
"""

import hashlib
import json
import struct
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors
import torch
import zstandard
from numpy.typing import DTypeLike
from torch import Tensor

from endpoint_functions.common.atomic import replacing
from endpoint_functions.common.device import upload
from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.wire import checksums
from endpoint_functions.wire.codecs import DECODERS, Codec
from endpoint_functions.wire.codecs.base import Array
from endpoint_functions.wire.codecs.lossy import residual_layout
from endpoint_functions.wire.codecs.xor import Xor
from endpoint_functions.wire.tensors import Layout, Put, Spec, Tensors, layout_of

_VERSION = "1"
_CPU = torch.device("cpu")
_HEADER_BYTES = 176  # room for any length, which is known only at the end
_NAME_BYTES = 8
_BLOCK = zstandard.BLOCKSIZE_MAX
_WINDOW_LOG = 17
# Weights hardly repeat, so the gain is in the entropy coder: look for long matches only.
_ZSTD = {
    "strategy": zstandard.STRATEGY_FAST,
    "window_log": _WINDOW_LOG,
    "hash_log": 6,
    "min_match": 7,
    "write_checksum": 1,
}


def write_patch(
    path: Path,
    tensors: Tensors,
    reference: Tensors,
    codec: Codec,
    *,
    exact: Container[str] = (),
    residual: Tensors | None = None,
    put_residual: Put | None = None,
    put_decoded: Put | None = None,
) -> None:
    """Code the change from `reference`, a tensor at a time and on each tensor's own device.

    A name that `reference` lacks counts as zeros. Names in `exact` are coded losslessly.
    `put_residual` is given what the next patch should add to its own, as `residual_layout` lists
    it, and `put_decoded` what the other side will have.
    """
    layout = layout_of(tensors)
    owed = residual or {}
    carried = residual_layout(layout, exact) if codec.lossy else {}
    compressor = zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(**_ZSTD)
    )
    with replacing(path) as file:
        file.seek(_HEADER_BYTES)
        with compressor.stream_writer(file, closefd=False) as stream:
            for name, spec in layout.items():
                tensor = tensors[name].detach()
                if name in exact or not codec.lossy:
                    coded = Xor().encode(tensor, _base(reference, name, spec), None)
                else:
                    base = _base(reference, name, spec, tensor.device)
                    before = _base(owed, name, carried[name], base.device) if name in owed else None
                    coded = codec.encode(tensor, base, before)
                stream.write(coded.codec.encode().ljust(_NAME_BYTES))
                for array in coded.arrays:
                    _put(stream, array)
                if put_decoded:
                    put_decoded(name, coded.decoded)
                if put_residual and name in carried:
                    left = coded.residual
                    put_residual(name, _base({}, name, carried[name]) if left is None else left)
        length = file.tell() - _HEADER_BYTES
        header = {
            "__metadata__": {
                "patch": _VERSION,
                "layout": _digest(layout),
                checksums.KEY: checksums.BLANK,
            },
            "zstd": {"dtype": "U8", "shape": [length], "data_offsets": [0, length]},
        }
        text = json.dumps(header, separators=(",", ":")).encode().ljust(_HEADER_BYTES - 8)
        file.seek(0)
        file.write(struct.pack("<Q", len(text)) + checksums.sealed(text))


def read_patch(path: Path, reference: Tensors, layout: Layout) -> Iterator[Tensor]:
    """The patched tensors, in the order of `layout`. Damage is raised before the last one."""
    with _opened(path) as (stream, coded_layout):
        if coded_layout != _digest(layout):
            raise ValueError("its tensors' names, shapes or dtypes are not the model's")
        for number, (name, spec) in enumerate(layout.items(), 1):
            codec = DECODERS.get(_read(stream, _NAME_BYTES).decode().rstrip())
            if codec is None:
                raise ValueError(f"{name} has an unknown codec")
            tensor = codec.decode(partial(_take, stream), _base(reference, name, spec))
            if number == len(layout) and stream.read(1):  # this read verifies the checksum
                raise ValueError("it holds more than its tensors")
            yield tensor


def verify_patch(path: Path) -> None:
    """For a patch of this side's own, as nothing bounds the time that another's could take."""
    with _opened(path) as (stream, _):
        while stream.read(1 << 20):
            pass


@contextmanager
def _opened(path: Path) -> Iterator[tuple[zstandard.ZstdDecompressionReader, str | None]]:
    """Its stream, and the digest of the layout that it codes."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << _WINDOW_LOG)
    try:
        with path.open("rb") as file:
            coded_layout = _read_metadata(path, file).get("layout")
            yield decompressor.stream_reader(file, read_across_frames=True), coded_layout
    except (safetensors.SafetensorError, zstandard.ZstdError, ValueError) as error:
        raise BadReplyError(f"{path.name} is not a valid patch ({error})") from error


def _read_metadata(path: Path, file: BinaryIO) -> dict[str, str]:
    if file.read(8) != struct.pack("<Q", _HEADER_BYTES - 8):
        raise ValueError("it does not begin like one")
    header = file.read(_HEADER_BYTES - 8)
    with safetensors.safe_open(path, "numpy") as parsed:
        metadata: dict[str, str] = parsed.metadata() or {}
    if metadata.get("patch") != _VERSION:
        raise ValueError(f"its format is not version {_VERSION}")
    if checksums.KEY in metadata:
        checksums.check(header, metadata[checksums.KEY])
    return metadata


def _digest(layout: Layout) -> str:
    described = [[name, list(spec.shape), str(spec.dtype)] for name, spec in layout.items()]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def _base(reference: Tensors, name: str, spec: Spec, device: torch.device = _CPU) -> Tensor:
    if name not in reference:
        return torch.zeros(spec.shape, dtype=spec.dtype, device=device)
    tensor = reference[name].detach()
    tensor = upload({name: tensor}, device)[name] if tensor.is_cpu else tensor
    return tensor.to(device, spec.dtype).reshape(spec.shape)


def _planes(array: Array) -> Iterator[Array]:
    """Views of every value's first byte, then second, and so on: each has its own statistics."""
    table = array.view(np.uint8).reshape(array.size, array.itemsize)
    for start in range(0, array.size, _BLOCK):
        yield from table[start : start + _BLOCK].T


def _put(stream: zstandard.ZstdCompressionWriter, array: Array) -> None:
    for plane in _planes(array):
        stream.write(np.ascontiguousarray(plane).data)
        if plane.size >= 256:  # worth an entropy table of its own
            stream.flush(zstandard.FLUSH_BLOCK)


def _take(stream: zstandard.ZstdDecompressionReader, dtype: DTypeLike, count: int) -> Array:
    array = np.empty(count, dtype)
    for plane in _planes(array):
        plane[:] = np.frombuffer(_read(stream, plane.size), np.uint8)
    return array


def _read(stream: zstandard.ZstdDecompressionReader, count: int) -> bytes:
    data = stream.read(count)
    if len(data) != count:
        raise ValueError("it ends early")
    return data
