"""The sample-weighted mean of updates. It is associative, so sites and orchestrator share it."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from endpoint_functions.common.capabilities import capabilities
from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.wire.tensors import Layout, TensorFile, Tensors, layout_of


@dataclass(frozen=True)
class Update:
    """What one client sent, or the mean of several clients."""

    clients: tuple[int, ...]
    """The numbers of the clients behind it."""
    samples: int
    """How many samples they have together."""
    tensors: Mapping[str, Tensors]
    """By group: means weighted by samples, or plain sums for the learner's `summed` groups."""
    scalars: Mapping[str, float] = field(default_factory=dict)
    """The plain sums of the clients' `scalars`."""


def is_fractional(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype to do arithmetic in."""
    if dtype.is_complex:
        return dtype if dtype.itemsize >= 8 else torch.complex64
    if dtype.is_floating_point:
        return dtype if dtype.itemsize >= 4 else torch.float32
    return torch.float64


def is_finite(tensor: Tensor) -> bool:
    if not is_fractional(tensor.dtype):
        return True
    values = tensor.detach().to(working_dtype(tensor.dtype))
    # A sum is many times faster than a test of each value, and is finite unless it overflows.
    return bool(values.sum().isfinite()) or bool(values.isfinite().all())


def _have_finite_norms(tensors: Iterable[Tensor]) -> bool:
    """For a GPU, on which each test of one tensor would be a wait."""
    values = [own.detach() for own in tensors if is_fractional(own.dtype)]
    if not values or not all(capabilities(device).graphs for device in {v.device for v in values}):
        return False
    if len({(own.device, own.dtype) for own in values}) > 1 or values[0].dtype.itemsize < 2:
        return False
    return bool(torch.stack(torch._foreach_norm(values)).isfinite().all())


def check_tensors(group: str, tensors: Tensors, layout: Layout) -> None:
    """Refuse a group with wrong names, shapes or types, or with values that are not finite."""
    found = layout_of(tensors)
    if found != layout:
        name = next(n for n in (*layout, *found) if found.get(n) != layout.get(n))
        seen, due = (
            f"{spec.dtype} of shape {list(spec.shape)}" if spec else "absent"
            for spec in (found.get(name), layout.get(name))
        )
        raise BadReplyError(f"in its {group!r} update, {name[:200]!r} is {seen} but must be {due}")
    if not isinstance(tensors, TensorFile) and _have_finite_norms(tensors.values()):
        return
    for name in layout:
        if not is_finite(tensors[name]):
            raise BadReplyError(
                f"its {group!r} update holds NaN or infinity in {name!r}. "
                "Lower the learning rate, or look for such values in its data"
            )


class Mean:
    """A running mean: exact for one update and for equal ones, and it cannot overflow.

    Workers, sites and the orchestrator each add updates to one, in a fixed order. It owns one copy
    of the tensors, however many are added.
    """

    def __init__(self, summed: Container[str] = ()) -> None:
        self._summed = summed
        self._clients: list[int] = []
        self._samples = 0
        self._scalars: dict[str, float] = {}
        self._first: Mapping[str, Tensors] = {}
        self._groups: dict[str, dict[str, _RunningTensor]] = {}

    def add(self, update: Update) -> None:
        """The first update is not copied until a second comes, or `detach` is called."""
        self._clients += update.clients
        for name, value in update.scalars.items():
            self._scalars[name] = self._scalars.get(name, 0.0) + value
        if not update.samples:
            return
        if not self._samples:
            self._first, self._samples = update.tensors, update.samples
            return
        self.detach()
        self._samples += update.samples
        for group, running in self._groups.items():
            fraction = None if group in self._summed else update.samples / self._samples
            _add_all(running, update.tensors[group], fraction)

    def detach(self) -> None:
        """Stop depending on the tensors that were added, which may now change."""
        for group, tensors in self._first.items():
            self._groups[group] = {name: _RunningTensor(tensor) for name, tensor in tensors.items()}
        self._first = {}

    def result(self) -> Update:
        tensors = self._first or {
            group: {name: tensor.result() for name, tensor in running.items()}
            for group, running in self._groups.items()
        }
        return Update(tuple(self._clients), self._samples, tensors, dict(self._scalars))


class _RunningTensor:
    """The mean or the sum of one tensor."""

    def __init__(self, first: Tensor) -> None:
        self.dtype, self.is_on_gpu = first.dtype, capabilities(first.device).graphs
        self.origin: Tensor | None = None
        if is_fractional(first.dtype):
            self.value = first.detach().to(working_dtype(first.dtype), copy=True)
        else:
            # Integers are averaged as offsets from the first, so large equal ones stay exact.
            # That takes float64, which MPS lacks, so only CUDA's stay where they are.
            place = first.device if self.is_on_gpu else "cpu"
            self.origin = first.to(place, torch.int64, copy=True)
            self.value = torch.zeros_like(self.origin, dtype=torch.float64)

    def add(self, tensor: Tensor, fraction: float | None) -> None:
        """Move the mean this fraction of the way to `tensor`. With None, add it to the sum."""
        tensor = tensor.detach().to(self.value.device)
        if fraction is None:
            self.value.add_(tensor.to(self.value.dtype))
            return
        if self.origin is not None:
            tensor = tensor.to(torch.int64) - self.origin
        self.value.lerp_(tensor.to(self.value.dtype), fraction)

    def result(self) -> Tensor:
        if self.origin is None:
            return self.value.to(self.dtype)
        return (self.origin + self.value.round().to(torch.int64)).to(self.dtype)


def _add_all(
    running: Mapping[str, _RunningTensor], tensors: Tensors, fraction: float | None
) -> None:
    """On a GPU, those that need no conversion are added in one call."""
    values, added = [], []
    for name, own in running.items():
        tensor, value = tensors[name], own.value
        is_ready = own.origin is None and (tensor.dtype, tensor.device) == (
            value.dtype,
            value.device,
        )
        if is_ready and own.is_on_gpu:
            values.append(value)
            added.append(tensor)
        else:
            own.add(tensor, fraction)
    with torch.no_grad():
        if values and fraction is None:
            torch._foreach_add_(values, added)
        elif values and fraction is not None:
            torch._foreach_lerp_(values, added, fraction)
