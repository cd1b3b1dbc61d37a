"""Soft labels: a probability for each class, in place of one class a sample."""

import json
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Batch, Rows
from endpoint_functions.data.sources.fields import Field
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.targets.encoders import ClassEncoder

BAD_PROBABILITY = "soft labels lie between 0 and 1, and those of several classes add up to 1"
_ROUNDING = 0.02  # as in 0.33, 0.33 and 0.33


class SoftLabels(Field[ClassEncoder]):
    """Gives (samples, classes) probabilities. One column is that of the second of two classes.

    An objective that asks for no kind of target, such as a binary loss, gets one column as one.
    """

    encoder_type = ClassEncoder

    def __init__(self, values: NDArray[np.float64], names: Sequence[str], request: Request) -> None:
        self._one_column = values.shape[1] == 1 and request.target is None
        if values.shape[1] == 1:
            values, names = np.hstack([1 - values, values]), ["0", "1"]
        self.values: NDArray[np.float64] = values / values.sum(axis=1, keepdims=True)
        self.classes = request.listed("classes") or list(names)
        request.asked.add("classes")
        if len(self.classes) != len(names):
            raise FedspanError(f"the soft labels are of {len(names)} classes. List so many.")

    def __len__(self) -> int:
        return len(self.values)

    @property
    def labels(self) -> Categorical:
        return Categorical(self.values.argmax(axis=1), self.classes)

    def summarize(self, rows: Rows) -> Json:
        return {"most": {"orders": {json.dumps(self.classes): 1}}}

    def read(self, rows: Rows) -> NDArray[np.float64]:
        return self.values[rows]

    def encoder(self, preprocessor: Preprocessor) -> ClassEncoder:
        encoder = super().encoder(preprocessor)
        encoder.refuse_unknown(self.classes)
        return encoder

    def batch(self, rows: Rows, encoder: ClassEncoder) -> Batch:
        numbers = encoder.numbers(Categorical(np.arange(len(self.classes)), self.classes))
        probabilities = np.zeros((len(rows), encoder.outputs), np.float32)
        probabilities[:, numbers] = self.read(rows)
        return torch.from_numpy(probabilities[:, 1:] if self._one_column else probabilities)

    def encode_all(self, encoder: ClassEncoder, device: torch.device) -> Tensor:
        whole: Tensor = self.batch(np.arange(len(self)), encoder)
        return whole


def bad_probabilities(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each row of a (samples, columns) array."""
    bad: NDArray[np.bool_] = np.count_nonzero(~((values >= 0) & (values <= 1)), axis=1) > 0
    return bad if values.shape[1] == 1 else bad | (np.abs(values.sum(axis=1) - 1) > _ROUNDING)
