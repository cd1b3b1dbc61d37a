"""What a site's `Privacy` means for its tasks, whatever else the orchestrator says.

Privacy by sample or group lies in `train.private`. By client it is here: each client's change is
clipped, and their sum is noised.
"""

from dataclasses import replace

import torch

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.learners import Learner
from endpoint_functions.privacy.accountant import Work
from endpoint_functions.site.guards.base import Guard, State
from endpoint_functions.site.worker import Worker
from endpoint_functions.train.own_loss import has_own_loss
from endpoint_functions.train.private import refusals
from endpoint_functions.train.private.randomness import SecretRandom
from endpoint_functions.wire.mean import Update, working_dtype
from endpoint_functions.wire.replies import Spent

ONE_RELEASE = Work("client", rate=1.0, steps=1)
"""The orchestrator knows who takes part in a round, so sampling clients earns nothing."""

_SAMPLES = "_samples"


class PrivacyGuard(Guard):
    def admit(self) -> None:
        """Refuse a task that would run the model on training samples without noise."""
        worker, task, kind = self.worker, self.task, self.kind
        site, privacy = worker.site, worker.site.privacy
        assert privacy is not None
        if site.pools_clients:
            raise RefusalError("a private site does not pool its clients. Use FedAvg")
        if privacy.unit not in kind.private_by:
            raise RefusalError(
                f"a task of the kind {kind.name!r} would not be private by {privacy.unit}, so the "
                "site refuses it. Use an algorithm such as FedAvg"
            )
        if not all(0 <= client - site.first_client < len(site.clients) for client in task.clients):
            raise RefusalError("its task names a client that it does not have")
        parts = [*task.arguments.get("parts", {}).values()]
        if len(set(parts)) < len(parts) or ("all" in parts and (site.trains or len(parts) > 1)):
            raise RefusalError(
                "a private site measures only its held-out samples, and each once, as its training "
                "samples' loss has no budget. Evaluate on 'test' or 'validation'"
            )
        if kind.trains:
            refusals.refuse_training(privacy, site.training)
            if privacy.unit != "client":
                refuse_own_loss(worker.learner)
        if kind.trains or "parts" in task.arguments:
            refusals.refuse_objective(privacy, site.objective)
            if privacy.unit == "client":
                _admit_by_client(worker)

    def from_client(self, update: Update, state: State) -> Update:
        if state:  # a later task can build on it
            self.worker.settle()
        if not is_by_client(self.worker):
            return update
        # A client that weighed more in the mean would need more noise. Its size travels beside it.
        clipped, size = _clipped_change(self.worker, update), update.samples
        return replace(clipped, samples=min(size, 1), scalars={_SAMPLES: size})

    def from_site(self, update: Update) -> Update:
        if not self.worker.site.secure_sum:  # whose masks may yet keep it back
            self.worker.settle()
        return _with_noise(self.worker, update) if is_by_client(self.worker) else update


def spent_at(worker: Worker) -> list[Spent]:
    site, accountant = worker.site, worker.accountant
    every = range(site.first_client, site.first_client + len(site.clients))
    found = accountant.spent(worker.task.clients or every) if accountant else []
    return [Spent(*entry) for entry in found]


def _admit_by_client(worker: Worker) -> None:
    task = worker.task
    refuse_learner_by_client(worker.learner, keeps=bool(worker.job.roles.kept))
    if task.kind == "evaluate" and not task.sends:
        return
    if dict(task.sends) != ({"model": "weights"} if task.kind == "train" else {}):
        raise RefusalError("under privacy by client, a site sends only its model")
    if len(set(task.clients)) < len(task.clients):
        raise RefusalError("under privacy by client, a client counts once in a sum")
    # A share has no noise until the last one is done, and a later task could name its blob.
    if worker.workspace.policy and len(task.shares) > 1:
        raise RefusalError(
            "under privacy by client, a locked site trains on one worker. Give it workers=1"
        )
    worker.replica.train(worker.replica.model)
    refusals.refuse_model(worker.replica.model)


def refuse_own_loss(learner: Learner) -> None:
    if has_own_loss(learner):
        raise RefusalError(
            f"{type(learner).__name__}.loss sees batches and the client's state together, so what "
            "it keeps of them would have no noise. Put the loss into an Objective, which is clipped"
        )


def refuse_learner_by_client(learner: Learner, *, keeps: bool) -> None:
    if keeps or learner.personal or type(learner).personalize is not Learner.personalize:
        raise RefusalError(
            "under privacy by client, a client's own model has no noise, so it can be neither "
            "measured nor sent. Use an algorithm such as FedAvg, or unit='sample'"
        )
    if dict(learner.sends) != {"model": "weights"}:
        raise RefusalError(
            "privacy by client clips the change of the model, and this algorithm's clients send "
            "something else. Use FedAvg, FedProx or a server optimizer, or unit='sample'"
        )


def is_by_client(worker: Worker) -> bool:
    return worker.site.privacy is not None and worker.site.privacy.unit == "client"


def _clipped_change(worker: Worker, update: Update) -> Update:
    """From one client's weights to its change, of at most the clip's norm. Buffers have none."""
    assert worker.accountant is not None
    if not update.samples:
        return update
    [client] = update.clients
    worker.accountant.refuse_overspending(client, ONE_RELEASE)
    start, trained = worker.received()["model"], update.tensors["model"]
    change = {name: torch.zeros_like(start[name]) for name in worker.layouts["model"]}
    for name in worker.job.roles.parameters:
        if start[name].dtype != working_dtype(start[name].dtype):
            raise RefusalError(
                f"{name} is in half precision, whose rounding would undo the clipping. Use "
                "model.float(), with precision='bf16' if you like"
            )
        change[name] = trained[name].detach() - start[name]
    parameters = [change[name] for name in worker.job.roles.parameters]
    norm = torch.stack([torch.linalg.vector_norm(part) for part in parameters]).norm()
    clip = worker.accountant.privacy.clip
    for part in parameters:
        if norm.isfinite():
            part.mul_(clip / norm.clamp(min=clip))
        else:  # an error would tell that this client's data diverges
            part.zero_()
    return Update(update.clients, update.samples, {"model": change})


def _with_noise(worker: Worker, update: Update) -> Update:
    """From the mean of the clients' clipped changes back to weights."""
    assert worker.accountant is not None
    if not update.samples:
        return Update(update.clients, 0, {})
    noise = worker.accountant.charge(update.clients, ONE_RELEASE)
    deviation = noise * worker.accountant.privacy.clip / update.samples
    weights, secret = dict(worker.received()["model"]), SecretRandom()
    for name in worker.job.roles.parameters:
        change = update.tensors["model"][name].to(weights[name].device).flatten().clone()
        secret.add_noise(change, deviation)
        weights[name] = weights[name] + change.view(weights[name].shape)
    ordered = {name: weights[name] for name in worker.layouts["model"]}
    return Update(update.clients, int(update.scalars[_SAMPLES]), {"model": ordered})
