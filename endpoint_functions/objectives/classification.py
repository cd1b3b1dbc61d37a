"""One class a sample."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives.base import Counts, Metrics, Objective, mean_loss, pure, totals
from endpoint_functions.objectives.batches import scores
from endpoint_functions.objectives.class_metrics import class_counts, class_metrics
from endpoint_functions.objectives.denominators import divided_by, mean_of, weighted
from endpoint_functions.objectives.measuring import notice_probabilities

_IGNORED = -100


@pure
class Classification(Objective):
    """Cross-entropy, or the hinge loss for the model `svm`."""

    target = "classes"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self._loss(*self._matched(*scores(model, batch)))

    def measure(self, model: nn.Module, batch: Any) -> Counts:
        output, targets = scores(model, batch)
        probabilistic = self.schema.get("loss") != "hinge"
        if probabilistic:
            notice_probabilities(model, batch, output)
        logits, targets = self._matched(output, targets)
        loss = self._loss(logits, targets)
        counts = class_counts(logits, _classes(logits, targets), probabilistic)
        return counts | totals(loss, len(logits)) | weighted(loss, counts["actual"].sum())

    def metrics(self, counts: Mapping[str, Any]) -> Metrics:
        return {"loss": mean_loss(counts)} | class_metrics(counts)

    def _matched(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Logits for two classes or more. Targets are classes, or probabilities.

        Probabilities are of every class or, with a dimension less, of the second of two.
        """
        outputs = 1 if logits.ndim == 1 else logits.shape[1]
        logits = class_logits(logits)
        if targets.ndim == logits.ndim and targets.shape[1] == 1:
            targets = targets.squeeze(1)
        if targets.ndim == logits.ndim:
            targets = targets.to(logits.dtype)  # probabilities
        elif not targets.is_floating_point():
            targets = targets.long()
        elif logits.shape[1] > 2:
            raise FedspanError(
                "classification needs integer class numbers, and these targets are floats. "
                'Convert them with .long(), or use objective="regression".'
            )
        if logits.shape[1] < self.schema.get("outputs", 0) and "classes" in self.schema:
            raise FedspanError(
                f"the sites have {self.schema['outputs']} classes, but the model scores only "
                f"{outputs}. Give its last layer {self.schema['outputs']} outputs."
            )
        return logits, targets

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.schema.get("loss") == "hinge":
            return _hinge(logits, _classes(logits, targets))
        if targets.ndim == logits.ndim:
            return functional.cross_entropy(logits, targets)
        if targets.is_floating_point():
            return _soft_binary(logits, targets)
        loss, count = functional.cross_entropy(logits, targets), (targets != _IGNORED).sum()
        return divided_by(loss.where(count > 0, 0), count)  # the mean of none is NaN


def class_logits(output: Tensor) -> Tensor:
    """(sample, class). One logit stands for two classes, and is that of the second."""
    logits = output[:, None] if output.ndim == 1 else output
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def class_probabilities(output: Tensor) -> Tensor:
    return class_logits(output).float().softmax(1)


def _classes(logits: Tensor, targets: Tensor) -> Tensor:
    """The likeliest class of each target."""
    if targets.ndim == logits.ndim:
        return targets.argmax(1)
    return targets.round().long() if targets.is_floating_point() else targets


def _soft_binary(logits: Tensor, chances: Tensor) -> Tensor:
    """Mixes the losses of the two nearest classes, so that torch still refuses a label of 2."""
    lower, upper = (
        functional.cross_entropy(logits, classes.long(), reduction="none")
        for classes in (chances.floor(), chances.ceil())
    )
    mixed = lower + (upper - lower) * chances.frac().to(lower.dtype)
    return mean_of(mixed.sum(), (chances != _IGNORED).sum())


def _hinge(logits: Tensor, targets: Tensor) -> Tensor:
    """Crammer and Singer's: the true class must beat the best other by a margin of 1."""
    counted = targets != _IGNORED
    true = (targets * counted)[:, None]
    margins = (1 + logits - logits.gather(1, true)).scatter(1, true, 0.0)
    return mean_of((margins.amax(1) * counted).sum(), counted.sum())
