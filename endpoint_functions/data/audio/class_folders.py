"""Short clips in a folder for each class, as Speech Commands has them."""

import os
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.audio.encoders import LONGEST_CLIP_SECONDS, ClipEncoder, Sound
from endpoint_functions.data.audio.sound_files import (
    LONGEST_SECONDS,
    SoundFiles,
    random_below,
    random_between,
    read_wave,
    wave_length,
)
from endpoint_functions.data.audio.spectrograms import RATE
from endpoint_functions.data.preprocessor import Json
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import RawData, TrainTest
from endpoint_functions.data.sources.files import (
    child,
    entries,
    listed_names,
    own_splits,
    suffix,
    walk,
)
from endpoint_functions.data.sources.folders import folder_labels, split_files
from endpoint_functions.data.sources.formats import AUDIO
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.request import Request

_NOISE = "_background_noise_"


def read(request: Request) -> TrainTest:
    path = request.path
    if not path.is_dir():
        raise FedspanError(f"{path} is one clip. Name the folder that has a subfolder a class.")
    noise = child(path, _NOISE)
    noises = [file for file in walk(noise) if suffix(file) in AUDIO] if noise else []

    def source(clips: dict[str, str], where: Path) -> RawData:
        if not clips:
            raise FedspanError(f"{where} gives no clips. Keep them in a subfolder for each class.")
        paths = list(clips)
        speakers = Categorical.of(Path(clip).stem.casefold().split("_nohash_")[0] for clip in paths)
        named = all("_nohash_" in clip.casefold() for clip in paths)
        labels = folder_labels(clips.values(), path, request)
        return RawData(
            Clips(paths, noises, request), labels, {"speaker": speakers} if named else {}, paths
        )

    train, test = own_splits(path)
    clips = _clips(train, request)
    if test is not None:
        return source(clips, train), source(_clips(test, request), test)
    lists = filter(None, (child(path, f"{name}_list.txt") for name in ("testing", "validation")))
    by_name = {os.path.relpath(file, path).rpartition(".")[0].casefold(): file for file in clips}
    tested = None
    for listing in lists:
        # People keep some of the words, so a listed clip may be absent.
        files = {
            by_name.get(name.removeprefix("./").rpartition(".")[0])
            for name in listed_names(listing, request.encoding)
        }
        taken = {file: clips.pop(file) for file in list(clips) if file in files}
        tested = tested or source(taken, listing)
    return source(clips, train), tested


def _clips(folder: Path, request: Request) -> dict[str, str]:
    """Each clip's class."""
    clips: dict[str, str] = {}
    unread = 0
    for entry in entries(folder):
        if entry.is_dir() and entry.name.casefold() != _NOISE:
            found, others = split_files(entry, AUDIO)
            clips |= dict.fromkeys(found, entry.name)
            unread += len(others)
        elif suffix(entry) in AUDIO:
            raise FedspanError(f"{entry} is in no class's folder. Move it into one.")
    if unread:
        request.warn(
            f"{unread:,} of the files among the clips are not used, as their suffix is not one of "
            f"{' '.join(AUDIO)}. Convert those that hold sound"
        )
    return clips


class Clips(SoundFiles[ClipEncoder]):
    """`noises` are files of background noise, for augmentation."""

    encoder_type = ClipEncoder

    def __init__(self, paths: list[str], noises: list[str], request: Request) -> None:
        super().__init__(paths, request)
        self.noises = noises

    def summarize(self, rows: Rows) -> Json:
        samples, path = max((wave_length(path), path) for path in self.paths)
        if samples > LONGEST_CLIP_SECONDS * RATE:
            raise FedspanError(
                f"{path} is over {LONGEST_CLIP_SECONDS} seconds, the limit. Cut it up."
            )
        return {"most": {"samples": samples}}

    def augmented_batch(self, rows: Rows, encoder: ClipEncoder) -> Tensor:
        return encoder.encode(
            [Sound(self._augmented(encoder.padded(clip)), clip.name) for clip in self.read(rows)]
        )

    def _augmented(self, wave: Tensor) -> Tensor:
        """Shift by up to a tenth of the length, and four times in five add noise."""
        reach = len(wave) // 10
        start = random_below(2 * reach + 1)
        wave = functional.pad(wave, (reach, reach))[start : start + len(wave)]
        if random_below(5) == 0:
            return wave
        noise = torch.randn_like(wave)
        if self.noises:
            start = random_below(len(self._noise))
            noise = self._noise[(start + torch.arange(len(wave))) % len(self._noise)]
        below_signal = 10 ** (-random_between(10, 40) / 20)  # from decibels
        noisy: Tensor = wave + noise * (below_signal * wave.norm() / noise.norm().clamp(min=1e-9))
        return noisy

    @cached_property
    def _noise(self) -> Tensor:
        longest = LONGEST_SECONDS * RATE // len(self.noises)
        return torch.cat([read_wave(path)[:longest].clone() for path in self.noises])
