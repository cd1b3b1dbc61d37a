"""What a loss divides by, so that the losses of batches pool exactly.

A built-in objective says it, with `mean_of`. In a user's code, `TorchLosses` sees it.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives.measuring import give_notice, is_first_batch

_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
_BINARY = (functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits)
_DIVISIONS = ("div", "divide", "true_divide", "__truediv__")
_KEEP_A_COUNT = ("clamp", "clamp_min", "float", "to")

_listening: ContextVar["Denominators | None"] = ContextVar("denominators", default=None)


class Denominators:
    """Hears of the means and sums that are taken within it, for one batch's loss."""

    def __init__(self) -> None:
        self.means: list[tuple[Tensor, Tensor | None]] = []
        self.sums: list[Tensor] = []
        self.denominator: Tensor | None = None
        """None for a mean over the samples."""
        self.is_sum = False

    def __enter__(self) -> "Denominators":
        self._token = _listening.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _listening.reset(self._token)

    def look_up(self, loss: Tensor) -> Tensor:
        """A loss that is made from one mean, as by adding a penalty, has that mean's."""
        self.is_sum = any(loss is total for total in self.sums)
        own = [count for mean, count in self.means if mean is loss]
        own = own or [count for mean, count in self.means if mean.requires_grad]
        if own and all(count is own[0] for count in own) and own[0] is not None:
            self.denominator = own[0].float().reshape(())
        return loss


def divided_by(mean: Tensor, denominator: Tensor | None) -> Tensor:
    """The mean, after saying what it is over. None stands for the samples."""
    if found := _listening.get():
        found.means = [each for each in found.means if each[0] is not mean]
        found.means.append((mean, denominator))
    return mean


def mean_of(total: Tensor, count: Tensor) -> Tensor:
    """The mean of none is 0."""
    return divided_by(total / count.clamp(min=1), count)


class TorchLosses(TorchFunctionMode):
    """Within it, torch's losses say what they divided by, so that batches pool exactly.

    Two that would fail are mended: binary losses take labels of any type and layout, and a batch
    whose targets are all ignored has a loss of 0, not NaN. Its gradient was 0 already.
    """

    def __init__(self) -> None:
        self._means: list[tuple[Tensor, Tensor, int]] = []
        self._sums: list[Tensor] = []
        self._counts: list[tuple[Tensor, Tensor]] = []
        self.by_class = False
        """Whether a loss took its input as the logits, or log-probabilities, of classes."""
        self.binary: list[tuple[Tensor, bool]] = []
        """What each binary loss was given to score, and whether those were logits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BINARY:
            args = args[0], _binary_targets(*args[:2]), *args[2:]
            self.binary.append((args[0], func is functional.binary_cross_entropy_with_logits))
        self.by_class |= func in _BY_CLASS
        result = func(*args, **kwargs)
        reduction = kwargs.get("reduction")
        if reduction == "sum":
            self._sums.append(result)
            if found := _listening.get():
                found.sums.append(result)
        elif reduction == "mean" and func in _BY_CLASS and not args[1].is_floating_point():
            weight = _total_weight(args[1], kwargs["ignore_index"], kwargs["weight"])
            result = divided_by(result.where(weight > 0, 0), weight)
            self._means.append((result, weight, args[1].numel()))
        elif reduction == "mean":
            divided_by(result, None)
        elif isinstance(result, Tensor) and not result.ndim:
            self._follow(getattr(func, "__name__", ""), args, result)
        return result

    def _follow(self, name: str, args: Any, result: Tensor) -> None:
        """Finds a mean that is written out, as in `(losses * mask).sum() / mask.sum()`."""
        operand = args[-1 if name in _DIVISIONS else 0] if args else None
        count = next((count for form, count in self._counts if form is operand), None)
        if result.requires_grad:
            if name in _DIVISIONS and count is not None:
                divided_by(result, count)
        elif count is not None and name in _KEEP_A_COUNT:
            self._counts.append((result, count))
        elif name == "sum" or (count is not None and name in ("add", "__add__")):
            self._counts.append((result, result))

    def counts(self, loss: Tensor, samples: int) -> dict[str, Tensor]:
        """The counts of a batch, for a loss that was computed within this."""
        mean = loss.detach().float().reshape(())
        if any(loss is total for total in self._sums):
            mean = mean / max(samples, 1)
        counts = {"loss": mean * samples, "count": torch.tensor(samples)}
        for result, weight, _ in self._means:
            if result is loss:
                return counts | weighted(mean, weight)
        if is_first_batch() and any(weight != size for _, weight, size in self._means):
            give_notice(
                "the loss is made from a cross-entropy with class weights or ignored targets, so "
                "test_loss is a mean of batches' losses, and varies with eval_batch_size. For the "
                "pooled loss, return the cross-entropy itself, or define the Objective's measure"
            )
        return counts | weighted(mean, counts["count"])  # other batches may have had a weight


class ClassWeightsKept(TorchFunctionMode):
    """For the loss of one sample, whose mean would divide by its own class weight and cancel it.

    Within it, a cross-entropy divides by the mean weight of the classes, which needs no data.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        weights = kwargs.get("weight") if func in _BY_CLASS else None
        if weights is None or kwargs["reduction"] != "mean" or args[1].is_floating_point():
            return func(*args, **kwargs)
        count = _total_weight(args[1], kwargs["ignore_index"], None).clamp(min=1)
        return func(*args, **kwargs | {"reduction": "sum"}) / (count * weights.mean())


def weighted(mean: Tensor, weight: Tensor) -> dict[str, Tensor]:
    """The counts of a loss whose mean is not over the samples."""
    return {"weighted_loss": mean.detach().float() * weight, "loss_weight": weight}


def _total_weight(targets: Tensor, ignored: int, weights: Tensor | None) -> Tensor:
    counted = targets != ignored
    if weights is None:
        return counted.sum()
    return (weights.detach().to(targets.device)[targets.long() * counted] * counted).sum()


def _binary_targets(output: Tensor, targets: Tensor) -> Tensor:
    if targets.shape != output.shape:
        if targets.squeeze().shape != output.squeeze().shape:
            raise FedspanError(
                f"a binary loss needs one output for each label, but the model's output has the "
                f"shape {tuple(output.shape)}, and the labels {tuple(targets.shape)}. Give its "
                "last layer one output, or use nn.CrossEntropyLoss."
            )
        targets = targets.reshape(output.shape)
    if targets.dtype == output.dtype:
        return targets
    return targets.to(torch.promote_types(output.dtype, torch.float32))
