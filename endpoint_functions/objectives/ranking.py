"""AUROC from histograms of scores, which add up across sites where the scores could not."""

import torch
from torch import Tensor

_REACH = 4.0  # asinh of the largest logit that is told apart: about 27


def histograms(logits: Tensor, positive: Tensor, counted: Tensor | None = None) -> Tensor:
    """Counts (class, negative or positive, bin) from two tensors (sample, class)."""
    classes = logits.shape[1]
    bins = min(2048, max(32, 4096 // classes))
    # Bins are narrowest near 0, where an early model's scores crowd.
    place = (logits.float().nan_to_num().asinh() + _REACH) * (bins / (2 * _REACH))
    row = 2 * torch.arange(classes, device=logits.device) + positive.long()
    cells = row * bins + place.long().clamp(0, bins - 1)
    weights = None if counted is None else counted.expand_as(cells)
    return tally(cells, classes * 2 * bins, weights).view(classes, 2, bins)


def tally(numbers: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
    """`bincount` of a fixed size, which needs no host synchronisation."""
    numbers = numbers.flatten()
    weights = torch.ones_like(numbers) if weights is None else weights.flatten().long()
    return numbers.new_zeros(size).scatter_add_(0, numbers, weights)


def auroc(counts: Tensor) -> dict[str, float]:
    """The mean over the classes that have both positives and negatives; ties count a half."""
    negatives, positives = counts.double().unbind(1)
    pairs = negatives.sum(1) * positives.sum(1)
    ordered = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
    return {"auroc": float((ordered / pairs)[pairs > 0].mean())} if pairs.any() else {}
