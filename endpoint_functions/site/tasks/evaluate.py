"""Evaluation tasks: measure the model on some parts of each client's data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from endpoint_functions.common.device import raise_if_task_is_over
from endpoint_functions.data import Samples
from endpoint_functions.data.loading import opened, rows_in, source_key
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.splits.holdout import Mask
from endpoint_functions.entries.sums import Measured
from endpoint_functions.job.approved import patients_in
from endpoint_functions.learners import Learner
from endpoint_functions.objectives.whole_client import metrics_of
from endpoint_functions.site.kind import ANY_UNIT, Kind
from endpoint_functions.site.tasks.analyses import check_pooled
from endpoint_functions.site.worker import Worker
from endpoint_functions.statistics.columns import places_among
from endpoint_functions.statistics.variables import categories_with_gaps
from endpoint_functions.study.analyses import Analysis
from endpoint_functions.study.profile import Profile
from endpoint_functions.study.terms import Closed, Study
from endpoint_functions.train.batched.choice import pooled_training
from endpoint_functions.train.client import Client
from endpoint_functions.train.distributed.sharded import everywhere
from endpoint_functions.train.measure import Counts, add_counts, measure
from endpoint_functions.train.private.client import client_for
from endpoint_functions.train.private.evaluation import as_counts, exact_table
from endpoint_functions.wire.messages import Assignment, Json
from endpoint_functions.wire.replies import ClientResult

MOST_CLIENTS_LISTED = 1000
ByPrefix = dict[str, Counts]


class Arguments(Closed, frozen=True):
    parts: dict[Literal["test", "validation"], Literal["test", "validation", "all"]]
    """For each prefix of the history, the samples that it is about."""
    totals_only: bool = False
    """Nobody wants each client's own metrics, so small clients are measured in one pass."""
    global_model: bool = False
    """The learner does not first fit the model to each client."""
    spread: Annotated[int, Field(ge=1, le=10**6)] = 2
    """A private locked site spends one of so many parts of its held-out patients' budget."""
    with_table: bool = False
    """An open site adds the table that such a site sends, so that the two can be pooled."""
    group: Annotated[list[str], Field(min_length=2)] | None = None
    """A column, the value whose samples count, and the other groups, to tell AA from Aa."""


def evaluate(worker: Worker, share: int) -> None:
    with worker.timing_load():
        worker.replica.arrange(channels_last=False)
    assignments, arguments = worker.task.shares[share], worker.task.arguments
    listed = len(worker.task.clients) <= MOST_CLIENTS_LISTED and not arguments.get("totals_only")
    is_plain = not (
        listed or worker.workspace.policy or arguments.get("with_table") or arguments.get("group")
    )
    total = _in_one_pass(worker, assignments) if is_plain else None
    if total is None:
        total = _client_by_client(worker, assignments, listed=listed)
    worker.reply.entries = {prefix: counts for prefix, counts in total.items() if counts}


def _client_by_client(
    worker: Worker, assignments: Sequence[Assignment], *, listed: bool
) -> ByPrefix:
    parts: dict[str, str] = worker.task.arguments["parts"]
    total: ByPrefix = {prefix: {} for prefix in parts}
    for assignment in assignments:
        with worker.failing_alone(assignment.client):
            measured = everywhere(_with_model(worker, assignment), _of_client)
            metrics: dict[str, float] = {}
            for prefix, counts in measured.items():
                if counts and listed:
                    own = metrics_of(worker.objective, counts).items()
                    metrics |= {f"{prefix}_{k}": v for k, v in own if isinstance(v, int | float)}
            total = {prefix: add_counts([total[prefix], measured[prefix]]) for prefix in parts}
            if metrics:
                worker.reply.clients.append(ClientResult(assignment.client, metrics=metrics))
    return total


def _of_client(worker: Worker, client: Client) -> ByPrefix:
    asked, policy = Arguments(**worker.task.arguments), worker.workspace.policy
    if policy and policy.is_private:
        return _noised(worker, client, asked, policy.profile)
    if policy:
        policy.count_evaluation()
    measured: ByPrefix = {}
    for prefix, part in asked.parts.items():
        chosen = _in_group(worker, client.index, part, *asked.group) if asked.group else ()
        samples = filter(len, worker.samples_to_measure(client.index, part, chosen))
        measured[prefix] = _measure(worker, client, samples)
        if asked.with_table and measured[prefix]:
            measured[prefix] |= as_counts(worker.objective, _table(worker, client, part), None)
    return measured


def _in_group(worker: Worker, client: int, part: str, by: str, *values: str) -> list[Mask]:
    """At a locked site, no group is a few patients, and nor is the rest beside all the groups."""
    from endpoint_functions.statistics.sources import whole_column  # slow to import

    own, objective = worker.site.clients[client - worker.site.first_client], worker.site.objective
    read = partial(whole_column, own, objective, normalize_name(by))
    found = worker.remembered((by, source_key(own)), lambda: categories_with_gaps(read()))
    train, parts = opened(own, objective).train, rows_in(own, objective, part)
    codes = [found.codes[rows if raw is train else rows + len(train)] for raw, rows in parts]
    wanted = places_among(found.names, values)[0]
    if policy := worker.workspace.policy:
        check_pooled(worker)
        least, whose = policy.profile.min_count, patients_in(own, objective, part)
        every = np.concatenate(codes)
        sizes = {code: len(np.unique(whose[every == code])) for code in range(len(found.names))}
        shown = sorted((code for code in sizes if sizes[code] >= least), key=sizes.__getitem__)
        is_rest_small = 0 < len(np.unique(whose[~np.isin(every, shown)])) < least
        wanted = wanted if wanted in shown[is_rest_small:] else -1
    return [(own == wanted) & (own >= 0) for own in codes]


def _under_study(arguments: Json, study: Study) -> Json:
    if group := arguments.get("group"):
        study.check_names(Analysis(method="evaluate", by=group[0]))
    return arguments


def _noised(worker: Worker, client: Client, asked: Arguments, profile: Profile) -> ByPrefix:
    """No patient is in two parts, so one charge pays for all. An empty part is sent as zeros."""
    assert worker.accountant is not None
    tables = {prefix: _table(worker, client, part) for prefix, part in asked.parts.items()}
    sizes = {prefix: profile.samples_in(part) for prefix, part in asked.parts.items()}
    unit, epsilon = worker.unit_of(client.index)[0], None
    if any(sizes.values()):
        epsilon = worker.accountant.charge_evaluation(unit, asked.spread)
    return {
        prefix: as_counts(worker.objective, table, epsilon if sizes[prefix] else None)
        | {"count": torch.tensor(sizes[prefix])}
        for prefix, table in tables.items()
    }


def _table(worker: Worker, client: Client, part: str) -> Tensor:
    site, samples = worker.site, worker.samples_to_measure(client.index, part)
    own = site.clients[client.index - site.first_client]
    patients = torch.from_numpy(patients_in(own, site.objective, part)) if samples else None
    model, device = client.model, client.device
    return exact_table(model, worker.objective, samples, patients, device, worker.notice)


def _in_one_pass(worker: Worker, assignments: Sequence[Assignment]) -> ByPrefix | None:
    """None where that might not give what their own turns would. Those also name any failure."""
    has_own_models = _is_personal(worker) or any(part.groups for part in assignments)
    personalizes = type(worker.learner).personalize is not Learner.personalize
    if has_own_models or personalizes or worker.training.shard:
        return None
    clients = tuple(assignment.client for assignment in assignments)
    measured = {}
    try:
        client = _with_model(worker, assignments[0])
        for prefix, part in worker.task.arguments["parts"].items():
            with worker.timing_load():
                samples = worker.pooled_to_measure(clients, part)
            if samples is None:
                return None
            if (training := pooled_training(worker, samples)) is None:
                return None
            client.training = training
            measured[prefix] = _measure(worker, client, [samples])
    except Exception as error:
        raise_if_task_is_over(error, worker.device)
        return None
    return measured


def _is_personal(worker: Worker) -> bool:
    return worker.learner.personal or bool(worker.job.roles.kept)


def _with_model(worker: Worker, assignment: Assignment) -> Client:
    """The client, with the model that it is to be measured on."""
    with worker.timing_load():
        own = assignment if _is_personal(worker) else replace(assignment, state=None)
        client = client_for(worker, own)
        # A private test site has no budget for training.
        may_train = worker.site.trains or worker.accountant is None
        if may_train and not worker.task.arguments.get("global_model"):
            worker.learner.personalize(client)
    return client


def _measure(worker: Worker, client: Client, parts: Iterable[Samples]) -> Counts:
    return add_counts(
        measure(
            client.model, worker.objective, samples, client.training, client.device, worker.notice
        )
        for samples in parts
    )


_COUNTS = Measured(
    "counts by class, and scores in groups, where every count is 0 or at least {min_count}"
)
KINDS = [
    Kind(
        name="evaluate",
        run=evaluate,
        arguments=Arguments,
        occasion="For an evaluation",
        entries={"test": _COUNTS, "validation": _COUNTS},
        fields={"clients": "sums over its samples, such as the loss and how many were right"},
        private_by=ANY_UNIT,
        in_secure_sum=True,
        in_study=lambda study: study.has_model,
        under_study=_under_study,
    )
]
