"""The openers in `openers.OPENERS` for arrays, images, texts and sound."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.arrays import reader as array_reader
from endpoint_functions.data.arrays.field import Array
from endpoint_functions.data.audio import speech
from endpoint_functions.data.audio.class_folders import Clips
from endpoint_functions.data.audio.encoders import UtteranceEncoder
from endpoint_functions.data.audio.sound_files import SoundFiles
from endpoint_functions.data.images import coco, listed
from endpoint_functions.data.images.boxes import DetectionImages
from endpoint_functions.data.images.decoding import ImageFiles
from endpoint_functions.data.named import leaf
from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.files import suffix, walk
from endpoint_functions.data.sources.folders import samples_under
from endpoint_functions.data.sources.formats import ARRAYS, AUDIO, IMAGES, TABLES
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.text import table_columns
from endpoint_functions.data.text.documents import Documents
from endpoint_functions.data.text.store import TextStore


def read_arrays(request: Request, preprocessor: Preprocessor) -> RawData:
    schema = preprocessor.schema
    array = _array(request, schema["shape"])
    if array.shape == tuple(schema["shape"]) != (1,):
        raise FedspanError("the array is one sample. Give samples along its first axis: x[None].")
    # The schema does not say whether its images were pixels, but those have means in [0, 1].
    pixels = preprocessor.inputs.kind == "images" and all(0 <= m <= 1 for m in schema["mean"])
    return RawData(array_reader.input_field(array, request, "the source", images=pixels))


def read_images(request: Request, preprocessor: Preprocessor) -> RawData:
    paths = _image_paths(request)
    if paths is None:
        return read_arrays(request, preprocessor)
    return RawData(ImageFiles(paths, request), paths=paths)


def read_scenes(request: Request, preprocessor: Preprocessor) -> RawData:
    is_coco = isinstance(request.source, str) and suffix(request.source) == ".json"
    paths = coco.image_paths(request.path, request) if is_coco else _image_paths(request)
    if paths is None:
        raise FedspanError("a detector predicts from image files. Give their folder, or a list.")
    return RawData(DetectionImages(ImageFiles(paths, request), []), paths=paths)


def read_documents(request: Request, preprocessor: Preprocessor) -> RawData:
    if isinstance(request.source, str):
        texts = TextStore(table_columns.texts_in(request.path, request))
    elif _is_list_of(request.source, str):
        texts = TextStore(request.source)
    else:
        raise FedspanError("this model reads text. Give a list of texts, or a table of them.")
    return RawData(Documents(texts, request))


def read_clips(request: Request, preprocessor: Preprocessor) -> RawData:
    paths = _sound_paths(request)
    return RawData(Clips(paths, [], request), paths=paths)


def read_utterances(request: Request, preprocessor: Preprocessor) -> RawData:
    request.asked.add("text")  # here it names the labels
    paths = _sound_paths(request)
    return RawData(_Untranscribed(paths, request), paths=paths)


class _Untranscribed(SoundFiles[UtteranceEncoder]):
    encoder_type = UtteranceEncoder

    def summarize(self, rows: Rows) -> Json:
        return {}


def _array(request: Request, shape: list[int]) -> Array:
    if not isinstance(request.source, str):
        try:
            return np.asarray(request.source)
        except ValueError:
            raise FedspanError("every sample must be numbers of the same shape.") from None
    if _holds(request.path, ARRAYS):
        return array_reader.read_inputs(request.path, request, shape)
    vectors, _ = leaf.read_inputs(request.path, request)
    if not len(vectors):
        raise FedspanError(
            f"this model reads arrays, and {request.path} holds none. Give a file that ends in "
            f"one of {' '.join(ARRAYS)}, or an array."
        )
    return vectors


def _image_paths(request: Request) -> list[str] | None:
    """None if the source is numbers."""
    if not isinstance(request.source, str):
        return _given_paths(request.source, IMAGES, "images")
    path = request.path
    if _holds(path, IMAGES):
        return samples_under(path, IMAGES, "images")
    if _holds(path, ARRAYS):
        return None
    if next(leaf.users(path, request, labelled=False), None):
        return leaf.read_inputs(path, request)[1] or None
    if _holds(path, (*TABLES, ".json")):
        return listed.image_paths(path, request)
    return samples_under(path, IMAGES, "images")


def _sound_paths(request: Request) -> list[str]:
    if not isinstance(request.source, str):
        paths = _given_paths(request.source, AUDIO, "clips")
        if paths is None:
            raise FedspanError("this model reads sound files. Give their folder, or a list.")
        return paths
    if request.path.is_file() and suffix(request.path) in TABLES:
        return speech.clip_paths(request.path, request)
    return samples_under(request.path, AUDIO, "clips")


def _given_paths(source: Any, suffixes: Sequence[str], what: str) -> list[str] | None:
    if not _is_list_of(source, str | os.PathLike):
        return None
    paths = [Path(path).expanduser() for path in source]
    found = (
        samples_under(path, suffixes, what) if path.is_dir() else [str(path)] for path in paths
    )
    return list(chain.from_iterable(found))


def _is_list_of(source: Any, kind: Any) -> bool:
    """A pandas column and an array of strings count as lists."""
    is_list = isinstance(source, list | tuple) or getattr(source, "ndim", None) == 1
    return is_list and all(isinstance(item, kind) for item in source)


def _holds(path: Path, suffixes: Sequence[str]) -> bool:
    return any(suffix(file) in suffixes for file in walk(path))
