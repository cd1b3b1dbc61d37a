"""A speech recognizer in the manner of DeepSpeech 2: a convolution, then recurrent layers."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import rnn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.models.base import Family, Model, whole_options
from endpoint_functions.objectives import Objective


class DeepSpeech(nn.Module):
    """It normalizes by layer, not by batch, so no clip's result depends on the others."""

    def __init__(self, bands: int, outputs: int, width: int, layers: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(bands, width, 11, stride=2, padding=5)
        self.activation = nn.Sequential(nn.LayerNorm(width), nn.ReLU())
        self.recurrent = nn.GRU(width, width, layers, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, outputs))

    def forward(self, spectrograms: Tensor, lengths: list[int]) -> tuple[Tensor, list[int]]:
        """From (batch, frame, band) to logits for every second frame, and their numbers."""
        states = self.activation(self.convolution(spectrograms.transpose(1, 2)).transpose(1, 2))
        lengths = [(length + 1) // 2 for length in lengths]
        packed = rnn.pack_padded_sequence(states, lengths, batch_first=True, enforce_sorted=False)
        states, _ = rnn.pad_packed_sequence(self.recurrent(packed)[0], batch_first=True)
        return self.head(states), lengths


class BuiltInDeepSpeech(Family):
    def names(self) -> Collection[str]:
        return ("deepspeech",)

    def build(self, model: Model, schema: dict[str, Any], objective: Objective) -> nn.Module:
        if model.pretrained:
            self.stage(model)
        if "alphabet" not in schema:
            raise FedspanError(
                'deepspeech needs objective="speech_recognition", and clips with sentences.'
            )
        sizes = whole_options(model, width=256, layers=3)
        return DeepSpeech(schema["audio"]["bands"], schema["outputs"], **sizes)
