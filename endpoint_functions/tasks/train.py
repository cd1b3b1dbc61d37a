"""Training tasks: give each client its turn, check what it made, and fold it in."""

import math
import time
from collections.abc import Mapping

import torch

from endpoint_functions.client import KEPT, Client, begin
from endpoint_functions.errors import FedspanError
from endpoint_functions.measure import add_counts, counts_to_json
from endpoint_functions.objectives import Objective
from endpoint_functions.tasks.report import Report
from endpoint_functions.wire.codecs import codecs_for
from endpoint_functions.wire.mean import Mean, Update, check_tensors
from endpoint_functions.wire.messages import Assignment, Json
from endpoint_functions.wire.patch import write_patch
from endpoint_functions.wire.tensors import Tensors, write_tensors
from endpoint_functions.worker import Worker

_RESIDUAL = "_residual:"


def run(worker: Worker, share: int, report: Report) -> None:
    task = worker.task
    with report.timing_load():
        mean = Mean(worker.job.learner.summed)
        _await_predecessors(worker)
    assignments = task.shares[share]
    budget = worker.site.training.seconds or math.inf
    end = time.monotonic() + budget
    first_slot = sum(len(each) for each in task.shares[:share])
    for done, assignment in enumerate(assignments):
        mean.detach()
        started = time.monotonic()
        stop_at = started + (end - started) / (len(assignments) - done)
        try:
            client, update = _turn(worker, assignment, report, stop_at)
            counts = client.measure() if client.training.evaluate_local else {}
            if task.single:
                reference = assignment.groups.get("model") or task.groups["model"]
                _send(worker, report, first_slot + done, update, reference, client.state)
            if task.kind == "train" and client.state:
                worker.workspace.write_state(assignment, task, client.state)
                report.stateful.append(assignment.client)
        except Exception as error:
            error_json = worker.workspace.describe(error)
            report.failures.append({"client": assignment.client, "error": error_json})
            report.updates = [u for u in report.updates if u["slot"] != first_slot + done]
            continue
        if not task.single:
            mean.add(update)
        if counts:
            report.counts = counts_to_json(add_counts([report.counts, counts]))
        report.clients.append(
            {
                "client": assignment.client,
                "samples": client.samples,
                "loss": client.loss,
                "steps": client.steps,
                "seconds": time.monotonic() - started,
            }
        )
    if not task.single:
        report.folded = mean.result()


def _await_predecessors(worker: Worker) -> None:
    for lock in worker.task.after:
        with worker.workspace.lock(lock, worker.task.deadline):
            pass


def _turn(
    worker: Worker, assignment: Assignment, report: Report, stop_at: float
) -> tuple[Client, Update]:
    """Call the learner, starting the client over if a faster or larger way to step fails."""
    training, replica = worker.site.training, worker.replica
    pieces = 1
    while True:
        replica.arrange(channels_last=replica.suits_channels_last and training.loop is None)
        with report.timing_load():
            client = Client(worker, assignment, pieces=pieces, stop_at=stop_at)
            begin(client)
        try:
            return client, _learn(worker, client)
        except torch.OutOfMemoryError as error:
            pieces *= 2
            own_steps = training.loop or type(worker.objective).feed is not Objective.feed
            if own_steps or pieces > training.batch_size // 2:
                raise FedspanError(
                    f"{worker.device} is out of memory. Lower batch_size, set precision='bf16', "
                    "or give each GPU only one worker"
                ) from error
        except RuntimeError as error:
            if not (replica.channels_last and "view size is not compatible" in str(error)):
                raise
            replica.suits_channels_last = False
            continue
        replica.model.zero_grad()
        torch.cuda.empty_cache()
        worker.notices[:] = [text for text in worker.notices if "ran out of memory" not in text]
        worker.notice(
            f"{worker.device} ran out of memory, so each batch of {training.batch_size} "
            f"is accumulated in {pieces} pieces"
        )


def _learn(worker: Worker, client: Client) -> Update:
    task, job = worker.task, worker.job
    if task.method == "personalize":
        job.learner.personalize(client)
        own = worker.replica.current((*job.partition.shared, *job.partition.kept))
        return Update((client.index,), 1, {"model": own})
    if not client.samples:
        return Update((client.index,), 0, {})
    groups = getattr(job.learner, task.method)(client)
    if not isinstance(groups, Mapping) or groups.keys() != task.sends.keys():
        raise FedspanError(
            f"{type(job.learner).__name__}.{task.method} must return a dict with the groups "
            f"that it is declared to send: {', '.join(task.sends)}"
        )
    tensors = {}
    for group, scope in task.sends.items():
        layout = job.partition.layout(group, scope)
        # Arithmetic may have changed a dtype or the order; a wrong name or shape is a fault.
        known = {
            n: groups[group][n].detach().to(s.dtype)
            for n, s in layout.items()
            if n in groups[group]
        }
        tensors[group] = {**known, **{n: t for n, t in groups[group].items() if n not in known}}
        check_tensors(group, tensors[group], layout)
    if job.partition.kept:
        client.state[KEPT] = worker.replica.current(job.partition.kept)
    scalars = {name: float(value) for name, value in client.scalars.items()}
    if not all(map(math.isfinite, (*scalars.values(), client.loss or 0))):
        raise FedspanError(
            "its loss is NaN or infinite. Lower the learning rate, or look for such values in "
            "its data"
        )
    return Update((client.index,), client.samples, tensors, scalars)


def _header(update: Update, slot: int) -> Json:
    return {
        "slot": slot,
        "clients": update.clients,
        "samples": update.samples,
        "scalars": update.scalars,
    }


def _send(
    worker: Worker,
    report: Report,
    slot: int,
    update: Update,
    reference: str,
    state: dict[str, Tensors],
) -> None:
    """Write an update's blobs. What a lossy codec leaves out goes into `state` for next time."""
    task, workspace = worker.task, worker.workspace
    _, codec = codecs_for(task.compression)
    for group, tensors in update.tensors.items():
        path = workspace.blobs / task.reply_blob(slot, group)
        if task.raw:
            write_tensors(path, tensors)
        else:
            left_out = state.get(_RESIDUAL + group, {})
            residual = write_patch(
                path,
                {name: tensor.cpu() for name, tensor in tensors.items()},
                workspace.tensors(reference) if group == "model" else {},
                codec,
                exact=worker.job.partition.buffers,
                residual={name: tensor.cpu() for name, tensor in left_out.items()},
            )
            if residual:
                state[_RESIDUAL + group] = residual
        report.blobs.append(path.name)
    report.updates.append(_header(update, slot))


def _partial_blob(worker: Worker, share: int, group: str) -> str:
    return f"{worker.task.id}.part{share}.{group}"


def set_aside(worker: Worker, share: int, report: Report) -> None:
    """Leave a share's folded update in the workspace, for the worker that finishes last."""
    if report.folded is None:
        return
    report.partial = _header(report.folded, share)
    for group, tensors in report.folded.tensors.items():
        report.partial_blobs.append(_partial_blob(worker, share, group))
        write_tensors(worker.workspace.blobs / report.partial_blobs[-1], tensors)


def fold_shares(worker: Worker, reports: list[Report], merged: Report) -> None:
    """Fold in the order of the shares, whichever finished first."""
    task, workspace = worker.task, worker.workspace
    if not any(each.folded or each.partial for each in reports):
        return
    mean = Mean(worker.job.learner.summed)
    for share, report in enumerate(reports):
        if report.folded:
            mean.add(report.folded)
        elif part := report.partial:
            groups = task.sends if part["samples"] else ()
            tensors = {g: workspace.tensors(_partial_blob(worker, share, g)) for g in groups}
            mean.add(Update(tuple(part["clients"]), part["samples"], tensors, part["scalars"]))
    state: dict[str, Tensors] = {}
    if task.residual:
        try:
            state = workspace.read_state(task.residual)
        except FedspanError:
            merged.notices.append("its compression residual was purged, and starts again from zero")
    _send(worker, merged, 0, mean.result(), task.groups["model"], state)
    if task.residual and state:
        workspace.write_state(task.residual, task, state)
        merged.stateful.append(task.residual.client)
