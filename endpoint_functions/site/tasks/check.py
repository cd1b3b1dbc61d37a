"""The task behind `check`: whether the model trains and evaluates on a site's data."""

import math
import time
from dataclasses import replace

from endpoint_functions.common.device import peak_memory, reset_peak_memory
from endpoint_functions.data.samples import FirstBatch
from endpoint_functions.entries import Entry
from endpoint_functions.objectives.whole_client import metrics_of
from endpoint_functions.privacy.accountant import Accountant, Work
from endpoint_functions.site.guards.privacy import ONE_RELEASE, is_by_client
from endpoint_functions.site.kind import ANY_UNIT, Kind, every_study
from endpoint_functions.site.worker import Worker
from endpoint_functions.train.client import Client
from endpoint_functions.train.distributed.sharded import everywhere
from endpoint_functions.train.measure import measure
from endpoint_functions.train.private.client import client_for
from endpoint_functions.train.private.units import rate_and_steps
from endpoint_functions.wire.messages import Json


def check(worker: Worker, share: int) -> None:
    """Time the second of two steps: the first pays for imports and kernels. Then evaluate."""
    reset_peak_memory(worker.device)
    for _ in range(2):
        client = client_for(worker, worker.task.shares[share][0])
        client.training = replace(client.training, steps=1, seconds=None)
        started = time.perf_counter()
        loss = client.fit().loss
        seconds = time.perf_counter() - started
    if worker.accountant:  # nothing was charged, so nothing that the steps made may show
        loss = None
        client_for(worker, worker.task.shares[share][0])
    policy = worker.workspace.policy
    is_blind = policy is not None and policy.is_private  # an error or the memory would tell
    if loss is not None and not math.isfinite(loss):  # that is the news, and the weights are NaN
        worker.reply.entries["loss"] = loss
    elif not is_blind:
        everywhere(client, _evaluate_a_batch)
    memory = None if is_blind else peak_memory(worker.device)
    worker.reply.entries |= {"seconds": seconds, "memory": memory}
    if worker.accountant:
        worker.reply.entries["privacy"] = _forecast(worker, worker.accountant)


def _forecast(worker: Worker, accountant: Accountant) -> Json:
    """For the smallest client, which pays the most."""
    site = worker.site
    clients = range(site.first_client, site.first_client + len(site.clients))
    sizes = {client: len(worker.samples(client)[0]) for client in clients}
    if worker.limits:
        sizes = dict.fromkeys(clients, worker.limits.size.samples)
    smallest = min(filter(sizes.__getitem__, clients), key=sizes.__getitem__)
    work = ONE_RELEASE
    if not is_by_client(worker):
        work = Work(worker.unit_of(smallest)[0], *rate_and_steps(sizes[smallest], worker.training))
    return accountant.forecast(smallest, work)._asdict()


def _evaluate_a_batch(worker: Worker, client: Client) -> None:
    training, first = worker.training, worker.site.first_client
    held_out = (worker.samples(first + place)[1] for place in range(len(worker.site.clients)))
    if samples := next(filter(len, held_out), None):
        worker.replica.arrange(channels_last=False)
        batch = FirstBatch(samples, training.eval_batch_size or training.batch_size)
        counts = measure(
            client.model, worker.objective, batch, training, worker.device, worker.notice
        )
        metrics_of(worker.objective, counts)


KINDS = [
    Kind(
        name="check",
        run=check,
        occasion="For `check`",
        entries={
            **dict.fromkeys(("seconds", "memory"), Entry("the time and memory of one step")),
            "loss": Entry("its loss, if that is not a finite number"),
            "privacy": Entry("the noise that a budget would cost"),
        },
        trains=True,
        private_by=ANY_UNIT,
        in_secure_sum=True,
        in_study=every_study,
    )
]
