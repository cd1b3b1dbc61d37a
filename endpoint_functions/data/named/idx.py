"""MNIST and its look-alikes, read from their four IDX files wherever those lie."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.images.field import ImageArray
from endpoint_functions.data.named.staging import is_unfinished
from endpoint_functions.data.sources.fields import RawData, TrainTest
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.request import Request, data_root
from endpoint_functions.data.targets.fields import Classes

CLASSES = {
    "MNIST": list("0123456789"),
    "KMNIST": ["o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"],
    "FashionMNIST": [
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ],
}
_FILES = [
    f"{split}-{part}-ubyte"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
]


def read(name: str, request: Request) -> TrainTest | None:
    """The set, if it is one of these and all its files are there."""
    root = data_root(request.root)
    if name not in CLASSES or is_unfinished(root, name):
        return None
    for folder in (root / name / "raw", root / name, root):
        found = [
            next(filter(Path.is_file, (folder / file, folder / f"{file}.gz")), None)
            for file in _FILES
        ]
        files = [file for file in found if file is not None]
        if len(files) == len(_FILES):
            return _source(files[:2], name, request), _source(files[2:], name, request)
    return None


def _source(files: list[Path], name: str, request: Request) -> RawData:
    images, labels = _array(files[0], 3), _array(files[1], 1)
    if len(images) != len(labels) or labels.max(initial=0) >= len(CLASSES[name]):
        raise FedspanError(f"{files[1]} does not hold {name} labels for {files[0]}. Replace both.")
    classes = Classes(Categorical(labels.astype(np.int64), CLASSES[name]), request, ordered=True)
    return RawData(ImageArray(images, request), classes)


def _array(file: Path, dimensions: int) -> NDArray[np.uint8]:
    damaged = FedspanError(f"{file} is cut short or is not an IDX file. Replace it.")
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", content)
    except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise damaged from error
    values = np.frombuffer(content, np.uint8, offset=4 * (dimensions + 1))
    if magic != 0x800 + dimensions or len(values) != math.prod(shape):
        raise damaged
    return values.reshape(shape)
