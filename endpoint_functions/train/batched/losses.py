"""Each client's own loss, in a batch that holds an equal number of rows for each.

A client's loss must be the mean of its samples'. The padding has no part in it.
"""

import torch
from torch import Tensor, nn

from endpoint_functions.objectives import Objective

MOST_KEPT = 1 << 20
"""Outputs that wait to be measured."""

_AS_GIVEN = nn.Identity()


class Losses:
    """Measuring takes a call for each client, so the outputs of several steps wait for one."""

    def __init__(self, objective: Objective, clients: int) -> None:
        self._objective, self._sums = objective, torch.zeros(clients, dtype=torch.float64)
        self._kept: list[tuple[Tensor, Tensor, Tensor]] = []

    def backward(self, outputs: Tensor, targets: Tensor, sizes: Tensor) -> None:
        """Give each client the gradient of its own loss. `sizes` are of the clients' batches."""
        if not bool((targets.isfinite() if targets.is_floating_point() else targets >= 0).all()):
            raise ValueError("some targets do not count")
        width = len(outputs) // len(sizes)
        is_real = torch.arange(width) < sizes[:, None]
        with_padding = self._objective.loss(_AS_GIVEN, (outputs, targets)) * len(sizes)
        (gradient,) = torch.autograd.grad(with_padding, outputs)
        weights = is_real * (width / sizes[:, None].double())
        by_row = gradient.reshape(len(outputs), -1) * weights.view(-1, 1).to(gradient)
        # Given the gradient as an argument, `backward` would spend half a second importing SymPy.
        torch.autograd.backward((outputs * by_row.view_as(outputs)).sum())

        rows = is_real.flatten().nonzero().flatten()
        self._kept.append((rows // width, outputs.detach().cpu()[rows], targets.cpu()[rows]))
        if sum(own.numel() for _, own, _ in self._kept) > MOST_KEPT:
            self._measure()

    def sums(self) -> Tensor:
        """For each client, over all the samples of its steps."""
        if self._kept:
            self._measure()
        return self._sums

    def _measure(self) -> None:
        owners, outputs, targets = (torch.cat(side) for side in zip(*self._kept, strict=True))
        self._kept = []
        order, counts = owners.argsort(stable=True), owners.bincount()
        sides = (side[order].split(counts.tolist()) for side in (outputs, targets))
        means = [self._objective.loss(_AS_GIVEN, batch) for batch in zip(*sides, strict=True)]
        self._sums[: len(counts)] += torch.stack(means).double() * counts
