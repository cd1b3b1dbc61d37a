"""`Federation.call`: the user's function, once, whose result leaves as it is or in a sum."""

from pydantic import JsonValue

from endpoint_functions.code.unpack import CodeLoader
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.entries.analyses import leaves
from endpoint_functions.entries.sums import Sums
from endpoint_functions.objectives import Objective
from endpoint_functions.site.kind import Kind
from endpoint_functions.site.worker import Worker
from endpoint_functions.study.terms import Closed
from endpoint_functions.wire.results import as_tensors
from endpoint_functions.wire.tensors import write_tensors

_HEADER_BYTES = 512  # for each tensor, at most


class Arguments(Closed, frozen=True):
    code: str = ""
    """The package with the function and its arguments. A locked site reads only the two below."""
    function: dict[str, JsonValue] = {}  # noqa: RUF012
    values: list[JsonValue] = []  # noqa: RUF012
    data: bool = False


def _result(worker: Worker) -> object:
    workspace, asked = worker.workspace, Arguments(**worker.task.arguments)
    with worker.timing_load():
        if workspace.policy:
            function, arguments = workspace.policy.approved.call(asked.function, asked.values)
        else:
            function, arguments = CodeLoader(workspace.blob, workspace.code).load(asked.code)
        if asked.data:
            from endpoint_functions.statistics.sources import frame_of  # slow to import

            arguments = [frame_of(worker.site.clients, Objective()), *arguments]
    return function(*arguments)


def add_up(worker: Worker, share: int) -> None:
    if not share:
        worker.reply.entries["result"] = leaves(_result(worker))


def call(worker: Worker, share: int) -> None:
    task, workspace = worker.task, worker.workspace
    tensors, name = as_tensors(_result(worker)), task.reply_blob(0, "result")
    size = sum(tensor.nbytes + _HEADER_BYTES for tensor in tensors.values())
    if size > task.result_limit:
        raise FedspanError(
            f"the result has {size:,} bytes, and the limit is {task.result_limit:,}. Return less, "
            "or fetch it in several calls"
        )
    write_tensors(workspace.blob(name), tensors)
    worker.reply.blobs.append(name)


KINDS = [
    Kind(
        name="call",
        run=call,
        arguments=Arguments,
        occasion="For `call`",
        fields={"blobs": "whatever the function returns"},
        opens=True,
        in_study=lambda study: study.calls and not study.secure_sum,
    ),
    Kind(
        name="greet",
        run=lambda worker, share: None,
        occasion="Before `call` with a secure sum",
        fields={"member": "its public key"},
        opens=True,
        in_secure_sum=True,
        in_study=lambda study: study.calls,
    ),
    Kind(
        name="sum",
        run=add_up,
        arguments=Arguments,
        occasion="For `call` with a secure sum",
        entries={"result": Sums("the keys of whatever the function returns, and its numbers")},
        in_secure_sum=True,
        in_study=lambda study: study.calls,
    ),
]
