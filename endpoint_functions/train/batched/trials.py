"""Whether several clients' samples may share a model's batches, as the gate finds out once."""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from endpoint_functions.common.device import raise_if_task_is_over
from endpoint_functions.common.tensor_hooks import hooks_of
from endpoint_functions.models.copies import own_copy
from endpoint_functions.objectives.batches import main_output
from endpoint_functions.train.batched.layers import with_forwards
from endpoint_functions.train.gate import KeepsRowsApart, watching
from endpoint_functions.train.replica import Replica

_SIZES = (2, 11)
"""Of the batches that are watched. The model must do the same with both."""


class Trial(NamedTuple):
    objection: str | None
    has_one_row_a_sample: bool = False
    """Whether each linear layer takes a sample once, and not at every position or time step."""


_trials: WeakKeyDictionary[Replica, dict[bool, Trial]] = WeakKeyDictionary()


def is_dense_network(model: nn.Module) -> bool:
    """Whether all its tensors are in plain linear layers."""
    return all(
        type(module) is nn.Linear and "forward" not in vars(module)
        for module in model.modules()
        if [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    )


def trial_of(replica: Replica, sample: Tensor, *, trains: bool) -> Trial:
    """`sample` is a batch of one. To train, each client must have weights of its own too."""
    known = _trials.setdefault(replica, {})
    if trains not in known:
        try:
            known[trains] = _try(replica, sample, trains)
        except Exception as error:  # if it is the model's own, the clients' turns will name it
            raise_if_task_is_over(error, replica.device)
            known[trains] = Trial("it failed on a trial batch")
        replica.reset()
    return known[trains]


def _try(replica: Replica, sample: Tensor, trains: bool) -> Trial:
    with torch.no_grad():  # libraries set themselves up
        _fresh(replica, trains)(torch.cat([sample.cpu() if trains else sample] * 2))
    few, many = (_watch(replica, torch.cat([sample] * size), trains) for size in _SIZES)
    if few[0].objection or few[1] == many[1]:
        return few[0] if few[0].objection else many[0]
    return Trial(many[0].objection or "what it computes depends on the size of the batch")


def _fresh(replica: Replica, trains: bool) -> nn.Module:
    """A model that trains in groups is small, so a copy of it is tried on the CPU."""
    replica.reset()
    return own_copy(replica.model) if trains else replica.model.eval()


def _watch(replica: Replica, batch: Tensor, trains: bool) -> tuple[Trial, list[object]]:
    """The verdict on one batch, and the operations that it took."""
    model, rows = _fresh(replica, trains), Counter[nn.Module]()
    batch = batch.cpu() if trains else batch
    linear = [own for own in model.modules() if trains and isinstance(own, nn.Linear)]
    stand_ins = {
        own: [w.detach().clone().requires_grad_() for w in own.parameters()] for own in linear
    }
    weights = [*model.parameters(), *replica.model.parameters()] if trains else []
    rule = KeepsRowsApart(batch, forbidden=weights)

    def forward(layer: nn.Linear, input: Tensor) -> Tensor:
        rows[layer] += input.shape[:-1].numel()
        if not rule.stems_from_batch(input):
            watch.objection = watch.objection or "one of its layers is not given the batch"
        return functional.linear(input, *stand_ins[layer])

    forwards = with_forwards({layer: partial(forward, layer) for layer in linear})
    with torch.set_grad_enabled(trains), forwards, watching({"model": model}, rule) as watch:
        outputs = main_output(model(batch))
    objection = watch.objection
    if not (objection or (rule.stems_from_batch(outputs) and len(outputs) == len(batch))):
        objection = "it does not give one output for each sample"
    if trains and not objection:
        # This raises if a layer is unused, or its inputs are overwritten later.
        torch.autograd.grad(outputs.sum(), [w for own in stand_ins.values() for w in own])
        registers = not watch.called.isdisjoint({"register_hook", "register_prehook"})
        if registers or any(any(hooks_of(own)) for own in weights) or _has_own_function(outputs):
            objection = "its backward pass has hooks or functions of its own"
    return Trial(objection, set(rows.values()) == {len(batch)}), rule.program


def _has_own_function(outputs: Tensor) -> bool:
    """A module's backward hooks are such functions too."""
    nodes, seen = [outputs.grad_fn], set[Any]()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)
