"""Safetensors files, written and read one tensor at a time.

The library writes only a whole dict and maps only a whole file, which would hold a large model
in memory once more on each side. It still checks every file that is opened. A checksum in the
metadata covers the header and the tensors; a file from before there was one opens without.
"""

import json
import math
import os
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import safetensors
import torch
from torch import Tensor

from endpoint_functions.common.atomic import link, replacing
from endpoint_functions.common.device import download
from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.wire import checksums

Tensors = Mapping[str, Tensor]


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Layout = Mapping[str, Spec]
Put = Callable[[str, Tensor], None]

_LARGE = 1 << 20
"""From this many bytes on, a tensor is worth a thread."""

_CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
    torch.bool: "BOOL",
}  # fmt: skip
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_BY_NAME = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Lazy(Mapping[str, Tensor]):
    """Tensors that are read or computed at each look-up, so that they take no memory together."""

    def __init__(self, layout: Layout, make: Callable[[str], Tensor]) -> None:
        self.layout, self._make = layout, make

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.layout:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self.layout

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout)

    def __len__(self) -> int:
        return len(self.layout)


def layout_of(tensors: Tensors) -> dict[str, Spec]:
    if isinstance(tensors, Lazy):
        return dict(tensors.layout)
    return {name: Spec(tuple(t.shape), t.dtype) for name, t in tensors.items()}


def on_cpu(tensors: Tensors) -> Tensors:
    return tensors if isinstance(tensors, Lazy) else download(tensors)


def layout_to_json(layout: Layout) -> dict[str, Any]:
    return {name: [str(spec.dtype), *spec.shape] for name, spec in layout.items()}


def layout_from_json(value: Mapping[str, Any]) -> dict[str, Spec]:
    return {name: Spec(tuple(shape), _BY_NAME[dtype]) for name, (dtype, *shape) in value.items()}


def raw_bytes(tensor: Tensor) -> Tensor:
    """A tensor's bit patterns, as a flat uint8 tensor on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


@contextmanager
def writing(path: Path, layout: Layout, *, to_sync: bool = False) -> Iterator[Put]:
    """Gives `put(name, tensor)`. A large tensor is written while the next is made, and must not
    change before that one is put. With `to_sync` it starts for the disk at once, so that a later
    sync has little to wait for."""
    header: dict[str, object] = {}
    other_dtypes = {}
    starts = {}
    end = 0
    # Widest first, so that every tensor is aligned for mapping.
    for name, spec in sorted(layout.items(), key=lambda item: -item[1].dtype.itemsize):
        shape = spec.shape
        if spec.dtype not in _CODES:
            other_dtypes[name] = str(spec.dtype)
            shape = (*shape, spec.dtype.itemsize)
        starts[name], end = end, end + spec.nbytes
        code = _CODES.get(spec.dtype, "U8")
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [starts[name], end]}
    header = {name: header[name] for name in layout}
    header["__metadata__"] = {
        "format": "pt",
        "dtypes": json.dumps(other_dtypes),
        checksums.KEY: checksums.BLANK,
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    sums: dict[str, int] = {}
    pending: list[Future[None]] = []

    def add_up(name: str, content: memoryview) -> None:
        sums[name] = zlib.crc32(content)

    def store(name: str, content: memoryview) -> None:
        start = file.seek(8 + len(text) + starts[name])
        file.write(content)
        if to_sync and len(content) >= _LARGE and sys.platform == "linux":
            os.posix_fadvise(file.fileno(), start, len(content), os.POSIX_FADV_DONTNEED)

    def wait() -> None:
        while pending:
            pending.pop().result()

    def put(name: str, tensor: Tensor) -> None:
        if Spec(tuple(tensor.shape), tensor.dtype) != layout[name]:
            raise ValueError(f"{name} is not {layout[name]}")
        tensor = tensor if tensor.is_cpu else download({name: tensor.detach()})[name]
        content = raw_bytes(tensor).numpy().data
        wait()
        for step in (add_up, store):
            if len(content) < _LARGE:
                step(name, content)
            else:
                pending.append(threads.submit(step, name, content))

    with replacing(path) as file, ThreadPoolExecutor(2) as threads:
        yield put
        wait()
        file.seek(0)
        file.write(struct.pack("<Q", len(text)) + checksums.sealed(text, (sums[n] for n in layout)))
    checksums.trust(path)


def write_stream(
    path: Path, layout: Layout, tensors: Iterable[Tensor], *, to_sync: bool = False
) -> None:
    """Write tensors as they are produced, in the order of `layout`."""
    with writing(path, layout, to_sync=to_sync) as put:
        for name, tensor in zip(layout, tensors, strict=True):
            put(name, tensor)


def write_tensors(path: Path, tensors: Tensors, *, to_sync: bool = False) -> None:
    """Those that are a file already only get another name."""
    if isinstance(tensors, TensorFile):
        path.unlink(missing_ok=True)
        link(tensors.path, path)
    else:
        write_stream(path, layout_of(tensors), tensors.values(), to_sync=to_sync)


class TensorFile(Lazy):
    """The tensors of a file, verified before any is used. Each look-up maps one, copy-on-write."""

    def __init__(self, path: Path, *, trusting: bool = False) -> None:
        """`trusting` spares the checksum of a file that was lately written or verified here."""
        self.path = path
        self.layout: dict[str, Spec] = {}
        self._starts: dict[str, int] = {}
        try:
            with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                self._header = file.read(length)
            header = json.loads(self._header)
            metadata = header.pop("__metadata__", None) or {}
            self._checksum: str | None = metadata.get(checksums.KEY)
            other_dtypes = json.loads(metadata.get("dtypes", "{}"))
            for name, entry in header.items():
                spec = Spec(tuple(entry["shape"]), _DTYPES[entry["dtype"]])
                if name in other_dtypes:
                    spec = Spec(spec.shape[:-1], _BY_NAME[other_dtypes[name]])
                start, end = entry["data_offsets"]
                if spec.nbytes != end - start:
                    raise ValueError(f"{name} has the wrong length")
                self.layout[name], self._starts[name] = spec, 8 + length + start
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            self.refuse(error)
        if not (trusting and checksums.is_trusted(path)):
            self._verify()

    def refuse(self, cause: Exception) -> NoReturn:
        """A subclass knows whose file it is, and so what to do about damage."""
        raise BadReplyError(f"{self.path.name} is not a valid tensor file ({cause})") from cause

    def _verify(self) -> None:
        try:
            ends = (self._starts[name] + spec.nbytes for name, spec in self.layout.items())
            if self.path.stat().st_size < max(ends, default=0):
                raise ValueError("it was cut short")
            if self._checksum is not None:
                checksums.check(self._header, self._checksum, self._sums())
        except ValueError as error:
            self.refuse(error)
        checksums.trust(self.path)

    def _sums(self) -> Iterator[int]:
        with self.path.open("rb") as file:
            for name, spec in self.layout.items():
                total, size = 0, spec.nbytes
                file.seek(self._starts[name])
                for done in range(0, size, _LARGE):
                    total = zlib.crc32(file.read(min(_LARGE, size - done)), total)
                yield total

    def has_layout(self, layout: Layout) -> bool:
        """Whether it holds just these tensors, in this order."""
        return list(self.layout.items()) == list(layout.items())

    def _verify_if_old(self) -> None:
        if not checksums.is_trusted(self.path):  # it may have been opened hours ago
            self._verify()

    def content(self, name: str) -> bytearray:
        """A tensor's bytes, read and not mapped."""
        self._verify_if_old()
        content = bytearray(self.layout[name].nbytes)
        with self.path.open("rb") as file:
            file.seek(self._starts[name])
            file.readinto(content)
        return content

    def __getitem__(self, name: str) -> Tensor:
        spec = self.layout[name]
        if not spec.nbytes:
            return torch.empty(spec.shape, dtype=spec.dtype)
        start = self._starts[name]
        if spec.nbytes < 1 << 18:  # a mapping costs more than it saves
            flat = torch.frombuffer(self.content(name), dtype=torch.uint8)
        else:  # unlike `mmap`, this keeps no descriptor open
            self._verify_if_old()
            end = start + spec.nbytes
            flat = torch.from_file(str(self.path), shared=False, size=end, dtype=torch.uint8)[
                start:
            ]
            if start % spec.dtype.itemsize:
                flat = flat.clone()
        return flat.view(spec.dtype).reshape(spec.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorFile) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)


def bytes_of(tensors: Tensors, name: str) -> memoryview:
    if isinstance(tensors, TensorFile):
        return memoryview(tensors.content(name))
    return raw_bytes(tensors[name]).numpy().data


class Group(Lazy):
    """The tensors of a file that are named GROUP/NAME, as those of a client's state are."""

    def __init__(self, file: TensorFile, group: str) -> None:
        self.file, prefix = file, f"{group}/"
        own = {key[len(prefix) :]: s for key, s in file.layout.items() if key.startswith(prefix)}
        super().__init__(own, lambda name: file[prefix + name])


def groups_in(file: TensorFile) -> dict[str, Tensors]:
    return {group: Group(file, group) for group in dict.fromkeys(k.split("/")[0] for k in file)}


def joined(groups: Mapping[str, Tensors]) -> Tensors:
    """The groups under the names of one file: that file itself, if they are all of one."""
    places = {f"{group}/{name}": (group, name) for group, each in groups.items() for name in each}
    files = {each.file if isinstance(each, Group) else None for each in groups.values()}
    if len(files) == 1 and (file := files.pop()) and file.layout.keys() == places.keys():
        return file
    layouts = {group: layout_of(each) for group, each in groups.items()}
    layout = {key: layouts[group][name] for key, (group, name) in places.items()}
    return Lazy(layout, lambda key: groups[places[key][0]][places[key][1]])


@contextmanager
def writing_group(path: Path, group: str, layout: Layout) -> Iterator[Put]:
    """A file of one group, which can become a client's state without being copied."""
    with writing(path, {f"{group}/{n}": spec for n, spec in layout.items()}, to_sync=True) as put:
        yield lambda name, tensor: put(f"{group}/{name}", tensor)
