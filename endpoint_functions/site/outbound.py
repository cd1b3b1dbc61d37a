"""The last step of every answer to a request. A task's reply has passed the guards by then."""

from collections.abc import Callable
from dataclasses import replace

from endpoint_functions.bootstrap import has_private_errors
from endpoint_functions.common.atomic import write_json
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.site.guards.limits import kept_back
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.study.leaving import ANSWERS
from endpoint_functions.wire.messages import Json, as_json
from endpoint_functions.wire.replies import MOST_REPLY_BYTES, Reply, overflow_blob

_ONLY_IF_OPEN = {"host": "", "workspace": "", "problem": None}
_SPACE = {"free_bytes", "freed"}


def release(
    workspace: Workspace, operation: str, answer: Json, offer_blobs: Callable[[list[str]], Json]
) -> Json:
    """`offer_blobs` puts a reply's blobs in reach."""
    if unlisted := answer.keys() - {*ANSWERS[operation].fields, *_ONLY_IF_OPEN, "error"}:
        raise FedspanError(f"the answer to {operation!r} may not hold {min(unlisted)!r}")
    if workspace.policy and answer.keys() & _ONLY_IF_OPEN:
        problems = kept_back(workspace, [answer["problem"]] if answer["problem"] else [])
        answer = answer | _ONLY_IF_OPEN | {"problem": next(iter(problems), None)}
    if workspace.policy:  # to the byte, these would show what its logs and replies hold
        answer = answer | {name: _roughly(answer[name]) for name in answer.keys() & _SPACE}
    if has_private_errors():
        answer = _without_output(answer)
    if "reply" not in answer:
        return answer
    reply: Reply = answer["reply"]
    if workspace.reply(reply.task).stat().st_size > MOST_REPLY_BYTES:
        name = overflow_blob(reply.task)
        write_json(workspace.blob(name), as_json(reply))
        reply = Reply(reply.task, blobs=[*reply.blobs, name])
    return {"reply": as_json(reply), "outbound": offer_blobs(reply.blobs)}


def _roughly(size: int) -> int:
    """Rounded up to four binary digits, and to a whole megabyte."""
    shift = max(size.bit_length() - 4, 20)
    return -(-size >> shift) << shift


def _without_output(answer: Json) -> Json:
    """What code prints may quote the data, as the text of an error may."""
    if "error" in answer:
        return {"error": answer["error"] | {"output": ""}}
    if "reply" in answer:
        failures = [failure.without_output() for failure in answer["reply"].failures]
        return {"reply": replace(answer["reply"], output=[], failures=failures)}
    return answer
