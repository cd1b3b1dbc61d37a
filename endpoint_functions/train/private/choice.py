"""The one place where a turn gets its kind of client."""

import math

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.train.client import KEPT, Client
from endpoint_functions.train.distributed.sharded import ShardedClient
from endpoint_functions.train.private.client import PrivateClient
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.messages import Assignment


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
