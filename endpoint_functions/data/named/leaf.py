"""LEAF's JSON files, whose samples are listed by user. The users are the column "user"."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.arrays.field import Arrays
from endpoint_functions.data.images.listed import Finder
from endpoint_functions.data.sources.fields import Field, RawData, TrainTest
from endpoint_functions.data.sources.files import suffix, walk
from endpoint_functions.data.sources.formats import IMAGES
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.sources.spill import Spill
from endpoint_functions.data.tables.chunks import read_json
from endpoint_functions.data.tables.source import read_table
from endpoint_functions.data.targets.fields import from_array

_FEMNIST = (28, 28)  # LEAF saves these images flat


def read(request: Request) -> TrainTest:
    return request.each_split(lambda path: _read(path, request))


def users(
    path: Path, request: Request, labelled: bool = True
) -> Iterator[tuple[Path, str, list[Any], list[Any]]]:
    """Each user's file, name, inputs and labels. Nothing, if the JSON is a list of records."""
    files = [Path(name) for name in walk(path) if suffix(name) == ".json"]
    for file in files:
        content = read_json(file, request.encoding)
        if isinstance(content, list):
            if file == files[0]:
                return
            raise FedspanError(f"{file} is a list of records among LEAF files. Move it out.")
        if not isinstance(content, dict) or not isinstance(content.get("user_data"), dict):
            raise FedspanError(
                f'{file} is neither a list of records nor a LEAF file, which has "user_data".'
            )
        for user, samples in sorted(content["user_data"].items()):
            x, y = (samples.get(key) if isinstance(samples, dict) else None for key in "xy")
            if not labelled and isinstance(x, list):
                y = [None] * len(x)
            if not isinstance(x, list) or not isinstance(y, list) or len(x) != len(y):
                raise FedspanError(f'{file}: each user needs lists "x" and "y" of one length.')
            if x:
                yield file, user, x, y


def read_inputs(path: Path, request: Request) -> tuple[NDArray[Any], list[str]]:
    """The numbers, or else the images, of files that need not have labels."""
    inputs = _Inputs(request)
    for file, _, x, _ in users(path, request, labelled=False):
        inputs.add(x, file)
    return inputs.finish(path)


def _read(path: Path, request: Request) -> RawData:
    found, labels, owners = _Inputs(request), [], []
    for file, user, x, y in users(path, request):
        found.add(x, file)
        labels += y
        owners += [user] * len(y)
    array, paths = found.finish(path)
    if not owners:
        return read_table(path, request)
    if paths:
        from endpoint_functions.data.images.decoding import ImageFiles  # a site may lack Pillow

        inputs: Field[Any] = ImageFiles(paths, request)
    else:
        inputs = Arrays(array, request, path)
    try:
        targets = from_array(np.array(labels), request, path)
    except ValueError:
        raise FedspanError(f'{path}: every "y" must have the same shape.') from None
    return RawData(inputs, targets, {"user": Categorical.of(owners)}, paths or None)


class _Inputs:
    """Gathers each user's "x", which is numbers or the names of images."""

    def __init__(self, request: Request) -> None:
        self.request, self.vectors = request, Spill(np.float32)
        self.paths: list[str] = []
        self.finder: Finder | None = None

    def add(self, x: list[Any], file: Path) -> None:
        if not (isinstance(x[0], str) and suffix(x[0]) in IMAGES):
            self.vectors.append(_numbers(x, self.vectors, file))
            return
        self.finder = self.finder or Finder(file, self.request)
        for name in x:
            found = self.finder.find(str(name))
            if len(found) != 1:
                problem = self.finder.problem(found)
                raise FedspanError(f"{file}, sample {len(self.paths) + 1}: {problem}")
            self.paths += found

    def finish(self, path: Path) -> tuple[NDArray[Any], list[str]]:
        array = self.vectors.finish()
        if self.paths and len(array):
            raise FedspanError(f"{path} mixes the names of images with numbers. Keep one kind.")
        if array.shape[1:] == (_FEMNIST[0] * _FEMNIST[1],):
            array = array.reshape(-1, 1, *_FEMNIST)
        return array, self.paths


def _numbers(x: list[Any], earlier: Spill, file: Path) -> NDArray[Any]:
    try:
        array = np.array(x, np.float32)
        if not earlier.count or array.shape[1:] == earlier.shape:
            return array
    except (TypeError, ValueError):
        pass
    raise FedspanError(
        f'{file}: every "x" must be the name of an image, or numbers of one shape. '
        'For text, give Data(text="x").'
    )
