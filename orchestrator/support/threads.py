"""Torch's process-wide settings, which the orchestrator shares with the user's own code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import loky
import torch

from orchestrator.support.limits import affordable_cores


def cores() -> int:
    """The cores that this process may use, under affinity, cgroup and process limits."""
    return min(int(loky.cpu_count()), affordable_cores())


def worker_threads(workers: int) -> int:
    """For each of so many local workers: its part of the cores, and at most OMP_NUM_THREADS."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    share = max(1, cores() // workers)
    return min(share, int(asked)) if asked.isdecimal() and int(asked) else share


@contextmanager
def torch_threads(most: int) -> Iterator[None]:
    """The orchestrator often shares a login node, so it keeps to a few threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(most, cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
