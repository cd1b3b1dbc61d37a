"""The orchestrator often shares a login node, so it keeps to a few threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orchestrator.transport.local import cores


@contextmanager
def torch_threads(most: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(min(most, cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
