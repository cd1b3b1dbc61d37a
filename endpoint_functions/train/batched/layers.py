"""The weights of a model's linear layers, as each client of a group has them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

STACK_COST = 24
"""Stepping one weight in a stack takes about as long as this many multiplications in a product."""
FEWEST_ROWS = 32
"""A product of fewer rows is no quicker."""


class Stack:
    """One tensor for each client. Those that still have a step to take are always the first."""

    def __init__(self, start: Tensor, clients: int) -> None:
        self.start = start.contiguous()
        self.values = self.start.expand(clients, *start.shape).clone()
        self._in_loss: Tensor | None = None

    @cached_property
    def velocity(self) -> Tensor:
        return torch.zeros_like(self.values)

    def track(self, active: int) -> Tensor:
        """The active clients' values, which gather a gradient until it is taken."""
        if self._in_loss is None:
            self._in_loss = self.values[:active].requires_grad_()
        return self._in_loss

    def take_gradient(self) -> Tensor | None:
        in_loss, self._in_loss = self._in_loss, None
        return None if in_loss is None else in_loss.grad

    def mean(self, shares: Tensor) -> Tensor:
        mean: Tensor = torch.tensordot(shares.to(self.values), self.values, dims=1)
        return mean


class Whole:
    """A weight matrix or a bias, of which each client has a copy."""

    def __init__(self, start: Tensor, clients: int) -> None:
        # `t` lays a matrix out as the gradient of a product is, and leaves a bias alone.
        self.stack = Stack(start.t(), clients)
        self.stacks = [self.stack]

    def times(self, inputs: Tensor) -> Tensor:
        return torch.bmm(inputs, self.stack.track(len(inputs)))

    def mean(self, shares: Tensor) -> Tensor:
        return self.stack.mean(shares).t().contiguous()


class Factored:
    """A weight matrix as `scale * start + sum(coefficients.T @ inputs)`, with a term for each step.

    A step's gradient is such a product, of the gradient at the layer's outputs and its inputs, and
    SGD only adds and scales. So stepping the scale and the coefficients steps the matrix, which a
    client of few samples then never has to write out.
    """

    def __init__(self, start: Tensor, clients: int) -> None:
        self._start, self._scale = start, Stack(start.new_ones(1, 1), clients)
        self._terms: list[tuple[Stack, Tensor]] = []

    @property
    def stacks(self) -> list[Stack]:
        return [self._scale, *(coefficients for coefficients, _ in self._terms)]

    def times(self, inputs: Tensor) -> Tensor:
        """Each call begins a term, so this suits only a layer that is called once a step."""
        active = len(inputs)
        outputs = functional.linear(inputs, self._start) * self._scale.values[:active]
        for coefficients, earlier in self._terms:
            overlaps = torch.bmm(inputs, earlier[:active].mT)
            outputs = outputs.baddbmm(overlaps, coefficients.values[:active])
        # Adding the new term's zeros gives them the gradient at the outputs.
        coefficients = Stack(outputs.new_zeros(outputs.shape[1:]), active)
        self._terms.append((coefficients, inputs.detach()))
        return outputs + coefficients.track(active)

    def mean(self, shares: Tensor) -> Tensor:
        mean = self._start * self._scale.mean(shares)
        shares = shares.to(mean)
        for coefficients, inputs in self._terms:
            weighted = coefficients.values * shares[: len(inputs), None, None]
            mean = mean.addmm(weighted.flatten(0, 1).t(), inputs.flatten(0, 1))
        return mean


def gains_from_factors(weight: Tensor, steps: Sequence[int], batch_size: int) -> bool:
    """Factors cost a product for each pair of a client's steps, and a stack costs every step."""
    pairs = sum(own * (own - 1) // 2 for own in steps)
    of_products = pairs * max(batch_size, FEWEST_ROWS) ** 2 * sum(weight.shape)
    return weight.ndim == 2 and of_products < STACK_COST * sum(steps) * weight.numel()


@contextmanager
def with_forwards(forwards: Mapping[nn.Linear, Callable[..., Tensor]]) -> Iterator[None]:
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


class Layers:
    """A dense network whose linear layers use a group's weights, named as in its state dict."""

    def __init__(self, model: nn.Module, weights: Mapping[str, Whole | Factored]) -> None:
        self._weights = weights
        self._linear = {
            f"{name}." if name else "": module
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear)
        }

    def stacks(self) -> list[Stack]:
        return [stack for weight in self._weights.values() for stack in weight.stacks]

    def mean(self, shares: Tensor) -> dict[str, Tensor]:
        return {name: weight.mean(shares) for name, weight in self._weights.items()}

    def in_model(self, active: int) -> AbstractContextManager[None]:
        """Meanwhile the model takes a batch of that many equal parts, one for each client."""
        linear = self._linear.items()
        return with_forwards(
            {own: partial(self._forward, prefix, active) for prefix, own in linear}
        )

    def _forward(self, prefix: str, active: int, input: Tensor) -> Tensor:
        outputs = self._weights[f"{prefix}weight"].times(input.reshape(active, -1, input.shape[-1]))
        if isinstance(bias := self._weights.get(f"{prefix}bias"), Whole):
            outputs = outputs + bias.stack.track(active)[:, None]
        return outputs.view(*input.shape[:-1], -1)
