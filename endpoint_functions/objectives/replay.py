"""A ring of a client's latest transitions, which lasts from round to round."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PARTS = ("observations", "actions", "rewards", "following", "ended")


class Replay:
    def __init__(self, capacity: int, width: int, memory: Mapping[str, Tensor]) -> None:
        self.capacity, self.steps = capacity, int(memory.get("steps", 0))
        shapes = [(capacity, width), (capacity,), (capacity,), (capacity, width), (capacity,)]
        self._parts = [np.zeros(shape, np.float32) for shape in shapes]
        if self.steps:
            for name, part in zip(_PARTS, self._parts, strict=True):
                part[: len(self)] = memory[name].cpu().numpy()

    def __len__(self) -> int:
        return min(self.steps, self.capacity)

    def add(self, *transition: Any) -> None:
        for part, value in zip(self._parts, transition, strict=True):
            part[self.steps % self.capacity] = value
        self.steps += 1

    def draw(self, count: int, device: torch.device) -> list[Tensor]:
        chosen = torch.randint(len(self), (count,)).numpy()
        return [torch.from_numpy(part[chosen]).to(device) for part in self._parts]

    def tensors(self) -> dict[str, Tensor]:
        filled = (torch.from_numpy(part[: len(self)]) for part in self._parts)
        return dict(zip(_PARTS, filled, strict=True)) | {"steps": torch.tensor(self.steps)}
