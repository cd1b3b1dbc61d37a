"""Which samples a client trains on in a round, in which batches, and when it stops."""

import itertools
import math
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Samples
from endpoint_functions.train.loaders import read_batches
from endpoint_functions.train.settings import Training
from endpoint_functions.train.worker_view import WorkerView

MicroBatches = list[tuple[Any, float]]
"""One step's batch as smaller ones, each with the weight of its loss."""


def walltime_limit() -> float:
    """When to stop, on the monotonic clock, so that the reply leaves before the batch job ends."""
    end = os.environ.get("SLURM_JOB_END_TIME") or os.environ.get("FEDSPAN_JOB_END")
    left = float(end) - time.time() if end else math.inf
    # With seconds left, a stunted reply would waste a round; a lost task is only sent again.
    return math.inf if left < 5 else time.monotonic() + left - min(30, left / 2)


class Batches:
    """The batches of one fit, on the device. A user's own loop iterates over this.

    A `Client` makes one for each fit. It owns the order of the samples, which follows from `seed`,
    and counts how many were `seen` before the time ran out. Going through it again shuffles again.
    """

    def __init__(
        self,
        worker: WorkerView,
        samples: Samples,
        training: Training,
        seed: int,
        stop_at: float = math.inf,
    ) -> None:
        if worker.accountant and worker.accountant.privacy.unit != "client":
            raise FedspanError("under privacy, only the noised step may read the training samples")
        self._worker, self._samples, self._stop_at = worker, samples, stop_at
        self.training, self.seed = training, seed
        self._generator = torch.Generator().manual_seed(seed)
        available = len(samples)
        self.size = min(available, training.max_samples or available)
        self._chosen = self._order(available)[: self.size] if self.size < available else None
        whole, rest = divmod(self.size, training.batch_size)
        self._sizes = [training.batch_size] * whole
        if rest == 1 and whole and worker.replica.has_batch_norm:  # it cannot train on one sample
            self._sizes[-1] += 1
        elif rest:
            self._sizes.append(rest)
        self._own_order = samples.own_order
        if self._own_order:
            self._sizes = [len(batch) for batch in self._within_size(self._own_order.epoch(seed))]
            asked = training.batch_size, training.shuffle, training.loader_workers
            if asked != (Training.batch_size, True, None):
                worker.notice(
                    "its DataLoader makes the batches, so Training's batch_size, shuffle and "
                    "loader_workers are not used"
                )
        self.steps_an_epoch = math.ceil(len(self._sizes) / training.accumulate)
        self._limits = worker.limits
        if self._limits:
            if not self._own_order:
                self._limits.refuse_small_steps(training)
            self.steps_an_epoch = len(self._steps_of_epoch())
        self.seen = 0
        self.last_size = 0
        self.out_of_time = False

    def __len__(self) -> int:
        return self.training.steps or self.training.epochs * self.steps_an_epoch

    def __iter__(self) -> Iterator[Any]:
        return (batch for [(batch, _)] in self.steps(micro_batches=1))

    def indices(self) -> Iterator[Tensor]:
        """The samples of each step."""
        return (step[0] if len(step) == 1 else torch.cat(list(step)) for step in self._plan())

    def read(self, indices: Iterable[Tensor]) -> Iterator[Any]:
        worker, samples = self._worker, self._own_order or self._samples
        return read_batches(samples, indices, worker.device, self.training, worker.notice)

    def steps(self, micro_batches: int) -> Iterator[MicroBatches]:
        """Each step's batches, each cut into at most this many of at least two samples."""
        pending: deque[list[int]] = deque()  # the sizes of those that a loader has read ahead

        def cut() -> Iterator[Tensor]:
            for step in self._plan():
                parts: list[Tensor] = []
                for indices in step:
                    count = min(micro_batches, max(1, indices.numel() // 2))
                    parts += indices.tensor_split(count) if count > 1 else (indices,)
                pending.append([part.numel() for part in parts])
                yield from parts

        step = []
        for batch in self.read(cut()):
            step.append(batch)
            if len(step) == len(pending[0]):
                sizes = pending.popleft()
                self.last_size = sum(sizes)
                weights = [size / self.last_size for size in sizes]
                yield list(zip(step, weights, strict=True))
                step = []

    def _plan(self) -> Iterator[Sequence[Tensor]]:
        """The batches of each step. An epoch's last step may have fewer than `accumulate`."""
        if not self.size:
            return
        training = self.training
        counted = training.steps or training.seconds
        epochs = itertools.count() if counted else range(training.epochs)
        most = training.steps
        if self._limits and not counted:  # with groups, epochs differ in their numbers of steps
            epochs, most = itertools.count(), len(self)
        steps = (step for _ in epochs for step in self._steps_of_epoch())
        for step in itertools.islice(steps, most):
            if self.seen and time.monotonic() >= self._stop_at:
                self.out_of_time = True
                return
            self.seen += sum(map(Tensor.numel, step))
            yield step

    def _steps_of_epoch(self) -> Sequence[Sequence[Tensor]]:
        batches, count = self._epoch(), self.training.accumulate
        steps = [batches[start : start + count] for start in range(0, len(batches), count)]
        if self._limits is None:
            return steps
        return [
            step if len(step) <= count else torch.cat(step).tensor_split(count)
            for step in self._limits.covering(steps)
        ]

    def _order(self, size: int) -> Tensor:
        if self.training.shuffle:
            return torch.randperm(size, generator=self._generator)
        return torch.arange(size)

    def _epoch(self) -> Sequence[Tensor]:
        if self._own_order:
            seed = int(torch.randint(2**31, (), generator=self._generator))
            return self._within_size(self._own_order.epoch(seed))
        order = self._order(self.size)
        if self._chosen is not None:
            order = self._chosen[order]
        return order.split_with_sizes(self._sizes)

    def _within_size(self, batches: list[Tensor]) -> list[Tensor]:
        """The first of a loader's batches, up to `max_samples`."""
        left, within = self.training.max_samples or sum(map(len, batches)), []
        for batch in batches:
            if left > 0:
                within.append(batch[:left])
            left -= len(batch)
        return within
