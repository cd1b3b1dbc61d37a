"""The metrics of one class a sample, and the counts that they come from."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.common.curves import MOST_CLASSES_IN_CONFUSION, wilson
from endpoint_functions.objectives.base import Counts, Metrics
from endpoint_functions.objectives.ranking import ranking_metrics, ranks, tally

CALIBRATION_BINS = 10


def class_counts(logits: Tensor, targets: Tensor, probabilistic: bool = True) -> Counts:
    """`probabilistic` says that the softmax of the logits is meant as probabilities."""
    classes = logits.shape[1]
    logits, targets = logits.detach().movedim(1, -1).reshape(-1, classes).float(), targets.flatten()
    counted = (targets >= 0) & (targets < classes)  # a loss may ignore targets such as -100
    targets, guesses = targets.long().clamp(0, classes - 1), logits.argmax(1)
    right = guesses == targets
    counts: Counts = {
        "actual": tally(targets, classes, counted),
        "guessed": tally(guesses, classes, counted),
        "right": tally(targets, classes, counted & right),
    }
    if classes <= MOST_CLASSES_IN_CONFUSION:
        pairs = tally(targets * classes + guesses, classes**2, counted)
        counts["confusion"] = pairs.view(classes, classes)
    if classes > 5:
        counts["top5"] = ((logits.topk(5).indices == targets[:, None]).any(1) & counted).sum()
    if classes == 2:  # one ranking mirrors the other
        odds, positive = logits[:, 1:] - logits[:, :1], targets[:, None] == 1
    else:
        odds = _log_odds(logits, guesses[:, None])
        positive = targets[:, None] == torch.arange(classes, device=targets.device)
    counts["scores"] = ranks(odds, positive, counted[:, None])
    if probabilistic:
        chances = odds.sigmoid()
        counts["brier"] = ((chances - positive.float()).square().sum(1) * counted).sum()
        stated, happened = (chances, positive) if classes == 2 else (chances.amax(1), right)
        counts["calibration"] = calibration_counts(stated, happened, counted)
    return counts


def _log_odds(logits: Tensor, best: Tensor) -> Tensor:
    """Of each class against the rest. The best one's probability may round to 1, so it is apart."""
    logs = logits.log_softmax(1)
    rest = logits.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    return (logs - (-logs.exp()).log1p()).scatter(1, best, logits.gather(1, best) - rest)


def class_metrics(counts: Mapping[str, Any]) -> Metrics:
    actual, guessed, right = (counts[name].double() for name in ("actual", "guessed", "right"))
    total, seen = max(float(actual.sum()), 1), actual + guessed
    accuracy = float(right.sum()) / total
    metrics: Metrics = {
        "accuracy": accuracy,
        "accuracy_interval": wilson(accuracy, total),
        "macro_f1": float((2 * right / seen.clamp(min=1)).sum()) / max(int((seen > 0).sum()), 1),
        "class_recall": (right / actual.clamp(min=1)).tolist(),
    }
    if "top5" in counts:
        metrics["top5"] = float(counts["top5"]) / total
    if "scores" in counts:
        metrics |= ranking_metrics(counts["scores"])
    if "brier" in counts:
        metrics["brier"] = float(counts["brier"]) / total
        metrics["calibration"] = calibration(counts["calibration"])
    if "confusion" in counts:
        metrics["confusion"] = counts["confusion"].long().tolist()
    return metrics


def calibration_counts(chances: Tensor, happened: Tensor, counted: Tensor | None = None) -> Tensor:
    """For each bin of probability: the predictions, their sum, and how many came true."""
    chances = chances.flatten().float().nan_to_num()
    bins = (chances * CALIBRATION_BINS).long().clamp(0, CALIBRATION_BINS - 1)
    terms = torch.stack([torch.ones_like(chances), chances, happened.flatten().float()], 1)
    if counted is not None:
        terms = terms * counted[:, None]
    return terms.new_zeros(CALIBRATION_BINS, 3).index_add_(0, bins, terms)


def calibration(counts: Tensor) -> list[list[float]]:
    """For each bin that is not empty: the mean probability, the share that came true, the count."""
    return [
        [round(predicted / count, 4), round(happened / count, 4), round(count)]
        for count, predicted, happened in counts.tolist()
        if count
    ]
