"""The optimizer and scheduler of one fit, and what a client keeps of them for its next round."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from endpoint_functions.common.capabilities import capabilities
from endpoint_functions.common.checks import plain_value
from endpoint_functions.common.errors import FedspanError, suggestion
from endpoint_functions.common.hashing import digest
from endpoint_functions.common.values import from_json
from endpoint_functions.train.replica import Replica
from endpoint_functions.train.settings import Training, optimizer_arguments, optimizer_class
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.roles import TensorRoles
from endpoint_functions.wire.tensors import Tensors

FORMAT = 1
"""Of what `flatten` gives."""
_OUTLINE = "outline"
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


class PlainSGD:
    """`torch.optim.SGD`'s arithmetic alone.

    The stock class costs over a second of imports, and more Python a step than a small model does.
    """

    def __init__(
        self, parameters: Sequence[Tensor], lr: float, momentum: float = 0, weight_decay: float = 0
    ) -> None:
        self._parameters = parameters
        self._lr, self._momentum, self._weight_decay = lr, momentum, weight_decay
        self.param_groups = [{"lr": lr, "momentum": momentum}]  # for reading only
        self._velocity: dict[int, Tensor] = {}

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        moving = [parameter for parameter in self._parameters if parameter.grad is not None]
        if not moving:
            return
        directions: Any = [parameter.grad for parameter in moving]
        if self._weight_decay:
            directions = torch._foreach_add(directions, moving, alpha=self._weight_decay)
        if self._momentum:
            for parameter in moving:
                if id(parameter) not in self._velocity:
                    self._velocity[id(parameter)] = torch.zeros_like(parameter)
            velocity = [self._velocity[id(parameter)] for parameter in moving]
            torch._foreach_mul_(velocity, self._momentum)
            torch._foreach_add_(velocity, directions)
            directions = velocity
        torch._foreach_add_(moving, directions, alpha=-self._lr)


def is_plain_sgd(training: Training) -> bool:
    """Whether nothing but fedspan's own loop will see the optimizer, and it is ordinary SGD."""
    return (
        optimizer_class(training.optimizer) is torch.optim.SGD
        and not training.optimizer_options
        and not (training.parameter_groups or training.keep_optimizer)
        and training.scheduler is None
        and training.loop is None
        and training.precision != "fp16"
    )


def build_optimizer(replica: Replica, training: Training, lr: float, round: int) -> Any:
    arguments = optimizer_arguments(training, lr)
    can, dense = capabilities(replica.device), not replica.has_sparse_gradients
    if can.batched_operations and dense and is_plain_sgd(training):
        return PlainSGD(replica.trainable, **arguments)
    factory = optimizer_class(training.optimizer)
    if (
        can.fused_adam
        and dense
        and factory in (torch.optim.Adam, torch.optim.AdamW)
        # With a fused one, a GradScaler in the user's loop would leave the gradients scaled.
        and not training.loop
        and not {"fused", "foreach", "differentiable"} & arguments.keys()
        # The fused kernels walk memory in order, so every tensor must be laid out alike.
        and not replica.channels_last
        and all(p.dtype == torch.float32 and p.is_contiguous() for p in replica.trainable)
    ):
        arguments["fused"] = True
    parameters = _groups(replica, training, round) if training.parameter_groups else None
    return factory(parameters or replica.trainable, **arguments)


def _groups(replica: Replica, training: Training, round: int) -> list[dict[str, Any]]:
    """A group for each set of patterns that some parameters match. Later patterns win."""
    named = replica.model.named_parameters(remove_duplicate=False)
    trainable = {name: parameter for name, parameter in named if parameter.requires_grad}
    matched: dict[torch.nn.Parameter, list[str]] = {
        parameter: [] for parameter in replica.trainable
    }
    for pattern in training.parameter_groups:
        names = [n for n in trainable if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not names:
            raise FedspanError(
                f"parameter_groups names {pattern!r}, and the model trains no such parameter. "
                + suggestion(pattern, trainable)
            )
        for parameter in {trainable[name] for name in names}:
            matched[parameter].append(pattern)
    groups: dict[tuple[str, ...], dict[str, Any]] = {}
    for parameter, patterns in matched.items():
        group = groups.setdefault(tuple(patterns), {"params": []})
        group["params"].append(parameter)
        for pattern in patterns:
            group.update(training.parameter_groups[pattern])
    for group in groups.values():
        if "lr" in group:
            group["lr"] *= training.lr_decay ** (round - 1)
    return list(groups.values())


def flatten(state: dict[str, Any]) -> dict[str, Tensor]:
    """A nested state dict as client state: its tensors, and one more with the rest as JSON.

    Functions are left out, as whatever loads the state was built with the same ones.
    """
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        match value := plain_value(value):
            case None | bool() | int() | float() | str():
                return value
            case Tensor():
                name = str(len(tensors))
                tensors[name] = value.detach().to_dense()
                return {"sparse" if value.is_sparse else "tensor": name}
            case list():
                return [encode(item) for item in value]
            case tuple():
                return {"tuple": [encode(item) for item in value]}
            case dict():
                pairs = [[encode(k), encode(v)] for k, v in value.items() if not callable(v)]
                return {"counter" if isinstance(value, Counter) else "dict": pairs}
        raise FedspanError(
            f"the state of its optimizer or scheduler holds a {type(value).__name__}, which cannot "
            "be kept between rounds. Let state_dict() give only tensors, numbers, text, lists and "
            "dicts"
        )

    outline = json.dumps({"format": FORMAT, "state": encode(state)}).encode()
    return tensors | {_OUTLINE: torch.frombuffer(bytearray(outline), dtype=torch.uint8)}


def unflatten(tensors: Tensors) -> dict[str, Any]:
    def decode(value: dict[str, Any]) -> Any:
        if "counter" in value:
            return Counter(from_json({"dict": value["counter"]}, decode))
        return (
            tensors[value["sparse"]].to_sparse(1) if "sparse" in value else tensors[value["tensor"]]
        )

    outline = json.loads(tensors[_OUTLINE].cpu().numpy().tobytes())
    if outline["format"] > FORMAT:
        raise FedspanError("its optimizer's state was kept by a newer fedspan: upgrade fedspan")
    state: dict[str, Any] = from_json(outline["state"], decode)
    return state
