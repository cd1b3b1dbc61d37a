"""The interface between the training loop and what is learned."""

import copy
from collections.abc import Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.names import stable_repr
from endpoint_functions.objectives.denominators import TorchLosses
from endpoint_functions.objectives.measuring import samples_in

Metrics = dict[str, Any]
"""Numbers, and lists of them."""
Counts = dict[str, Any]
"""Tensors and `Histograms`, which add up."""
T = TypeVar("T", bound="Objective")

_PURE: set[type] = set()
_OF_THE_LOSS = ("count", "weighted_loss", "loss_weight")


class Objective:
    """How a batch gives a loss and metrics. A subclass needs only `loss`.

    Tensors and modules among its attributes are moved to the site's device.
    """

    target: str | None = None
    """What to read from files, such as "classes", "values" or "tags". `None` goes by the labels."""
    schema: Mapping[str, Any] = MappingProxyType({})
    """What the sites agreed, such as `schema["classes"]`. It is filled before training."""

    @staticmethod
    def named(name: str) -> type["Objective"]:
        """The class of a built-in objective, to make a subclass of."""
        from endpoint_functions.objectives import as_objective  # it imports this module

        return type(as_objective(name))

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The batch's mean loss. The batch is as the data gives it, and already on the device."""
        raise FedspanError(f"{type(self).__name__} must define loss(self, model, batch).")

    def measure(self, model: nn.Module, batch: Any) -> Counts:
        """Counts that add up over batches and sites, with at least "loss" (a sum) and "count"."""
        losses = TorchLosses()
        with losses:
            loss = self.loss(model, batch)
        counts = losses.counts(loss, samples_in(batch))
        if type(self).measure is Objective.measure:
            return counts
        # A subclass may replace "loss" and "count", and must not be overruled.
        return {name: counts[name] for name in ("loss", "count")}

    def metrics(self, counts: Mapping[str, Any]) -> Metrics:
        """Numbers, or lists of them, from the summed counts. By default, each count's mean."""
        count = max(float(counts["count"]), 1)
        means = {
            name: (total.double() / count).tolist()
            for name, total in counts.items()
            if name not in _OF_THE_LOSS
        }
        return means | {"loss": mean_loss(counts)}

    def client_metrics(self, outputs: Any, targets: Any) -> Mapping[str, float]:
        """Further metrics, from all of one client's held-out outputs and targets, on the CPU.

        Each is reported as its mean over the clients, weighted by their samples.
        """
        return {}

    def feed(
        self, model: nn.Module, batches: Iterable[Any], memory: dict[str, Tensor]
    ) -> Iterable[Any]:
        """The batches to train on. `memory` is kept for the client from round to round."""
        return batches

    def __repr__(self) -> str:
        settings = [
            f"{name}={stable_repr(value)}"
            for name, value in vars(self).items()
            if name != "schema" and not name.startswith("_")
        ]
        return f"{type(self).__name__}({', '.join(settings)})"


def prepared(objective: Objective, schema: Mapping[str, Any], device: torch.device) -> Objective:
    """A copy that knows the schema, with its tensors on `device`."""
    ready = copy.copy(objective)
    moved = {
        name: copy.deepcopy(value).to(device)
        for name, value in vars(objective).items()
        if isinstance(value, Tensor | nn.Module)
    }
    for name, value in moved.items():
        held = value.named_parameters(name) if isinstance(value, nn.Module) else [(name, value)]
        for full_name, tensor in held:
            if tensor.requires_grad:
                # A teacher that runs without gradients is fine, so only a gradient is refused.
                tensor.register_hook(partial(refuse_parameter, full_name))
    vars(ready).update(moved, schema=schema)
    return ready


def refuse_parameter(name: str, _gradient: Tensor | None = None) -> NoReturn:
    raise FedspanError(
        f"the loss depends on the objective's own parameter {name}, but only the model's are "
        "trained, averaged and saved. Move it into the model, where an Objective's loss(model, "
        "batch) can use it. If it should stay as it is, call requires_grad_(False) on it."
    )


def feeds_itself(objective: Objective) -> bool:
    """Whether it makes its own training batches, as from a replay buffer."""
    return type(objective).feed is not Objective.feed


def pure(kind: type[T]) -> type[T]:
    """Marks a class whose loss only calls the model, so that a faster equal may stand in for that.

    Its subclasses may do anything, and do not inherit the mark.
    """
    _PURE.add(kind)
    return kind


def is_pure(objective: Objective) -> bool:
    return type(objective) in _PURE


def totals(loss: Tensor, count: int) -> dict[str, Tensor]:
    """The two counts that every objective gives, from a batch's mean loss."""
    return {"loss": loss.detach().float() * count, "count": torch.tensor(count)}


def mean_loss(counts: Mapping[str, Any]) -> float:
    if weight := float(counts.get("loss_weight", 0)):
        return float(counts["weighted_loss"]) / weight
    return float(counts["loss"]) / max(float(counts["count"]), 1)
