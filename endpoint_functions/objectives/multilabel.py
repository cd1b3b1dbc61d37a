"""Any number of tags a sample."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from endpoint_functions.objectives.base import Counts, Metrics, Objective, mean_loss, pure, totals
from endpoint_functions.objectives.batches import scores
from endpoint_functions.objectives.class_metrics import calibration, calibration_counts
from endpoint_functions.objectives.measuring import notice_probabilities
from endpoint_functions.objectives.ranking import ranking_metrics, ranks
from endpoint_functions.objectives.regression import matched


@pure
class MultiLabel(Objective):
    """Binary cross-entropy for each tag. Precision, recall and F1 pool all tags' decisions."""

    target = "tags"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self._loss(*matched(*scores(model, batch)))

    def measure(self, model: nn.Module, batch: Any) -> Counts:
        output, targets = scores(model, batch)
        probabilistic = self.schema.get("loss") != "hinge"
        if probabilistic:
            notice_probabilities(model, batch, output)
        logits, targets = (side.reshape(len(side), -1) for side in matched(output, targets))
        counts = tag_counts(logits, targets, probabilistic)
        return counts | totals(self._loss(logits, targets), len(logits))

    def metrics(self, counts: Mapping[str, Any]) -> Metrics:
        return {"loss": mean_loss(counts)} | tag_metrics(counts)

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.schema.get("loss") == "hinge":
            return (1 - logits * (2 * targets - 1)).relu().mean()
        return functional.binary_cross_entropy_with_logits(logits, targets)


def tag_counts(logits: Tensor, targets: Tensor, probabilistic: bool = True) -> Counts:
    """From two tensors (sample, tag)."""
    logits = logits.detach().float()
    guessed, actual = logits > 0, targets > 0.5
    counts: Counts = {
        "actual": actual.sum(0),
        "guessed": guessed.sum(0),
        "right": (guessed & actual).sum(0),
        "scores": ranks(logits, actual),
    }
    if probabilistic:
        chances = logits.sigmoid()
        counts["brier"] = (chances - actual.float()).square().mean(1).sum()
        counts["calibration"] = calibration_counts(chances, actual)
    return counts


def tag_metrics(counts: Mapping[str, Any]) -> Metrics:
    actual, guessed, right = (counts[name].double() for name in ("actual", "guessed", "right"))
    seen = actual + guessed
    metrics: Metrics = {
        "precision": float(right.sum() / guessed.sum().clamp(min=1)),
        "recall": float(right.sum() / actual.sum().clamp(min=1)),
        "f1": float(2 * right.sum() / seen.sum().clamp(min=1)),
        "macro_f1": float((2 * right / seen.clamp(min=1)).sum() / (seen > 0).sum().clamp(min=1)),
    }
    if "scores" in counts:
        metrics |= ranking_metrics(counts["scores"])
    if "brier" in counts:
        metrics["brier"] = float(counts["brier"]) / max(float(counts["count"]), 1)
        metrics["calibration"] = calibration(counts["calibration"])
    return metrics
