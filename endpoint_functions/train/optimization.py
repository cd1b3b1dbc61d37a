"""The optimizer and scheduler of one fit, and what a client keeps of them for its next round."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.hashing import digest
from endpoint_functions.train.optimizers import PlainSGD, build_optimizer
from endpoint_functions.train.settings import Training, optimizer_arguments, optimizer_class
from endpoint_functions.train.state_dicts import flatten, unflatten
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.roles import TensorRoles
from endpoint_functions.wire.tensors import Tensors

_SCHEDULED = ("lr", "momentum", "betas")


class Optimization:
    """What turns gradients into steps during one fit.

    A `Client` makes one for each fit, from what `state` gave in its last round, and `fit` steps
    through it. It owns the optimizer and the scheduler.
    """

    def __init__(self, worker: WorkerView, training: Training, lr: float, kept: Tensors) -> None:
        self.worker, self.training = worker, training
        self.optimizer, self.scheduler = self.build(lr)
        self._as_built = [_options(group) for group in self.optimizer.param_groups]
        self._kinds = f"{type(self.optimizer).__name__} {type(self.scheduler).__name__}"
        self._schedule = self._schedule_as_built()
        if kept:
            self.load(unflatten(kept))

    def build(self, lr: float) -> tuple[Any, Any]:
        """The optimizer, and the scheduler or None."""
        training, round = self.training, max(self.worker.task.round, 1)
        optimizer = build_optimizer(self.worker.replica, training, lr, round)
        if training.scheduler is None:
            return optimizer, None
        return optimizer, checked_scheduler(training.scheduler(optimizer), optimizer)

    def after_step(self) -> None:
        if self.scheduler is not None:
            self.scheduler.step()

    def steady_sgd(self) -> Mapping[str, Any] | None:
        """The optimizer's options, if it is SGD that begins at rest and keeps to one rate."""
        first = self._as_built[0]
        is_steady = (
            type(self.optimizer) in (PlainSGD, torch.optim.SGD)
            and self.scheduler is None
            and not (self.training.keep_optimizer and first["momentum"])
            and all(g[key] == first[key] for g in self._as_built for key in ("lr", "momentum"))
        )
        return first if is_steady else None

    def state(self) -> dict[str, Tensor]:
        """Empty if the next round starts afresh."""
        state = self.state_dict()
        return flatten(state) if state else {}

    def state_dict(self) -> dict[str, Any]:
        keep = self.training.keep_optimizer
        if not keep and self.scheduler is None:
            return {}
        # Only what training changed, so that the next round's own rate and options hold.
        changes = [
            {
                key: value
                for key, value in _options(group).items()
                if (keep or key in _SCHEDULED) and _differs(value, built.get(key))
            }
            for group, built in zip(self.optimizer.param_groups, self._as_built, strict=True)
        ]
        return {
            "kinds": self._kinds,
            "groups": changes,
            "schedule": self._schedule,
            "optimizer": self.optimizer.state_dict()["state"] if keep else None,
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }

    def load(self, state: dict[str, Any]) -> None:
        if "kinds" not in state:
            return
        if (state["kinds"], len(state["groups"])) != (self._kinds, len(self._as_built)):
            self.worker.notice("its optimizer or scheduler is of another kind, and starts afresh")
            return
        if self.training.keep_optimizer and state["optimizer"]:
            whole = self.optimizer.state_dict() | {"state": state["optimizer"]}
            self.optimizer.load_state_dict(whole)
        if self.scheduler is not None:
            steps = _steps_taken(state["scheduler"])
            # State from version 0.2 does not tell its schedule, which may be this one.
            if state.get("schedule", self._schedule if steps is None else None) != self._schedule:
                self._catch_up(steps or 0)
                return
            self.scheduler.load_state_dict(state["scheduler"])
        for group, changes in zip(self.optimizer.param_groups, state["groups"], strict=True):
            group.update(changes)

    def _schedule_as_built(self) -> str | None:
        """It differs once a resumed run has another rate, or other options for its scheduler."""
        if self.scheduler is None:
            return None
        options = [{key: group.get(key) for key in _SCHEDULED} for group in self._as_built]
        built = flatten({"groups": options, "scheduler": self.scheduler.state_dict()})
        return digest([tensor.tolist() for tensor in built.values()])

    def _catch_up(self, steps: int) -> None:
        """Take a new schedule to the step that the client has reached."""
        self.optimizer._opt_called = True  # or torch warns of a schedule that runs ahead
        for _ in range(steps):
            self.scheduler.step()


def _steps_taken(scheduler: Mapping[str, Any]) -> int | None:
    if "last_epoch" not in scheduler and scheduler.get("_schedulers"):  # a ChainedScheduler
        return _steps_taken(scheduler["_schedulers"][0])
    return scheduler.get("last_epoch")


def checked_scheduler(scheduler: Any, optimizer: Any) -> Any:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise FedspanError(
            "ReduceLROnPlateau needs a validation loss between steps, and clients are evaluated "
            "only after a round. Use a scheduler that counts steps, such as CosineAnnealingLR"
        )
    if getattr(scheduler, "optimizer", None) is not optimizer:
        raise FedspanError(
            f"the scheduler, a {type(scheduler).__name__}, does not drive the client's optimizer. "
            "Build it on that one, as in scheduler=lambda optimizer: StepLR(optimizer, 100)"
        )
    return scheduler


def kept_bytes(training: Training, roles: TensorRoles, *, models_own: bool = False) -> int:
    """About how large one client's kept optimizer is. One that is not known counts as Adam.

    `models_own` says that the model may bring its own optimizer.
    """
    if not training.keep_optimizer:
        return 0
    options = optimizer_arguments(training, lr=1.0)
    if optimizer_class(training.optimizer) is torch.optim.SGD and not models_own:
        copies = 1 if options.get("momentum") else 0
    else:
        copies = 3 if options.get("amsgrad") else 2
    trained = [*(roles.shared[name] for name in roles.parameters), *roles.kept.values()]
    return copies * sum(spec.nbytes for spec in trained)


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _differs(now: Any, built: Any) -> bool:
    """A tensor may have been changed in place, so it always counts."""
    return isinstance(now, Tensor) or bool(now != built)
