"""Running a task: each worker does its share, and the last to finish writes the site's reply.

A task is safe to run twice. Its reply stays in the workspace, and a second run only reads it.
"""

import time
from dataclasses import replace

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.torch_settings import clean_task
from endpoint_functions.site import capture
from endpoint_functions.site.guards import Guards
from endpoint_functions.site.guards.plain import header_of, written
from endpoint_functions.site.kind import Kind
from endpoint_functions.site.tasks import KINDS
from endpoint_functions.site.transcript import joined
from endpoint_functions.site.worker import Worker
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.wire.mean import Mean, Update
from endpoint_functions.wire.messages import Task, parse
from endpoint_functions.wire.replies import MOST_NOTICES, ClientFailure, Reply
from endpoint_functions.wire.tensors import Tensors, write_tensors


def run_share(workspace: Workspace, task: Task, share: int, slot: int) -> Reply | None:
    """Do one share. Return the reply if it is complete, or None while other shares are open."""
    if (kind := KINDS.get(task.kind)) is None:
        raise FedspanError(f"there is no kind of task named {task.kind!r}")
    with workspace.lock(f"{task.id}.{share}", task.deadline), clean_task(task.launch):
        if reply := workspace.read_reply(task):
            return reply
        # Were a survey to choose its worker's GPU, the first round could give that GPU out twice.
        worker = Worker(workspace, task, None if kind.opens else slot)
        try:
            worker.guards = Guards(worker, kind)
            worker.guards.admit()
            earlier = _read_share(worker, kind, share)
            mean = None if earlier else _work(worker, kind, share)
            if worker.reply.failures and workspace.missing(task):
                raise FedspanError("a blob was lost during the task, which is no client's fault")
            with workspace.lock(task.id, task.deadline):
                return _finish(worker, kind, share, earlier or worker.reply, mean)
        except Exception:
            worker.settle()  # an error may come of the noised work too
            raise
        finally:
            worker.finish()


def _work(worker: Worker, kind: Kind, share: int) -> Update | None:
    started, reply = time.perf_counter(), worker.reply
    parse(kind.arguments, worker.task.arguments, FedspanError, "its task")
    mean = kind.run(worker, share)
    if undeclared := reply.entries.keys() - kind.entries.keys():
        raise FedspanError(f"a task of the kind {kind.name!r} may not send {min(undeclared)!r}")
    reply.training = max(0.0, time.perf_counter() - started - reply.loading)
    if transcript := capture.current():
        reply.output = transcript.parts()
    return mean


def _finish(
    worker: Worker, kind: Kind, share: int, own: Reply, own_mean: Update | None
) -> Reply | None:
    """Make the site's reply if every other share is done. Otherwise leave this one for the last."""
    task, shares, numbers = worker.task, worker.guards.last.shares, range(len(worker.task.shares))
    found = [own if other == share else _read_share(worker, kind, other) for other in numbers]
    parts = [part for part in found if part is not None]
    if len(parts) < len(found):
        worker.settle()
        _set_aside(shares, task, share, written(own, kind), own_mean)
        return None
    reply = _merged(parts, kind)
    set_aside: list[str] = []
    if task.sends and not task.single:
        set_aside, reply.blobs, reply.updates = reply.blobs, [], []
        mean = Mean(worker.learner.summed)
        for other, part in enumerate(parts):  # in this order, whichever finished first
            mean.add(own_mean if other == share and own_mean else _read_mean(shares, part))
        _add_site_update(worker, reply, mean.result())
    reply = worker.guards.from_reply(reply)
    worker.workspace.write_reply(task, reply)
    for path in (*map(shares.blob, set_aside), *(shares.reply(task.id, n) for n in numbers)):
        path.unlink(missing_ok=True)
    return reply


def _read_share(worker: Worker, kind: Kind, share: int) -> Reply | None:
    part = worker.guards.last.shares.read_reply(worker.task, share)
    if part is None:
        return None
    return replace(part, entries={n: kind.entries[n].read(v) for n, v in part.entries.items()})


def _set_aside(
    shares: Workspace, task: Task, share: int, reply: Reply, mean: Update | None
) -> None:
    if mean is not None:
        reply.updates = [header_of(mean, share)]
        reply.blobs = [f"{task.id}.part{share}.{group}" for group in mean.tensors]
        for name, tensors in zip(reply.blobs, mean.tensors.values(), strict=True):
            write_tensors(shares.blob(name), tensors)
    shares.write_reply(task, reply, share)


def _read_mean(shares: Workspace, part: Reply) -> Update:
    (header,) = part.updates
    groups = dict(zip(header.groups, map(shares.tensors, part.blobs), strict=True))
    return Update(tuple(header.clients), header.samples, groups, header.scalars)


def _add_site_update(worker: Worker, reply: Reply, update: Update) -> None:
    task, workspace = worker.task, worker.workspace
    state: dict[str, Tensors] = {}
    if task.residual:
        try:
            state = workspace.read_state(task.residual)
        except FedspanError:
            lost = "its compression residual was purged, and starts again from zero"
            reply.notices = [lost, *reply.notices][:MOST_NOTICES]
    worker.guards.send(reply, 0, update, state)
    if task.residual and state:
        workspace.write_state(task.residual, task, state)
        reply.stateful.append(task.residual.client)


def _bounded(failures: list[ClientFailure]) -> list[ClientFailure]:
    """Of many failures, only those that keep their traceback keep their output."""
    return [
        failure if failure.error.traceback else failure.without_output() for failure in failures
    ]


def _merged(parts: list[Reply], kind: Kind) -> Reply:
    slowest = max(parts, key=lambda part: part.loading + part.training)
    notices = dict.fromkeys(text for part in parts for text in part.notices)
    entries = {n: [p.entries[n] for p in parts if n in p.entries] for n in kind.entries}
    return Reply(
        task=slowest.task,
        device=", ".join(dict.fromkeys(part.device for part in parts)),
        threads=slowest.threads,
        loading=slowest.loading,
        training=slowest.training,
        updates=[header for part in parts for header in part.updates],
        blobs=[name for part in parts for name in part.blobs],
        clients=[result for part in parts for result in part.clients],
        stateful=[owner for part in parts for owner in part.stateful],
        failures=_bounded([failure for part in parts for failure in part.failures]),
        output=joined(output for part in parts for output in part.output),
        notices=list(notices)[:MOST_NOTICES],
        entries={name: kind.entries[name].merge(own) for name, own in entries.items() if own},
    )
