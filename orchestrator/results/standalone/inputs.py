"""From the samples that an export is given to the raw ones that the training's encoders take."""

import os
from collections.abc import Container, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.arrays.field import ArrayEncoder
from endpoint_functions.data.audio.encoders import ClipEncoder, Sound, UtteranceEncoder
from endpoint_functions.data.audio.sound_files import read_wave
from endpoint_functions.data.images.decoding import decode
from endpoint_functions.data.images.encoders import DetectionImageEncoder, ImageEncoder
from endpoint_functions.data.tables.cells import Cells, columns_of, spelling
from endpoint_functions.data.tables.encoders import TableEncoder, TableRows
from endpoint_functions.data.text.embeddings import Embeddings
from endpoint_functions.data.text.encoders import first_tokens, hashed_words
from endpoint_functions.data.text.tokenizers import (
    Windows,
    built_in_windows,
    padded,
    published_windows,
)
from orchestrator.results.standalone.files import beside, preprocessing


@cache
def _encoder(kind: Any) -> Any:
    return kind.from_schema(preprocessing())


def encode_rows(rows: Sequence[Mapping[str, Any]]) -> Any:
    """A missing number counts as the sites' mean, and an unseen category as none of them."""
    encoder, columns = _encoder(TableEncoder), columns_of(rows)
    texts = [name for name, known in encoder.categories.items() if known]
    if absent := {*encoder.columns, *texts} - columns.keys():
        raise FedspanError(f"the rows lack the column {min(absent)!r}")
    numbers = np.array([_numbers(columns[name], name) for name in encoder.columns])
    categories = {name: columns[name].named(spelling) for name in texts}
    return encoder.encode(TableRows(encoder.columns, numbers.reshape(-1, len(rows)).T, categories))


def _numbers(cells: Cells, name: str) -> Any:
    mark, open_marks = cells.decimal_mark()
    values = cells.numbers(mark or ".")
    if "," in open_marks or np.isinf(values).any():
        raise FedspanError(f"a cell of {name!r} is not a plain, finite number. Give it as a float")
    return values


def encode_tensors(samples: Sequence[Any]) -> Tensor:
    """The model was trained on tensors as they were given."""
    batch = torch.stack([torch.as_tensor(sample) for sample in samples])
    return batch.float() if batch.is_floating_point() else batch


def encode_arrays(samples: Sequence[Any]) -> Any:
    encoder = _encoder(ArrayEncoder)
    values = torch.stack([torch.as_tensor(sample, dtype=torch.float64) for sample in samples])
    return encoder.encode(values.reshape(len(samples), *encoder.shape).numpy(force=True))


def _pixels(sample: Any, enough: int | None) -> Tensor:
    """From a file's path, or from an array (channels, height, width) of bytes or of 0 to 1."""
    if isinstance(sample, str | os.PathLike):
        with Image.open(sample) as image:
            return torch.from_numpy(decode(image, str(sample), enough))
    pixels = torch.as_tensor(sample)
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()


def encode_scenes(samples: Sequence[Any]) -> Any:
    return _encoder(DetectionImageEncoder).encode(_pixels(sample, None) for sample in samples)


def encode_images(samples: Sequence[Any]) -> Any:
    encoder = _encoder(ImageEncoder)
    return encoder.encode(_pixels(sample, encoder.enough) for sample in samples)


def _sounds(paths: Sequence[Any]) -> list[Sound]:
    return [Sound(read_wave(path), path) for path in map(str, paths)]


def encode_clips(paths: Sequence[Any]) -> Any:
    return _encoder(ClipEncoder).encode(_sounds(paths))


def encode_utterances(paths: Sequence[Any]) -> Any:
    return _encoder(UtteranceEncoder).encode(_sounds(paths))


def encode_hashed_words(texts: Sequence[str]) -> Tensor:
    return hashed_words(texts, *preprocessing()["shape"])


class _EveryWord(Container[str]):
    def __contains__(self, word: object) -> bool:
        return True


@cache
def _word_vectors() -> Embeddings:
    return Embeddings(beside("vectors.txt"), _EveryWord())


def encode_word_vectors(texts: Sequence[str]) -> Tensor:
    return _word_vectors().vectors(texts)


@cache
def _built_in() -> Windows:
    return built_in_windows(preprocessing()["tokenizer"], preprocessing()["context"])


@cache
def _published() -> Windows:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(beside("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return published_windows(tokenizer, preprocessing()["context"])


def encode_plain_tokens(texts: Sequence[str]) -> dict[str, Tensor]:
    return encode_token_numbers(first_tokens(texts, _built_in(), preprocessing()["context"]))


def encode_published_tokens(texts: Sequence[str]) -> dict[str, Tensor]:
    return encode_token_numbers(first_tokens(texts, _published(), preprocessing()["context"]))


def encode_token_numbers(rows: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    return padded([list(map(int, row)) for row in rows], preprocessing()["tokenizer"]["pad"])
