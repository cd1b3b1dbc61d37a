"""Boxes, for models that follow the protocol of torchvision's detectors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from endpoint_functions.errors import FedspanError
from endpoint_functions.objectives.average_precision import average_precision, match_counts
from endpoint_functions.objectives.base import Metrics, Objective, totals


class Detection(Objective):
    """In training `model(images, targets)` gives losses; otherwise `model(images)` gives boxes."""

    target = "boxes"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        images, targets = batch
        losses = model(list(images), list(map(_without_crowds, targets)))
        if not isinstance(losses, Mapping):
            raise FedspanError("in training, a detector must return a dict of losses.")
        total: Tensor = sum(losses.values())
        return total

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        images, targets = batch
        with _giving_losses(model):
            counts = totals(self.loss(model, batch), len(images))
        return counts | match_counts(model(list(images)), targets, self.schema["outputs"])

    def metrics(self, counts: Mapping[str, Tensor]) -> Metrics:
        loss = float(counts["loss"]) / max(float(counts["count"]), 1)
        return {"loss": loss, **average_precision(counts)}


def _without_crowds(target: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    if "iscrowd" not in target:
        return target
    return {name: target[name][~target["iscrowd"].bool()] for name in ("boxes", "labels")}


@contextmanager
def _giving_losses(model: nn.Module) -> Iterator[None]:
    """Training mode for all but the leaves, so that held-out images leave BatchNorm as it is."""
    parents = [each for each in model.modules() if any(True for _ in each.children())]
    before = [each.training for each in parents]
    try:
        for each in parents:
            each.training = True
        yield
    finally:
        for each, training in zip(parents, before, strict=True):
            each.training = training
