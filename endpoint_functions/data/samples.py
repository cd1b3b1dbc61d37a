"""One client's samples, ready to be taken by the batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.device import sent
from endpoint_functions.common.errors import FedspanError

Batch = Any
Rows = NDArray[np.int64]  # positions of samples in their source
BatchReader = Callable[[Tensor], Batch]  # from int64 row numbers on the CPU


class DeviceReader(NamedTuple):
    """Gives (inputs, targets) on the device, for the rows of several batches at once if need be."""

    read: BatchReader
    values: int
    """In one sample's inputs."""


class Samples(ABC):
    """One client's training or test samples, already preprocessed.

    `load` makes them, and training and evaluation take their batches. They own only row numbers:
    the data belongs to the opened source, which all its clients share.
    """

    resident = False  # True: `take` only gathers (inputs, targets) that are already on the device
    own_order: "Ordered | None" = None  # what training reads instead, if the user chose the batches

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: Tensor) -> Batch:
        """The batch at these int64 CPU indices. Augmentation draws on torch's global generator."""

    def batches(self, plan: Iterable[Tensor]) -> Iterator[Batch]:
        return map(self.take, plan)

    @property
    def on_device(self) -> DeviceReader | None:
        """A way to the batches that `take` gives, with the work done by the device."""
        return None

    def in_order(self, batch_size: int) -> Sequence[Tensor]:
        """The indices of each batch of an evaluation."""
        return torch.split(torch.arange(len(self)), batch_size)

    def apart(self) -> "Samples":
        """The same samples, of which none takes in a part of another, as privacy needs."""
        return self


class Ordered(Samples):
    """Samples that say which of them make each batch, as a `DataLoader` does."""

    @abstractmethod
    def epoch(self, seed: int) -> list[Tensor]:
        """The indices of each batch of one pass. The same seed gives the same."""


Sampler = Callable[[Tensor], Samples]  # from a client's row numbers


class Resident(Samples):
    """Some rows of two tensors that all the clients of a source share."""

    resident = True

    def __init__(self, rows: Tensor, inputs: Tensor, targets: Tensor) -> None:
        self.rows, self.inputs, self.targets = rows, inputs, targets

    def __len__(self) -> int:
        return self.rows.shape[0]

    def take(self, indices: Tensor) -> Batch:
        rows = self.rows.index_select(0, indices)
        if not self.inputs.is_cpu:
            rows = sent(rows, self.inputs.device)
        return self.inputs.index_select(0, rows), self.targets.index_select(0, rows)

    @property
    def on_device(self) -> DeviceReader:
        return DeviceReader(self.take, self.inputs.shape[1:].numel())


class OnDemand(Samples):
    """Samples that are read or encoded a batch at a time.

    They hold and give CPU tensors only, because a forked loader may not touch the device.
    """

    def __init__(
        self,
        rows: Tensor,
        sides: Sequence[Tensor | BatchReader],
        source_on_device: DeviceReader | None = None,
    ) -> None:
        self.rows, self.sides, self._source_on_device = rows, sides, source_on_device

    @property
    def on_device(self) -> DeviceReader | None:
        if (source := self._source_on_device) is None:
            return None
        return DeviceReader(lambda indices: source.read(self.rows[indices]), source.values)

    def __len__(self) -> int:
        return self.rows.shape[0]

    def take(self, indices: Tensor) -> Batch:
        rows = self.rows.index_select(0, indices)
        batch = tuple(
            side.index_select(0, rows) if isinstance(side, Tensor) else side(rows)
            for side in self.sides
        )
        return batch if len(batch) > 1 else batch[0]


class Relabelled(Samples):
    """Other samples, with class number c replaced by `numbers[c]`."""

    def __init__(self, samples: Samples, numbers: Tensor) -> None:
        if samples.own_order is not None:
            raise FedspanError("relabel does not reach a DataLoader. Change its Dataset's labels.")
        self.samples, self.numbers, self.resident = samples, numbers, samples.resident

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, indices: Tensor) -> Batch:
        return self._relabel(self.samples.take(indices))

    def batches(self, plan: Iterable[Tensor]) -> Iterator[Batch]:
        return map(self._relabel, self.samples.batches(plan))

    def _relabel(self, batch: Batch) -> Batch:
        *inputs, targets = batch
        return *inputs, self.numbers[targets.to(self.numbers.device).long()]


class FirstBatch(Samples):
    """The first batch of other samples' evaluation."""

    def __init__(self, samples: Samples, batch_size: int) -> None:
        self.samples, self.resident = samples, samples.resident
        self.indices = samples.in_order(batch_size)[0]

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, indices: Tensor) -> Batch:
        return self.samples.take(indices)

    def in_order(self, batch_size: int) -> Sequence[Tensor]:
        return [self.indices]
