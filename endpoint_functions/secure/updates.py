"""A site's update as integers: its change to the model, times its share of the samples."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from endpoint_functions.secure.fixed_point import CHANGES, LONG, Format, OutOfRangeError
from endpoint_functions.wire.mean import Update, is_fractional
from endpoint_functions.wire.tensors import Layout, Spec, Tensors

PREFIX = "update/"
_FIX = "Lower the learning rate, or scale the data"


@dataclass(frozen=True)
class UpdateCoding:
    """How the updates of one task become integers, and their totals a mean. Both sides make it."""

    layouts: Mapping[str, Layout]
    parameters: Container[str]
    summed: Container[str]
    """The groups that are added up, and not averaged."""
    model: Tensors
    """What the sites started from."""

    @property
    def layout(self) -> dict[str, Spec]:
        return {
            entry: Spec(
                (math.prod(spec.shape) * (2 if spec.dtype.is_complex else 1),),
                self._format(group, name).dtype,
            )
            for entry, group, name, spec in self._tensors()
        }

    def encode(self, update: Update, share: float, sites: int) -> Iterator[Tensor]:
        """In the order of `layout`. The shares add up to 1, so a mean is in range if each is."""
        for (_, group, name, _), spec in zip(self._tensors(), self.layout.values(), strict=True):
            if not update.samples:
                yield torch.zeros(spec.shape, dtype=spec.dtype)
                continue
            form = self._format(group, name)
            precision = torch.float32 if form is CHANGES else torch.float64
            values = _flat(update.tensors[group][name], precision)
            if group == "model":
                values = values - _flat(self.model[name], precision)
            values = values.to(precision)
            weight, addends = (1.0, sites) if group in self.summed else (share, 1)
            if not form.holds(values, addends):
                what = f"the change of {name}" if group == "model" else f"its {group} of {name}"
                raise OutOfRangeError(what, form.limit / addends, _FIX)
            yield form.encode(values, weight)

    def decode(self, totals: Tensors, shares: float) -> dict[str, dict[str, Tensor]]:
        """`shares` is below 1 if the sites trained on fewer samples than was planned."""
        groups: dict[str, dict[str, Tensor]] = {group: {} for group in self.layouts}
        for entry, group, name, spec in self._tensors():
            values = self._format(group, name).decode(totals[entry])
            if group not in self.summed:
                values /= shares
            if not is_fractional(spec.dtype):
                values = values.round().long()
            if group == "model":
                values += _flat(self.model[name], torch.float64)
            if spec.dtype.is_complex:
                values = torch.view_as_complex(values.view(-1, 2))
            groups[group][name] = values.to(spec.dtype).view(spec.shape)
        return groups

    def _tensors(self) -> Iterator[tuple[str, str, str, Spec]]:
        for group, layout in self.layouts.items():
            for name, spec in layout.items():
                yield f"{PREFIX}{group}/{name}", group, name, spec

    def _format(self, group: str, name: str) -> Format:
        """A buffer, a gradient or a control has no usual size, so it needs the longer one."""
        is_double = self.layouts[group][name].dtype in (torch.float64, torch.complex128)
        return CHANGES if group == "model" and name in self.parameters and not is_double else LONG


def _flat(tensor: Tensor, precision: torch.dtype) -> Tensor:
    """Integers stay integers, so that the change of a large counter is exact."""
    if not is_fractional(tensor.dtype):
        return tensor.reshape(-1).long()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.reshape(-1).to(precision)
