"""A LightningModule's own `training_step` and `validation_step`, as an objective."""

import copy
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.seeding import seeded
from endpoint_functions.objectives.base import Metrics, Objective
from endpoint_functions.objectives.batches import batch_size
from endpoint_functions.objectives.lightning_trainer import (
    Loader,
    Session,
    defines,
    is_installed,
    nothing,
    package_of,
    replacing,
)

_REFUSED_HOOKS = {
    "configure_callbacks": "Use patience= and on_round=",
    "configure_model": "Build the layers in __init__",
    "configure_sharded_model": "Build the layers in __init__",
    "training_epoch_end": "Lightning 2 has on_train_epoch_end in its place",
    "validation_epoch_end": "Lightning 2 has on_validation_epoch_end in its place",
}


def brings_steps(model: object) -> bool:
    """Whether a module, its class, or a function that builds it has Lightning's `training_step`."""
    if callable(model) and not isinstance(model, type | nn.Module) and is_installed():
        with seeded(0):
            model = model()
    kind = model if isinstance(model, type) else type(model)
    return package_of(kind) is not None and defines(kind, "training_step")


def _refuse_other_modules(model: nn.Module) -> None:
    if not brings_steps(model):
        raise FedspanError(f"{type(model).__name__} is not a LightningModule with a training_step")


def refuse_what_cannot_run(model: nn.Module, *, compiles: bool) -> None:
    """The orchestrator asks before round 1, and each site again."""
    kind = type(model)
    _refuse_other_modules(model)
    if compiles:
        raise FedspanError("compile does not reach a training_step. Leave it out")
    if not model.automatic_optimization:
        raise FedspanError(
            f"{kind.__name__} optimizes manually, which an algorithm cannot follow. Set "
            "automatic_optimization = True, or take its steps in Training(loop=...) and name an "
            "objective"
        )
    for hook, fix in _REFUSED_HOOKS.items():
        if defines(kind, hook):
            raise FedspanError(f"{kind.__name__}.{hook} would never be called at a site. {fix}")


class LightningSteps(Objective):
    """The default objective of a LightningModule. It trains in `train.lightning`."""

    _epoch = 0

    def __init__(self, target: str | None = None) -> None:
        if target is not None:
            self.target = target

    def note_epochs(self, done: int) -> None:
        """An evaluation has no client's own count, so its `current_epoch` follows the rounds."""
        self._epoch = max(done - 1, 0)

    def loss(self, model: Any, batch: Any) -> Tensor:
        """For an algorithm that takes gradients and no steps, and so has no Trainer."""
        loss = _training_loss(model, model.on_after_batch_transfer(batch, 0), 0)
        return torch.zeros((), requires_grad=True) if loss is None else loss

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return self.measure_pass(model, [(batch, batch_size(batch))])

    def measure_pass(self, model: Any, batches: Iterable[tuple[Any, int]]) -> dict[str, Tensor]:
        """One validation epoch. Each logged name has a sum and a weight."""
        _refuse_other_modules(model)
        evaluation = _Evaluation(model, batches)
        logged, count = evaluation.run(self._epoch), torch.tensor(evaluation.count)
        if "samples" in logged:
            raise FedspanError("the history has test_samples of its own. Log yours by another name")
        loss = logged.pop("loss", float(evaluation.total) / max(evaluation.counted, 1))
        counts = {"loss": loss * count.double(), "count": count}
        for name, value in logged.items():
            counts |= {f"sum {name}": value * count.double(), f"weight {name}": count}
        return counts

    def metrics(self, counts: Mapping[str, Tensor]) -> Metrics:
        metrics = super().metrics({name: counts[name] for name in ("loss", "count")})
        for name in (key.removeprefix("sum ") for key in counts if key.startswith("sum ")):
            metrics[name] = float(counts[f"sum {name}"] / counts[f"weight {name}"])
        if "acc" in metrics:  # the name that the views and plots look for
            metrics.setdefault("accuracy", metrics["acc"])
        return metrics


class _Evaluation(Session):
    """The loss is the one that is logged, or else the one returned, or else `training_step`'s."""

    def __init__(self, model: Any, batches: Iterable[tuple[Any, int]]) -> None:
        super().__init__(model)
        self._batches = batches
        self.count = self.counted = 0
        self.total: Tensor | float = 0.0

    def run(self, epoch: int) -> dict[str, float]:
        model, kind = self.model, type(self.model)
        validates = defines(kind, "validation_step")
        only_tests = defines(kind, "test_step") and not validates
        idle = ["configure_callbacks", "configure_model"]
        idle += [] if validates or only_tests else ["validation_step"]
        with self.running(plugins=[]) as trainer, replacing(model, **dict.fromkeys(idle, nothing)):
            trainer.fit_loop.epoch_progress.current.completed = epoch
            # Only the end of the batches tells their number.
            loader = Loader(self._counted, sys.maxsize)
            (trainer.test if only_tests else trainer.validate)(model, loader, verbose=False)
            return self.logged()

    def _counted(self) -> Iterator[Any]:
        for batch, samples in self._batches:
            self.samples, self.count = samples, self.count + samples
            yield batch

    def on_validation_batch_end(
        self, _trainer: Any, model: Any, output: Any, batch: Any, place: int, *_: Any
    ) -> None:
        if self.has_logged("loss"):
            return
        if (loss := _loss_in(output)) is None:
            with _leaving_no_trace(model):
                loss = _training_loss(model, batch, place)
        if loss is not None:
            self.total = self.total + loss.detach().float().reshape(()) * self.samples
            self.counted += int(self.samples)

    on_test_batch_end = on_validation_batch_end


def _training_loss(model: Any, batch: Any, place: int) -> Tensor | None:
    parameters = inspect.signature(model.training_step).parameters.values()
    takes_place = len(parameters) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
    with replacing(model, log=nothing):
        return _loss_in(model.training_step(batch, *[place] * takes_place))


@contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """What a step collects within it, in a list, a buffer or a torchmetrics object, is dropped."""

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return value.clone()
        if isinstance(value, dict | list | set | deque):
            value = copy.copy(value)
            if isinstance(value, dict):
                value.update({key: copied(item) for key, item in value.items()})
        return value

    with ExitStack() as stack:
        for module in list(model.modules()):
            stack.enter_context(replacing(module, **copied(vars(module))))
        yield


def _loss_in(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None
