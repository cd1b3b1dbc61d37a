"""Which clients step together.

Groups follow from shapes and settings, never from timings, so a seed still gives the same bits.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from endpoint_functions.common.capabilities import capabilities
from endpoint_functions.common.device import raise_if_task_is_over
from endpoint_functions.data.samples import Resident, Samples
from endpoint_functions.objectives.base import is_pure
from endpoint_functions.train.batched.trials import is_dense_network, trial_of
from endpoint_functions.train.optimization import is_plain_sgd
from endpoint_functions.train.settings import Training
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.messages import Assignment

MOST_VALUES = 2_600_000
"""Weights in one group. With their gradients they should stay in the processor's cache."""
FEWEST_ALIKE, FEWEST_MIXED = 4, 16
"""Clients of one size and source gain from a small group. Any others need a larger one."""
MOST_PADDED = 128
"""Samples in a batch that others may be padded to. A larger one gains little from a group."""
MOST_STEPS = 100
"""A group does not watch the clock, so it must be brief."""
BATCH_VALUES = 1 << 22
"""In one batch that is measured, at its inputs or at a dense network's widest layer."""

Group = list[tuple[Assignment, Resident]]


def choose_groups(
    worker: WorkerView, assignments: Sequence[Assignment], *, mu: float
) -> list[Group]:
    """The clients that take this fast path, which must do just what their own turns would.

    `mu` is the learner's proximal term, 0 for FedAvg.
    """
    worker.replica.reset()
    if len(assignments) < FEWEST_ALIKE or not _is_ordinary(worker):
        return []
    weights = sum(parameter.numel() for parameter in worker.replica.parameters.values())
    largest = MOST_VALUES // weights
    if largest < FEWEST_ALIKE:
        return []
    clients = _small_clients(worker, assignments)
    if len(clients) < FEWEST_ALIKE:
        return []
    if trial_of(worker.replica, clients[0][1].inputs[:1], trains=True).objection:
        return []
    alike: dict[tuple[int, int], Group] = {}
    for assignment, samples in clients:
        alike.setdefault(likeness(samples), []).append((assignment, samples))
    sets = [] if mu else [own for own in alike.values() if len(own) >= FEWEST_ALIKE]
    batch_size = worker.training.batch_size
    mixed = [own for own in clients if min(len(own[1]), batch_size) <= MOST_PADDED]
    if len(mixed) - sum(map(len, sets)) >= FEWEST_MIXED:
        sets = [mixed]
    groups: list[Group] = []
    for own in sets:
        count = math.ceil(len(own) / largest)
        groups += [own[start::count] for start in range(count)]
    return groups


def pooled_training(worker: WorkerView, samples: Samples) -> Training | None:
    """The settings to measure several clients' samples with, if they may share their batches."""
    training, model = worker.training, worker.replica.model
    if training.replay is False or not is_pure(worker.objective):
        return None
    if not len(samples):
        return training
    sample, _ = samples.take(torch.arange(1))
    if trial_of(worker.replica, sample, trains=False).objection:
        return None
    if training.eval_batch_size:
        return training
    if is_dense_network(model):
        widest = max(512, sample.numel(), *(max(weight.shape) for weight in model.parameters()))
    elif capabilities(worker.device).graphs:  # there a batch's cost is mostly Python's
        widest = max(2048, sample.numel())
    else:
        return training
    return replace(training, eval_batch_size=max(256, BATCH_VALUES // widest))


def likeness(samples: Resident) -> tuple[int, int]:
    """Equal for clients of one source and size."""
    return id(samples.inputs), len(samples)


def _is_ordinary(worker: WorkerView) -> bool:
    training, replica = worker.training, worker.replica
    return (
        training.replay is not False
        and not training.checkpointing
        and capabilities(worker.device).batched_operations
        and is_pure(worker.objective)
        and is_plain_sgd(training)
        and (training.precision, training.processes, training.nodes) == ("fp32", 1, 1)
        and not (training.seconds or training.max_grad_norm)
        and not (training.compile or training.evaluate_local)
        and training.accumulate == 1
        and not replica.taken_out_of_eval
        and is_dense_network(replica.model)
        # In half precision, another order of sums would differ by more than rounding.
        and all(weight.dtype.itemsize >= 4 for weight in replica.parameters.values())
        and len(replica.tensors) == len(replica.parameters)
    )


def _small_clients(worker: WorkerView, assignments: Sequence[Assignment]) -> Group:
    training, clients = worker.training, []
    for assignment in assignments:
        try:
            samples, _ = worker.samples(assignment.client)
        except Exception as error:  # its own turn will report it
            raise_if_task_is_over(error, worker.device)
            continue
        steps = training.steps or training.epochs * len(samples) / training.batch_size
        is_plain = type(samples) is Resident and not (
            samples.own_order or assignment.groups or assignment.state
        )
        if isinstance(samples, Resident) and is_plain and len(samples) and steps <= MOST_STEPS:
            clients.append((assignment, samples))
    return clients
