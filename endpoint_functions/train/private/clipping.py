"""The sum of each unit's own gradient, clipped.

The model only ever sees one unit as its batch, so no layer or loss can let one unit change
another's gradient. `torch.func.vmap` takes many such batches at once, and where it cannot follow
the model they go one by one, to the same result. `layerwise` is a shortcut for the plainest models.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from endpoint_functions.common.device import raise_if_task_is_over
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives import Objective, name_of
from endpoint_functions.objectives.denominators import ClassWeightsKept
from endpoint_functions.train.private import layerwise
from endpoint_functions.train.private.failures import Notice, skipping_failure
from endpoint_functions.train.private.units import Lone, Stack

MOST_VALUES = 1 << 25
"""Of the units' gradients that are held at once."""
_LEAST_NORM = 1e-12
"""The squares of a shorter vector's values may underflow, and its norm come out too small."""

Gradients = dict[str, Tensor]
"""By parameter, with a first dimension for the units."""
Factored = dict[str, tuple[Tensor, Tensor]]
"""By weight, the two vectors for each unit whose outer product is its gradient."""


class Clipper:
    """Clips and sums gradients for one fit. It owns `total`, which holds all of them, flat.

    A linear layer that sees one row has, as its weight's gradient, the outer product of its bias's
    gradient and its input. That is never built (Goodfellow, 2015), which makes dense models cheap.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        clip: float,
        precision: AbstractContextManager[Any],
    ) -> None:
        self._model, self._objective, self._clip = model, objective, clip
        self._precision = precision
        named = model.named_parameters("model")
        self.parameters = {name: own for name, own in named if own.requires_grad}
        first = next(iter(self.parameters.values()))
        sizes = [own.numel() for own in self.parameters.values()]
        dtype = torch.promote_types(first.dtype, torch.float32)
        self.total = torch.zeros(sum(sizes), dtype=dtype, device=first.device)
        self.sums = {
            name: part.view(own.shape)
            for (name, own), part in zip(
                self.parameters.items(), self.total.split(sizes), strict=True
            )
        }
        """Views of `total`, by parameter."""
        self._chain = layerwise.plain_layers(model, objective)
        self._kernel_values = sum(own.numel() for own in model.parameters() if own.ndim > 2)
        # vmap then loops over that operation, which a user can do nothing about.
        warnings.filterwarnings("ignore", "There is a performance drop because we have not yet")
        self._can_map, self._most_units = True, MOST_VALUES
        self._factoring: dict[object, dict[str, nn.Linear]] = {}
        self.on_failure: Notice | None = None
        """If it is set, a unit that fails adds nothing, and this is told why."""

    def sum_over(self, units: Iterable[Stack | Lone]) -> None:
        self.total.zero_()
        for part in units:
            if isinstance(part, Lone):
                self._add_one(part.batch)
            else:
                self._add_stack(part)

    def _add_stack(self, stack: Stack) -> None:
        """Running out of memory changes how the same units are cut up, and never the step."""
        found = None
        if self._can_map and 1 < stack.count <= self._most_units:
            try:
                found = self._of_chain(stack) or self._of_many(stack)
            except torch.OutOfMemoryError:
                self._most_units = stack.count // 2
            except Exception as error:  # if it is no matter of mapping, the loop meets it too
                if isinstance(error, FedspanError) and not self.on_failure:
                    raise
                raise_if_task_is_over(error, self.total.device)
                self._can_map = False
        if found:
            self._add(*found)
        elif self._can_map and stack.count > 1:
            for half in stack.halves():
                self._add_stack(half)
        else:
            for place in range(stack.count):
                self._add_one(stack.unit(place))

    def _add_one(self, batch: Any) -> None:
        with skipping_failure(self.on_failure, self.total.device):
            self._add(self._of_one(batch), {})

    @torch.no_grad()
    def _add(self, gradients: Gradients, factored: Factored) -> None:
        dtype = self.total.dtype
        flat = {name: own.reshape(len(own), -1).to(dtype) for name, own in gradients.items()}
        pairs = {
            name: (left.to(dtype), right.to(dtype)) for name, (left, right) in factored.items()
        }
        norms = [_norms(own) for own in flat.values()]
        for left, right in pairs.values():
            norms.append(_norms(left).clamp(min=_LEAST_NORM) * _norms(right).clamp(min=_LEAST_NORM))
        if not norms:
            return
        whole = _norms(torch.stack(norms, 1))
        # An error here would tell that some sample overflows, so such a unit only adds nothing.
        if not bool((finite := whole.isfinite()).all()):
            flat = {name: own[finite] for name, own in flat.items()}
            pairs = {name: (left[finite], right[finite]) for name, (left, right) in pairs.items()}
            whole = whole[finite]
        scales = self._clip / whole.clamp(min=self._clip)
        for name, own in flat.items():
            self.sums[name].view(-1).addmv_(own.t(), scales)
        for name, (left, right) in pairs.items():
            self.sums[name].addmm_(left.t() * scales, right)

    def _loss(self, batch: Any) -> Tensor:
        with self._precision, nullcontext() if name_of(self._objective) else ClassWeightsKept():
            return self._objective.loss(self._model, batch)

    def _of_one(self, batch: Any) -> Gradients:
        try:
            with _leaving_alone(self._model):
                found = _gradients(self._loss(batch), list(self.parameters.values()))
        except torch.OutOfMemoryError as error:
            raise FedspanError(
                f"{self.total.device} is out of memory with a single unit's gradient. Train fewer "
                "weights, as with lora=, or give each GPU only one worker"
            ) from error
        named = zip(self.parameters, found, strict=True)
        return {name: own.to_dense()[None] for name, own in named if own is not None}

    def _of_chain(self, stack: Stack) -> tuple[Gradients, Factored] | None:
        if self._chain is None or stack.count * self._kernel_values > MOST_VALUES:
            return None
        with self._precision:
            found = layerwise.gradients(self._chain, self._objective, stack)
        if found is None:
            return None
        named = {name: found[own] for name, own in self.parameters.items()}
        return (
            {name: own for name, own in named.items() if isinstance(own, Tensor)},
            {name: own for name, own in named.items() if isinstance(own, tuple)},
        )

    def _of_many(self, stack: Stack) -> tuple[Gradients, Factored] | None:
        """None if so many gradients would take too much memory."""
        layers = self._layers_to_factor(stack)
        built = {
            name: own.detach()
            for name, own in self.parameters.items()
            if name.removesuffix(".weight") not in layers
        }
        if stack.count * sum(own.numel() for own in built.values()) > MOST_VALUES:
            return None

        def loss_and_inputs(weights: Gradients, batch: Any) -> tuple[Tensor, Gradients]:
            with _standing_in(self._model, {self.parameters[n]: weights[n] for n in weights}):
                return self._loss(batch), dict(inputs)

        def note_input(name: str, layer: nn.Linear, given: Tensor, output: Tensor) -> None:
            inputs[name] = given.flatten()

        inputs: Gradients = {}
        of_unit = torch.func.grad(loss_and_inputs, has_aux=True)
        of_stack = torch.func.vmap(of_unit, in_dims=(None, 0), randomness="different")
        with torch.no_grad(), _leaving_alone(self._model), _watching(layers, note_input):
            gradients, given = of_stack(built, stack.tensors)
        return gradients, {
            f"{name}.weight": (gradients[f"{name}.bias"], given[name]) for name in layers
        }

    def _layers_to_factor(self, stack: Stack) -> dict[str, nn.Linear]:
        form = tuple(leaf.shape[1:] for leaf in pytree.tree_leaves(stack.tensors))
        if form not in self._factoring:
            self._factoring[form] = self._try_factoring(stack.unit(0))
        return self._factoring[form]

    def _try_factoring(self, batch: Any) -> dict[str, nn.Linear]:
        """The linear layers that get one row, once, and whose parameters nothing else uses."""
        owners = Counter(id(own) for _, own in self._model.named_parameters(remove_duplicate=False))
        layers = {
            name: layer
            for name, layer in self._model.named_modules(prefix="model")
            if type(layer) is nn.Linear
            and not layer._forward_hooks
            and {f"{name}.weight", f"{name}.bias"} <= self.parameters.keys()
            and owners[id(layer.weight)] == owners[id(layer.bias)] == 1
        }
        rows = Counter[str]()

        def cut_off(name: str, layer: nn.Linear, given: Tensor, output: Tensor) -> Tensor:
            rows[name] += given.numel() // layer.in_features
            return functional.linear(given, layer.weight.detach(), layer.bias.detach())

        with _leaving_alone(self._model), _watching(layers, cut_off):
            loss = self._loss(batch)
        found = _gradients(loss, [own for layer in layers.values() for own in layer.parameters()])
        return {
            name: layer
            for (name, layer), weight, bias in zip(
                layers.items(), found[::2], found[1::2], strict=True
            )
            if rows[name] == 1 and weight is None and bias is None
        }


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms


def _gradients(loss: Tensor, parameters: list[nn.Parameter]) -> tuple[Tensor | None, ...]:
    if not (loss.requires_grad and parameters):
        return (None,) * len(parameters)
    return torch.autograd.grad(loss, parameters, allow_unused=True)


@contextmanager
def _standing_in(model: nn.Module, stand_ins: dict[nn.Parameter, Any]) -> Iterator[None]:
    """As `torch.func.functional_call`, which does not restore a layer that is listed twice."""
    places = [
        (part._parameters, name, own)
        for part in model.modules()
        for name, own in part._parameters.items()
        if own is not None and own in stand_ins
    ]
    try:
        for held, name, own in places:
            held[name] = stand_ins[own]
        yield
    finally:
        for held, name, own in places:
            held[name] = own


@contextmanager
def _watching(
    layers: dict[str, nn.Linear], watch: Callable[[str, nn.Linear, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `watch` with each layer's name, itself, its input and its output."""
    with ExitStack() as hooks:
        for name, layer in layers.items():

            def hook(layer: Any, given: Any, output: Any, name: str = name) -> Tensor | None:
                return watch(name, layer, given[0], output)

            hooks.enter_context(layer.register_forward_hook(hook))
        yield


@contextmanager
def _leaving_alone(model: nn.Module) -> Iterator[None]:
    """A forward pass that writes to the model would carry a unit's data past the noise."""

    def versions() -> dict[str, tuple[int, int]]:
        return {
            f"{path}.{name}": (id(own), own._version)
            for path, part in parts
            for name, own in (*part._parameters.items(), *part._buffers.items())
            if own is not None and name not in part._non_persistent_buffers_set
        }

    parts = list(model.named_modules())
    before = versions()
    yield
    for name, version in versions().items():
        if before.get(name) != version:
            raise FedspanError(
                f"the model's forward pass changes {name.removeprefix('.')}, which would leave "
                "without noise. Put that layer in eval(), or use one that keeps no statistics"
            )
