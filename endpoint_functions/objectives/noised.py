"""A private evaluation: one small table with noise, and the metrics that it still gives.

Each patient adds a weight of one to the table, so Laplace noise on its cells makes it private. For
two classes it is a histogram of the score by label. For more, the score is the confidence in the
guess and the label whether that was right. For any other objective it holds the mean loss.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from endpoint_functions.common.curves import with_noise
from endpoint_functions.objectives.base import Metrics, Objective

SCORES, CONFIDENCE, LOSS = "noised scores", "noised confidence", "noised loss"
VARIANCE = "noise variance"
"""Of each cell. It adds up over sites, as the tables do."""
NAMES = (SCORES, CONFIDENCE, LOSS, VARIANCE)

_ABOVE_EVEN = (0.3, 0.8, 1.5, 2.5, 3.7, 5.0)
EDGES = (*(-edge for edge in reversed(_ABOVE_EVEN)), 0.0, *_ABOVE_EVEN)
"""In log odds. Every further bin would bring more noise."""
BINS = len(EDGES) + 1
_CHANCES = np.convolve([0, *1 / (1 + np.exp(-np.array(EDGES))), 1], [0.5, 0.5], "valid")
"""In the middle of each bin."""
_LEAST_SIGNAL = 3.0
"""A total of fewer deviations of its noise than this is not divided by."""

Numbers = NDArray[np.float64]


def table_for(objective: Objective) -> str:
    if "classes" not in (objective.target, objective.schema.get("target")):
        return LOSS
    return SCORES if objective.schema.get("outputs") in (1, 2) else CONFIDENCE


def size_of(table: str) -> int:
    return 2 if table == LOSS else 2 * BINS


def is_noised(counts: Mapping[str, Any]) -> bool:
    """An open site's table is exact, and comes with its usual counts."""
    return VARIANCE in counts and (float(counts[VARIANCE]) > 0 or "loss" not in counts)


def score_cells(logits: Tensor, targets: Tensor, is_binary: bool) -> Tensor:
    """Each sample's weight in the flat table. One that is ignored or not a number has none."""
    logits, classes = logits.double(), logits.shape[1]
    if is_binary:
        odds, happened = logits[:, 1] - logits[:, 0], targets == 1
    else:
        odds, happened = logits.softmax(1).amax(1).logit(), logits.argmax(1) == targets
    counted = ~odds.isnan() & (targets >= 0) & (targets < classes)
    bins = torch.bucketize(odds.nan_to_num(), odds.new_tensor(EDGES))
    return functional.one_hot(happened * BINS + bins, 2 * BINS).double() * counted[:, None]


def loss_cells(losses: Tensor, most: float) -> Tensor:
    """A weight of one is divided between a loss of zero and one of `most`."""
    share = (losses.double() / most).nan_to_num(1).clamp(0, 1)
    return torch.stack([1 - share, share], 1)


def largest_loss(schema: Mapping[str, Any]) -> float:
    """Twice what guessing costs among so many classes or tokens, and at least 4."""
    choices = schema.get("tokenizer", {}).get("vocabulary") if "context" in schema else None
    return max(4.0, 2 * math.log(choices or schema.get("outputs") or 1))


def noised_metrics(counts: Mapping[str, Any], schema: Mapping[str, Any]) -> Metrics:
    """Each interval allows for the noise, and for the chance of which patients were held out."""
    name = next(name for name in NAMES if name in counts)
    table, variance = counts[name].double().numpy().reshape(2, -1), float(counts[VARIANCE])
    if not _stands_out(table, variance):
        return {"noised": True}
    if name == LOSS:
        most = largest_loss(schema)
        share, interval = _share(table, np.array([[0], [1]]), variance)
        ends = [most * end for end in interval]
        return {"noised": True, "loss": most * share, "loss_interval": ends}
    says_yes = np.arange(BINS) >= BINS // 2
    right = np.array([~says_yes, says_yes] if name == SCORES else [[0] * BINS, [1] * BINS])
    accuracy, interval = _share(table, right, variance)
    metrics: Metrics = {"noised": True, "accuracy": accuracy, "accuracy_interval": interval}
    if name == SCORES and all(_stands_out(row, variance) for row in table):
        metrics |= _auroc(table, variance)
    if schema.get("loss") != "hinge":
        metrics["calibration"] = _calibration(table, variance)
        if name == SCORES:
            metrics["brier"] = _share(table, np.square([_CHANCES, 1 - _CHANCES]), variance)[0]
    return metrics


def _stands_out(cells: Numbers, variance: float) -> bool:
    return bool(cells.sum() > _LEAST_SIGNAL * math.sqrt(cells.size * variance))


def _share(table: Numbers, chosen: NDArray[Any], variance: float) -> tuple[float, list[float]]:
    total = float(table.sum())
    share = float((table * chosen).sum() / total)
    noise = variance * float(np.square(chosen - share).sum()) / total**2
    return min(max(share, 0), 1), with_noise(share, total, noise)


def _auroc(table: Numbers, variance: float) -> Metrics:
    """Negative cells stay as they are, since cutting them off would bias it toward a half."""
    totals = table.sum(1)
    negatives, positives = shares = table / totals[:, None]
    above, below = 1 - positives.cumsum() + positives / 2, negatives.cumsum() - negatives / 2
    auroc = float(positives @ below)
    deviations = np.square(np.array([above, below]) - auroc)
    noise = variance * float(deviations.sum(1) @ totals**-2.0)
    sampling = float((shares * deviations).sum(1).clip(0) @ (1 / totals))  # DeLong's
    bounded, fewer = min(max(auroc, 0), 1), float(totals.min())
    trials = min(bounded * (1 - bounded) / sampling if sampling else 0, 3 * fewer)
    low, high = with_noise(auroc, max(trials, fewer), noise)
    # Pairs in one bin count as halves. The more there are, the more a model ranks them rightly.
    tied = float(positives @ negatives)
    return {"auroc": bounded, "auroc_interval": [low, round(min(high + tied**2, 1), 6)]}


def _calibration(table: Numbers, variance: float) -> list[list[float]]:
    """Bins are joined until they stand out of the noise."""
    starts = [0]
    for stop in range(1, BINS):
        if _stands_out(table[:, starts[-1] : stop], variance) and _stands_out(
            table[:, stop:], variance
        ):
            starts.append(stop)
    bins = []
    for cells, chances in zip(
        np.split(table, starts[1:], 1), np.split(_CHANCES, starts[1:]), strict=True
    ):
        count, chance = float(cells.sum()), np.average(chances, weights=cells.sum(0).clip(0))
        happened = min(max(float(cells[1].sum()) / count, 0), 1)
        bins.append([round(float(chance), 4), round(happened, 4), round(count)])
    return bins
