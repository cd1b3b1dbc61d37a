"""One gradient from several batches, as if they had been one.

Each batch's loss is weighted by what it divides by: samples, tokens, events or class weights. The
sum of those is known only after the last batch, so the gradients are then scaled once. Nothing here
waits for the device.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from endpoint_functions.objectives import CustomLoss, Objective, name_of
from endpoint_functions.objectives.batches import scores
from endpoint_functions.objectives.denominators import Denominators, TorchLosses
from endpoint_functions.objectives.survival import Survival
from endpoint_functions.train.batches import Batches, MicroBatches

Scale = Callable[[Tensor], Tensor]


class _Part(NamedTuple):
    mean: Tensor
    denominator: Tensor | float
    samples: float


class Accumulation:
    """Leaves gradients in `parameters`. A subclass shares each step between processes."""

    processes = 1

    def __init__(
        self,
        objective: Objective,
        model: nn.Module,
        parameters: Sequence[Tensor],
        precision: AbstractContextManager[Any],
    ) -> None:
        self._objective, self._model = objective, model
        self._parameters, self._precision = parameters, precision

    def backward(self, step: MicroBatches, samples: int, scale: Scale | None = None) -> Tensor:
        """Add the gradient of a step that has this many samples, and return its loss."""
        if len(step) > 1 or self.processes > 1:
            return self._pool(self._parts(step, samples, sums_over=samples), samples, scale)[0]
        with self._precision:
            loss = self._objective.loss(self._model, step[0][0])
        torch.autograd.backward(scale(loss) if scale else loss)
        return loss.detach()

    def backward_all(self, batches: Batches, micro_batches: int) -> tuple[Tensor, Tensor | float]:
        """Add the gradient of the mean loss of all steps. Return that loss and its denominator."""
        parts = (
            part
            for step in batches.steps(micro_batches)
            for part in self._parts(step, batches.last_size, sums_over=1)
        )
        return self._pool(parts, batches.size, None)

    def forward(self, loss: Callable[[], Tensor], *, ends_step: bool) -> Tensor:
        return loss()

    def mean_over_processes(self, value: Tensor | float) -> Tensor | float:
        return value

    def rows_of_all_processes(self, rows: Tensor) -> tuple[Tensor, int]:
        """Also where this one's begin."""
        return rows, 0

    def _pool(
        self, parts: Iterable[_Part], samples: int, scale: Scale | None
    ) -> tuple[Tensor, Tensor | float]:
        expected: Any = None
        total: Any = 0.0
        loss: Any = 0.0
        for mean, denominator, size in parts:
            if expected is None:  # a guess at the total, so that half precision cannot overflow
                each = self.mean_over_processes(denominator / (size or 1))
                expected = _at_least(each, 1) * (samples / self.processes)
            share = mean * (denominator / expected)
            torch.autograd.backward(scale(share) if scale else share)
            total, loss = total + denominator, loss + share.detach().float()
        total = self.mean_over_processes(total)
        correction = expected / (total + (total == 0))
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(correction)
        return loss * correction, total

    def _parts(self, step: MicroBatches, samples: int, sums_over: int) -> Iterator[_Part]:
        """A loss that is a sum is given as the sum over `sums_over` average samples."""
        sizes = [share * samples / self.processes for _, share in step]
        is_cut = len(step) > 1 or self.processes > 1
        if is_cut and type(self._objective).loss is Survival.loss:
            yield from self._compared(step, sizes, samples)
            return
        for place, ((batch, _), size) in enumerate(zip(step, sizes, strict=True), 1):
            found = Denominators()
            loss = self.forward(partial(self._loss, batch, found), ends_step=place == len(step))
            if not size:  # a process that a short batch leaves idle must still join in
                yield _Part(loss, 0.0, size)
            elif found.is_sum:
                yield _Part(loss * (sums_over / size), size, size)
            else:
                yield _Part(loss, size if found.denominator is None else found.denominator, size)

    def _loss(self, batch: Any, found: Denominators) -> Tensor:
        objective = self._objective
        tells = name_of(objective) or type(objective) is CustomLoss
        with self._precision, found, nullcontext() if tells else TorchLosses():
            return found.look_up(objective.loss(self._model, batch))

    def _compared(self, step: MicroBatches, sizes: list[float], samples: int) -> Iterator[_Part]:
        """For a loss that compares all of a step's samples (Gao et al., 2021).

        A first pass, which keeps no activations, finds the loss's slope at each output. A second
        takes that slope through the model, a batch at a time and with the same dropout.
        """

        def scored(batch: Any) -> tuple[Tensor, Tensor]:
            with self._precision:
                return scores(self._model, batch)

        def along(batch: Any, slope: Tensor) -> Tensor:
            output = scored(batch)[0].float()
            return ((output - output.detach()) * slope).sum()

        with torch.no_grad():
            device = self._parameters[0].device
            others = [] if device.type == "cpu" else [device]
            buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
            with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
                outputs, targets = zip(*(scored(batch) for batch, _ in step), strict=True)
            for buffer, before in buffers:
                buffer.copy_(before)
            rows = [len(own) if size else 0 for own, size in zip(targets, sizes, strict=True)]
            (all_outputs, first), (all_targets, _) = (
                self.rows_of_all_processes(
                    torch.cat([own[:count] for own, count in zip(side, rows, strict=True)])
                )
                for side in (outputs, targets)
            )
        all_outputs = all_outputs.float().requires_grad_()
        with Denominators() as found:
            loss = found.look_up(self._objective.loss(nn.Identity(), (all_outputs, all_targets)))
        assert found.denominator is not None
        slopes = torch.autograd.grad(loss, all_outputs)[0][first : first + sum(rows)].split(rows)
        for place, ((batch, _), size, slope) in enumerate(zip(step, sizes, slopes, strict=True), 1):
            slope = slope * (samples / size) if size else slope.new_zeros(())
            moved = self.forward(partial(along, batch, slope), ends_step=place == len(step))
            yield _Part(loss.detach() + moved, found.denominator * (size / samples), size)


def _at_least(value: Tensor | float, least: float) -> Tensor | float:
    return value.clamp(min=least) if isinstance(value, Tensor) else max(value, least)
