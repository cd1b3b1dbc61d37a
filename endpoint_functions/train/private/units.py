"""A client's training samples as units of privacy, and Poisson batches of those."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from endpoint_functions.common.device import to_device
from endpoint_functions.data import Samples
from endpoint_functions.train.private.failures import Notice, skipping_failure
from endpoint_functions.train.private.randomness import SecretRandom
from endpoint_functions.train.settings import Training

MOST_ROWS = 256
"""In one stack. More would fall out of the processor's cache."""


class Stack:
    """Units of one shape. Each of its tensors has a first dimension for them, before the rows."""

    def __init__(self, tensors: Any, count: int) -> None:
        self.tensors, self.count = tensors, count

    def unit(self, place: int) -> Any:
        """One unit, as an ordinary batch."""
        return pytree.tree_map(lambda tensor: tensor[place], self.tensors)

    def halves(self) -> tuple["Stack", "Stack"]:
        middle = self.count // 2
        first = pytree.tree_map(lambda tensor: tensor[:middle], self.tensors)
        second = pytree.tree_map(lambda tensor: tensor[middle:], self.tensors)
        return Stack(first, middle), Stack(second, self.count - middle)


class Lone:
    """A unit whose batch holds more than tensors, so that it cannot be stacked."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


def rate_and_steps(rows: int, training: Training) -> tuple[float, int]:
    """A step has as many rows as without privacy, on average, and an epoch as many steps."""
    a_step = training.batch_size * training.accumulate
    return min(1.0, a_step / rows), training.steps or training.epochs * math.ceil(rows / a_step)


class Units:
    """One client's samples, each by itself or with the rest of its group."""

    def __init__(
        self,
        samples: Samples,
        groups: Tensor | None,
        device: torch.device,
        on_failure: Notice | None = None,
    ) -> None:
        """`groups` has a number for each sample. With `on_failure`, a unit may fail to load."""
        self._samples, self._device, self._on_failure = samples.apart(), device, on_failure
        self._members: tuple[Tensor, ...] | None = None
        self.count = len(samples)
        if groups is not None:
            sizes = groups.unique(return_counts=True)[1].tolist()
            self._members = groups.argsort(stable=True).split(sizes)
            self.count = len(sizes)

    def draw(self, rate: float, random: SecretRandom) -> Iterator[Stack | Lone]:
        """One step's units, of which there may be none."""
        for rows in self._by_size(random.poisson(self.count, rate)):
            parts = min(len(rows), math.ceil(rows.numel() / (1.25 * MOST_ROWS)))
            for part in rows.tensor_split(parts):
                yield from self._read(part)

    def _by_size(self, chosen: Tensor) -> list[Tensor]:
        """Matrices with a line for each unit, which holds its rows."""
        if self._members is None:
            return [chosen[:, None]] if len(chosen) else []
        alike: dict[int, list[Tensor]] = {}
        for unit in chosen.tolist():
            alike.setdefault(len(self._members[unit]), []).append(self._members[unit])
        return [torch.stack(members) for members in alike.values()]

    def _each(self, rows: Tensor) -> list[Any]:
        batches = []
        for own in rows:
            with skipping_failure(self._on_failure, self._device):
                batches.append(to_device(self._samples.take(own), self._device))
        return batches

    def _read(self, rows: Tensor) -> Iterator[Stack | Lone]:
        if self._samples.resident:
            sides = self._samples.take(rows.flatten())
            yield Stack(tuple(side.unflatten(0, rows.shape) for side in sides), len(rows))
            return
        # Each is read alone, as padding or mixing would let one unit change another's gradient.
        alike: dict[object, list[Any]] = {}
        for batch in self._each(rows):
            leaves, structure = pytree.tree_flatten(batch)
            if all(isinstance(leaf, Tensor) for leaf in leaves):
                form = str(structure), *((leaf.shape, leaf.dtype) for leaf in leaves)
                alike.setdefault(form, []).append(batch)
            else:
                yield Lone(batch)
        for batches in alike.values():
            yield Stack(pytree.tree_map(lambda *same: torch.stack(same), *batches), len(batches))
