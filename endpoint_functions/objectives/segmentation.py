"""One class a pixel. Counts are of labelled pixels."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives.base import Metrics, Objective
from endpoint_functions.objectives.batches import scores
from endpoint_functions.objectives.denominators import mean_of
from endpoint_functions.objectives.ranking import tally


class Segmentation(Objective):
    target = "masks"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        logits, targets = self._scores(model, batch)
        total = functional.cross_entropy(logits, targets, reduction="sum")
        return mean_of(total, (targets >= 0).sum())

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits, targets = self._scores(model, batch)
        classes, labelled, guesses = logits.shape[1], targets >= 0, logits.argmax(1)
        return {
            "loss": functional.cross_entropy(logits, targets, reduction="sum"),
            "count": labelled.sum(),
            "actual": tally(targets.clamp(min=0), classes, labelled),
            "guessed": tally(guesses, classes, labelled),
            "right": tally(guesses, classes, guesses == targets),
        }

    def metrics(self, counts: Mapping[str, Tensor]) -> Metrics:
        count, right = max(float(counts["count"]), 1), counts["right"].double()
        union = counts["actual"] + counts["guessed"] - right
        overlap = right / union.clamp(min=1)
        return {
            "loss": float(counts["loss"]) / count,
            "mean_iou": float(overlap.sum()) / max(int((union > 0).sum()), 1),
            "accuracy": float(right.sum()) / count,
            "class_iou": overlap.tolist(),
        }

    def _scores(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        logits, targets = scores(model, batch)
        classes = len(self.schema.get("classes", ())) if "mask_values" in self.schema else 2
        if logits.ndim != 4 or logits.shape[1] < classes:
            raise FedspanError(
                f"segmentation needs the shape (batch, {classes} or more classes, height, width), "
                f"and the model gave {tuple(logits.shape)}. Use one such as fcn_resnet50."
            )
        if targets.is_floating_point() and not targets.is_meta and targets.frac().any():
            raise FedspanError(
                "a mask holds class numbers, and this one has fractions. ToTensor divides by 255, "
                "and a resize blends classes: use PILToTensor, and resize by the nearest pixel."
            )
        targets = targets.long().reshape(len(targets), *targets.shape[-2:])
        if "mask_values" not in self.schema and logits.shape[1] <= 255:
            targets = targets.masked_fill(targets == 255, -100)  # a Dataset's unlabelled pixels
        if logits.shape[2:] != targets.shape[1:]:
            logits = functional.interpolate(logits, targets.shape[1:], mode="bilinear")
        return logits.float(), targets
