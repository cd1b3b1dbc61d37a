"""What the SDK's own Executor sends for a job, and what fedspan sends for the same job.

The stand-in can share fedspan's mistakes. The SDK is known to work with the real service, so each
difference from it is a risk, and is listed here with its reason.
"""

import json
import subprocess
import sys

import pytest
from globus_compute_sdk import Client
from globus_sdk.authorizers import NullAuthorizer

from orchestrator.service.client import ServiceClient
from tests.services.machine import ROOT
from tests.transport.globus.scripted import SECONDS, scripted

SUBMIT, REGISTER = "POST /v3/endpoints/ID/submit", "POST /v3/functions"
QUEUES, STATUS = "GET /v2/get_amqp_result_connection_url", "GET /v2/endpoints/ID/status"
CONFIG = {"queue": "debug"}


def with_the_executor(endpoint, calls):
    command = [sys.executable, "-m", "tests.transport.globus.sdk_job"]
    job = json.dumps([endpoint, CONFIG, calls])
    return json.loads(
        subprocess.check_output(command, input=job, text=True, cwd=ROOT, timeout=SECONDS)
    )


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(item) for item in value] if isinstance(value, list) else type(value)


@pytest.mark.services
@pytest.mark.slow
def test_every_difference_from_the_executor_is_accounted_for(connect, endpoints, service):
    calls = [scripted(echo=1), scripted(echo=2)]
    service.reset(record=True)
    channel = connect(endpoints[0].id, endpoint_config=CONFIG)
    answers = [channel.call(call).result(SECONDS) for call in calls]
    channel.close()
    # fedspan alone asks whether a silent endpoint has stopped, as often as the silence lasts.
    ours = [request for request in service.requests() if request["route"] != STATUS]
    service.reset(record=True)
    assert with_the_executor(endpoints[0].id, calls) == answers
    theirs = service.requests()
    assert service.traffic()["new_user_endpoints"] == 1  # for its runtime, which is not fedspan's

    # The SDK first checks its version, which could only refuse. fedspan first reads the endpoint's
    # details, to learn whether it is High Assurance and who wrote its template.
    assert theirs.pop(0)["route"] == "GET /v2/version"
    assert ours.pop(0)["route"] == "GET /v2/endpoints/ID"
    for requests in (ours, theirs):
        assert [request["route"] for request in requests] == [REGISTER, SUBMIT, QUEUES, SUBMIT]

    for requests in (ours, theirs):
        first, second = requests[1]["body"], requests[3]["body"]
        assert "task_group_id" not in first
        assert second.pop("task_group_id")  # each has its own, and the stand-in knew it
        for body in (first, second):
            (body["tasks"],) = body["tasks"].values()  # under its own id for the function
            body["user_runtime"] = shape(body["user_runtime"])  # see submitter.user_runtime
        for request in requests:
            request["headers"].pop("Content-Length", None)  # follows from the runtime's values
    for our, their in zip(ours, theirs, strict=True):
        assert our["body"] == their["body"]
        assert our["headers"] == their["headers"]


def test_the_default_address_is_the_sdks(monkeypatch):
    monkeypatch.delenv("GLOBUS_SDK_ENVIRONMENT", raising=False)
    monkeypatch.delenv("GLOBUS_SDK_SERVICE_URL_COMPUTE", raising=False)
    theirs = Client(authorizer=NullAuthorizer(), do_version_check=False).web_service_address
    assert ServiceClient(None, "unused").address.rstrip("/") == theirs
