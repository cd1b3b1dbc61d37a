"""Several clients' samples as those of one, for `Pooled` and for taking small clients together."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.samples import Batch, OnDemand, Resident, Samples


def pooled(parts: Sequence[Samples]) -> Samples:
    parts = [part for part in parts if len(part)] or parts[:1]
    first = parts[0]
    if isinstance(first, Resident) and (rows := _rows_in(first, parts)) is not None:
        return Resident(rows, first.inputs, first.targets)
    if all(part.resident for part in parts):
        inputs, targets = _joined([part.take(torch.arange(len(part))) for part in parts])
        return Resident(torch.arange(len(inputs)), inputs, targets)
    one_source = [
        part.rows
        for part in parts
        if type(part) is OnDemand and type(first) is OnDemand and part.sides is first.sides
    ]
    if isinstance(first, OnDemand) and len(one_source) == len(parts):
        return OnDemand(torch.cat(one_source), first.sides)
    return _Chained(parts)


def take_from_each(parts: Sequence[Resident], indices: Tensor) -> Batch:
    """One batch, of each part's samples at its row of `indices`."""
    first = parts[0]
    if (rows := _rows_in(first, parts)) is None:
        return _joined([part.take(own) for part, own in zip(parts, indices, strict=True)])
    offsets = torch.tensor([0, *map(len, parts[:-1])]).cumsum(0)
    return Resident(rows, first.inputs, first.targets).take((indices + offsets[:, None]).flatten())


def _rows_in(source: Resident, parts: Sequence[Samples]) -> Tensor | None:
    """The parts' rows, if all are rows of the same tensors."""
    rows = [
        part.rows
        for part in parts
        if type(part) is Resident
        and part.inputs is source.inputs
        and part.targets is source.targets
    ]
    return torch.cat(rows) if len(rows) == len(parts) else None


class _Chained(Samples):
    """Samples of several sources. Each gives its part of a batch, and the parts are joined."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        self._parts = parts
        self._starts = torch.tensor([0, *map(len, parts)]).cumsum(0)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Tensor) -> Batch:
        owners = torch.bucketize(indices, self._starts, right=True) - 1
        return _joined(
            [
                self._parts[owner].take(indices[owners == owner] - self._starts[owner])
                for owner in owners.unique().tolist()
            ]
        )


def _joined(batches: Sequence[Batch]) -> Batch:
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Tensor) and len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat([batch.to(first.device) for batch in batches])
    if isinstance(first, Mapping):
        return {key: _joined([batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple | list):
        return tuple(
            [item for batch in sides for item in batch]  # a list has an item for each sample
            if isinstance(sides[0], list)
            else _joined(sides)
            for sides in zip(*batches, strict=True)
        )
    raise FedspanError(
        "Pooled cannot join these sources' batches, which differ in shape. Keep the samples in one "
        "source, and give each client its part with Data.split"
    )
