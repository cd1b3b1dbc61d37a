"""What a model does with a batch, found by trying it once.

Outputs are compared for random weights and inputs, as the real ones may be zeros that hide a fault.
One side goes through `vmap`, which raises if the model draws random numbers or branches on data.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from endpoint_functions.objectives.batches import main_output
from endpoint_functions.train.batched.layers import Layers, Whole

Trial = Callable[[nn.Module, Tensor], bool]

_CLIENTS, _ROWS = 3, 5


def is_dense_network(model: nn.Module) -> bool:
    """Whether all its tensors are in plain linear layers."""
    return all(
        type(module) is nn.Linear and "forward" not in vars(module)
        for module in model.modules()
        if [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    )


def _once_for_each_model(trial: Trial) -> Trial:
    results: WeakKeyDictionary[nn.Module, dict[bool, bool]] = WeakKeyDictionary()

    @wraps(trial)
    def remembered(model: nn.Module, like: Tensor) -> bool:
        known = results.setdefault(model, {})
        if model.training not in known:
            # There is no telling which integers a model takes.
            known[model.training] = like.is_floating_point() and trial(model, like)
        return known[model.training]

    return remembered


@_once_for_each_model
@torch.no_grad()
def keeps_samples_apart(model: nn.Module, like: Tensor) -> bool:
    """Whether no sample's output depends on the rest of its batch."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4, *like.shape[1:], generator=generator).to(like)
    weights = {name: _random(own, generator) for name, own in model.named_parameters()}
    outputs = partial(_call, model, weights)
    alone = torch.func.vmap(outputs)(inputs.unsqueeze(1)).squeeze(1)
    return _agree(outputs(inputs), alone)


@_once_for_each_model
def keeps_clients_apart(model: nn.Module, like: Tensor) -> bool:
    """Whether `Layers` gives each client the outputs of its own weights.

    It does not if the model mixes or reorders a batch's samples, or uses a weight for itself.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(_CLIENTS, _ROWS, *like.shape[1:], generator=generator).to(like)
    weights = {
        name: torch.stack([_random(own, generator) for _ in range(_CLIENTS)]).requires_grad_()
        for name, own in model.named_parameters()
    }
    layers = Layers(model, {name: Whole.of_each(own.detach()) for name, own in weights.items()})
    alone = torch.func.vmap(partial(_call, model))(weights, inputs.clone())
    # This raises if a layer is unused, or its inputs are overwritten later.
    torch.autograd.grad(alone.sum(), list(weights.values()))
    with torch.no_grad(), layers.in_model(_CLIENTS), _OutOfBounds(model):
        together = main_output(model(inputs.flatten(0, 1)))
    return _agree(together, alone.flatten(0, 1))


class _OutOfBounds(TorchFunctionMode):
    """Raises at any use of the model's own weights, as by a constraint that seldom binds."""

    _HARMLESS = ("device", "dtype", "shape", "size")

    def __init__(self, model: nn.Module) -> None:
        self._weights = set(map(id, model.parameters()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name not in self._HARMLESS and self._has_weight([*args, *(kwargs or {}).values()]):
            raise ValueError("the model uses a weight outside its layer")
        return func(*args, **(kwargs or {}))

    def _has_weight(self, value: object) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self._has_weight, value))
        return id(value) in self._weights


@_once_for_each_model
@torch.no_grad()
def has_one_row_a_sample(model: nn.Module, like: Tensor) -> bool:
    """Whether each linear layer takes a sample once, and not at every position or time step."""
    rows = {module: 0 for module in model.modules() if isinstance(module, nn.Linear)}

    def count(layer: nn.Linear, _: Any, outputs: Tensor) -> None:
        rows[layer] += outputs.shape[:-1].numel()

    with ExitStack() as hooks:
        for layer in rows:
            hooks.enter_context(layer.register_forward_hook(count))
        model(like.new_zeros(_ROWS, *like.shape[1:]))
    return set(rows.values()) == {_ROWS}


def _call(model: nn.Module, weights: dict[str, Tensor], batch: Tensor) -> Any:
    return main_output(torch.func.functional_call(model, weights, (batch,)))


def _random(like: Tensor, generator: torch.Generator) -> Tensor:
    values: Tensor = torch.randn(like.shape, generator=generator) / like.shape[-1] ** 0.5
    return values.to(like)


def _agree(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-3, atol=1e-4)
