"""Measuring a model: at the sites on their held-out data, or here on `test=`."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from endpoint_functions import data
from endpoint_functions.errors import FedspanError
from endpoint_functions.job import Job
from endpoint_functions.learners import Learner
from endpoint_functions.measure import Counts, add_counts, measure
from endpoint_functions.objectives import Objective
from endpoint_functions.replica import Replica
from endpoint_functions.training import Training
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.partition import Partition
from endpoint_functions.wire.tensors import Tensors
from orchestrator.building import SCHEMA_ATTRIBUTE, build, own_copy
from orchestrator.connection import Connection, shelve_weights
from orchestrator.flights import Errand, Order
from orchestrator.outcomes import Outcome
from orchestrator.replies import blamed, failure_of
from orchestrator.roster import Member
from orchestrator.runs.record import prefixed
from orchestrator.schedules.base import TWELVE_HOURS
from orchestrator.threads import torch_threads

CPU = torch.device("cpu")


def metrics_of(objective: Objective, counts: Counts, prefix: str = "test") -> Json:
    if not counts:
        return {}
    return prefixed(prefix, {**objective.metrics(counts), "samples": int(counts["count"])})


@dataclass
class Evaluation:
    outcomes: list[Outcome]
    metrics: Json
    by_site: dict[Member, Json]
    by_client: dict[int, Json]


def merge_counts(objective: Objective, outcomes: Sequence[Outcome], prefix: str) -> Evaluation:
    """Counts come from sites, so those that the objective cannot use are that site's failure."""
    total: Counts = {}
    evaluation = Evaluation(list(outcomes), {}, {}, {})
    for outcome in outcomes:
        if outcome.reply is None or not outcome.counts:
            continue
        member = outcome.flight.member
        try:
            evaluation.by_site[member] = metrics_of(objective, outcome.counts, prefix)
            total = add_counts([total, outcome.counts])
        except (LookupError, RuntimeError, TypeError, ValueError, OverflowError) as error:
            refusal = FedspanError(f"its evaluation counts do not fit the objective ({error!r})")
            outcome.failures = dict.fromkeys(outcome.flight.clients, blamed(member.label, refusal))
            continue
        for each in outcome.reply.clients:
            evaluation.by_client[each.client] = prefixed(prefix, each.metrics)
    evaluation.metrics = metrics_of(objective, total, prefix)
    return evaluation


def at_sites(
    connection: Connection,
    members: Sequence[Member],
    order: Order,
    objective: Objective,
    errand: Callable[[int], Errand] = lambda _: Errand(),
) -> Evaluation:
    work = [
        (client, errand(client))
        for member in members
        for position, client in enumerate(member.clients)
        if member.survey is None or member.survey.test[position]
    ]
    outcomes = connection.gather(connection.dispatcher.send(order, work))
    return merge_counts(objective, outcomes, "test")


def evaluate_once(connection: Connection, model: Any) -> Json:
    give_up = time.monotonic() + TWELVE_HOURS
    for _, error in connection.survey(lambda: time.monotonic() < give_up):
        if error:
            raise error
    members = connection.roster.members
    if not any(member.has_test_data for member in members):
        raise FedspanError(
            "no site has held-out data. Give Data a holdout or a test split, or let the site's "
            "function return (train, test)"
        )
    schema = getattr(model, SCHEMA_ATTRIBUTE, None) or connection.agree(model)
    module = build(model, schema, connection.objective, seed=0)
    job = Job(module, Partition.of(module, Learner().kept), Learner(), schema, seed=0)
    weights, frozen = shelve_weights(job, connection.shelf)
    connection.install(job, frozen, source=model)
    order = Order(kind="evaluate", groups={"model": weights.blob}, deadline=TWELVE_HOURS)
    evaluation = at_sites(connection, members, order, connection.objective.prepared(schema, CPU))
    if failures := [error for each in evaluation.outcomes for error in each.failures.values()]:
        raise failure_of("the evaluation failed", failures)
    sites = [{"site": member.name, **metrics} for member, metrics in evaluation.by_site.items()]
    return {**evaluation.metrics, "sites": sites}


class CentralTest:
    """Data that the orchestrator itself evaluates on, with its CPU."""

    def __init__(
        self, test: data.Data, job: Job, frozen: Tensors, objective: Objective, training: Training
    ) -> None:
        self._objective, self._training = objective.prepared(job.schema, CPU), training
        try:
            data.forget()  # its files may have changed since the last run
            self._samples = data.load_test(test, job.schema, objective, CPU)
        except FedspanError as error:
            raise FedspanError(f"test: {error}") from error
        copy = Job(own_copy(job.model), job.partition, job.learner, job.schema, job.seed)
        self._replica = Replica(copy, frozen, CPU)

    def metrics(self, weights: Mapping[str, torch.Tensor]) -> Json:
        self._replica.load(weights)
        with torch_threads(4), torch.random.fork_rng(devices=[]):
            counts = measure(
                self._replica.model, self._objective, self._samples, self._training, CPU
            )
        return metrics_of(self._objective, counts)
