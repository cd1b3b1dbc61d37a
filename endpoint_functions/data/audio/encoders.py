"""Preprocessing sound and its transcripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.audio.spectrograms import BANDS, HOP, RATE, SETTINGS, log_mel
from endpoint_functions.data.preprocessor import Encoder, Json
from endpoint_functions.data.targets.encoders import TargetEncoder

LONGEST_CLIP_SECONDS = 60
MOST_CHARACTERS = 50_000


class Sound(NamedTuple):
    wave: Tensor  # one channel at `spectrograms.RATE`, centred on 0
    name: str  # for messages


@dataclass(frozen=True)
class ClipEncoder(Encoder):
    """Gives spectrograms (1, bands, frames), padded with silence to any site's longest clip."""

    kind = "clips"

    shape: list[int]
    audio: dict[str, int]

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "ClipEncoder":
        samples = int(total["most"]["samples"])
        if not 0 < samples <= LONGEST_CLIP_SECONDS * RATE:
            raise ValueError("not a clip's length")
        return cls([1, BANDS, 1 + samples // HOP], SETTINGS | {"samples": samples})

    def encode(self, clips: Sequence[Sound]) -> Tensor:
        return log_mel(torch.stack([self.padded(clip) for clip in clips]))[:, None]

    def padded(self, clip: Sound) -> Tensor:
        size = self.audio["samples"]
        if len(clip.wave) > size + HOP:
            raise FedspanError(
                f"{clip.name} is longer than every clip that the run began with. "
                f"Cut it to {size / RATE:g} seconds."
            )
        wave = clip.wave[:size]
        return functional.pad(wave, (0, size - len(wave)))


@dataclass(frozen=True)
class UtteranceEncoder(Encoder):
    """Gives spectrograms (frames, bands), padded to the batch's longest, and their lengths."""

    kind = "utterances"

    audio: dict[str, int]

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "UtteranceEncoder":
        return cls(dict(SETTINGS))

    def encode(self, sounds: Sequence[Sound]) -> tuple[Tensor, list[int]]:
        return self.stacked([log_mel(sound.wave) for sound in sounds])

    def stacked(self, spectrograms: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        return _with_lengths([spectrogram.T for spectrogram in spectrograms])


@dataclass(frozen=True)
class TranscriptEncoder(TargetEncoder):
    """Gives the characters' numbers, and how many each transcript has. 0 is CTC's blank."""

    kind = "transcripts"

    alphabet: str

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "TranscriptEncoder":
        alphabet = "".join(sorted(total["most"]))
        if len(alphabet) != len(total["most"]) or len(alphabet) > MOST_CHARACTERS:
            raise ValueError("not an alphabet")
        return cls(alphabet)

    @property
    def outputs(self) -> int:
        return 1 + len(self.alphabet)

    def encode(self, transcripts: Sequence[str]) -> tuple[Tensor, list[int]]:
        try:
            numbers = [[self._numbers[character] for character in text] for text in transcripts]
        except KeyError:
            raise FedspanError(
                "a transcript has a character that none had when the run began. Remove its "
                "row, or add this table to a site's data."
            ) from None
        return _with_lengths([torch.tensor(row) for row in numbers])

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {character: number for number, character in enumerate(self.alphabet, 1)}


def _with_lengths(sequences: list[Tensor]) -> tuple[Tensor, list[int]]:
    return pad_sequence(sequences, batch_first=True), list(map(len, sequences))
