"""A number for each sample, which follows from that sample alone."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.data.arrays.field import Array, row_chunks
from endpoint_functions.data.custom.dataset import UserDataset
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.fingerprint import files_of, key_of, short_names
from endpoint_functions.data.sources.names import Categorical

Keys = NDArray[np.uint64]


def sample_keys(raw: RawData, source: Path | None) -> Keys:
    """Equal for samples that nothing tells apart. `source` is where the files lie, if anywhere."""
    if raw.row_keys is not None:
        return raw.row_keys
    if files := raw.paths or files_of(raw.inputs):
        top = f"{source if source is None or source.is_dir() else source.parent}/"
        return keys_of(short_names(file.removeprefix(top) for file in files))
    if raw.inputs.encoder_type.kind == "tokens":  # windows, which only their order tells apart
        return np.zeros(len(raw), np.uint64)
    array = getattr(raw.inputs, "array", None)
    keys = first_keys(raw) if array is None else _array_keys(array)
    if raw.targets is not None and raw.labels is not None:
        return keys + name_keys(raw.labels)
    values = getattr(raw.targets, "values", None)
    return keys if values is None else keys + _array_keys(values)


def first_keys(raw: RawData) -> Keys:
    """Those of the rules numbered 1, which suit any kind of sample."""
    if raw.row_keys is not None:
        return raw.row_keys
    if files := raw.paths or files_of(raw.inputs):
        return keys_of(short_names(files))
    if isinstance(raw.inputs, UserDataset):
        tensors = raw.inputs.tensors
        return keys_of(range(len(raw)) if tensors is None else zip(*tensors, strict=True))
    return keys_of(raw.inputs.read(np.array([row])) for row in range(len(raw)))


def name_keys(names: Categorical) -> Keys:
    return keys_of(names.names)[names.codes]


def keys_of(samples: Iterable[Any]) -> Keys:
    return np.fromiter(map(key_of, samples), np.uint64)


def _array_keys(array: Array) -> Keys:
    keys = bytearray()
    for rows in row_chunks(np.arange(len(array)), int(np.prod(array.shape[1:]))):
        block = np.ascontiguousarray(array[rows]).reshape(len(rows), -1).view(np.uint8)
        keys += b"".join([hashlib.sha256(row.data).digest()[:8] for row in block])
    return np.frombuffer(keys, "<u8")


def mixed(keys: Keys, salt: int | Keys) -> Keys:
    """SplitMix64's finalizer, which makes every bit of the result depend on every bit given."""
    values = keys ^ np.asarray(salt, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values
