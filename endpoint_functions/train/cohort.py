"""Training a worker's share of a round's clients, each by the quickest path that suits it."""

import math
import time
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from endpoint_functions.train.batched.choice import choose_groups
from endpoint_functions.train.batched.steps import Trained, train_group
from endpoint_functions.train.client import Client
from endpoint_functions.train.turn import take_turn
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.mean import Mean, Update
from endpoint_functions.wire.messages import Assignment

Work = Callable[[Client], Update]


class Turn(NamedTuple):
    """A client's finished turn. Its model and its update hold only until it has been accepted."""

    place: int
    """Among the cohort's assignments."""
    assignment: Assignment
    client: Client
    update: Update
    seconds: float


class Batching(NamedTuple):
    """Says that the work is plain training, and that only a group's mean need be seen."""

    mu: float
    """FedProx's proximal term, or 0."""
    accept: Callable[[Update, list[Trained], float], Update]
    """Gets a group's mean, what each of its clients did, and the seconds for each."""


def train_cohort(
    worker: WorkerView,
    assignments: Sequence[Assignment],
    work: Work,
    accept: Callable[[Turn], Update | None],
    *,
    summed: Container[str] = (),
    batching: Batching | None = None,
) -> Update:
    """The mean of what `accept` makes of each client's turn, in the order of `assignments`.

    An error in `work` or in `accept` is that client's failure, and the others go on.
    """
    mean = Mean(summed)
    with worker.timing_load():
        _ = worker.replica  # a model that cannot be built fails the task, and not each client
    done = _in_groups(worker, assignments, batching, mean) if batching else set()
    turns = [(place, own) for place, own in enumerate(assignments) if own.client not in done]
    end = time.monotonic() + (worker.training.seconds or math.inf)
    for taken, (place, assignment) in enumerate(turns):
        mean.detach()
        started = time.monotonic()
        stop_at = started + (end - started) / (len(turns) - taken)
        with worker.failing_alone(assignment.client):
            client, update = take_turn(worker, assignment, work, stop_at=stop_at)
            turn = Turn(place, assignment, client, update, time.monotonic() - started)
            if accepted := accept(turn):
                mean.add(accepted)
    return mean.result()


def _in_groups(
    worker: WorkerView, assignments: Sequence[Assignment], batching: Batching, mean: Mean
) -> set[int]:
    """Train the clients that can be batched, and return their numbers."""
    done: set[int] = set()
    with worker.timing_load():
        groups = choose_groups(worker, assignments, mu=batching.mu)
    for group in groups:
        started = time.monotonic()
        if result := train_group(worker, group, batching.mu):
            update, trained = result
            mean.add(batching.accept(update, trained, (time.monotonic() - started) / len(group)))
            done.update(update.clients)
    return done
