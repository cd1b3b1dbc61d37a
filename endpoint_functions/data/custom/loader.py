"""A user's own `DataLoader`: its sampler chooses the batches, and it reads and collates them."""

import copy
import multiprocessing
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.seeding import seeded
from endpoint_functions.data.custom.wrappers import random_parts, reseed
from endpoint_functions.data.samples import Batch, Ordered, Samples

MOST_BATCHES = 1_000_000


class Drawn(Ordered):
    """A loader as training reads it. Indices are its Dataset's own."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._random_parts = random_parts(loader.dataset)
        self.first_pass = self.epoch(seed=0)
        self._size = sum(map(len, self.first_pass))

    def __len__(self) -> int:
        return self._size

    def epoch(self, seed: int) -> list[Tensor]:
        sampler: Any = self._loader.batch_sampler
        with _seeded_sampler(sampler, seed % 2**32):
            batches = [_as_indices(batch) for batch in islice(sampler, MOST_BATCHES + 1)]
        if len(batches) > MOST_BATCHES:
            raise FedspanError(
                f"the DataLoader's sampler gives over {MOST_BATCHES:,} batches in one pass. Let "
                "it end, and set the length of a round with Training(steps=...)."
            )
        return batches

    def take(self, indices: Tensor) -> Batch:
        return next(self.batches([indices]))

    def batches(self, plan: Iterable[Tensor]) -> Iterator[Batch]:
        """Through a copy of the loader that follows `plan`, and keeps nothing for the next task."""
        loader = copy.copy(self._loader)
        vars(loader).update(
            batch_sampler=(indices.tolist() for indices in plan),
            generator=None,
            persistent_workers=False,
            in_order=True,
        )
        if multiprocessing.current_process().daemon:  # it may not have children
            loader.num_workers = 0
        if loader.num_workers and loader.multiprocessing_context is None:
            loader.multiprocessing_context = "fork"  # a new process could not import a cell's code
        reseed(self._random_parts)
        return iter(loader)


class Loaded(Samples):
    """One fixed pass of a loader, which gives the client's size and is what is evaluated."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._drawn = self.own_order = Drawn(loader)
        self.rows = torch.cat([torch.zeros(0, dtype=torch.int64), *self._drawn.first_pass])

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Tensor) -> Batch:
        return self._drawn.take(self.rows[indices])

    def batches(self, plan: Iterable[Tensor]) -> Iterator[Batch]:
        return self._drawn.batches(self.rows[indices] for indices in plan)

    def in_order(self, batch_size: int) -> Sequence[Tensor]:
        sizes = [len(batch) for batch in self._drawn.first_pass]
        return torch.arange(len(self)).split_with_sizes(sizes)


class Streamed(Ordered):
    """A loader of an IterableDataset, which has no sampler: only its size of batch applies."""

    def __init__(self, stream: Samples, batch_size: int) -> None:
        self._stream, self._batch_size, self.own_order = stream, batch_size, self

    def __len__(self) -> int:
        return len(self._stream)

    def epoch(self, seed: int) -> list[Tensor]:
        return list(self._stream.in_order(self._batch_size))

    def in_order(self, batch_size: int) -> Sequence[Tensor]:
        return self.epoch(seed=0)

    def take(self, indices: Tensor) -> Batch:
        return self._stream.take(indices)

    def batches(self, plan: Iterable[Tensor]) -> Iterator[Batch]:
        return self._stream.batches(plan)


def _as_indices(batch: Any) -> Tensor:
    try:
        return torch.tensor([index.__index__() for index in batch], dtype=torch.int64)
    except (AttributeError, TypeError) as error:
        raise FedspanError(
            "the DataLoader's sampler must give whole numbers. Look other keys up in the Dataset."
        ) from error


@contextmanager
def _seeded_sampler(sampler: Any, seed: int) -> Iterator[None]:
    """Seed whichever generator it draws on, so that a retry gets the same batches."""
    with seeded(seed):
        for part in (sampler, getattr(sampler, "sampler", None)):
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(seed)
        pythons, numpys = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)
