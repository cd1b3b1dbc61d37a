"""A user's own loss function, as an objective."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from endpoint_functions.common.device import tolerant_of_cpu
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives.base import (
    Counts,
    Metrics,
    Objective,
    mean_loss,
    refuse_parameter,
)
from endpoint_functions.objectives.batches import predict
from endpoint_functions.objectives.class_metrics import class_counts, class_metrics
from endpoint_functions.objectives.classification import class_logits
from endpoint_functions.objectives.denominators import TorchLosses
from endpoint_functions.objectives.measuring import samples_in

_TARGETS: dict[type, str] = {
    **dict.fromkeys((nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss), "values"),
    **dict.fromkeys((nn.CrossEntropyLoss, nn.NLLLoss), "classes"),
}
_BINARY_FUNCTIONS = (functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits)


class CustomLoss(Objective):
    """Reports the loss, and the metrics of classification where the batch looks like that."""

    _parameters_checked = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.target = _TARGETS.get(type(function))

    @property
    def outputs(self) -> str:
        """What the model gives for classes: "probabilities" or, as far as is known, "logits"."""
        function = self.function
        squashed = isinstance(function, nn.BCELoss) or function is functional.binary_cross_entropy
        return "probabilities" if squashed else "logits"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        output, targets = predict(model, batch)
        loss = self._loss(output, self._targets(output, targets), TorchLosses())
        if loss.requires_grad and not self._parameters_checked:
            _refuse_other_parameters(loss, model, self.function)
            self._parameters_checked = True
        return loss

    def measure(self, model: nn.Module, batch: Any) -> Counts:
        (output, targets), losses = predict(model, batch), TorchLosses()
        targets = self._targets(output, targets)
        loss = self._loss(output, targets, losses)
        if not isinstance(targets, Tensor) or not targets.ndim:
            return losses.counts(loss, samples_in(batch))
        counts: Counts = losses.counts(loss, len(targets))
        if not isinstance(output, Tensor):
            return counts
        if losses.binary and output.numel() == targets.numel() == len(targets):
            scored, are_logits = losses.binary[0]
            if scored.numel() == len(targets):
                logits = scored.float() if are_logits else scored.float().logit()
                return counts | class_counts(
                    class_logits(logits.flatten()), targets.float().round()
                )
        if (output.ndim, targets.ndim) == (2, 1) and not targets.is_floating_point():
            classes = len(self.schema.get("classes", ()))
            if output.shape[1] >= max(classes, 2):
                ignored = getattr(self.function, "ignore_index", -100)
                targets = targets.long().masked_fill(targets == ignored, -100)
                counts |= class_counts(output, targets, losses.by_class)
        return counts

    def metrics(self, counts: Mapping[str, Any]) -> Metrics:
        metrics = {"loss": mean_loss(counts)}
        return metrics | class_metrics(counts) if "right" in counts else metrics

    def _targets(self, output: Any, targets: Any) -> Any:
        """What the readers give, as the function expects it."""
        function, target = self.function, self.schema.get("target")
        if isinstance(function, nn.BCELoss | nn.BCEWithLogitsLoss) or function in _BINARY_FUNCTIONS:
            if target == "values":  # probabilities, which were scaled as if for regression
                mean, std = (
                    targets.new_tensor(self.schema[f"target_{n}"]) for n in ("mean", "std")
                )
                targets = (targets * std + mean).round(decimals=6)
            elif target == "classes" and len(self.schema.get("classes", ())) > 2:
                raise FedspanError(
                    f"a binary loss takes two classes, and the sites have "
                    f"{len(self.schema['classes'])}. Merge them with Data(relabel=...), or use "
                    "nn.CrossEntropyLoss."
                )
        if target == "values" and getattr(output, "ndim", None) == 1:
            return targets.squeeze(1)  # the readers' targets are columns, and would broadcast
        return targets

    def _loss(self, output: Any, targets: Any, losses: TorchLosses) -> Tensor:
        with tolerant_of_cpu(targets), losses:
            loss = self.function(output, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise FedspanError(
                "the loss function must return the batch's mean loss, as a tensor of one number. "
                "End it with .mean(), and leave out .item()."
            )
        return loss if loss.ndim == 0 else loss.squeeze()


def _refuse_other_parameters(loss: Tensor, model: nn.Module, function: object) -> None:
    """A function may reach parameters through a closure or a global, so the graph is searched."""
    if isinstance(function, nn.Module):
        return  # `prepared` watches these, and knows their names
    own = set(map(id, model.parameters()))
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
            refuse_parameter(f"of the shape {tuple(leaf.shape)}")
        waiting += [following for following, _ in node.next_functions]
