"""Telling whether a source still holds the same samples in the same order, at little cost.

Each client's rows and batches follow from their order, and in a stored run of 0.2 so do the rows
that are held out.

A whole fingerprint is VERSION:SAMPLES/BY/HELD. BY stands for the columns whose hash decides a row's
side, and HELD for the rows that are held out. Either is `NOTHING` where there are none, and a
stored one may lack both.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.data.custom.dataset import UserDataset
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import Field, RawData
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.wire.tensors import raw_bytes

VERSION = "1"
"""Raise it when the same data would give another hash. Only those of one version are compared."""
NOTHING = "0"
SAMPLED_BYTES = 4 << 20
SAMPLED_FILES, FILE_BYTES = 64, 1 << 16
SAMPLED_ITEMS = 32
CHUNK_ROWS = 4096
_SCALARS = str, int, float


def fingerprint(sources: Iterable[RawData]) -> str:
    """It covers every label, group and file name, all of a table, and a sample of other inputs."""
    hashed = hashlib.sha256()
    for raw in sources:
        whole = len(raw), raw.labels, dict(raw.columns), short_names(raw.paths or ())
        for piece in _as_bytes([whole, *map(_contents, raw.fields.values())]):
            hashed.update(piece)
    return f"{VERSION}:{hashed.hexdigest()[:16]}"


def with_holdout(samples: str, by: Sequence[str], held: NDArray[np.bool_]) -> str:
    parts = sorted(by), held if held.any() else ()
    return "/".join([samples, *(f"{key_of(own):016x}" if len(own) else NOTHING for own in parts)])


def differ(one: str, other: str) -> bool:
    """In their samples, or in those that are held out."""
    pairs = zip(one.split("/")[::2], other.split("/")[::2], strict=False)
    return one.partition(":")[0] == other.partition(":")[0] and any(a != b for a, b in pairs)


def is_redrawn(then: str, now: str) -> bool:
    """Whether rows that were trained on are now held out, also if others have come or gone."""
    if "/" not in then or "/" not in now:
        return False
    (samples, by, held), (samples_now, by_now, held_now) = then.split("/"), now.split("/")
    by_others = by != by_now and NOTHING not in (by, by_now)
    return held_now not in (held, NOTHING) and (samples == samples_now or by_others)


def key_of(value: object) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(_as_bytes(value))).digest()[:8])


def _contents(field: Field[Any]) -> Iterator[Any]:
    size = len(field)
    if not size:
        return
    if isinstance(field, UserDataset):
        yield from _dataset_contents(field)
    elif files := files_of(field):
        yield short_names(files)
        for row in _spread(size, SAMPLED_FILES).tolist():
            yield _start_of(Path(files[row]))
    else:
        count = size
        if field.encoder_type.kind != "table":
            row_bytes = sum(map(len, _as_bytes(field.read(np.arange(1)))))
            count = SAMPLED_BYTES // max(row_bytes, 64)
        rows = _spread(size, count)
        for start in range(0, len(rows), CHUNK_ROWS):
            yield field.read(rows[start : start + CHUNK_ROWS])


def _dataset_contents(field: UserDataset) -> Iterator[Any]:
    """A Dataset may augment at random, so only plain tensors and one-number targets count."""
    if field.tensors is not None:
        for tensor in field.tensors:
            rows = _spread(len(tensor), SAMPLED_BYTES // max(tensor[0].nbytes, 1))
            yield tensor if len(rows) == len(tensor) else tensor[rows]
    elif not field.streams and field.labels is None:
        rows = _spread(len(field), SAMPLED_ITEMS)
        first, second = (
            list(itertools.takewhile(_is_number, (_target(field.dataset, row) for row in rows)))
            for _ in range(2)
        )
        if first == second:
            yield first


def _target(dataset: Any, row: int) -> object:
    sample = dataset[int(row)]
    target = sample[-1] if isinstance(sample, tuple | list) and len(sample) > 1 else None
    is_array = isinstance(target, Tensor | np.ndarray | np.generic)
    return target.item() if is_array and np.prod(target.shape) == 1 else target  # type: ignore[union-attr]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def files_of(field: object) -> Sequence[str]:
    """A field's file for each sample. Their bytes, unlike their pixels, depend on no decoder."""
    files = getattr(field, "paths", None) or getattr(field, "files", ())
    return files_of(files) if isinstance(files, Field) else files


def short_names(paths: Iterable[str]) -> Iterator[str]:
    """Each file with its own folder only, as the nodes may mount the data in different places."""
    return ("/".join(path.rsplit("/", 2)[-2:]) for path in paths)


def _start_of(path: Path) -> tuple[int, bytes]:
    try:
        with path.open("rb") as file:
            return path.stat().st_size, file.read(FILE_BYTES)
    except OSError:  # reading it as a sample will say what is wrong
        return 0, b""


def _spread(size: int, count: int) -> Rows:
    """Evenly spaced rows, from the first to the last."""
    return np.linspace(0, size - 1, max(1, min(count, size))).round().astype(np.int64)


def _as_bytes(value: Any) -> Iterator[bytes]:
    """Raw samples in any of the forms that fields give them in."""
    if value is None or isinstance(value, _SCALARS):
        yield f"{value}\0".encode(errors="backslashreplace")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _as_bytes(item)
    elif isinstance(value, Tensor):
        yield raw_bytes(value.to_dense()).numpy().tobytes()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, Categorical):
        used, positions = np.unique(value.codes, return_inverse=True)
        yield from _as_bytes([positions, "\0".join(value.names[code] for code in used.tolist())])
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, Mapping):
        yield from _as_bytes([part for pair in value.items() for part in pair])
    elif dataclasses.is_dataclass(value):
        yield from _as_bytes(getattr(value, each.name) for each in dataclasses.fields(value))
    elif isinstance(value, Iterable):
        for item in value:
            yield from _as_bytes(item)
