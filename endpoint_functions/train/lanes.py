"""Lanes: copies of the model on which clients' turns overlap on one GPU.

Turns are issued one after another, and nothing in them waits for the GPU. So while one lane's
kernels run, Python is already queueing the next lane's. A result does not depend on its lane.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from endpoint_functions.common.device import raise_if_task_is_over, release_memory
from endpoint_functions.objectives.base import feeds_itself
from endpoint_functions.objectives.lightning import LightningSteps
from endpoint_functions.train import streams
from endpoint_functions.train.replay import Replayer, Verdict
from endpoint_functions.train.replica import Replica
from endpoint_functions.train.snapshot import Snapshot, is_known
from endpoint_functions.train.worker_view import WorkerView

MOST_LANES = 8
"""Beyond a few, either Python or the GPU is busy all the time."""


class Lane:
    """The worker as a turn sees it, with one of the copies as its replica."""

    def __init__(self, worker: WorkerView, replica: Replica, replayer: Replayer | None) -> None:
        self._worker, self.replica, self.replayer = worker, replica, replayer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)

    @property
    def view(self) -> WorkerView:
        return cast(WorkerView, self)

    def entered(self) -> AbstractContextManager[None]:
        """What was made outside it must be kept until `join`, or its memory could be used again."""
        return self.replayer.entered() if self.replayer else nullcontext()

    def join(self) -> None:
        """Only after this may anything outside the lane read what its turn has made."""
        if self.replayer:
            self.replayer.stream.join()


class Lanes:
    """A task's lanes. Their copies and graphs stay with the worker's replica for the next task."""

    def __init__(self, worker: WorkerView) -> None:
        self._worker, self._first = worker, worker.replica
        training, first = worker.training, self._first
        self._replays = _may_replay(worker)
        if self._replays and not first.replayer and (stream := streams.open_stream(worker.device)):
            first.replayer = Replayer(stream, worker.device, Verdict())
        # A time budget is spent turn by turn, and `evaluate_local` goes on with the turn's draws.
        self._overlaps = not (training.seconds or training.evaluate_local)

    @property
    def objection(self) -> str | None:
        replayer = self._first.replayer
        return replayer.verdict.objection if replayer and self._replays else None

    def all(self) -> list[Lane]:
        if not self._replays or self.objection:
            return [Lane(self._worker, self._first, None)]
        replicas = [self._first, *(self._first.copies if self._overlaps else ())]
        return [Lane(self._worker, replica, replica.replayer) for replica in replicas]

    def should_change(self, turns: int) -> bool:
        """Whether to end the open turns and call `change`, in a task of so many."""
        first, replayer = self._first, self._first.replayer
        if replayer is None or not self._replays:
            return False
        if self.objection:
            return replayer.has_graphs or bool(first.copies)
        is_short = len(first.copies) + 1 < min(turns, first.most_lanes or MOST_LANES)
        return self._overlaps and replayer.may_be_copied and is_short

    def change(self, turns: int) -> None:
        """Open the lanes that there is memory for, or after an objection close them."""
        first, replayer = self._first, self._first.replayer
        assert replayer is not None
        if self.objection:
            for replica in (first, *first.copies):
                assert replica.replayer is not None
                replica.model.zero_grad()
                replica.replayer.forget()
            first.copies = []
            release_memory(first.device)
            return
        # Weights, gradients of graphs and of ordinary steps, and an optimizer's or a learner's own.
        tensor_bytes = 8 * sum(own.nbytes for own in first.current(first.travelling).values())
        room = 0 if self._shares_tensors() else replayer.stream.room(tensor_bytes)
        first.most_lanes = min(MOST_LANES, len(first.copies) + 1 + room)
        try:
            while len(first.copies) + 1 < min(turns, first.most_lanes):
                replica, stream = first.copy(), streams.open_stream(first.device)
                assert stream is not None
                replica.replayer = Replayer(stream, first.device, replayer.verdict)
                first.copies.append(replica)
        except Exception as error:  # not every model can be copied
            raise_if_task_is_over(error, first.device)
            first.most_lanes = len(first.copies) + 1

    def _shares_tensors(self) -> bool:
        """A learner with a scratch model of its own would write to it from every lane at once."""
        worker, snapshot = self._worker, Snapshot(follows_code=True)
        kinds = [kind for kind in type(worker.learner).__mro__ if not is_known(kind.__module__)]
        members = [member for kind in kinds for member in vars(kind).values()]
        training = worker.training
        snapshot.add([worker.learner, members, training.optimizer, training.scheduler], "learner")
        return bool(snapshot.tensors)


def _may_replay(worker: WorkerView) -> bool:
    training, objective, accountant = worker.training, worker.objective, worker.accountant
    return (
        training.replay is not False
        and (training.processes, training.nodes) == (1, 1)
        and not (training.loop or training.compile or training.checkpointing)
        and not (feeds_itself(objective) or isinstance(objective, LightningSteps))
        and (accountant is None or accountant.privacy.unit == "client")
    )
