"""Data that a site makes up for itself. This file is shipped, so it imports little."""

import torch
from torch.utils.data import TensorDataset


def noise(seed: int, shape: tuple[int, ...], count: int = 64) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, *shape, generator=generator)
    return TensorDataset(inputs, torch.randint(10, (count,), generator=generator))
