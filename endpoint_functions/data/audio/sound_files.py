"""Reading sound files, whatever their channels, sample rate and format."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.audio.encoders import Sound
from endpoint_functions.data.audio.spectrograms import RATE
from endpoint_functions.data.preprocessor import Encoder
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import Field
from endpoint_functions.data.sources.request import Request

LONGEST_SECONDS = 600
_MOST_VALUES = 2**28  # in one file, over all its channels

E = TypeVar("E", bound=Encoder)


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    soundfile = require("soundfile", "audio")
    try:
        with soundfile.SoundFile(path) as file:
            longest = min(LONGEST_SECONDS * file.samplerate, _MOST_VALUES // file.channels)
            if not 0 < file.frames <= longest:
                raise FedspanError(
                    f"{path} is empty, or longer than {longest // file.samplerate} seconds, the "
                    "limit. Remove it, or cut it into clips."
                )
            yield file
    except soundfile.SoundFileError as error:
        raise FedspanError(
            f"cannot read the clip {path}: it is missing, damaged, or not WAV, FLAC, Ogg, AIFF or "
            "MP3. Replace or remove it."
        ) from error


def wave_length(path: str) -> int:
    """How many samples `read_wave` gives, from the header."""
    with _opened(path) as file:
        return int(-(-file.frames * RATE // file.samplerate))


def read_wave(path: str, speed: float = 1) -> Tensor:
    """The mean of the channels, at `RATE` and centred on 0."""
    with _opened(path) as file:
        mono, rate = file.read(dtype="float32", always_2d=True).mean(1), file.samplerate * speed
    if rate != RATE:
        mono = require("soxr", "audio").resample(mono, rate, RATE)
    samples = torch.from_numpy(mono - mono.mean() if len(mono) else mono)
    if not samples.isfinite().all():
        raise FedspanError(f"{path} has samples that are not finite. Replace or remove it.")
    return samples


class SoundFiles(Field[E]):
    """A sound file for each sample. Training augments them unless `augment=False`."""

    def __init__(self, paths: list[str], request: Request) -> None:
        self.paths, self._augments = paths, request.option("augment", True)
        if not isinstance(self._augments, bool):
            raise FedspanError(f"augment is True or False, not {self._augments!r}.")
        if request.options.get("normalize") is False and request.target != "values":
            raise FedspanError(
                "a clip's spectrogram is always standardized. Leave out Data(normalize=False)."
            )

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def augments(self) -> bool:
        return bool(self._augments)

    def read(self, rows: Rows) -> list[Sound]:
        return [Sound(read_wave(self.paths[row]), self.paths[row]) for row in rows.tolist()]


def random_between(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def random_below(bound: int) -> int:
    return int(torch.randint(bound, ()))
