"""What histograms of scores say: AUROC and its interval, AUPRC, and the ROC curve."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.curves import ROC_RATES, wilson
from endpoint_functions.objectives.base import Metrics
from endpoint_functions.objectives.histograms import BINS, Histograms

MOST_RANKINGS_WITH_AUPRC = 2000  # beyond this, too little of each histogram is sent for it

Numbers = NDArray[np.float64]


def tally(numbers: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
    """`bincount` of a fixed size, which needs no host synchronisation."""
    numbers = numbers.flatten()
    weights = torch.ones_like(numbers) if weights is None else weights.flatten().long()
    return numbers.new_zeros(size).scatter_add_(0, numbers, weights)


def ranks(logits: Tensor, positive: Tensor, counted: Tensor | None = None) -> Histograms:
    """From two tensors (sample, class)."""
    classes = torch.arange(logits.shape[1], device=logits.device)
    return Histograms.of(len(classes), classes, logits, positive, counted)


class Thresholds:
    """Each score that a positive has, highest first in each ranking, with what lies above it.

    `true` and `false` count the positives and negatives at that score or above. `own` and `tied`
    count those at exactly that score. `positives` and `negatives` are each ranking's totals.
    """

    def __init__(self, histograms: Histograms, side: int = 1) -> None:
        """With `side` 0, the negatives and positives change places."""
        cells, counts = histograms.filled()
        running = np.concatenate([[0.0], counts.cumsum(dtype=np.float64)])
        starts = running[cells.searchsorted(np.arange(2 * histograms.rankings + 1) * BINS)]
        totals, rows = starts[1:] - starts[:-1], cells // BINS
        self.positives, self.negatives = totals[side::2], totals[1 - side :: 2]
        chosen = (rows % 2 == side).nonzero()[0]
        rows, opposite = rows[chosen], cells[chosen] ^ BINS
        through = running[cells.searchsorted(opposite, side="right")]
        self.ranking, self.own = rows // 2, counts[chosen]
        self.true = running[chosen + 1] - starts[rows]
        self.false = through - starts[rows ^ 1]
        self.tied = through - running[cells.searchsorted(opposite)]

    def mean(self, values: Numbers) -> Numbers:
        """For each ranking, the mean over its positives of a value for each threshold."""
        sums = np.bincount(self.ranking, values * self.own, len(self.positives))
        return np.asarray(sums / np.maximum(self.positives, 1))

    def placements(self) -> Numbers:
        """The share of its ranking's negatives that score below each threshold. Ties are halves."""
        negatives = np.maximum(self.negatives, 1)[self.ranking]
        return np.asarray(1 - (self.false - self.tied / 2) / negatives)

    def variance(self) -> Numbers:
        """This side's term of DeLong's variance of each ranking's AUROC."""
        placements = self.placements()
        deviations = placements - self.mean(placements)[self.ranking]
        return np.asarray(self.mean(deviations**2) / np.maximum(self.positives - 1, 1))


def ranking_metrics(histograms: Histograms) -> Metrics:
    """Means over the rankings that have both positives and negatives."""
    points = Thresholds(histograms)
    usable = (points.positives > 0) & (points.negatives > 0)
    if not usable.any():
        return {}
    auroc = float(points.mean(points.placements())[usable].mean())
    metrics: Metrics = {"auroc": auroc}
    if histograms.rankings <= MOST_RANKINGS_WITH_AUPRC:
        precision = points.true / (points.true + points.false)
        metrics["auprc"] = float(points.mean(precision)[usable].mean())
    if histograms.rankings == 1:
        metrics["auroc_interval"] = _interval(auroc, points, Thresholds(histograms, side=0))
    return metrics | {"roc": _curve(points, usable)}


def _interval(auroc: float, positives: Thresholds, negatives: Thresholds) -> list[float]:
    """Wilson's interval, for as many trials as would give DeLong's variance."""
    variance = float(positives.variance()[0] + negatives.variance()[0])
    fewer = min(positives.positives[0], positives.negatives[0])
    if fewer < 2 or variance < 1e-15:  # no spread is seen, so take the largest there can be
        return wilson(auroc, fewer)
    # Near an AUROC of 1 the few misranked pairs are often not in the sample, and DeLong's variance
    # falls short. The cap on the trials keeps the interval's coverage there.
    return wilson(auroc, min(auroc * (1 - auroc) / variance, 3 * fewer))


def _curve(points: Thresholds, usable: NDArray[np.bool_]) -> list[float]:
    """The mean true positive rate at each of `ROC_RATES`. Tied scores make a slope."""
    kept = usable[points.ranking]
    ranking = points.ranking[kept]
    shares = points.own[kept] / points.positives[ranking] / usable.sum()
    last, width = (
        counts[kept] / points.negatives[ranking] for counts in (points.false, points.tied)
    )
    whole = ROC_RATES.searchsorted(last - 1e-12)
    rates = np.bincount(whole, shares, len(ROC_RATES)).cumsum()
    for index in (ROC_RATES.searchsorted(last - width + 1e-12) < whole).nonzero()[0]:
        passed = 1 - (last[index] - ROC_RATES[: whole[index]]) / width[index]
        rates[: whole[index]] += shares[index] * passed.clip(min=0)
    curve: list[float] = rates.round(4).tolist()
    return curve
