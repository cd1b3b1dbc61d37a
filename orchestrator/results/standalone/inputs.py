"""From samples to a model's inputs. Each function stands for one of the training's encoders."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from endpoint_functions.data.audio.spectrograms import HOP, RATE, log_mel
from endpoint_functions.data.images.decoding import decode
from endpoint_functions.data.sources.names import as_written, normalize_name
from endpoint_functions.data.tables.cells import is_missing, lacks_number, text
from endpoint_functions.data.tables.encoders import category_name, has_near_twins
from orchestrator.results.standalone.files import preprocessing


def encode_rows(rows: Sequence[Mapping[str, Any]]) -> Tensor:
    """A missing number counts as the sites' mean, and an unseen category as none of them."""
    settings, encoded = preprocessing(), []
    scaling = list(zip(*(settings[key] for key in ("columns", "fill", "mean", "std")), strict=True))
    categories = {name: known for name, known in sorted(settings["categories"].items()) if known}
    exact = {name: has_near_twins(known) for name, known in categories.items()}
    for row in rows:
        cells = {normalize_name(str(column)): cell for column, cell in row.items()}
        if absent := {*settings["columns"], *categories} - cells.keys():
            raise ValueError(f"a row lacks the column {min(absent)!r}")
        inputs = []
        for column, fill, mean, std in scaling:
            number = fill if lacks_number(cells[column]) else float(text(cells[column]))
            if math.isinf(number):
                raise ValueError(f"a number in the column {column!r} is not finite")
            inputs.append((number - mean) / std)
        for column, known in categories.items():
            cell = cells[column]
            spelling = as_written(text(cell)) if exact[column] else category_name(cell)
            spelling = "" if is_missing(cell) and spelling not in known else spelling
            inputs += [float(spelling == category) for category in known]
        encoded.append(inputs)
    return torch.tensor(encoded, dtype=torch.float32)


def encode_tensors(samples: Sequence[Any]) -> Tensor:
    """The model was trained on tensors as they were given."""
    batch = torch.stack([torch.as_tensor(sample) for sample in samples])
    return batch.float() if batch.is_floating_point() else batch


def encode_arrays(samples: Sequence[Any]) -> Tensor:
    settings = preprocessing()
    shape = settings["shape"]
    values = torch.stack([torch.as_tensor(sample, dtype=torch.float64) for sample in samples])
    mean, std = (
        torch.tensor(settings[key], dtype=torch.float64).view(-1, *[1] * (len(shape) - 1))
        for key in ("mean", "std")
    )
    return ((values.reshape(len(samples), *shape) - mean) / std).float()


def _pixels(sample: Any, enough: int | None) -> Tensor:
    """From a file's path, or from an array (channels, height, width) of bytes or of 0 to 1."""
    if isinstance(sample, str | os.PathLike):
        with Image.open(sample) as image:
            return torch.from_numpy(decode(image, str(sample), enough))
    pixels = torch.as_tensor(sample)
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()


def encode_scenes(samples: Sequence[Any]) -> list[Tensor]:
    return [_pixels(sample, None).expand(3, -1, -1) for sample in samples]


def encode_images(samples: Sequence[Any]) -> Tensor:
    settings = preprocessing()
    channels, *size = settings["shape"]
    mean, std = (torch.tensor(settings[key]).view(-1, 1, 1) for key in ("mean", "std"))
    images = []
    for sample in samples:
        image = _pixels(sample, 2 * max(size))
        if len(image) > channels:
            image = (image * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(0, keepdim=True)
        if settings.get("crop") and settings.get("target") != "masks":
            height, width = image.shape[1:]
            scale = settings["crop"] * min(height / size[0], width / size[1])
            rows, columns = (max(1, round(scale * side)) for side in size)
            top, left = (height - rows) // 2, (width - columns) // 2
            image = image[:, top : top + rows, left : left + columns]
        if list(image.shape[1:]) != size:
            mode = settings.get("resample") or "bilinear"
            image = functional.interpolate(image[None], size, mode=mode, antialias=True)[0]
            image = image.clamp(0, 1)
        images.append((image.expand(channels, -1, -1) - mean) / std)
    return torch.stack(images)


def _wave(path: Any) -> Tensor:
    import soundfile  # type: ignore[import-untyped]

    channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    mono = channels.mean(1)
    if rate != RATE:
        import soxr  # type: ignore[import-untyped]

        mono = soxr.resample(mono, rate, RATE)
    return torch.from_numpy(mono - mono.mean())


def encode_clips(paths: Sequence[Any]) -> Tensor:
    size, waves = preprocessing()["audio"]["samples"], []
    for path in paths:
        wave = _wave(path)
        if len(wave) > size + HOP:
            raise ValueError(f"{path} is longer than the model's {size / RATE:g} seconds")
        waves.append(functional.pad(wave[:size], (0, max(0, size - len(wave)))))
    return log_mel(torch.stack(waves))[:, None]


def encode_utterances(paths: Sequence[Any]) -> tuple[Tensor, list[int]]:
    frames = [log_mel(_wave(path)).T for path in paths]
    return pad_sequence(frames, batch_first=True), list(map(len, frames))
