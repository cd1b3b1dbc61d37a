"""What a locked site imposes on training: enough patients in every step, in a secret order."""

import hmac
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.study.profile import Size
from endpoint_functions.train.settings import Training


@dataclass(frozen=True)
class Limits:
    """A patient is a group where the data has groups, and otherwise a sample."""

    min_samples: int
    """The fewest patients in a step."""
    groups: Tensor | None
    """A number for each training sample's patient."""
    secret: bytes = field(repr=False)
    size: Size
    """Of the training data as it was shown at approval, which stands for its own."""

    def seed(self, training: Training, *place: int) -> int:
        """Other settings give another order, so that no two runs differ by one known step."""
        sizes = training.batch_size, training.accumulate, training.epochs, training.steps
        return int.from_bytes(hmac.digest(self.secret, repr((place, sizes)).encode(), "sha256")[:7])

    def refuse_small_steps(self, training: Training) -> None:
        if training.batch_size * training.accumulate < self.min_samples:
            raise RefusalError(
                f"every step must cover at least {self.min_samples} patients, or it would give "
                "them away. Raise batch_size, or accumulate several batches in a step"
            )

    def coarse_weight(self, count: float, samples: int) -> float:
        """A loss's denominator, such as its events, for a sample. It tells of no few patients."""
        count = max(count, self.min_samples)
        return 1.0 if abs(samples - count) < self.min_samples else float(f"{count / samples:.2g}")

    def covering(self, steps: Iterable[Sequence[Tensor]]) -> list[list[Tensor]]:
        """A step with too few patients takes in the next, and the last joins the one before."""
        whole: list[list[Tensor]] = []
        short: list[Tensor] = []
        for step in steps:
            short += step
            rows = torch.cat(short)
            patients = rows if self.groups is None else self.groups[rows]
            if len(patients.unique()) >= self.min_samples:
                whole.append(short)
                short = []
        if not whole:
            raise RefusalError(
                f"every step must cover at least {self.min_samples} patients, and all that it "
                "would train on are fewer. Raise max_samples, or make it a test site"
            )
        whole[-1] += short
        return whole
