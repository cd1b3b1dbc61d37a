"""The few things that a site can be asked to do. Requests and answers are JSON."""

import platform
import shutil
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import torch

from endpoint_functions.bootstrap import SetupError, raise_if_timed_out
from endpoint_functions.common.device import describe_device
from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.common.locks import LockBusyError, NoLocksError
from endpoint_functions.common.process import leave_if_spoiled, worker_number
from endpoint_functions.site import capture, worker
from endpoint_functions.site.outbound import release
from endpoint_functions.site.policy import Policy
from endpoint_functions.site.shares import run_share
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.train.distributed import rank_pool
from endpoint_functions.transfer.carriers import carrier_step
from endpoint_functions.wire import checksums
from endpoint_functions.wire.messages import Json, Shares, Task, parse
from endpoint_functions.wire.patch import read_patch
from endpoint_functions.wire.replies import Hello
from endpoint_functions.wire.tensors import write_stream


def handle(request: Json, root: Path, policy: Policy | None = None) -> Json:
    """`bootstrap.run` calls this with each request and the site's workspace, or the gate does."""
    leave_if_spoiled()
    operation, workspace = request["op"], Workspace(root, request["run"], policy)
    if operation not in _OPERATIONS:
        raise FedspanError(f"there is no operation named {operation!r}")
    if request.get("threads") and request["threads"] != torch.get_num_threads():
        torch.set_num_threads(request["threads"])
    with capture.capturing(request["task"]["launch"]) if operation == "run" else nullcontext():
        try:
            answer = _OPERATIONS[operation](workspace, request)
        except (Exception, SystemExit) as error:
            raise_if_timed_out(error)
            answer = {"error": workspace.describe(error)}

    def offer_blobs(names: list[str]) -> Json:
        return carrier_step(request["inbound"], "offer")(workspace, request["inbound"], names)

    return release(workspace, operation, answer, offer_blobs)


def _hello(workspace: Workspace, request: Json) -> Json:
    checksums.forget()
    try:
        with suppress(LockBusyError), workspace.open().lock("hello", timeout=0):
            pass
    except NoLocksError as error:
        raise SetupError(str(error)) from error
    hello = Hello(
        python=platform.python_version(),
        torch=str(torch.__version__),
        host=platform.node(),
        workspace=str(workspace.root),
        free_bytes=shutil.disk_usage(workspace.root).free,
        held=sorted(path.name for path in workspace.blobs.iterdir())[:1000],
        **describe_device(request["device"], worker_number(request.get("slot"))),
    )
    return vars(hello)


def _carry(workspace: Workspace, request: Json) -> Json:
    """A step of a carrier's own, such as taking one load of chunks."""
    inbound = request["inbound"]
    return carrier_step(inbound, request["step"])(workspace.open(), inbound) or {}


def _run(workspace: Workspace, request: Json) -> Json:
    task, inbound = parse(Task, request["task"], FedspanError, "its task"), request["inbound"]
    carrier_step(inbound, "receive")(workspace.open(), inbound)
    for base, patch, target in request["derive"]:
        _derive(workspace, base, patch, target, task.deadline)
    # This comes first, as blobs that seem to be missing may be on their way with the earlier task.
    if task.after and _is_early(workspace, task):
        return {"early": True}
    if missing := workspace.missing(task):
        return {"missing": missing}
    try:
        if "shares" in task.setup:
            shares = workspace.json(task.setup["shares"])["shares"]
            task = replace(task, shares=parse(Shares, shares, FedspanError, "its task"))
            if missing := workspace.missing(task):
                return {"missing": missing}
        if request["share"] == 0:
            workspace.sweep(task)
        reply = run_share(workspace, task, request["share"], request["slot"])
    except Exception as error:
        raise_if_timed_out(error)
        if missing := workspace.missing(task):  # blobs are verified on use, and removed if damaged
            return {"missing": missing}
        raise
    return {"partial": True} if reply is None else {"reply": reply}


def _derive(workspace: Workspace, base: str, patch: str, target: str, timeout: float) -> None:
    """Make a version from an earlier one and a patch, once for all workers."""
    changes, new = workspace.blob(patch), workspace.blob(target)
    with workspace.lock(target, timeout):
        if workspace.blob(base).exists() and changes.exists() and not new.exists():
            try:
                old = workspace.tensors(base)
                write_stream(new, old.layout, read_patch(changes, old, old.layout))
            except BadReplyError:  # the target stays missing, and is then sent whole
                changes.unlink(missing_ok=True)


def _is_early(workspace: Workspace, task: Task) -> bool:
    """Whether it has overtaken a task that it builds on.

    It waits only for one that is running: waiting for a queued one could hold the only worker.
    """
    for share in task.after:
        with workspace.lock(share, task.deadline):
            pass
    return not all(workspace.reply(earlier).exists() for earlier in task.predecessors)


def _probe(workspace: Workspace, request: Json) -> Json:
    """Whether a worker is at a share right now. The orchestrator asks when it has waited long."""
    try:
        with workspace.open().lock(request["lock"], timeout=0):
            return {"running": False}
    except LockBusyError:
        return {"running": True}


def _clear(workspace: Workspace, request: Json) -> Json:
    worker.forget()
    rank_pool.dismiss()
    return {"freed": workspace.clear(keep_states=request["keep_states"])}


_OPERATIONS: dict[str, Callable[[Workspace, Json], Json]] = {
    "hello": _hello,
    "carry": _carry,
    "run": _run,
    "probe": _probe,
    "clear": _clear,
}
