"""A locked site trains only on all its data as one client, and on enough samples of it."""

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.site.worker import Worker
from endpoint_functions.train.client import Client


def check_clients(worker: Worker) -> None:
    if (policy := worker.workspace.policy) is None:
        return
    if set(worker.task.clients) - {worker.site.first_client}:
        raise RefusalError("its data is one client, and the task names another")
    if worker.task.kind != "ledger":
        with worker.timing_load():
            policy.approved.check_data(worker.site)


def check_size(worker: Worker, samples: int) -> None:
    policy = worker.workspace.policy
    if policy and samples < policy.min_samples:
        raise RefusalError(
            f"an update must cover at least {policy.min_samples} different samples, and it has "
            "fewer to train on. Make it a test site, or leave it out of the study"
        )


def check_coverage(worker: Worker, client: Client) -> None:
    """From one step on one sample, a linear layer's update gives that sample back."""
    check_size(worker, client.samples)
