"""What a task's result or status means for its call: an answer, a retry, or advice."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from globus_compute_sdk.serialize import JSONData

from endpoint_functions.common.bounded_json import refuse_deep
from endpoint_functions.common.errors import BadReplyError, FedspanError
from orchestrator.service.errors import SEE_LOGS, function_not_permitted, quote
from orchestrator.transport.channel import UnreachableError, WorkerLostError

JSON = JSONData()  # type: ignore[no-untyped-call]
PENDING = object()
RESULT_LIFETIME_SECONDS = 1800


def outcome_of_result(failed: bool, text: str) -> Any:
    """The call's answer, or the `FedspanError` that it ends with."""
    if failed:
        return task_failure(text)
    # A result's header picks its decoder, and every decoder but JSON's can run code.
    if text.startswith(JSON.identifier):
        with contextlib.suppress(ValueError):
            refuse_deep(text.encode())
            return JSON.deserialize(text)
    return BadReplyError(
        "the endpoint sent a result that is not JSON, and it was not opened. "
        "Check that it runs globus-compute-endpoint 4.19 or newer, unmodified"
    )


def outcome_of_status(status: Mapping[str, Any], age_seconds: float) -> Any:
    """Like `outcome_of_result`, or `PENDING`."""
    state = str(status.get("status", "unknown")).lower()
    ended = state in ("success", "failed")
    text = status.get("exception" if state == "failed" else "result")
    if ended and text is not None:
        return outcome_of_result(state == "failed", str(text))
    # The SDK takes "unknown" for pending, so it means expired only once that is possible.
    if ended or (state == "unknown" and age_seconds >= RESULT_LIFETIME_SECONDS):
        reason = quote(str(status.get("reason", state)))
        return UnreachableError(
            f"the service no longer has the task's result ({reason}). It keeps one for 30 minutes"
        )
    return PENDING


def task_failure(text: str) -> FedspanError:
    """The meaning of a failed task. fedspan's own function returns its exceptions as data."""
    last = text[-100_000:].rpartition("Traceback from attempt:")[2].rstrip("-\n")
    if mismatch := re.search(
        r"Manager version info (.*) does not match interchange.*info (.*)", last
    ):
        return FedspanError(
            f"the workers run {quote(mismatch[1])}, but the endpoint runs {quote(mismatch[2])}. "
            "Give the workers' environment the endpoint's minor version of Python and exactly "
            "its Parsl: pip install parsl==VERSION"
        )
    if refusal := re.search(r"Failed to start block \d+:(.*?)(?:\nError \d+:|\Z)", last, re.S):
        said = quote(re.split(r"(?i)stderr[:=]", refusal[1])[-1])
        if re.search(r"(?i)timed out|unable to contact", said):
            return UnreachableError(f"the scheduler is not answering: {said}. {SEE_LOGS}")
        return FedspanError(
            f"the scheduler refused the job: {said}\nAt the site, run `fedspan endpoint register "
            "NAME` again with the right --account, --partition, --walltime or --gpus"
        )
    if "workers failed to register" in last:
        return FedspanError(
            f"the job ended before its workers connected: {quote(last.split('Error 1:')[-1])}\n"
            f"Check the endpoint's --setup lines and its --interface. {SEE_LOGS}"
        )
    if "BadStateException" in last or last.startswith("Failed to start task"):
        return WorkerLostError(
            f"the workers' job failed: {quote(last.split('Error 1:')[-1])}\n"
            f"Check the endpoint's --setup lines. {SEE_LOGS}"
        )
    if "ManagerLost" in last:
        return WorkerLostError(
            "the workers' job or node went away (walltime, preemption or cancellation). "
            "If a task needs longer than a job lasts, raise --walltime or set Training(seconds=)"
        )
    if "WorkerLost" in last:
        return WorkerLostError(
            "the worker died, most often for lack of memory. Lower batch_size, or give the "
            f"endpoint more memory or fewer workers. {SEE_LOGS}"
        )
    if "AppTimeout" in last:
        return FedspanError(
            "the task outlasted the endpoint's GC_TASK_TIMEOUT. "
            "Ask the site to raise it, or set Training(seconds=) below it"
        )
    if "not permitted on endpoint" in last:
        return function_not_permitted(quote(last))
    return FedspanError(f"the endpoint could not run the task: {quote(last)}\n{SEE_LOGS}")
