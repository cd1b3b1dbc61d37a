"""Training a worker's share of a round's clients, each by the quickest path that suits it."""

import math
import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch

from endpoint_functions.common.capabilities import capabilities
from endpoint_functions.common.device import release_memory
from endpoint_functions.common.directory import restoring_directory
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.torch_settings import restoring_thread
from endpoint_functions.objectives.base import feeds_itself
from endpoint_functions.train.batched.choice import choose_groups
from endpoint_functions.train.batched.steps import Trained, train_group
from endpoint_functions.train.client import Client, end_turn
from endpoint_functions.train.lanes import Lane, Lanes
from endpoint_functions.train.private.client import PrivateClient, client_for
from endpoint_functions.train.replay import ReplayError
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
    if turns:
        _Turns(worker, work, accept, mean).take(turns)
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


class _Turns:
    """Clients' own turns. One is accepted only when its lane is needed again, or at the end."""

    def __init__(
        self, worker: WorkerView, work: Work, accept: Callable[[Turn], Update | None], mean: Mean
    ) -> None:
        self._worker, self._work, self._accept, self._mean = worker, work, accept, mean
        self._lanes = Lanes(worker)
        self._free = deque(self._lanes.all())
        self._open: deque[tuple[Lane, Turn]] = deque()

    def take(self, turns: Sequence[tuple[int, Assignment]]) -> None:
        end = time.monotonic() + (self._worker.training.seconds or math.inf)
        for taken, (place, assignment) in enumerate(turns):
            if self._lanes.should_change(len(turns)):
                self._change_lanes(len(turns))
            if not self._free:
                self._accept_oldest()
            now = time.monotonic()
            stop_at = now + (end - now) / (len(turns) - taken)
            while not self._begin(place, assignment, stop_at):
                self._change_lanes(len(turns))
        while self._open:
            self._accept_oldest()
        if objection := self._lanes.objection:
            self._worker.notice(
                f"its steps are not replayed on the GPU, which is slower, because {objection}. "
                "Mend that, or say Training(replay=False)"
            )

    def _change_lanes(self, turns: int) -> None:
        while self._open:
            self._accept_oldest()
        self._mean.detach()
        self._lanes.change(turns)
        self._free = deque(self._lanes.all())

    def _begin(self, place: int, assignment: Assignment, stop_at: float) -> bool:
        """False if the turn must start over without replay."""
        self._mean.detach()
        lane, started = self._free[0], time.monotonic()
        with self._worker.failing_alone(assignment.client):
            try:
                client, update = _take_turn(lane, assignment, self._work, stop_at)
            except ReplayError:
                return False
            turn = Turn(place, assignment, client, update, time.monotonic() - started)
            self._open.append((self._free.popleft(), turn))
        return True

    def _accept_oldest(self) -> None:
        lane, turn = self._open.popleft()
        lane.join()
        with self._worker.failing_alone(turn.assignment.client):
            end_turn(turn.client)
            if accepted := self._accept(turn):
                self._mean.add(accepted)
        self._free.append(lane)


def _take_turn(
    lane: Lane, assignment: Assignment, work: Work, stop_at: float
) -> tuple[Client, Update]:
    """Call `work` with a new `Client`.

    It is called again with twice the micro-batches when memory runs out, and without channels last
    when the model reshapes its activations in a way that this layout does not allow.
    """
    worker, replica, replayer = lane.view, lane.replica, lane.replayer
    training = worker.training
    pays = training.precision in capabilities(worker.device).channels_last and not training.loop
    pays &= worker.accountant is None  # starting over would spend privacy again
    micro_batches = 1
    while True:
        replica.arrange(channels_last=pays and replica.suits_channels_last)
        with worker.timing_load():
            client = client_for(worker, assignment, micro_batches=micro_batches, stop_at=stop_at)
        try:
            try:
                with restoring_thread(), restoring_directory(), lane.entered():
                    update = work(client)
            except BaseException:
                lane.join()
                raise
            break
        except torch.OutOfMemoryError as error:
            if replayer and (replayer.has_graphs or replayer.verdict.has_replayed):
                replayer.verdict.objection = "its graphs leave too little memory"
                raise ReplayError from error
            micro_batches *= 2
            makes_own_steps = (
                training.loop or feeds_itself(worker.objective) or isinstance(client, PrivateClient)
            )
            if makes_own_steps or micro_batches > training.batch_size // 2:
                raise FedspanError(
                    f"{worker.device} is out of memory. Lower batch_size, set precision='bf16', "
                    "or give each GPU only one worker"
                ) from error
        except RuntimeError as error:
            if not (replica.channels_last and "view size is not compatible" in str(error)):
                raise
            replica.suits_channels_last = False
        # Only here has the error let go of the failed step's tensors.
        replica.model.zero_grad()
        release_memory(worker.device)
    if micro_batches > 1:
        worker.notice(
            f"{worker.device} ran out of memory, so each batch of {training.batch_size} "
            f"is accumulated in {micro_batches} micro-batches"
        )
    return client, update
