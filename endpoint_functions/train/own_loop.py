"""Running a user's own loop, with the hooks that bring an algorithm and a scheduler to it."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from endpoint_functions.common.checks import plain_value
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.train.batches import Batches
from endpoint_functions.train.optimization import Optimization

MOST_METRICS, LONGEST_NAME = 100, 100


def with_client(loop: Callable[..., Any], client: object) -> Callable[..., Any]:
    """The loop as a function of three arguments.

    A fourth parameter that has a default is the loop's own option, unless it is named `client`.
    """
    try:
        further = list(inspect.signature(loop).parameters.values())[3:]
    except ValueError:  # compiled code has no signature
        return loop
    for place, parameter in enumerate(further):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            break
        if place == 0 and parameter.default is parameter.empty:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                return lambda *three: loop(*three, client)
            return lambda *three: loop(*three, **{parameter.name: client})
        if parameter.name == "client" and parameter.default in (None, parameter.empty):
            return lambda *three: loop(*three, client=client)
    return loop


def run_loop(
    loop: Callable[..., Any],
    model: Any,
    batches: Batches,
    optimization: Optimization,
    adjust: Callable[[], None],
) -> tuple[int, dict[str, float]]:
    """Call `adjust` before each of its steps. Return their count, and the numbers that it gave."""
    optimizer, steps = optimization.optimizer, 0

    def count(*_: Any) -> None:
        nonlocal steps
        steps += 1

    optimizer.zero_grad()
    optimizer.register_step_pre_hook(count)
    before_each_step(optimizer, adjust)
    optimizer.register_step_post_hook(lambda *_: optimization.after_step())
    returned = loop(model, batches, optimizer)
    notice, training = optimization.worker.notice, batches.training
    if training.steps and 0 < steps < training.steps and not batches.out_of_time:
        notice(
            f"with your own loop, steps={training.steps} counts the batches that it is given. It "
            "took fewer optimizer steps, and those are what the history counts"
        )
    shapes_optimizer = training.scheduler or training.keep_optimizer or training.parameter_groups
    if shapes_optimizer and not steps and len(batches) > 1:
        notice(
            "your loop never called step() on the optimizer that it was given, so scheduler, "
            "keep_optimizer and parameter_groups had no effect"
        )
    if isinstance(returned, Mapping):
        return steps, reportable(returned, notice)
    loss = _number(returned)
    if loss is None and returned is not None:
        notice("your loop's result is not in the history. Return a number, or a dict of numbers")
    return steps, {} if loss is None else {"loss": loss}


def before_each_step(optimizer: Any, adjust: Callable[[], None]) -> None:
    """Have `adjust` called once the gradients are there, also where a closure computes them."""

    def before_step(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return adjust()

        def adjusted() -> Any:
            loss = closure()
            adjust()
            return loss

        return args[:1], {**kwargs, "closure": adjusted}

    optimizer.register_step_pre_hook(before_step)


def reportable(values: Mapping[Any, Any], notice: Callable[[str], None]) -> dict[str, float]:
    """The numbers that a history can hold. A loss that is not finite stays, to fail the client."""
    if len(values) > MOST_METRICS:
        raise FedspanError(f"training reports {len(values):,} numbers. The most is {MOST_METRICS}")
    numbers = {}
    for name, value in values.items():
        number = _number(value)
        is_named = isinstance(name, str) and 0 < len(name) <= LONGEST_NAME
        if is_named and number is not None and (math.isfinite(number) or name == "loss"):
            numbers[name] = number
        else:
            notice(
                "some of what training reports is not in the history, which takes only finite "
                f"numbers, under names of at most {LONGEST_NAME} characters"
            )
    return numbers


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    value = plain_value(value)
    return float(value) if isinstance(value, int | float) else None
