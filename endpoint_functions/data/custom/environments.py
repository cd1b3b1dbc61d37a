"""A Gymnasium environment as a client's data.

It has no fixed samples. A training row stands for one draw from the replay buffer, and a test row
for the episode with that seed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.preprocessor import Encoder, Json
from endpoint_functions.data.samples import Batch, Rows
from endpoint_functions.data.sources.fields import Field, RawData, TrainTest
from endpoint_functions.data.sources.request import Request, bounded

LONGEST_EPISODE = 100_000  # for an environment with no limit of its own
LARGEST_BUFFER = 4 * 2**30
MOST_ACTIONS = 100_000


@dataclass(frozen=True)
class Environment:
    """How to make one client's environment, and how that client explores it."""

    name: str
    arguments: Mapping[str, Any]
    discount: float
    buffer: int
    explore: int
    steps_per_update: int

    def make(self) -> Any:
        """With flat observations, actions from 0, and episodes that end."""
        gymnasium = require("gymnasium", "rl")
        try:
            made = gymnasium.make(self.name, **self.arguments)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise FedspanError(
                f"cannot make the Gymnasium environment {self.name!r}: {error} Check its name and "
                "Data(environment=...), and that its package is installed at the site."
            ) from error
        actions = made.action_space
        if not isinstance(actions, gymnasium.spaces.Discrete):
            raise FedspanError(f"DQN needs discrete actions, and {self.name} has others.")
        if made.spec.max_episode_steps is None:
            made = gymnasium.wrappers.TimeLimit(made, LONGEST_EPISODE)
        if actions.start:
            numbers = gymnasium.spaces.Discrete(actions.n)
            made = gymnasium.wrappers.TransformAction(made, lambda n: n + actions.start, numbers)
        flat = isinstance(made.observation_space, gymnasium.spaces.Box)
        flat = flat and len(made.observation_space.shape) == 1
        return made if flat else gymnasium.wrappers.FlattenObservation(made)


def read(request: Request) -> TrainTest:
    arguments = request.option("environment", {})
    if not isinstance(arguments, Mapping):
        raise FedspanError("environment is a dict of arguments for gymnasium.make.")
    environment = Environment(
        request.source,
        arguments,
        discount=bounded(request, "discount", 0.99, 0, 1),
        buffer=bounded(request, "buffer", 20_000, 1, 10**8),
        explore=bounded(request, "explore", 5_000, 1, 10**12),
        steps_per_update=bounded(request, "steps_per_update", 2, 1, 10**6),
    )
    draws = bounded(request, "samples", 10_000, 1, 10**8)
    episodes = bounded(request, "episodes", 10, 0, 10**6)
    return RawData(Episodes(environment, draws)), RawData(Episodes(environment, episodes))


@dataclass(frozen=True)
class EpisodeEncoder(Encoder):
    """Holds the sizes of the network. Observations are used as the environment gives them."""

    kind = "episodes"

    target: str
    shape: list[int]
    outputs: int

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "EpisodeEncoder":
        width = int(total["same"]["size of an observation"])
        actions = int(total["same"]["number of actions"])
        if not (0 < width <= LARGEST_BUFFER // 8 and 0 < actions <= MOST_ACTIONS):
            raise ValueError("not an environment's sizes")
        return cls("returns", [width], actions)

    def encode(self, batch: Batch) -> Batch:
        return batch


class Episodes(Field[EpisodeEncoder]):
    """A batch is (the `Environment`, row numbers)."""

    encoder_type = EpisodeEncoder

    def __init__(self, environment: Environment, count: int) -> None:
        self.environment, self.count = environment, count

    def __len__(self) -> int:
        return self.count

    def summarize(self, rows: Rows) -> Json:
        with self.environment.make() as made:
            width, actions = int(made.observation_space.shape[0]), int(made.action_space.n)
        if 8 * width * self.environment.buffer > LARGEST_BUFFER:
            raise FedspanError(
                f"the replay buffer would pass {LARGEST_BUFFER // 2**30} GiB, the limit. Use "
                f"Data(buffer={LARGEST_BUFFER // (8 * width)}) or less."
            )
        return {"same": {"size of an observation": width, "number of actions": actions}}

    def read(self, rows: Rows) -> tuple[Environment, Tensor]:
        return self.environment, torch.from_numpy(rows)
