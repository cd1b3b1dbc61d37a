"""A client whose only way to its training samples is the private step."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from endpoint_functions.common.device import seed_device, to_device
from endpoint_functions.common.errors import RefusalError
from endpoint_functions.objectives.base import is_pure
from endpoint_functions.privacy.accountant import Accountant, Work
from endpoint_functions.train.client import KEPT, OPTIMIZER, Client
from endpoint_functions.train.distributed.sharded import ShardedClient
from endpoint_functions.train.fit import Fit, autocast
from endpoint_functions.train.measure import Counts
from endpoint_functions.train.optimization import Optimization
from endpoint_functions.train.private import refusals
from endpoint_functions.train.private.clipping import Clipper
from endpoint_functions.train.private.failures import blank_batch, skipping_failure
from endpoint_functions.train.private.randomness import SecretRandom
from endpoint_functions.train.private.units import Lone, Units, rate_and_steps
from endpoint_functions.train.settings import Training
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.messages import Assignment


class PrivateClient(Client):
    """What a learner is handed under privacy by sample or by group.

    `fit` and `gradient` reserve their cost and then work from noised gradients alone, so whatever a
    learner or an optimizer makes of them is covered too. It has no loss to report.
    """

    def __init__(self, worker: WorkerView, assignment: Assignment, accountant: Accountant) -> None:
        super().__init__(worker, assignment)
        self._accountant = accountant

    def fit(self, correct: Callable[[], None] | None = None) -> Fit:
        self._fits += 1
        group = f"{OPTIMIZER}{self._fits}"
        optimization = Optimization(self._worker, self.training, self.lr, self.state.pop(group, {}))
        self._notice_modes()
        steps = 0
        for _ in self._noised_gradients(self.training):
            if self.training.max_grad_norm:
                nn.utils.clip_grad_norm_(self._replica.trainable, self.training.max_grad_norm)
            if correct:
                with torch.no_grad():
                    correct()
            optimization.optimizer.step()
            optimization.after_step()
            steps += 1
        if kept := optimization.state():
            self.state[group] = kept
        self.steps = self.steps or steps
        return Fit(steps, None, {}, optimization.steady_sgd())

    def gradient(self, batches: int | None = None) -> dict[str, Tensor]:
        total = {name: torch.zeros_like(own) for name, own in self.parameters.items()}
        steps = 0
        for _ in self._noised_gradients(replace(self.training, epochs=1, steps=batches)):
            for name, own in self.parameters.items():
                if own.grad is not None:
                    total[name] += own.grad
            steps += 1
        return {name: own / max(steps, 1) for name, own in total.items()}

    def measure(self, *, held_out: bool = True) -> Counts:
        if not held_out:
            raise RefusalError(
                "the algorithm measures a client's training samples, which under privacy only the "
                "noised step may read. Use an algorithm such as FedAvg"
            )
        if self._worker.limits:
            raise RefusalError(
                "it would measure its held-out patients without noise. Leave out evaluate_local, "
                "or use an algorithm such as FedAvg"
            )
        return super().measure()

    def _noised_gradients(self, training: Training) -> Iterator[None]:
        """Leave each step's gradient in the parameters. An empty batch is a step like any other."""
        if not self.samples:
            return
        worker, replica, privacy = self._worker, self._replica, self._accountant.privacy
        self._refuse_what_cannot_be_private(training)
        unit, groups = worker.unit_of(self.index)
        on_failure = worker.notice if worker.limits else None
        units = Units(self._train, groups, self.device, on_failure)
        # A locked site's sizes are those that it has shown, so that its true ones stay unknown.
        rows, count = len(self._train), units.count
        if worker.limits:
            rows, count = worker.limits.size.samples, worker.limits.size.patients
        work = Work(unit, *rate_and_steps(rows, training))
        noise = self._charge(work)
        form = replica.pooling_first if is_pure(worker.objective) else self.model
        replica.train(form)
        clipper = Clipper(form, worker.objective, privacy.clip, autocast(training, self.device))
        if (
            on_failure
            and (blank := blank_batch(self._train, worker.objective, self.device)) is not None
        ):
            clipper.sum_over([Lone(blank)])
        clipper.on_failure = on_failure
        buffers = {
            name: own.clone() for name, own in replica.current(replica.roles.buffers).items()
        }
        secret = SecretRandom()
        # Dropout and augmentation depend on a sample's place in its batch, so they are secret too.
        random.seed(secret.seed())
        np.random.seed(secret.seed() % 2**32)
        for _ in range(work.steps):
            seed_device(self.device, secret.seed())
            clipper.sum_over(units.draw(work.rate, secret))
            # By the expected size of a batch, as its own must stay unknown.
            secret.add_noise(clipper.total, noise * privacy.clip, 1 / (work.rate * count))
            for name, parameter in clipper.parameters.items():
                parameter.grad = _laid_out_like(parameter, clipper.sums[name])
            yield
        replica.after_training()
        replica.load(buffers)  # a write through `.data` goes unnoticed, but must not leave

    def _charge(self, work: Work) -> float:
        if self._worker.task.kind == "check":  # whose weights go nowhere
            return 1.0
        return self._accountant.reserve([self.index], work)

    def _refuse_what_cannot_be_private(self, training: Training) -> None:
        """A learner may have changed the training or the model since the task was admitted."""
        refusals.refuse_training(self._accountant.privacy, training)
        refusals.refuse_samples(self._train)
        self._replica.train(self.model)
        refusals.refuse_model(self.model)
        if self.round <= 1:  # its samples are made up, so one trial serves all clients
            self._worker.remembered("uncoupled", self._refuse_coupling)

    def _refuse_coupling(self) -> None:
        like = None
        with skipping_failure(self._worker.notice if self._worker.limits else None, self.device):
            like = to_device(self._train.take(torch.arange(1)), self.device)
        refusals.refuse_coupling(self.model, self._worker.objective, like)
        self._replica.train(self.model)


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    if parameter.dtype == gradient.dtype and parameter.is_contiguous():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def client_for(
    worker: WorkerView, assignment: Assignment, *, micro_batches: int = 1, stop_at: float = math.inf
) -> Client:
    """Under privacy by client it is an ordinary one, whose change is clipped on its way out."""
    accountant = worker.accountant
    if worker.training.shard:
        if accountant or worker.limits:
            raise RefusalError("a private or locked site cannot shard its model. Leave out shard")
        return ShardedClient(worker, assignment, micro_batches=micro_batches, stop_at=stop_at)
    if accountant is None or accountant.privacy.unit == "client":
        client = Client(worker, assignment, micro_batches=micro_batches, stop_at=stop_at)
    else:
        client = PrivateClient(worker, assignment, accountant)
    if accountant:
        _refuse_leftovers(worker, client)
    return client


def _refuse_leftovers(worker: WorkerView, client: Client) -> None:
    """A weight that a task did not load would still be what some earlier turn made of it."""
    replica, roles = worker.replica, worker.replica.roles
    tensors = replica.tensors
    loaded = {**client.received["model"], **client.state.get(KEPT, replica.initial_kept)}
    fresh = {id(tensors[name]) for name in loaded}
    fresh |= {id(tensors[name]) for name in roles.frozen if not tensors[name].requires_grad}
    shapes = {name: spec.shape for name, spec in {**roles.shared, **roles.kept}.items()}
    for name, tensor in tensors.items():
        if id(tensor) not in fresh or tensor.shape != shapes.get(name, tensor.shape):
            raise RefusalError(f"a private site must be sent a whole model, and {name} is amiss")
