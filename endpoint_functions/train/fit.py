"""The training loop."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives.base import Objective, feeds_itself, is_pure
from endpoint_functions.train.accumulation import Accumulation
from endpoint_functions.train.batches import Batches, MicroBatches
from endpoint_functions.train.optimization import Optimization
from endpoint_functions.train.own_loop import run_loop
from endpoint_functions.train.own_loss import OwnLoss
from endpoint_functions.train.replay import Backward
from endpoint_functions.train.replica import Replica
from endpoint_functions.train.settings import PRECISIONS, Training, optimizer_class
from endpoint_functions.train.snapshot import is_known


class Deferred:
    """An attribute that may be set to a function, which is called only when it is first read.

    Reading a loss makes Python wait for the GPU, which would then have no next client to train.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, holder: object, owner: type | None = None) -> float | None:
        value: Any = getattr(holder, "__dict__", {}).get(self._name)
        if callable(value):
            value = vars(holder)[self._name] = value()
        return value  # type: ignore[no-any-return]

    def __set__(self, holder: object, value: float | Callable[[], float | None] | None) -> None:
        vars(holder)[self._name] = value


@dataclass(frozen=True)
class Fit:
    """What `Client.fit` did."""

    steps: int
    loss: Deferred = Deferred()
    """The mean over the samples seen."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Further numbers that the user's code reported."""
    steady_sgd: Mapping[str, Any] | None = None
    """The optimizer's options, if it was SGD that began at rest and kept to one rate."""


def autocast(training: Training, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    dtype = PRECISIONS[training.precision]
    if dtype is None:
        return contextlib.nullcontext()
    if not torch.amp.is_autocast_available(device.type):
        raise FedspanError(f"{device.type} has no mixed precision. Use precision='fp32' there")
    return torch.autocast(device.type, dtype)


def fit(
    replica: Replica,
    objective: Objective,
    batches: Batches,
    steps: Iterable[MicroBatches],
    *,
    optimization: Optimization,
    correct: Callable[[], None] | None,
    memory: dict[str, Tensor],
    accumulate: Callable[..., Accumulation] = Accumulation,
) -> Fit:
    """Train the replica in place on `steps`, which are cut from `batches`.

    A user's loop, or an objective that feeds itself, reads `batches` instead. `correct` may change
    the gradients before each step.
    """
    training, model = batches.training, replica.model
    if training.compile:
        model = replica.compiled
    elif is_pure(objective) and not training.loop:
        model = replica.pooling_first
    replica.train(model)
    optimizer = optimization.optimizer
    precision = autocast(training, replica.device)
    accumulation = accumulate(objective, model, replica.trainable, precision)
    scaler = torch.GradScaler(replica.device.type) if training.precision == "fp16" else None

    def adjust_gradients() -> None:
        if training.max_grad_norm:
            nn.utils.clip_grad_norm_(replica.trainable, training.max_grad_norm)
        if correct:
            with torch.no_grad():
                correct()

    def add_gradients(step: MicroBatches, samples: int, scale: Tensor | None) -> Tensor:
        return accumulation.backward(step, samples, None if scale is None else scale.mul)

    gradients = _replayed(add_gradients, replica, objective, optimization)

    def backward(step: MicroBatches) -> Tensor:
        """Leave a step's gradients in the parameters, and return its loss."""
        optimizer.zero_grad()
        scale = scaler.scale(torch.ones((), device=replica.device)) if scaler else None
        loss = gradients(step, batches.last_size, scale)
        if scaler:
            scaler.unscale_(optimizer)
        adjust_gradients()
        return loss

    if training.loop:
        count, metrics = run_loop(training.loop, model, batches, optimization, adjust_gradients)
        loss = None
    else:
        if feeds_itself(objective):
            steps = ([(batch, 1.0)] for batch in objective.feed(model, batches, memory))
        losses, sizes = [], []
        for step in steps:
            # The loss stays on the device: reading it would stall the next step.
            losses.append(_take_step(optimizer, scaler, partial(backward, step)))
            sizes.append(batches.last_size)
            optimization.after_step()
        count, loss, metrics = len(losses), _weighted_mean(losses, sizes), {}
    replica.after_training()
    return Fit(count, metrics.pop("loss", loss), metrics, optimization.steady_sgd())


def _replayed(
    backward: Backward, replica: Replica, objective: Objective, optimization: Optimization
) -> Backward:
    """In a lane that replays, the same function by way of its graphs."""
    replayer, training = replica.replayer, optimization.training
    if replayer is None or not replayer.is_entered or training.loop or training.compile:
        return backward
    if isinstance(objective, OwnLoss):  # a graph would go on reading one client's own tensors
        return backward
    between_steps = type(optimization.worker.learner), optimizer_class(training.optimizer)
    is_ours = all(is_known(getattr(code, "__module__", None)) for code in between_steps)
    types = {PRECISIONS[training.precision] or own.dtype for own in replica.trainable}
    trained = (replica.tensors[name] for name in replica.travelling)
    return replayer.for_fit(
        backward,
        roots={"model": replica.model, "objective": objective},
        parameters=replica.trainable,
        buffers=[own for own in trained if not isinstance(own, nn.Parameter)],
        settings=(training.precision, replica.channels_last),
        is_guarded=not is_ours or training.scheduler is not None,
        is_timed=training.seconds is not None,
        # Some kernels add in an order that varies.
        tolerance=max(torch.finfo(dtype).eps for dtype in types) ** 0.5,
    )


def _take_step(
    optimizer: Any, scaler: torch.GradScaler | None, backward: Callable[[], Tensor]
) -> Tensor:
    if isinstance(optimizer, torch.optim.LBFGS):  # it takes gradients many times a step
        loss: Tensor = optimizer.step(backward)
        return loss
    if scaler is None:
        loss = backward()
        optimizer.step()
        return loss
    # A round is short, so a batch that overflows is repeated at a lower scale, not skipped.
    while (scale := scaler.get_scale()) >= 2**-8:
        loss = backward()
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() >= scale:
            return loss
    raise FedspanError("its gradients overflow in fp16 at any scale. Use precision='bf16'")


def _weighted_mean(losses: list[Tensor], sizes: list[int]) -> Callable[[], float] | None:
    if not losses or losses[0].is_meta:
        return None
    values = torch.stack(losses).flatten()
    return lambda: float(sum(map(operator.mul, values.tolist(), sizes)) / sum(sizes))
