"""One client on processes that each hold a part of the model, through torch's `fully_shard`.

The worker's own replica has no weights. For each fit or evaluation, every rank reads its rows of
each tensor from the mapped files. Results go to files too, gathered a tensor at a time, so they
are what one process would have written, and another number of processes can go on from them.
"""

import gc
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor, nn

from endpoint_functions.common.allocator import giving_back_at_once
from endpoint_functions.common.device import move_model
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.weights import accept_float32, live_tensors
from endpoint_functions.models.copies import deep_copy, on_meta
from endpoint_functions.train.batches import Batches, walltime_limit
from endpoint_functions.train.blocks import blocks_of
from endpoint_functions.train.client import OPTIMIZER, Client
from endpoint_functions.train.distributed import group, ranks
from endpoint_functions.train.distributed.placement import place
from endpoint_functions.train.distributed.rendezvous import Store
from endpoint_functions.train.fit import Fit, fit
from endpoint_functions.train.frozen import parts_in_eval
from endpoint_functions.train.lanes import Lane
from endpoint_functions.train.measure import Counts
from endpoint_functions.train.optimization import Optimization
from endpoint_functions.train.replica import ModelParts, Replica
from endpoint_functions.train.settings import Training
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.messages import Assignment
from endpoint_functions.wire.tensors import (
    Group,
    Put,
    TensorFile,
    Tensors,
    layout_of,
    writing,
    writing_group,
)

T = TypeVar("T")
_KEPT = f"{OPTIMIZER}1"


class Skeleton(Replica):
    """A worker's replica under sharding: the model's structure, and where its weights lie."""

    def __init__(self, parts: ModelParts, frozen: Tensors) -> None:
        self.template, self.frozen = parts.model, frozen
        self.model, self.roles = _without_weights(parts.model), parts.roles
        super().__init__(self, {}, torch.device("meta"))


class _Shards(Replica):
    """One rank's part of the model, with as much of a replica as a fit needs."""

    def __init__(self, skeleton: Skeleton, weights: Tensors, device: torch.device) -> None:
        # These take a second to import.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        self.roles, self.device = skeleton.roles, device
        self.model = self.pooling_first = model = _without_weights(skeleton.template)
        if scalars := [name for name, own in model.named_parameters() if not own.ndim]:
            raise FedspanError(f"{scalars[0]} has no rows to shard. Give it the shape (1,)")
        accept_float32(model)
        self.root = ranks.LossModule(model)
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for unit in (*_adapters(model), *blocks_of(model), self.root):
            fully_shard(unit, mesh=mesh)
        model._apply(lambda own: torch.empty_like(own, device=device) if own.is_meta else own)
        move_model(model, device)
        self.tensors = live_tensors(model)
        built = live_tensors(skeleton.template)  # a pretrained base is mapped there
        for name in (*self.roles.shared, *self.roles.frozen):
            source = next(each for each in (weights, skeleton.frozen, built) if name in each)
            _fill(self.tensors[name], source[name])
        self.trainable = [own for own in model.parameters() if own.requires_grad]
        self._staying_in_eval = [part for _, part, stays in parts_in_eval(model) if stays]
        self.has_batch_norm = skeleton.has_batch_norm
        self.has_sparse_gradients = self.channels_last = self._sets_only_modes = False
        self.replayer = None

    def after_training(self) -> None:
        self.tensors = live_tensors(self.model)

    def forward(self, loss: Callable[[], T], ends_step: bool = True) -> T:
        """Gradients are reduced after each micro-batch, or every rank would hold them whole."""
        result: T = self.root(loss)
        return result


def _without_weights(model: nn.Module) -> nn.Module:
    return deep_copy(model, {id(own): on_meta(own) for own in model.parameters()})


def _adapters(model: nn.Module) -> list[nn.Linear]:
    """Older torch wants one type in a unit, and adapters may have another than their base."""
    commonest = max(model.parameters(), key=Tensor.numel).dtype
    layers = (part for part in model.modules() if isinstance(part, nn.Linear))
    return [part for part in layers if part.weight.dtype != commonest] * (torch.__version__ < "2.8")


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


@torch.no_grad()
def _fill(own: Any, whole: Tensor) -> Tensor:
    if _is_sharded(own):
        rows = math.ceil(len(whole) / dist.get_world_size())
        own.to_local().copy_(whole[dist.get_rank() * rows :][:rows])
    else:
        own.copy_(whole)
    return cast(Tensor, own)


class _ShardedOptimization(Optimization):
    def load(self, state: dict[str, Any]) -> None:
        parameters = [own for each in self.optimizer.param_groups for own in each["params"]]
        for number, kept in (state.get("optimizer") or {}).items():
            for key, whole in kept.items():
                if isinstance(whole, Tensor) and whole.shape == parameters[number].shape:
                    kept[key] = _fill(torch.empty_like(parameters[number].detach()), whole)
        super().load(state)


class ShardedClient(Client):
    """Its weights and kept optimizer are files, and `model` has weights only in `everywhere`."""

    def __init__(self, worker: WorkerView, assignment: Assignment, **limits: Any) -> None:
        if worker.device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
            raise FedspanError(f"torch {torch.__version__} cannot shard on CPUs. Upgrade it")
        super().__init__(worker, replace(assignment, state=None), **limits)
        self._assignment = assignment
        self._weights = cast(TensorFile, self.received["model"])

    def weights(self) -> Any:
        return self._weights

    def fit(self, correct: Callable[[], None] | None = None) -> Fit:
        worker = self._worker
        walltime = walltime_limit()
        batches = self._batches(self.training, min(self._stop_at, walltime))
        drafts = worker.draft(), worker.draft()
        parts = self._micro_batches * self.training.accumulate
        work = partial(_train, self._assignment, self.training, batches.seed, self.lr, parts)
        result = self._on_all_ranks(work, partial(work, own=(batches, *drafts)))
        self._weights = TensorFile(drafts[0], trusting=True)
        if drafts[1].exists():
            self.state[_KEPT] = Group(TensorFile(drafts[1], trusting=True), _KEPT)
        if batches.out_of_time and time.monotonic() >= walltime:
            worker.notice("its batch job is about to end, so it sent the work done so far")
            self.samples = min(self.samples, batches.seen)
        self.loss, self.steps = result.loss, result.steps
        return result

    def measure(self, *, held_out: bool = True) -> Counts:
        return everywhere(self, lambda _, own: Client.measure(own, held_out=held_out))

    def _on_all_ranks(
        self, theirs: Callable[[Any, _Shards], object], own: Callable[[Any, _Shards], T]
    ) -> T:
        worker, placement = self._worker, place(self.training, self.device)
        threads = max(1, torch.get_num_threads() // placement.processes)
        shared = cloudpickle.dumps((placement, threads, self.index, self._weights.path, theirs))
        with ranks.leading(worker, placement, shared, _assist):
            torch.set_num_threads(threads)
            return _with_shards(worker, self._weights, own)


def everywhere(client: Client, work: Callable[[Any, Client], T]) -> T:
    """`work(worker, client)`. Under sharding every rank does the same, as each call of the model
    needs them all."""
    if not isinstance(client, ShardedClient):
        return work(client._worker, client)
    on_shards = partial(_look, client._assignment, client.training, work)
    return client._on_all_ranks(on_shards, on_shards)


def _assist(order: ranks.Order, rank: int, store: Store) -> None:
    worker = order.reopen(order.devices[rank])
    _ = worker.replica  # this makes the user's modules importable
    placement, threads, client, path, work = cloudpickle.loads(order.shared)
    worker.samples(client)
    weights = TensorFile(path, trusting=True)
    store.set(f"ready/{rank}", "")
    group.join(store, placement, rank, worker.device, worker.task.deadline)
    torch.set_num_threads(threads)
    ranks.seed_rank(order.seeds[rank])
    _with_shards(worker, weights, work)
    group.leave()
    worker.finish()


def _with_shards(worker: WorkerView, weights: Tensors, work: Callable[[Any, _Shards], T]) -> T:
    try:
        with giving_back_at_once():
            return work(worker, _Shards(cast(Skeleton, worker.replica), weights, worker.device))
    finally:
        gc.collect()  # sharded modules refer to themselves


def _look(
    assignment: Assignment,
    training: Training,
    work: Callable[[Any, Client], T],
    worker: WorkerView,
    shards: _Shards,
) -> T:
    client = ShardedClient(worker, assignment)
    client.model, client.training = shards.model, training
    results: list[T] = []  # the root would look through a result for tensors
    with torch.no_grad():
        shards.forward(lambda: results.append(work(worker, client)))
    return results[0]


def _train(
    assignment: Assignment,
    training: Training,
    seed: int,
    lr: float,
    micro_batches: int,
    worker: WorkerView,
    shards: _Shards,
    own: tuple[Batches, Path, Path] | None = None,
) -> Fit:
    """Only rank 0 has its `own` batches, which watch the clock, and the files for the results."""
    batches = (
        own[0] if own else Batches(worker, worker.samples(assignment.client)[0], training, seed)
    )
    kept = worker.read_state(assignment).get(_KEPT, {})
    optimization = _ShardedOptimization(Lane(worker, shards, None).view, training, lr, kept)
    result = fit(
        shards,
        worker.objective,
        batches,
        ranks.own_steps(batches, micro_batches, shards),
        optimization=optimization,
        correct=None,
        memory={},
        accumulate=partial(ranks.SharedAccumulation, shards.forward),
    )
    shards.model.zero_grad()
    with writing(own[1], shards.roles.shared) if own else nullcontext() as put:
        _gather(shards.current(shards.roles.shared), put)
    if state := optimization.state():
        with writing_group(own[2], _KEPT, layout_of(state)) if own else nullcontext() as put:
            _gather(state, put)
    return result if result.loss is None else replace(result, loss=group.mean(result.loss))


def _gather(tensors: Tensors, put: Put | None) -> None:
    for name, tensor in tensors.items():
        whole = cast(Any, tensor).full_tensor() if _is_sharded(tensor) else tensor
        if put:
            put(name, whole)
