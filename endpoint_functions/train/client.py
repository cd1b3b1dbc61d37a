"""One client's turn at a worker: what a learner is handed."""

import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.common.device import seed_device, upload
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.hashing import derive_seed
from endpoint_functions.objectives import Objective
from endpoint_functions.objectives.lightning import LightningSteps
from endpoint_functions.train.accumulation import Accumulation
from endpoint_functions.train.batches import Batches, walltime_limit
from endpoint_functions.train.distributed.ranks import count_processes, fit_data_parallel
from endpoint_functions.train.fit import Deferred, Fit, autocast, fit
from endpoint_functions.train.lightning import LightningOptimization, optimization_for
from endpoint_functions.train.measure import Counts, measure
from endpoint_functions.train.own_loop import with_client
from endpoint_functions.train.own_loss import OwnLoss, has_own_loss, minimized
from endpoint_functions.train.settings import Training
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.messages import Assignment
from endpoint_functions.wire.tensors import Tensors, on_cpu

# Groups of client state that fedspan keeps for itself.
KEPT, MEMORY, OPTIMIZER, ATTRIBUTES = "_kept", "_memory", "_optimizer", "_attributes"


class Client:
    """One client's turn at a worker. The site makes one and hands it to the learner.

    `model` holds the weights that were sent, on `device`. `received` has every group that was sent,
    for reading only, and `options` has the plain values. What is left in `state` is there again in
    the client's next round, once this reply is accepted. Numbers put in `scalars` reach the
    orchestrator, summed over clients. `index`, `round`, `samples` and `training` are facts of this
    turn.

    A worker's clients use its model in turn, and each finds it as it alone has left it.
    """

    loss = Deferred()

    def __init__(
        self,
        worker: WorkerView,
        assignment: Assignment,
        *,
        micro_batches: int = 1,
        stop_at: float = math.inf,
    ) -> None:
        self._worker, self._micro_batches, self._stop_at = worker, micro_batches, stop_at
        self._replica = worker.replica
        self._train, self._test = worker.samples(assignment.client)
        task = worker.task
        self._seed = client_seed(worker, assignment)
        self._fits = 0
        self._optimizers: dict[str, Tensors] = {}
        self._passes = 0
        self._denominator_a_sample = 1.0
        self.index, self.round, self.options = assignment.client, task.round, task.options
        self.model, self.device = self._replica.model, worker.device
        self._assignment, self._form = assignment, self.model
        self.training = worker.training
        if isinstance(worker.objective, LightningSteps):
            worker.objective.note_epochs(task.round * self.training.epochs)
        rows = worker.limits.size.samples if worker.limits else len(self._train)
        self.samples = min(rows, self.training.max_samples or rows)
        own = {group: worker.read(blob) for group, blob in assignment.groups.items()}
        self.received: dict[str, Tensors] = {**worker.received(), **own}
        self.state: dict[str, Tensors] = {
            group: upload(tensors, self.device)
            for group, tensors in worker.read_state(assignment).items()
        }
        self.scalars: dict[str, float] = {}
        # A lane may still be reading these when the turn has let go of them.
        self._held = [*own.values(), *map(dict, self.state.values()), worker.objective]
        self.loss = None
        self.steps = 0
        self._metrics: Mapping[str, float] = {}
        self._replica.reset(self.state.pop(ATTRIBUTES, None))
        self.load(self.received["model"])
        self.load(self.state.get(KEPT, self._replica.initial_kept))
        seed_device(self.device, self._seed)
        random.seed(self._seed)
        np.random.seed(self._seed % 2**32)

    @cached_property
    def lr(self) -> float:
        """The learning rate of this round."""
        return self.training.rate(max(self.round, 1))

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The model's trainable parameters that are shared, by name."""
        return self._replica.parameters

    def weights(self) -> dict[str, Tensor]:
        """The model's shared tensors. They are views: clone what must outlast more training."""
        return self._replica.current(self._replica.roles.shared)

    def load(self, weights: Tensors) -> None:
        """Copy tensors into the model, by name."""
        self._replica.load(weights)

    def fit(self, correct: Callable[[], None] | None = None) -> Fit:
        """Train as `training` says, and return the `.steps` taken and their mean `.loss`.

        `correct` may change the gradients before each step.
        """
        walltime = walltime_limit()
        training = self.training
        if training.loop:
            training = replace(training, loop=with_client(training.loop, self))
        batches = self._batches(training, min(self._stop_at, walltime))
        memory = dict(self.state.get(MEMORY, {}))
        # Each fit of a turn has an optimizer of its own, as Ditto's two models need.
        self._fits += 1
        group = f"{OPTIMIZER}{self._fits}"
        kept = self.state.pop(group, {})
        optimization = optimization_for(self._worker, training, self.lr, kept)
        self._notice_modes()
        is_shared = count_processes(self.training, self.device) > 1
        objective = minimized(self, is_shared=is_shared)
        if is_shared:
            result = fit_data_parallel(
                self._worker,
                self.index,
                batches,
                optimization=optimization,
                lr=self.lr,
                kept=kept,
                correct=correct,
                micro_batches=self._micro_batches,
                objective=objective,
                state=self.state if isinstance(objective, OwnLoss) else {},
                objective_elsewhere=partial(_minimized_elsewhere, self._assignment),
            )
        elif isinstance(optimization, LightningOptimization):
            steps, parts = (
                batches.steps(self._micro_batches),
                self._micro_batches * training.accumulate,
            )
            result = optimization.fit(batches, steps, parts=parts, correct=correct)
        else:
            steps = batches.steps(self._micro_batches)
            result = fit(
                self._replica,
                objective,
                batches,
                steps,
                optimization=optimization,
                correct=correct,
                memory=memory,
            )
        if correct and self.training.loop and self.samples and not result.steps:
            raise FedspanError(
                "your loop never called step() on the optimizer that it was given, and the "
                "algorithm works through that optimizer. Use it instead of one of your own"
            )
        if memory:
            self.state[MEMORY] = memory
        if kept := optimization.state():
            self.state[group] = kept
        if batches.out_of_time and time.monotonic() >= walltime:
            self._worker.notice("its batch job is about to end, so it sent the work done so far")
            self.samples = min(self.samples, batches.seen)
        if not self.steps:  # a second fit, as of a personal model, is not the round's loss
            self.loss, self.steps, self._metrics = lambda: result.loss, result.steps, result.metrics
        return result

    def gradient(self, batches: int | None = None) -> dict[str, Tensor]:
        """The gradient of the mean loss over one pass through the data, or over some batches."""
        self._replica.train(self.model)
        self.model.zero_grad()
        training = replace(self.training, epochs=1, steps=batches, seconds=None)
        source, precision = self._batches(training), autocast(training, self.device)
        accumulation = Accumulation(minimized(self), self.model, self._replica.trainable, precision)
        if source.size:
            loss, denominator = accumulation.backward_all(source, self._micro_batches)
            count, limits = float(denominator), self._worker.limits
            self._denominator_a_sample = (
                limits.coarse_weight(count, source.seen) if limits else count / source.seen
            )
            self.loss = float(loss) if self.loss is None else self.loss
        self._replica.after_training()
        gradient = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is None:
                gradient[name] = torch.zeros_like(parameter)
            else:
                gradient[name] = parameter.grad.to_dense().clone()
        return gradient

    def measure(self, *, held_out: bool = True) -> Counts:
        """The objective's counts for the model as it stands; "loss" over "count" is the mean."""
        samples = self._test if held_out else self._train
        objective, notice = self._worker.objective, self._worker.notice
        return measure(self.model, objective, samples, self.training, self.device, notice)

    def _notice_modes(self) -> None:
        if self.round <= 1 and self._replica.taken_out_of_eval:
            self._worker.notice(
                f"the model's {self._replica.taken_out_of_eval[0]} is in eval() and has weights to "
                "train, so it trains in train(). To prevent that, freeze it or override train()"
            )

    def _batches(self, training: Training, stop_at: float = math.inf) -> Batches:
        self._passes += 1
        return Batches(self._worker, self._train, training, self._seed + self._passes, stop_at)


def _minimized_elsewhere(
    assignment: Assignment, worker: WorkerView, state: dict[str, Tensors]
) -> Objective:
    """At another process of the same client, which is given its state as the learner left it."""
    if not has_own_loss(worker.learner):
        return worker.objective
    client = Client(worker, assignment)
    client.state = state
    return minimized(client, is_shared=True)


def end_turn(client: Client) -> None:
    """Put into its state what it has changed in the model, and bring that state to the CPU."""
    worker = client._worker
    # Under privacy by sample, they would carry its samples into later steps, past the noise.
    lasts = worker.accountant is None or worker.accountant.privacy.unit == "client"
    if lasts and (kept := client._replica.attributes.keep(worker.notice)):
        client.state[ATTRIBUTES] = kept
    client._optimizers = {g: own for g, own in client.state.items() if g.startswith(OPTIMIZER)}
    client.state = {group: on_cpu(tensors) for group, tensors in client.state.items()}


def optimizers_of(client: Client) -> dict[str, Tensors]:
    """After `end_turn`, those groups of its state as they still are on the device, and laid out as
    if they had been read from a file."""
    return {
        group: {name: tensor.contiguous() for name, tensor in tensors.items()}
        for group, tensors in client._optimizers.items()
    }


def tensors_of(client: Client, names: Iterable[str]) -> dict[str, Tensor]:
    """Views of any tensors in the client's copy of the model."""
    return client._replica.current(names)


def reported_by(client: Client) -> dict[str, float]:
    """The numbers that the user's code gave in the round's fit, besides the loss."""
    return dict(client._metrics)


def denominator_a_sample(client: Client) -> float:
    """The tokens, events or class weights that its last `gradient` was a mean over, a sample."""
    return client._denominator_a_sample


def client_seed(worker: WorkerView, assignment: Assignment) -> int:
    if limits := worker.limits:  # not by the client's number, which a request chooses
        return limits.seed(worker.training, worker.seed, worker.task.round, assignment.turn)
    return derive_seed(worker.seed, assignment.client, worker.task.round, assignment.turn)
