"""Training a group. Its shorter batches are padded, and the padding has no weight in the loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from endpoint_functions.common.device import raise_if_task_is_over
from endpoint_functions.data.samples import Resident
from endpoint_functions.data.splits.pool import take_from_each
from endpoint_functions.objectives import Objective
from endpoint_functions.objectives.batches import main_output
from endpoint_functions.train.batched.choice import Group
from endpoint_functions.train.batched.layers import (
    Factored,
    Layers,
    Stack,
    Whole,
    gains_from_factors,
)
from endpoint_functions.train.batched.trials import trial_of
from endpoint_functions.train.batches import Batches
from endpoint_functions.train.client import client_seed
from endpoint_functions.train.settings import Training
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.mean import Update, is_finite

MOST_KEPT = 1 << 20
"""Outputs that wait to be measured."""
_AS_GIVEN = nn.Identity()


class Trained(NamedTuple):
    """One client's part in a group."""

    client: int
    samples: int
    loss: float
    steps: int


def train_group(worker: WorkerView, group: Group, mu: float) -> tuple[Update, list[Trained]] | None:
    """The clients' mean update, and what each did.

    None if anything went wrong: their own turns will say what.
    """
    # The clients that still have a step to take are then always the first ones.
    group = sorted(group, key=lambda client: -len(client[1]))
    # A client's first fit has the seed after its own.
    batches = [
        Batches(worker, samples, worker.training, client_seed(worker, assignment) + 1)
        for assignment, samples in group
    ]
    try:
        layers, losses = _fit(worker, group, batches, mu)
    except Exception as error:
        raise_if_task_is_over(error, worker.device)
        return None
    sizes = [own.size for own in batches]
    mean = layers.mean(torch.tensor(sizes, dtype=torch.float64) / sum(sizes))
    # One client's value that is not finite makes the mean so too.
    if not all(map(is_finite, (losses, *mean.values()))):
        return None
    trained = [
        Trained(assignment.client, own.size, loss, len(own))
        for (assignment, _), own, loss in zip(group, batches, losses.tolist(), strict=True)
    ]
    return Update(tuple(own.client for own in trained), sum(sizes), {"model": mean}), trained


def _fit(
    worker: WorkerView, group: Group, batches: list[Batches], mu: float
) -> tuple[Layers, Tensor]:
    """The trained weights, and each client's mean loss."""
    training, model = worker.training, worker.replica.model
    worker.replica.reset()
    samples = [own for _, own in group]
    plans = [list(own.indices()) for own in batches]
    layers = _layers(worker, samples, plans)
    lr, losses = training.rate(worker.task.round), Losses(worker.objective, len(group))
    for step in range(len(plans[0])):
        indices = [plan[step] for plan in plans if step < len(plan)]
        active, sizes = len(indices), torch.tensor(list(map(len, indices)))
        inputs, targets = take_from_each(samples[:active], pad_sequence(indices, batch_first=True))
        with layers.in_model(active):
            outputs = main_output(model(inputs.clone() if not step else inputs))
        if not step:
            _compare(worker, inputs, outputs, sizes)
        losses.backward(outputs, targets, sizes)
        for stack in layers.stacks():
            _descend(stack, active, training, lr, mu if step else 0)
    return layers, losses.sums() / torch.tensor([own.seen for own in batches])


@torch.no_grad()
def _compare(worker: WorkerView, inputs: Tensor, outputs: Tensor, sizes: Tensor) -> None:
    """At the first step, the last client's outputs must be those of the model on its own batch."""
    worker.replica.load(worker.received()["model"])
    first = len(inputs) - len(inputs) // len(sizes)
    rows = slice(first, first + int(sizes[-1]))
    alone = main_output(worker.replica.model(inputs[rows]))
    if (outputs[rows] - alone).norm() > 1e-2 * alone.norm() + 1e-6:
        worker.notice(
            "the model gives a client other outputs in a batch with other clients' samples, so "
            "they train one at a time. Training(replay=False) spares this trial"
        )
        raise ValueError("a batched step differed from an ordinary one")


def _layers(worker: WorkerView, samples: list[Resident], plans: list[list[Tensor]]) -> Layers:
    """The weights that the round starts from, each in the form that is quicker."""
    model, steps, batch_size = worker.replica.model, list(map(len, plans)), len(plans[0][0])
    may_factor = trial_of(worker.replica, samples[0].inputs[:1], trains=True).has_one_row_a_sample
    weights: dict[str, Whole | Factored] = {}
    for name, start in worker.received()["model"].items():
        factored = may_factor and gains_from_factors(start, steps, batch_size)
        weights[name] = (Factored if factored else Whole)(start, len(plans))
    return Layers(model, weights)


@torch.no_grad()
def _descend(stack: Stack, active: int, training: Training, lr: float, mu: float) -> None:
    """A step of SGD, with FedProx's pull `mu * (values - start)`."""
    values, direction = stack.values[:active], stack.take_gradient()
    if direction is None:  # a factor of an earlier step, which only the terms below move
        if not (mu or training.weight_decay or training.momentum):
            return
        direction = torch.zeros_like(values)
    if mu:
        direction.add_(values, alpha=mu).sub_(stack.start, alpha=mu)
    if training.weight_decay:
        direction.add_(values, alpha=training.weight_decay)
    if training.momentum:
        direction = stack.velocity[:active].mul_(training.momentum).add_(direction)
    values.add_(direction, alpha=-lr)


class Losses:
    """Each client's own loss, which must be the mean of its samples', in a batch of equal parts.

    Measuring takes a call for each client, so the outputs of several steps wait for one.
    """

    def __init__(self, objective: Objective, clients: int) -> None:
        self._objective, self._sums = objective, torch.zeros(clients, dtype=torch.float64)
        self._kept: list[tuple[Tensor, Tensor, Tensor]] = []

    def backward(self, outputs: Tensor, targets: Tensor, sizes: Tensor) -> None:
        """Give each client the gradient of its own loss. `sizes` are of the clients' batches."""
        if not bool((targets.isfinite() if targets.is_floating_point() else targets >= 0).all()):
            raise ValueError("some targets do not count")
        width = len(outputs) // len(sizes)
        is_real = torch.arange(width) < sizes[:, None]
        with_padding = self._objective.loss(_AS_GIVEN, (outputs, targets)) * len(sizes)
        (gradient,) = torch.autograd.grad(with_padding, outputs)
        weights = is_real * (width / sizes[:, None].double())
        by_row = gradient.reshape(len(outputs), -1) * weights.view(-1, 1).to(gradient)
        # Given the gradient as an argument, `backward` would spend half a second importing SymPy.
        torch.autograd.backward((outputs * by_row.view_as(outputs)).sum())

        rows = is_real.flatten().nonzero().flatten()
        self._kept.append((rows // width, outputs.detach().cpu()[rows], targets.cpu()[rows]))
        if sum(own.numel() for _, own, _ in self._kept) > MOST_KEPT:
            self._measure()

    def sums(self) -> Tensor:
        """For each client, over all the samples of its steps."""
        if self._kept:
            self._measure()
        return self._sums

    def _measure(self) -> None:
        owners, outputs, targets = (torch.cat(side) for side in zip(*self._kept, strict=True))
        self._kept = []
        order, counts = owners.argsort(stable=True), owners.bincount()
        sides = (side[order].split(counts.tolist()) for side in (outputs, targets))
        means = [self._objective.loss(_AS_GIVEN, batch) for batch in zip(*sides, strict=True)]
        self._sums[: len(counts)] += torch.stack(means).double() * counts
