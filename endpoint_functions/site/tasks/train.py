"""Tasks that call the learner for each client in turn, and send back what it makes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.entries.sums import Measured
from endpoint_functions.learners import Learner
from endpoint_functions.learners.fedprox import ProximalLearner
from endpoint_functions.site.guards.plain import refuse_infinite_loss
from endpoint_functions.site.kind import ANY_UNIT, Kind
from endpoint_functions.site.worker import Worker
from endpoint_functions.study.differences import refusal_of
from endpoint_functions.study.leaving import SPENT
from endpoint_functions.study.terms import Closed, Study
from endpoint_functions.train.batched.steps import Trained
from endpoint_functions.train.client import KEPT, Client, reported_by, tensors_of
from endpoint_functions.train.cohort import Batching, Turn, Work, train_cohort
from endpoint_functions.train.measure import Counts, add_counts
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.replies import ClientResult


def train(worker: Worker, share: int) -> Update | None:
    work = partial(_call_learner, worker, "train")
    return _take_turns(worker, share, work, worker.learner.summed, _batching(worker))


def ask(worker: Worker, share: int) -> Update | None:
    """`Round.ask`: another method of the learner. It leaves the clients' state as it was."""
    method, learner = worker.task.arguments["method"], worker.learner
    if method.startswith("__") or not callable(getattr(type(learner), method, None)):
        raise FedspanError(f"{type(learner).__name__} has no method {method!r} to ask for")
    return _take_turns(worker, share, partial(_call_learner, worker, method), learner.summed)


def personalize(worker: Worker, share: int) -> Update | None:
    """Send each client's own model, with the parts that it otherwise keeps."""

    def own_model(client: Client) -> Update:
        worker.learner.personalize(client)
        weights = tensors_of(client, worker.layouts["model"])
        return Update((client.index,), client.samples, {"model": weights})

    return _take_turns(worker, share, own_model)


def _batching(worker: Worker) -> Batching | None:
    """None where each client's own update is needed."""

    def accept(update: Update, trained: list[Trained], seconds: float) -> Update:
        update = worker.guards.from_client(update, {})
        worker.reply.clients += [ClientResult(*own, seconds=seconds) for own in trained]
        return update

    needs_each = worker.task.single or not worker.guards.safe_on_a_mean
    mu = None if needs_each else _proximal_term(worker.learner)
    return None if mu is None else Batching(mu, accept)


def _proximal_term(learner: Learner) -> float | None:
    """None for a learner that does more than train, with or without FedProx's pull."""
    if type(learner) is ProximalLearner:
        return learner.mu
    return 0.0 if type(learner) is Learner else None


def _take_turns(
    worker: Worker,
    share: int,
    work: Work,
    summed: frozenset[str] = frozenset(),
    batching: Batching | None = None,
) -> Update | None:
    task = worker.task
    first = sum(map(len, task.shares[:share]))
    local: Counts = {}

    def accept(turn: Turn) -> Update | None:
        nonlocal local
        update, counts = _accept(worker, turn, first + turn.place)
        local = add_counts([local, counts])
        return None if task.single else update

    mean = train_cohort(worker, task.shares[share], work, accept, summed=summed, batching=batching)
    if local:
        worker.reply.entries["local"] = local
    return None if task.single else mean


def _accept(worker: Worker, turn: Turn, position: int) -> tuple[Update, Counts]:
    """The client's update, and the counts of its own model if `evaluate_local` asks for them."""
    task, reply, assignment, client = worker.task, worker.reply, turn.assignment, turn.client
    update = worker.guards.from_client(turn.update, client.state)
    result = _result_of(worker, client)
    refuse_infinite_loss(result.loss or 0)
    trains = task.kind == "train"
    counts = client.measure() if trains and client.training.evaluate_local else {}
    if task.single:
        worker.guards.send(reply, position, update, client.state)
    if trains and client.state:
        try:
            worker.write_state(assignment, client)
        except Exception:  # without its state, the client's update must not count
            reply.updates = [header for header in reply.updates if header.position != position]
            raise
        reply.stateful.append(assignment.client)
    reply.clients.append(replace(result, seconds=turn.seconds))
    return update, counts


def _result_of(worker: Worker, client: Client) -> ClientResult:
    """A private site keeps the loss, and whatever else the user's code made of the data."""
    if worker.site.privacy:
        steps = 0 if worker.training.loop else client.steps
        return ClientResult(client.index, client.samples, steps=steps)
    metrics = reported_by(client)
    return ClientResult(client.index, client.samples, client.loss, client.steps, metrics=metrics)


def _call_learner(worker: Worker, method: str, client: Client) -> Update:
    if not client.samples:
        return Update((client.index,), 0, {})
    try:
        groups = getattr(worker.learner, method)(client)
    except ValueError as error:
        # Only trying tells: BatchNorm can train on one image, but not on one row.
        if client.samples > 1 or "more than 1 value per channel" not in str(error):
            raise
        worker.notice("a client with one sample sits out, as BatchNorm cannot train on it")
        client.samples, client.loss, client.state = 0, None, {}
        return Update((client.index,), 0, {})
    if not isinstance(groups, Mapping) or groups.keys() != worker.layouts.keys():
        raise FedspanError(
            f"{type(worker.learner).__name__}.{method} must return a dict with the groups "
            f"that it is declared to send: {', '.join(worker.layouts)}"
        )
    for group, own in groups.items():
        is_loose = isinstance(own, dict) and not all(map(torch.is_tensor, own.values()))
        if is_loose or not isinstance(own, Mapping):
            raise FedspanError(f"its learner's {group!r} must be a dict of tensors by name")
    if kept := worker.job.roles.kept:
        client.state[KEPT] = tensors_of(client, kept)
    scalars = {name: float(value) for name, value in client.scalars.items()}
    return Update((client.index,), client.samples, {g: groups[g] for g in worker.layouts}, scalars)


class _Method(Closed, frozen=True):
    method: str


def _approved_method(arguments: Json, study: Study) -> Json:
    if arguments["method"] not in study.asks:
        raise refusal_of(
            [f"it is asked for the learner's {arguments['method'][:64]!r}"], study.code
        )
    return arguments


_UPDATE = "the update: the model's weights after training or gradients, and the algorithm's sums"
_LEARNED = {
    "updates": _UPDATE,
    "blobs": _UPDATE,
    "clients": "its number of samples and steps, and without privacy its mean loss",
    "spent": SPENT,
}
KINDS = [
    Kind(
        name="train",
        run=train,
        occasion="In each round",
        entries={"local": Measured("with evaluate_local, what an evaluation tells")},
        fields=_LEARNED,
        trains=True,
        private_by=ANY_UNIT,
        in_secure_sum=True,
        in_study=lambda study: study.has_model,
    ),
    Kind(
        name="ask",
        run=ask,
        arguments=_Method,
        occasion="When the algorithm asks a second time",
        fields=_LEARNED,
        trains=True,
        private_by=("sample", "group"),
        in_study=lambda study: study.asks,
        under_study=_approved_method,
    ),
    Kind(
        name="personalize",
        run=personalize,
        occasion="For an algorithm with personal models",
        fields=_LEARNED | dict.fromkeys(("updates", "blobs"), "this site's own model, whole"),
        trains=True,
        private_by=("sample", "group"),
        in_study=lambda study: study.personal,
    ),
]
