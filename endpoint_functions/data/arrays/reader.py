"""Inputs and labels in .npy, .npz, .pt and HDF5 files, left on disk and never unpickled."""

import pickle
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.arrays import hdf5
from endpoint_functions.data.arrays.field import Array, Arrays
from endpoint_functions.data.arrays.hdf5 import Hdf5Array
from endpoint_functions.data.images.field import ImageArray
from endpoint_functions.data.sources import spill
from endpoint_functions.data.sources.fields import Field, RawData, TrainTest
from endpoint_functions.data.sources.files import entries, own_splits, suffix
from endpoint_functions.data.sources.formats import ARRAYS, HDF5
from endpoint_functions.data.sources.names import Categorical, class_name, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.targets.fields import from_array

Named = dict[str, Array]

_INPUTS = {"x", "data", "input", "inputs", "feature", "features", "image", "images", "embeddings"}
_LABELS = {"y", "label", "labels", "target", "targets"}
_TRAIN, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_DAMAGE = (
    EOFError,
    RuntimeError,
    ValueError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    zlib.error,
)


def read(request: Request) -> TrainTest:
    train, test = own_splits(request.path)
    if test is not None:
        return _read(train, request)[0], _read(test, request)[0]
    return _read(train, request)


def read_inputs(path: Path, request: Request, shape: list[int]) -> Array:
    """The inputs of a file that need not have labels. `shape` is that of one input."""
    by_split = _by_split(_load(path))
    if len(by_split) > 1:
        raise FedspanError(f"{path} holds several splits. Give the inputs of one, as an array.")
    named = next(iter(by_split.values()), {})
    if len(named) == 1:
        [x] = named.values()
        has_label = x.ndim == 2 and [x.shape[1] - 1] == shape
        return _split_last_column(x)[0] if has_label else x
    found = named.keys() & _INPUTS
    return named[min(found) if len(found) == 1 else _pair(named, path, request.option("label"))[0]]


def input_field(array: Array, request: Request, where: object, images: bool = True) -> Field[Any]:
    """Unless `images`, unsigned pictures are plain numbers too."""
    if array.dtype.kind not in "biuf" or not array.size or not array.ndim:
        raise FedspanError(f"{where}: the inputs must be an array of real numbers, and not empty.")
    if images and ImageArray.fits(array):
        return ImageArray(array, request)
    channels_last = array.ndim == 4 and array.shape[3] in (1, 3) and array.shape[1] > 4
    return Arrays(array, request, where, channels_last)


def _by_split(named: Named) -> dict[str, Named]:
    by_split: dict[str, Named] = {}
    for name, array in named.items():
        words = re.split(r"[^a-z0-9]+", name.lower())
        split = next((word for word in words if word in _TRAIN + _TEST), "")
        by_split.setdefault(split, {})["_".join(w for w in words if w != split)] = array
    return by_split


def _read(path: Path, request: Request) -> TrainTest:
    named = _load(path)
    by_split = _by_split(named)
    if sum(map(len, by_split.values())) < len(named):
        raise FedspanError(
            f"{path} has arrays whose names differ only in case or punctuation. Rename one."
        )
    train = next((by_split[name] for name in (*_TRAIN, "", *_TEST) if name in by_split), {})
    test = next((by_split[name] for name in _TEST if by_split.get(name, train) is not train), None)
    for split, arrays in by_split.items():
        if split and arrays is not train and arrays is not test:
            request.warn(
                f"the {split} arrays are not used, since the file has others to train and test "
                "on. To test on them, save them apart and name them in Data(test=...)"
            )
    return _source(train, path, request), None if test is None else _source(test, path, request)


def _source(named: Named, path: Path, request: Request) -> RawData:
    groups = {name: _whole(named[name], request) for name in request.grouping if name in named}
    named = {name: array for name, array in named.items() if name not in groups}
    label = request.option("label")
    if request.target == "survival" and {"time", "event"} & request.options.keys():
        named, label = _with_survival(named, path, request), "y"
    tables = [array for array in named.values() if array.ndim == 2 and array.shape[1] > 1]
    if len(named) == len(tables) == 1 and label is None:
        x, y = _split_last_column(tables[0])
    else:
        inputs, labels = _pair(named, path, label)
        x, y = named[inputs], _whole(named[labels], request)
        if len(named) > 2:
            request.warn(
                f"only the arrays {inputs!r} and {labels!r} are used, of {len(named)}. Join "
                f"further inputs to {inputs!r}, or name a group with Data(group=...)"
            )
    for name, array in {"labels": y, **groups}.items():
        if not (x.ndim and array.ndim) or len(array) != len(x):
            raise FedspanError(
                f"{path}: the inputs have the shape {x.shape}, and the {name} {array.shape}. "
                "Each needs one entry a sample along its first axis."
            )
    columns = {
        name: Categorical.of(map(class_name, owners.tolist())) for name, owners in groups.items()
    }
    return RawData(input_field(x, request, path), from_array(y, request, path), columns)


def _with_survival(named: Named, path: Path, request: Request) -> Named:
    """With the arrays of times and of events as the two columns of y."""
    names = [normalize_name(str(request.option(option))) for option in ("time", "event")]
    columns = [_whole(named[name], request).ravel() for name in names if name in named]
    if len(columns) < 2 or len(columns[0]) != len(columns[1]):
        raise FedspanError(
            f"{path}: survival needs two arrays with a number for each sample. Name them: "
            "Data(time=..., event=...)."
        )
    others = {name: array for name, array in named.items() if name not in names}
    return others | {"y": np.column_stack(columns)}


def _pair(named: Named, path: Path, label: object) -> tuple[str, str]:
    """The names of the inputs and of the labels."""
    if named.keys() in ({"arr_0", "arr_1"}, {"0", "1"}):
        x, y = sorted(named)
        return (y, x) if str(label) == x else (x, y)
    ys = [
        name
        for name in named
        if (name in _LABELS if label is None else name == normalize_name(str(label)))
    ]
    xs = [name for name in named if name not in ys and (name in _INPUTS or len(named) == 2)]
    if len(xs) != 1 or len(ys) != 1:
        # Their names are not quoted, since a file may have an array for each person.
        raise FedspanError(
            f"{path}: cannot tell the inputs from the labels among its {len(named):,} arrays. "
            "Call them x and y, as arrays in one file or as .npy files in one folder, or name the "
            'labels with Data(label=...). For x, t and e, use objective="survival" and '
            'Data(time="t", event="e").'
        )
    return xs[0], ys[0]


def _split_last_column(table: Array) -> tuple[Array, NDArray[Any]]:
    if isinstance(table, Hdf5Array):
        return table.split_last_column()
    return table[:, :-1], table[:, -1]


def _whole(array: Array, request: Request) -> NDArray[Any]:
    return array.whole(request.encoding) if isinstance(array, Hdf5Array) else array


def _load(path: Path) -> Named:
    if not path.is_dir():
        return _load_file(path)
    named: Named = {}
    for file in entries(path):
        if suffix(file) in ARRAYS:
            more = _load_file(file)
            if named.keys() & more.keys():
                raise FedspanError(
                    f"several files in {path} hold an array of the same name. Join them, or make "
                    "each file a client's data."
                )
            named |= more
    return named


def _load_file(file: Path) -> Named:
    if suffix(file) in HDF5:
        return dict(hdf5.arrays_in(file))
    try:
        if suffix(file) == ".npy":
            return {file.stem: np.lib.format.open_memmap(file, "r")}
        return _npz(file) if suffix(file) == ".npz" else _pt(file)
    except _DAMAGE as error:
        raise FedspanError(
            f"{file} is damaged, or holds Python objects, which are not unpickled. Save plain "
            "arrays or tensors of numbers."
        ) from error


def _npz(file: Path) -> Named:
    named: Named = {}
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > max(spill.SPILL_BYTES, shutil.disk_usage(tempfile.gettempdir()).free):
            raise spill.no_room(f"{file} unpacks to {size:,} bytes, more than is free")
        for member in archive.infolist():
            with archive.open(member) as packed, tempfile.NamedTemporaryFile() as unpacked:
                shutil.copyfileobj(packed, unpacked)
                unpacked.flush()
                array = np.lib.format.open_memmap(unpacked.name, "r")  # outlives the file's name
            small = member.file_size <= spill.SPILL_BYTES
            named[member.filename.removesuffix(".npy")] = np.array(array) if small else array
    return named


def _pt(file: Path) -> Named:
    saved = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    if not isinstance(saved, Mapping):
        saved = dict(enumerate(saved)) if isinstance(saved, tuple | list) else {file.stem: saved}
    return {str(name): _array(value) for name, value in saved.items()}


def _array(value: Any) -> NDArray[Any]:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
