"""How a client trains in one round."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from endpoint_functions.common.checks import check_count, check_number, use_plain_numbers
from endpoint_functions.common.errors import FedspanError, suggestion

_OPTIMIZERS = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
}
_BY_ELEMENT = ("sgd", "adam", "adamw", "adamax", "adagrad", "adadelta", "nadam", "radam", "rmsprop")
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_OF_OPTIMIZER = ("optimizer", "lr", "lr_decay", "momentum", "weight_decay")


class Unset:
    """Marks a default that the user did not write. It reads and compares as the plain value."""


class _UnsetNumber(Unset, float):
    pass


class _UnsetName(Unset, str):
    pass


_SGD, _RATE, _ONE, _ZERO = _UnsetName("sgd"), _UnsetNumber(0.01), _UnsetNumber(1), _UnsetNumber(0)


def optimizer_class(optimizer: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(optimizer):
        return optimizer
    if isinstance(optimizer, torch.optim.Optimizer):
        name = type(optimizer).__name__
        raise FedspanError(f"each client builds its own optimizer: pass the class, {name}")
    if not isinstance(optimizer, str) or optimizer.lower() not in _OPTIMIZERS:
        raise FedspanError(
            f"there is no optimizer {optimizer!r}. {suggestion(str(optimizer), _OPTIMIZERS)}"
        )
    return _OPTIMIZERS[optimizer.lower()]


@dataclass(frozen=True, kw_only=True)
class Training:
    """A client's settings for one round. `Site(training=...)` overrides fields for one site."""

    epochs: int = 1
    """Passes over the client's data."""
    steps: int | None = None
    """Optimizer steps a round, instead of whole epochs. For your own loop, batches."""
    seconds: float | None = None
    """A time budget, instead of whole epochs. A worker divides it between its clients, and `steps`
    still caps it."""
    batch_size: int = 32
    """Samples in a batch. With BatchNorm, a last batch of one sample joins the one before."""
    accumulate: int = 1
    """This many batches make one step."""
    eval_batch_size: int | None = None
    """By default `batch_size`, and at least 256 for data that is resident in memory."""
    max_samples: int | None = None
    """Train on at most this many samples, drawn anew each round. It caps the client's
    weight too."""
    shuffle: bool = True
    """Whether each epoch takes the samples in a new order."""
    optimizer: str | Callable[..., Any] = _SGD
    """A name in `torch.optim`, or anything called as `optimizer(parameters, lr=...)`."""
    lr: float | Callable[[int], float] = _RATE
    """A rate, or a function from the round (from 1) to a rate."""
    lr_decay: float = _ONE
    """The rate is multiplied by this after every round."""
    momentum: float = _ZERO
    """Is passed to the optimizer unless it is 0, so that the optimizer's own default holds."""
    weight_decay: float = _ZERO
    """Is passed on in the same way as `momentum`."""
    optimizer_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Further keywords for the optimizer, such as `betas`."""
    parameter_groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    """The optimizer's options for some parameters, by the name of a part or by a pattern."""
    scheduler: Callable[[torch.optim.Optimizer], Any] | None = None
    """Gives a torch scheduler, which is stepped after each step and goes on across rounds."""
    keep_optimizer: bool = False
    """Each client keeps its optimizer's state between rounds. Otherwise it starts afresh."""
    max_grad_norm: float | None = None
    """Clips the gradient to this norm, before an algorithm's correction."""
    loop: Callable[..., Any] | None = None
    """Your own `loop(model, batches, optimizer)`, called once per client and round. It may take
    the `client` too, and return its mean loss or a dict of numbers."""
    precision: str = "fp32"
    """`"bf16"` or `"fp16"` turns autocast on. The weights keep their dtype, and a batch that
    overflows fp16 is repeated at a lower scale."""
    compile: bool = False
    """Use `torch.compile`, once for each worker."""
    replay: bool | None = None
    """`False` turns off every path that replays or batches clients' steps. By default the site
    takes those that it can show to be safe."""
    loader_workers: int | None = None
    """Processes that read ahead data that is not resident. By default CUDA has one for each of
    the worker's cores, or augments and decodes images itself, and a CPU has none."""
    processes: int | str = 1
    """Processes that share each batch of a client, one a GPU. "all" is every GPU in sight."""
    nodes: int = 1
    """Nodes of its site's batch job that share each batch of a client."""
    shard: bool = False
    """Each of those processes holds only a part of the weights, gradients and optimizer."""
    checkpointing: bool = False
    """Activations are computed again in the backward pass, which trades time for memory."""
    generate: int | None = None
    """An evaluation also writes up to this many tokens for each held-out prompt, for the metrics
    `exact_match` and `rouge_l`."""
    evaluate_local: bool = False
    """Also evaluate each client's own model, before averaging."""

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        for name in ("epochs", "batch_size", "accumulate", "nodes"):
            check_count(name, getattr(self, name))
        for name in ("steps", "eval_batch_size", "max_samples", "generate"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.loader_workers is not None:
            check_count("loader_workers", self.loader_workers, least=0)
        for name in ("momentum", "weight_decay", *(() if callable(self.lr) else ("lr",))):
            check_number(name, getattr(self, name))
        check_number("lr_decay", self.lr_decay, positive=True)
        for name in ("seconds", "max_grad_norm"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), positive=True)
        if self.precision not in PRECISIONS:
            raise FedspanError(
                f"there is no precision {self.precision!r}. "
                + suggestion(str(self.precision), PRECISIONS)
            )
        if self.loop is not None and not callable(self.loop):
            raise FedspanError("loop must be a function of (model, batches, optimizer)")
        if self.loop is not None and self.precision != "fp32":
            raise FedspanError("precision does not reach your own loop: use torch.autocast in it")
        if self.loop is not None and self.accumulate != 1:
            raise FedspanError(
                "accumulate does not reach your own loop: call step() in it after every few batches"
            )
        for name in ("keep_optimizer", "shard", "checkpointing"):
            if not isinstance(getattr(self, name), bool):
                raise FedspanError(f"{name} is True or False, not {getattr(self, name)!r}")
        if not isinstance(self.replay, bool | None):
            raise FedspanError(f"replay is None or False, not {self.replay!r}")
        self._check_groups()
        self._check_optimizer()
        if self.scheduler is not None:
            self._check_scheduler()
        if self.processes != 1 or self.nodes != 1:
            self._check_processes()
        if self.shard:
            self._check_sharding()

    def _check_sharding(self) -> None:
        if self.processes == 1 and self.nodes == 1:
            raise FedspanError("shard needs several processes. Say processes='all', or give nodes")
        if self.precision == "fp16" or self.compile:
            raise FedspanError("shard works in 'fp32' and 'bf16', and without compile")
        if optimizer_class(self.optimizer) not in [_OPTIMIZERS[name] for name in _BY_ELEMENT]:
            raise FedspanError(
                f"shard needs an optimizer that steps each weight alone: {', '.join(_BY_ELEMENT)}"
            )

    def _check_processes(self) -> None:
        if self.processes != "all":
            check_count("processes, unless it is 'all',", self.processes)
        if max(self.nodes, 1 if self.processes == "all" else int(self.processes)) > self.batch_size:
            raise FedspanError("processes share each batch, so batch_size cannot be smaller")
        spread = "processes" if self.nodes == 1 else "nodes"
        if self.loop is not None:
            raise FedspanError(f"your own loop runs in one process. Leave out loop or {spread}")
        if optimizer_class(self.optimizer) is torch.optim.LBFGS:
            raise FedspanError(f"LBFGS runs in one process. Leave out {spread}")

    def _check_groups(self) -> None:
        groups = self.parameter_groups
        if not isinstance(groups, Mapping) or not all(
            isinstance(name, str) and isinstance(options, Mapping)
            for name, options in groups.items()
        ):
            raise FedspanError(
                "parameter_groups maps names in the model to the optimizer's options, as in "
                "{'backbone': {'lr': 1e-4}, '*.bias': {'weight_decay': 0}}"
            )
        for name, options in groups.items():
            for option in options.keys() & {"lr", "momentum", "weight_decay"}:
                check_number(f"the {option} of {name!r}", options[option])

    def _check_scheduler(self) -> None:
        if not callable(self.scheduler):
            raise FedspanError(
                "each client builds its own scheduler: pass a function, as in "
                "scheduler=lambda optimizer: StepLR(optimizer, 100)"
            )
        if callable(self.lr) or self.lr_decay != 1:
            raise FedspanError(
                "the scheduler sets the rate. Give lr a number to start from, and no lr_decay"
            )

    def _check_optimizer(self) -> None:
        factory = optimizer_class(self.optimizer)
        if isinstance(self.optimizer, str):
            known = factory.__init__.__code__.co_varnames
            of_groups = [option for group in self.parameter_groups.values() for option in group]
            for option in (*optimizer_arguments(self, lr=1.0), *of_groups):
                if option not in known:
                    raise FedspanError(f"the optimizer {self.optimizer} takes no {option}")

    def rate(self, round: int) -> float:
        """The learning rate of a round, with its decay."""
        rate = float(self.lr(round) if callable(self.lr) else self.lr)
        check_number(f"the learning rate of round {round}", rate)
        return rate * self.lr_decay ** (round - 1)


def optimizer_arguments(training: Training, lr: float) -> dict[str, Any]:
    """Zero momentum and weight decay are left out, so the optimizer's own defaults hold."""
    common = {"momentum": training.momentum, "weight_decay": training.weight_decay}
    nonzero = {name: value for name, value in common.items() if value}
    return {"lr": lr, **nonzero, **training.optimizer_options}


def optimizer_settings_given(training: Training) -> list[str]:
    """Those that the user wrote, whatever their values."""
    given = [name for name in _OF_OPTIMIZER if not isinstance(getattr(training, name), Unset)]
    return given + [n for n in ("optimizer_options", "parameter_groups") if getattr(training, n)]


def overridden(training: Training, changes: Mapping[str, Any] | Training | None) -> Training:
    """A run's settings with one site's changes."""
    if isinstance(changes, Training):
        return changes
    known = [setting.name for setting in fields(training)]
    for name in changes or ():
        if name not in known:
            raise FedspanError(f"Training has no field {name!r}. {suggestion(name, known)}")
    return replace(training, **(changes or {}))
