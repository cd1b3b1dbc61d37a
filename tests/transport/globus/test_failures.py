"""Failures are classified from the text of Parsl's own exceptions."""

from types import SimpleNamespace

import pytest
from globus_compute_endpoint.exception_handling import get_error_string
from parsl.executors.errors import BadStateException
from parsl.executors.high_throughput.errors import ManagerLost, VersionMismatch, WorkerLost
from parsl.jobs.errors import TooManyJobFailuresError
from parsl.providers.errors import SubmitException

from endpoint_functions.common.errors import FedspanError
from orchestrator.transport.channel import UnreachableError, WorkerLostError
from orchestrator.transport.globus.channel import GlobusChannel
from orchestrator.transport.globus.outcomes import PENDING, outcome_of_status, task_failure

ENDPOINT = "6f1c1c0e-58a5-4b0b-9d0e-2f6c1d3b7a11"


def bad_job(text):
    failures = TooManyJobFailuresError(f"Error 1:\n\t{text}\n")
    return BadStateException(SimpleNamespace(label="engine"), failures)


def refused(stderr):
    return bad_job(f"Failed to start block 0: {SubmitException('job', 'failed', '', stderr, 1)}")


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (WorkerLost(0, "node"), WorkerLostError, "memory"),
        (ManagerLost(b"pool", "node"), WorkerLostError, "walltime"),
        (bad_job("EXIT CODE: 137"), WorkerLostError, "137"),
        (
            refused("sbatch: error: Invalid account"),
            FedspanError,
            "job: sbatch: error: Invalid acc",
        ),
        (refused("qsub: Unknown queue"), FedspanError, "job: qsub: Unknown queue"),
        (refused("sbatch: Socket timed out"), UnreachableError, "not answering"),
        (bad_job("MISSING since the workers failed to register"), FedspanError, "--interface"),
        (
            BadStateException(
                SimpleNamespace(label="engine"),
                VersionMismatch("py.v=3.13 parsl.v=2026.02.23", "py.v=3.11 parsl.v=2026.10.26"),
            ),
            FedspanError,
            "run py.v=3.11 parsl.v=2026.10.26, but the endpoint runs py.v=3.13 parsl.v=2026.02.23.",
        ),
        (ValueError("odd"), FedspanError, "ValueError: odd"),
    ],
)
def test_each_failure_has_its_kind_and_next_step(error, kind, words):
    try:
        raise error
    except Exception:
        failure = task_failure(get_error_string())
    assert type(failure) is kind
    assert words in str(failure)


def test_a_task_that_the_service_does_not_know_is_pending_until_it_could_have_expired():
    for status in ({"status": "unknown"}, {}):
        assert outcome_of_status(status, age_seconds=29 * 60) is PENDING
        assert type(outcome_of_status(status, age_seconds=31 * 60)) is UnreachableError
    assert outcome_of_status({"status": "waiting-for-nodes"}, age_seconds=1e6) is PENDING
    assert outcome_of_status({"status": "SUCCESS", "result": "11\n[1]"}, age_seconds=0) == [1]


def test_a_site_cannot_flood_or_steer_the_terminal():
    message = str(task_failure("x" * 5_000_000 + "\x1b[2Jend"))
    assert len(message) < 2000
    assert "\x1b" not in message


def test_bad_requests_fail_at_once_without_a_connection():
    channel = GlobusChannel(ENDPOINT)
    assert "10 MB" in str(channel.call({"text": '"' * 2_600_000}).exception(0))
    assert "JSON" in str(channel.call({"raw": b"bytes"}).exception(0))
    channel.close()
    assert "closed" in str(channel.call({}).exception(0))


def test_bad_settings_are_refused_when_the_channel_is_built():
    with pytest.raises(FedspanError, match="endpoint_config"):
        GlobusChannel(ENDPOINT, endpoint_config={"queue": object()})
    with pytest.raises(FedspanError, match="fedspan login"):
        GlobusChannel(ENDPOINT, identity="nobody-saved-this")
