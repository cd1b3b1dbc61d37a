"""What a site needs for a whole run. Each is pickled once and travels as a blob."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from endpoint_functions.data import Data
from endpoint_functions.learners import Learner
from endpoint_functions.objectives import Objective
from endpoint_functions.pretrained import Base
from endpoint_functions.training import Training
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.partition import Partition


@dataclass(frozen=True)
class SiteSetup:
    """What is particular to one site, and known before its data is surveyed."""

    clients: Sequence[Data]
    first_client: int
    training: Training
    objective: Objective
    device: str | None


@dataclass(frozen=True)
class Job:
    """What is the same at every site."""

    model: nn.Module
    """Its structure only: the weights arrive as tensors."""
    partition: Partition
    learner: Learner
    schema: Json
    seed: int
    base: Base | None = None
    """Frozen weights that do not travel."""


def digest(*parts: object) -> str:
    """A short name for plain values, the same in every process."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def derive_seed(*parts: object) -> int:
    """Randomness follows from the seed and the place in the run, so none needs saving."""
    return int(digest(*parts), 16) >> 1
