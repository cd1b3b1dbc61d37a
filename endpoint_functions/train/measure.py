"""Evaluation, as counts that add up across batches, clients and sites."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from endpoint_functions.common.device import to_device
from endpoint_functions.data import Samples
from endpoint_functions.objectives import Objective, name_of
from endpoint_functions.objectives.base import Counts, mean_loss
from endpoint_functions.objectives.batches import MeasuresPasses, predict
from endpoint_functions.objectives.histograms import Histograms
from endpoint_functions.objectives.measuring import Measuring, measuring
from endpoint_functions.objectives.whole_client import (
    AllAtOnce,
    client_counts,
    concatenated,
    has_client_metrics,
)
from endpoint_functions.train.fit import autocast
from endpoint_functions.train.generation import count_answers
from endpoint_functions.train.loaders import read_batches
from endpoint_functions.train.settings import Training

__all__ = ["Counts", "add_counts", "counts_to_json", "measure"]

MOST_WAITING = 16
"""Batches' counts. Those of a user's objective never wait, as it may use their tensors again."""


def add_counts(parts: Iterable[Mapping[str, Any]]) -> Counts:
    """Sum in float64 on the CPU, from tensors or from their JSON form."""
    total: Counts = {}
    for part in parts:
        for name, value in part.items():
            if isinstance(value, Mapping):
                value = Histograms.from_json(value)
            elif not isinstance(value, Histograms):
                value = value.cpu() if isinstance(value, Tensor) else value
                value = torch.as_tensor(value, dtype=torch.float64)
            total[name] = total[name] + value if name in total else value
    return total


def counts_to_json(counts: Counts) -> dict[str, Any]:
    return {name: _to_json(value) for name, value in counts.items()}


def _to_json(value: Tensor | Histograms) -> Any:
    if isinstance(value, Histograms):
        return value.to_json()
    whole = value.long()  # integers are shorter
    return (whole if torch.equal(value, whole.double()) else value).tolist()


@torch.no_grad()
def measure(
    model: nn.Module,
    objective: Objective,
    samples: Samples,
    training: Training,
    device: torch.device,
    notice: Callable[[str], None] = lambda _: None,
) -> Counts:
    if not len(samples):
        return {}
    model.eval()
    # Resident samples are small, so larger batches cost little memory and save many calls.
    default_size = max(training.batch_size, 256) if samples.resident else training.batch_size
    indices = samples.in_order(training.eval_batch_size or default_size)

    def one_pass() -> Iterator[tuple[Any, int]]:
        batches = read_batches(samples, indices, device, training, notice=lambda _: None)
        return zip(batches, map(len, indices), strict=True)

    whole = None
    with autocast(training, device):
        if isinstance(objective, AllAtOnce) or has_client_metrics(objective):
            parts = [to_device(predict(model, batch), "cpu") for batch, _ in one_pass()]
            whole = concatenated(parts)
        if isinstance(objective, MeasuresPasses):
            counts = add_counts([objective.measure_pass(model, one_pass())])
        elif isinstance(objective, AllAtOnce):
            counts = _by_batch(nn.Identity(), objective, [(whole, len(samples))], notice)
        else:
            counts = _by_batch(model, objective, one_pass(), notice)
        if training.generate:
            batches = (batch for batch, _ in one_pass())
            counts |= count_answers(model, batches, objective.schema, training.generate)
    if whole is not None:
        outputs, targets = whole
        counts |= client_counts(objective, outputs, targets, len(samples))
    if "loss_weight" in counts:  # learners read the mean as "loss" over "count"
        counts["loss"] = mean_loss(counts) * counts["count"]
    return counts


def _by_batch(
    model: nn.Module,
    objective: Objective,
    batches: Iterable[tuple[Any, int]],
    notice: Callable[[str], None],
) -> Counts:
    total: Counts = {}
    waiting: list[Counts] = []  # adding them up makes Python wait for the device
    for batch, rows in batches:
        with measuring(Measuring(rows, first=not (total or waiting), notice=notice)):
            waiting.append(objective.measure(model, batch))
        if len(waiting) == MOST_WAITING or not name_of(objective):
            total, waiting = add_counts([total, *waiting]), []
    return add_counts([total, *waiting])
