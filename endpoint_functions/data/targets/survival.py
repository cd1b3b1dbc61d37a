"""Survival targets: how long a sample was followed, and whether that ended with the event."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.data.preprocessor import Json
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import Field
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.targets.encoders import TargetEncoder

BAD_TIME = "a time must be a number from 0 to 1e38"
BAD_EVENT = "an event is 1 if it was seen and 0 if the time is censored"


@dataclass(frozen=True)
class SurvivalEncoder(TargetEncoder):
    """Gives (time, event) for each sample. Times are not scaled, and the model gives one risk."""

    kind = "survival"

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "SurvivalEncoder":
        return cls()

    @property
    def outputs(self) -> int:
        return 1

    def encode(self, pairs: NDArray[np.float64]) -> Tensor:
        return torch.tensor(pairs, dtype=torch.float32)


class Survival(Field[SurvivalEncoder]):
    """The holdout and splits by class see two classes: censored, and event."""

    encoder_type = SurvivalEncoder

    def __init__(self, pairs: NDArray[np.float64]) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def labels(self) -> Categorical:
        return Categorical(self.pairs[:, 1].astype(np.int64), ["censored", "event"])

    def summarize(self, rows: Rows) -> Json:
        return {}

    def read(self, rows: Rows) -> NDArray[np.float64]:
        return self.pairs[rows]

    def encode_all(self, encoder: SurvivalEncoder, device: torch.device) -> Tensor:
        return encoder.encode(self.pairs)


def bad_times(times: NDArray[np.float64]) -> NDArray[np.bool_]:
    return ~((times >= 0) & (times <= 1e38))
