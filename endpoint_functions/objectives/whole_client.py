"""Metrics that need all of a client's outputs at once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives import noised
from endpoint_functions.objectives.base import Counts, Metrics, Objective, mean_loss
from endpoint_functions.objectives.small_cells import usable

_MEAN = "mean over clients:"


class AllAtOnce(Objective):
    """An objective whose samples are compared with each other, so that batches do not add up.

    Its `measure` is called once for a client, with all the model's outputs as the inputs of one
    batch, and a model that passes them through.
    """


def has_client_metrics(objective: Objective) -> bool:
    return type(objective).client_metrics is not Objective.client_metrics


def concatenated(parts: Sequence[Any]) -> Any:
    """Batches' outputs or targets as one, in the structure that each has."""
    first = parts[0]
    if isinstance(first, Tensor):
        if any(part.shape[1:] != first.shape[1:] for part in parts):
            return [row for part in parts for row in part]
        whole = torch.cat([torch.atleast_1d(part) for part in parts])
        return whole.float() if whole.dtype in (torch.float16, torch.bfloat16) else whole
    if isinstance(first, Mapping):
        return {key: concatenated([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(concatenated, zip(*parts, strict=True)))
    return [row for part in parts for row in part] if isinstance(first, list) else list(parts)


def client_counts(objective: Objective, outputs: Any, targets: Any, samples: int) -> Counts:
    """Each of `client_metrics` as a sum and a weight. One that is undefined here has no weight."""
    counts = {}
    for name, value in objective.client_metrics(outputs, targets).items():
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise FedspanError(
                f"client_metrics must give one number for each name, and {name!r} is not one"
            ) from None
        pair = [number * samples, samples] if math.isfinite(number) else [0, 0]
        counts[_MEAN + name] = torch.tensor(pair, dtype=torch.float64)
    return counts


def metrics_of(objective: Objective, counts: Counts) -> Metrics:
    """The objective's `metrics`, and the means of its `client_metrics`."""
    if noised.is_noised(counts):
        return noised.noised_metrics(counts, objective.schema)
    counts = {name: value for name, value in counts.items() if name not in noised.NAMES}
    own, wrong = usable({k: v for k, v in counts.items() if not k.startswith(_MEAN)})
    found = {"loss": mean_loss(counts)} if own is None else objective.metrics(own)
    metrics: Metrics = {name: value for name, value in found.items() if name not in wrong}
    for name, pair in counts.items():
        if name.startswith(_MEAN) and pair[1]:
            metrics[name.removeprefix(_MEAN)] = float(pair[0] / pair[1])
    return metrics
