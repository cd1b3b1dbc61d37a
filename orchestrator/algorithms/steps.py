"""Server steps that several algorithms share. They move parameters, and never buffers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.common.checks import check_number
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.learners.parts import widened
from endpoint_functions.train.settings import optimizer_class
from endpoint_functions.wire.mean import working_dtype
from endpoint_functions.wire.tensors import Lazy, Spec, Tensors, layout_of
from orchestrator.algorithms.base import Round

Rate = float | Callable[[int], float]
"""A number, or a function from the round (from 1) to one."""

_STEPPED_TOGETHER = 1 << 24  # bytes
_NUMBER = "number "
"""Begins the name of a group whose tensors stand for an optimizer's plain numbers."""


def as_rate(name: str, rate: Rate, *, positive: bool = True) -> Rate:
    return rate if callable(rate) else check_number(name, rate, positive=positive)


def rate_at(rate: Rate, round: int, name: str = "server_lr") -> float:
    value = float(rate(round) if callable(rate) else rate)
    return check_number(f"the {name} of round {round}", value)


def change(round: Round, mean: Tensors, name: str) -> Tensor:
    """From the clients' mean of a parameter to the value that they started from."""
    return widened(round.model[name]) - widened(mean[name])


def pseudo_gradient(round: Round, mean: Tensors) -> Iterator[tuple[str, Tensor]]:
    return ((name, change(round, mean, name)) for name in round.parameters)


def _widened(round: Round, mean: Tensors) -> dict[str, Spec]:
    specs = layout_of(mean)
    return {n: Spec(specs[n].shape, working_dtype(specs[n].dtype)) for n in round.parameters}


def kept(round: Round, value: Callable[[str], Tensor], mean: Tensors) -> Tensors:
    """A value for each parameter, in single precision or more. It goes to disk as it is made."""
    layout = _widened(round, mean)
    return round.keep(Lazy(layout, lambda name: value(name).to(layout[name].dtype)))


def velocity(round: Round, mean: Tensors, group: str, momentum: float) -> Tensors:
    """Update that group of the state: v = momentum * v + g, from v = 0."""
    before = round.state.get(group, {})

    def updated(name: str) -> Tensor:
        gradient = change(round, mean, name)
        return gradient.add_(before[name], alpha=momentum) if name in before else gradient

    round.state[group] = kept(round, updated, mean)
    return round.state[group]


def descend(
    round: Round, mean: Tensors, direction: Iterable[tuple[str, Tensor]], rate: float
) -> Tensors:
    """Parameters step against `direction`. Buffers are those of `mean`."""
    # Made first, or the heap would keep a hole for each temporary that lay between them.
    moved = {n: torch.empty(s.shape, dtype=s.dtype) for n, s in _widened(round, mean).items()}
    for name, tensor in direction:
        torch.sub(widened(round.model[name]), tensor, alpha=rate, out=moved[name])
    return {name: moved[name] if name in moved else mean[name] for name in mean}


def along(round: Round, mean: Tensors, rate: float) -> Tensors:
    """`descend`, for a group that holds the gradients of parameters and the values of buffers."""
    return descend(round, mean, ((name, mean[name]) for name in round.parameters), rate)


def check_server_optimizer(optimizer: Any, arguments: Mapping[str, Any]) -> None:
    factory = optimizer_class(optimizer)
    if factory in (torch.optim.LBFGS, torch.optim.SparseAdam):
        raise FedspanError(
            f"{factory.__name__} cannot step on the one dense gradient that a round gives. "
            "Use another optimizer"
        )
    try:
        factory([torch.zeros(2, 2, requires_grad=True)], **arguments)
    except (TypeError, ValueError) as error:
        raise FedspanError(f"the server's optimizer refuses its options: {error}") from None


def optimize(
    round: Round,
    mean: Tensors,
    gradient: Iterable[tuple[str, Tensor]],
    optimizer: Any,
    arguments: Mapping[str, Any],
) -> Tensors:
    """One step of a torch optimizer, whose state lives in `round.state`: a group for each key."""
    factory, pairs = optimizer_class(optimizer), iter(gradient)
    groups: dict[str, dict[str, Tensor]] = {}
    moved: dict[str, Tensor] = {}
    # Torch's own treat each parameter alone, so few gradients need exist at a time.
    most = _STEPPED_TOGETHER if factory.__module__.startswith("torch.optim.") else math.inf
    while parameters := _next_parameters(round, pairs, most):
        stepper = factory(list(parameters.values()), **arguments)
        for group, tensors in round.state.items():
            key, is_number = group.removeprefix(_NUMBER), group.startswith(_NUMBER)
            for name in parameters.keys() & tensors.keys():
                tensor = tensors[name]
                stepper.state[parameters[name]][key] = tensor.item() if is_number else tensor
        stepper.step()
        for name, parameter in parameters.items():
            moved[name], parameter.grad = parameter.detach(), None
            _note_state(groups, name, stepper.state[parameter])
    round.state.update(groups)
    return {name: moved[name] if name in moved else mean[name] for name in mean}


def _next_parameters(
    round: Round, gradient: Iterator[tuple[str, Tensor]], most_bytes: float
) -> dict[str, Tensor]:
    parameters = {}
    for name, tensor in gradient:
        parameters[name] = widened(round.model[name]).clone().requires_grad_()
        parameters[name].grad = tensor
        if (most_bytes := most_bytes - tensor.nbytes) < 0:
            break
    return parameters


def _note_state(groups: dict[str, dict[str, Tensor]], name: str, state: Mapping[str, Any]) -> None:
    for key, value in state.items():
        if isinstance(value, Tensor):
            groups.setdefault(key, {})[name] = value
        elif isinstance(value, int | float):
            dtype = torch.float64 if isinstance(value, float) else None
            groups.setdefault(_NUMBER + key, {})[name] = torch.tensor(value, dtype=dtype)
        elif value is not None:
            raise FedspanError(
                f"the server's optimizer keeps {key!r} in a {type(value).__name__}, and only "
                "tensors and numbers can be saved. Use another optimizer"
            )
