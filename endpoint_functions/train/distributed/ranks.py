"""One client on several processes, through DistributedDataParallel.

The worker is rank 0: it alone runs the learner and decides when to stop. Every rank runs the
ordinary `fit` on its part of each batch, so the steps are those of a single process.
"""

import contextlib
import gc
import itertools
import random
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from endpoint_functions.common.device import download
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives import Objective
from endpoint_functions.train.accumulation import Accumulation
from endpoint_functions.train.batches import Batches, MicroBatches
from endpoint_functions.train.distributed import group, rank_pool
from endpoint_functions.train.distributed.placement import Placement, place
from endpoint_functions.train.distributed.rendezvous import Store
from endpoint_functions.train.fit import Fit, fit
from endpoint_functions.train.lightning import LightningOptimization, optimization_for
from endpoint_functions.train.optimization import Optimization
from endpoint_functions.train.replica import Replica
from endpoint_functions.train.settings import Training
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.tensors import Tensors

ObjectiveMaker = Callable[[WorkerView, dict[str, Tensors]], Objective]


def count_processes(training: Training, device: torch.device) -> int:
    """How many processes train one client here, on all nodes. It refuses what cannot be had."""
    return place(training, device).world_size


@dataclass(frozen=True, kw_only=True)
class _SharedFit:
    """What every rank needs to know to take the same steps."""

    client: int
    training: Training
    batch_seed: int
    lr: float
    kept: dict[str, tuple[torch.Size, torch.dtype]]
    """The layout of the optimizer's state. Its values are broadcast."""
    state: dict[str, dict[str, tuple[torch.Size, torch.dtype]]]
    """And that of the client's state, where the learner's loss may read it."""
    objective: ObjectiveMaker
    micro_batches: int
    corrected: bool
    channels_last: bool
    attributes: Tensors
    """What the client has changed in the model besides its weights."""
    placement: Placement
    threads: int


@dataclass(frozen=True, kw_only=True)
class Order:
    """What the ranks above 0 are given for one fit."""

    assist: Callable[["Order", int, Store], None]
    """What each does, given its rank."""
    reopen: Callable[[str], WorkerView]
    devices: dict[int, str]
    seeds: dict[int, int]
    """So that dropout differs between ranks."""
    shared: bytes
    """Pickled, as it can be read only once the user's modules can be imported."""


def fit_data_parallel(
    worker: WorkerView,
    client: int,
    batches: Batches,
    *,
    optimization: Optimization,
    lr: float,
    kept: Tensors,
    correct: Callable[[], None] | None,
    micro_batches: int,
    objective: Objective,
    state: dict[str, Tensors],
    objective_elsewhere: ObjectiveMaker,
) -> Fit:
    """`fit` as rank 0, with the worker's pool of other ranks."""
    replica, threads = worker.replica, torch.get_num_threads()
    if replica.has_sparse_gradients:
        raise FedspanError(
            "sparse gradients need processes=1 and nodes=1. Or build the layer with sparse=False"
        )
    placement = place(batches.training, worker.device)
    shared = _SharedFit(
        client=client,
        training=batches.training,
        batch_seed=batches.seed,
        lr=lr,
        kept=_layout(kept),
        state={name: _layout(tensors) for name, tensors in state.items()},
        objective=objective_elsewhere,
        micro_batches=micro_batches * batches.training.accumulate,
        corrected=correct is not None,
        channels_last=replica.channels_last,
        attributes=download(replica.attributes.keep(worker.notice)),
        placement=placement,
        threads=max(1, threads // placement.processes),
    )
    with leading(worker, placement, cloudpickle.dumps(shared), _assist):
        for tensors in (kept, *state.values()):
            for tensor in tensors.values():
                group.broadcast(tensor.detach().to(worker.device).contiguous())
        return _fit(worker, objective, batches, optimization, shared, correct)


@contextlib.contextmanager
def leading(
    worker: WorkerView,
    placement: Placement,
    shared: bytes,
    assist: Callable[[Order, int, Store], None],
) -> Iterator[None]:
    """Within it, the worker is rank 0 of a group whose other ranks run `assist`."""
    others, threads = range(1, placement.world_size), torch.get_num_threads()
    order = Order(
        assist=assist,
        reopen=worker.reopener(),
        devices={rank: placement.device_of(rank, worker.device) for rank in others},
        seeds={rank: int(torch.randint(2**32, ())) for rank in others},
        shared=shared,
    )
    with rank_pool.borrowed(placement, worker.shared_folder) as pool:
        if dist.is_initialized():
            raise FedspanError(
                "the worker is already in a torch.distributed group. Use processes=1 and nodes=1"
            )
        # A rank that cannot load its data says so here, before anyone waits for it in the group.
        store = pool.order_fit(order, worker.task.deadline)
        try:
            with pool.watched(group.abort):
                group.join(store, placement, 0, worker.device, worker.task.deadline)
                yield
        except BaseException:
            group.abort()  # or leaving it would wait for ranks that will never come
            raise
        finally:
            torch.set_num_threads(threads)
            group.leave()


def _assist(order: Order, rank: int, store: Store) -> None:
    """One fit, as a rank above 0. If it fails, it stays in the group, to write its error first."""
    worker = order.reopen(order.devices[rank])
    replica = worker.replica  # this makes the user's modules importable, so it comes first
    shared: _SharedFit = cloudpickle.loads(order.shared)
    replica.reset(shared.attributes)
    state: dict[str, Tensors] = {}
    objective = shared.objective(worker, state)
    replica.arrange(channels_last=shared.channels_last)
    samples, _ = worker.samples(shared.client)
    batches = Batches(worker, samples, shared.training, shared.batch_seed)
    store.set(f"ready/{rank}", "")

    group.join(store, shared.placement, rank, worker.device, worker.task.deadline)
    kept = _received(shared.kept, worker.device)
    state |= {name: _received(layout, worker.device) for name, layout in shared.state.items()}
    optimization = optimization_for(worker, shared.training, shared.lr, kept)
    seed_rank(order.seeds[rank])
    _fit(worker, objective, batches, optimization, shared, correct=None)
    group.leave()
    del kept, state, objective, optimization  # so that `finish` gives their memory back
    worker.finish()


def seed_rank(seed: int) -> None:
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)


def _layout(tensors: Tensors) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _received(layout: dict[str, tuple[torch.Size, torch.dtype]], device: torch.device) -> Tensors:
    tensors = {
        n: torch.empty(shape, dtype=dtype, device=device) for n, (shape, dtype) in layout.items()
    }
    for tensor in tensors.values():
        group.broadcast(tensor)
    return tensors


def _fit(
    worker: WorkerView,
    objective: Objective,
    batches: Batches,
    optimization: Optimization,
    shared: _SharedFit,
    correct: Callable[[], None] | None,
) -> Fit:
    """One rank's fit, with the mean loss of all. Only rank 0 has the learner's `correct`."""
    replica = worker.replica

    def correct_everywhere() -> None:
        if correct:
            correct()
        group.broadcast_gradients(replica.trainable)

    torch.set_num_threads(shared.threads)
    steps = own_steps(batches, shared.micro_batches, replica)
    corrected = correct_everywhere if shared.corrected else None
    if isinstance(optimization, LightningOptimization):
        for tensor in replica.model.state_dict().values():
            group.broadcast(tensor)
        average = partial(group.average_gradients, list(replica.model.parameters()))
        parts = shared.micro_batches
        own = optimization.fit(batches, steps, parts=parts, correct=corrected, average=average)
        share = optimization.samples_with_a_loss
        total, weight = group.mean((own.loss or 0) * share), group.mean(share)
        return replace(own, loss=total / weight if weight else None)
    with _Averaging(replica.model) as averaging:
        own = fit(
            replica,
            objective,
            batches,
            steps,
            optimization=optimization,
            correct=corrected,
            memory={},
            accumulate=partial(SharedAccumulation, averaging.forward),
        )
    return own if own.loss is None else replace(own, loss=group.mean(own.loss))


def own_steps(batches: Batches, micro_batches: int, replica: Replica) -> Iterator[MicroBatches]:
    """One rank's parts of each step, with weights that undo the averaging over ranks."""
    ranks, fewest = dist.get_world_size(), 2 if replica.has_batch_norm else 1
    all_parts = ranks * micro_batches
    places = range(dist.get_rank(), all_parts, ranks)
    pending: deque[tuple[int, list[float]]] = deque()  # steps that a loader has read ahead

    def cut() -> Iterator[Tensor]:
        for indices in batches.indices():
            count = max(1, min(all_parts, len(indices) // fewest))
            parts = indices.tensor_split(count)
            # A rank that a short batch leaves idle must still join in, with no weight.
            sizes = [len(parts[place]) if place < count else 0 for place in places]
            pending.append((len(indices), [ranks * size / len(indices) for size in sizes]))
            yield from (parts[place % count] for place in places)

    own_parts = batches.read(cut())
    while True:
        step = list(itertools.islice(own_parts, micro_batches))
        [goes_on] = group.agree([bool(step)])  # only rank 0 watches the clock
        if not goes_on:
            return
        batches.last_size, weights = pending.popleft()
        yield list(zip(step, weights, strict=True))


class SharedAccumulation(Accumulation):
    def __init__(self, forward: Callable[..., Tensor], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._forward, self.processes = forward, dist.get_world_size()

    def forward(self, loss: Callable[[], Tensor], *, ends_step: bool) -> Tensor:
        return self._forward(loss, ends_step)

    def mean_over_processes(self, value: Tensor | float) -> Tensor:
        total = torch.zeros((), device=self._parameters[0].device) + value
        dist.all_reduce(total)
        return total / self.processes

    def rows_of_all_processes(self, rows: Tensor) -> tuple[Tensor, int]:
        return group.concatenate(rows)


class LossModule(nn.Module):
    """Holds a model and computes any loss of it, so that the objective sees the plain model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


class _Averaging:
    """Averages a model's gradients over the ranks.

    The model outlives the group, and DistributedDataParallel takes its hooks off the parameters
    only when it is freed. So this is a context, and frees it on the way out.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parallel = nn.parallel.DistributedDataParallel(
            LossModule(model), find_unused_parameters=True
        )

    def forward(self, loss: Callable[[], Tensor], ends_step: bool) -> Tensor:
        # Gradients cross once a step, with its last micro-batch.
        with contextlib.nullcontext() if ends_step else self._parallel.no_sync():
            result: Tensor = self._parallel(loss)
        return result

    def __enter__(self) -> "_Averaging":
        return self

    def __exit__(self, kind: object, error: object, trace: Any) -> None:
        traceback.clear_frames(trace)
        alive = weakref.ref(self._parallel)
        del self._parallel
        if alive():
            gc.collect()
