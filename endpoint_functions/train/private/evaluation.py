"""The table of a private evaluation, in which no patient weighs more than one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from endpoint_functions.common.device import to_device
from endpoint_functions.data import Samples
from endpoint_functions.objectives import Objective, noised
from endpoint_functions.objectives.base import Counts
from endpoint_functions.objectives.batches import scores
from endpoint_functions.objectives.classification import class_logits
from endpoint_functions.train.private import refusals
from endpoint_functions.train.private.failures import blank_batch, skipping_failure
from endpoint_functions.train.private.randomness import SecretRandom

WEIGHT = 1 << 12
"""Of a patient. Weights and noise are whole numbers, whose last bits have nothing to tell."""


@torch.no_grad()
def exact_table(
    model: nn.Module,
    objective: Objective,
    parts: Sequence[Samples],
    patients: Tensor | None,
    device: torch.device,
    notice: Callable[[str], None],
) -> Tensor:
    """`patients` has a number for each sample. The model sees each sample alone."""
    refusals.refuse_model(model.eval())
    name = noised.table_for(objective)
    cells_of = partial(_cells, name, model, objective)
    parts = [samples.apart() for samples in parts if len(samples)]
    if parts and (blank := blank_batch(parts[0], objective, device)) is not None:
        cells_of(blank)
    rows = [(samples, row) for samples in parts for row in torch.arange(len(samples))[:, None]]
    cells = torch.zeros(len(rows), noised.size_of(name), dtype=torch.float64)
    for place, (samples, row) in enumerate(rows):
        with skipping_failure(notice, device):
            cells[place] = cells_of(to_device(samples.take(row), device))
    if patients is not None:
        _, whose, sizes = patients.unique(return_inverse=True, return_counts=True)
        cells = cells.new_zeros(len(sizes), cells.shape[1]).index_add_(0, whose, cells)
        cells /= sizes[:, None]
    return (cells * WEIGHT).long().sum(0)


def as_counts(objective: Objective, table: Tensor, epsilon: float | None) -> Counts:
    """With the noise that makes it private at this epsilon. An open site adds none."""
    variance = 0.0
    if epsilon is not None:
        table = table + SecretRandom().laplace(len(table), WEIGHT / epsilon)
        variance = 2 / epsilon**2
    total = torch.tensor(variance, dtype=torch.float64)
    return {noised.table_for(objective): table.double() / WEIGHT, noised.VARIANCE: total}


def _cells(name: str, model: nn.Module, objective: Objective, sample: Any) -> Tensor:
    if name == noised.LOSS:
        loss = objective.loss(model, sample).reshape(1)
        return noised.loss_cells(loss, noised.largest_loss(objective.schema))[0]
    output, target = scores(model, sample)
    logits = class_logits(output).movedim(1, -1).flatten(0, -2)
    target = target.argmax(1) if target.numel() > len(logits) else target.double().round()
    return noised.score_cells(logits, target.flatten(), name == noised.SCORES).mean(0)
