"""What a run with `secure_sum` cannot be combined with. All of it is refused before round 1."""

from collections.abc import Sequence

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.learners import Learner
from orchestrator.algorithms import Algorithm
from orchestrator.algorithms.pooled import Pooled
from orchestrator.schedules.base import Schedule
from orchestrator.session.masked_pool import check_site_count
from orchestrator.transport.site_spec import SiteSpec


def check(
    sites: Sequence[SiteSpec], algorithm: Algorithm, schedule: Schedule, compression: str | None
) -> None:
    training = [site for site in sites if site.trains]
    check_site_count(len(training))
    if need := _of_algorithm(algorithm):
        raise FedspanError(
            f"{type(algorithm).__name__} {need}, which secure_sum rules out. Use an algorithm that "
            "needs only the mean, such as FedAvg, FedProx, Scaffold or FedAdam"
        )
    if habit := _of_schedule(schedule, sum(len(site.clients) for site in training)):
        raise FedspanError(
            f"secure_sum needs every client in every round, and {habit}. Two sums that differ by "
            "one client would give its update away. Use Sync(), with a deadline if you like"
        )
    if compression and ":" in compression:
        raise FedspanError(
            f"compression={compression!r} leaves values out of each update, and secure_sum must "
            "mask them all. Use a format such as 'int8', which then compresses only the model on "
            "its way to the sites"
        )


def _of_algorithm(algorithm: Algorithm) -> str | None:
    learner = algorithm.learner
    if isinstance(algorithm, Pooled):
        return "brings all the data to one place"
    if algorithm.single:
        return "needs each client's own update"
    keeps_a_part = type(learner).kept is not Learner.kept
    if learner.personal or keeps_a_part or not algorithm.has_global_model:
        return "sends back a model for each client"
    if type(algorithm).send is not Algorithm.send:
        return "sends each client tensors of its own"
    return None


def _of_schedule(schedule: Schedule, clients: int) -> str | None:
    name = type(schedule).__name__
    if schedule.asynchronous:
        return f"{name} closes a round with whichever have answered"
    if schedule.task_per_client:
        return "over-selection (extra=) drops the slowest"
    if schedule.adaptive:
        return f"this {name} selects clients by how they did before"
    if schedule.target_count(clients) < clients:
        return "fraction= selects only some"
    if schedule.tolerates_absence and schedule.min_count(clients) < clients:
        return "quorum= lets a round go on without some"
    return None
