"""Turning serialized calls into tasks at the service."""

import contextlib
import hashlib
import inspect
import platform
from collections.abc import Mapping, Sequence
from typing import Any

from globus_compute_sdk import Client
from globus_sdk.authorizers import NullAuthorizer

from endpoint_functions import bootstrap
from endpoint_functions.common.errors import FedspanError
from orchestrator.service.client import SDK_VERSION, ServiceClient
from orchestrator.service.errors import UnexplainedRefusalError
from orchestrator.support.home import NamedFiles

_JSON_RESULTS = ["globus_compute_sdk.serialize.concretes.JSONData"]
_FUNCTIONS: NamedFiles[str] = NamedFiles(
    "functions", "id of a function", "It will be registered again", lambda id: str(id)
)
# Every field is filled in, because the endpoint reads some of them whatever its template.
_FIXED = {
    "globus_compute_sdk_version": "4.19.0",
    "globus_sdk_version": "4.4.0",
    "python_version": "3.11.0",
    "python": {
        "version": "3.11.0",
        "version_description": "3.11.0",
        "version_tuple": [3, 11, 0],
        "version_info": [3, 11, 0, "final", 0],
        "implementation": "CPython",
        "compiler": "unknown",
    },
    "platform": {
        "architecture": ["64bit", "ELF"],
        "machine": "unknown",
        "node": "fedspan",
        "platform": "unknown",
        "processor": "unknown",
        "release": "unknown",
    },
}


class Submitter:
    """Submits one channel's tasks, on that channel's sending thread.

    It owns the two ids that the service issues and a submit names: the task group, which comes
    with the first answer, and the function, which is saved for later runs. The service does not
    say how long either lasts or how it refuses a stale one. So after a refusal that has no other
    explanation, the submit is tried without the group, and then with a new function.
    """

    def __init__(self, client: ServiceClient, endpoint_config: Mapping[str, Any]) -> None:
        self._client, self._endpoint_config = client, endpoint_config
        self._fields: dict[str, Any] = {}
        self._registration: dict[str, Any] = {}
        self._function_key = ""
        self.group: str | None = None

    def submit(self, payloads: Sequence[str]) -> list[str]:
        """Send the payloads in one request, and return their task ids."""
        if not self._fields:
            self._prepare()
        function, is_new = self._function()
        if self.group:
            with contextlib.suppress(UnexplainedRefusalError):
                return self._submit(function, payloads, task_group_id=self.group)
        try:
            return self._submit(function, payloads)
        except UnexplainedRefusalError as refusal:
            if is_new or "function" not in str(refusal).lower():
                raise
        return self._submit(self._register(), payloads)

    def _submit(self, function: str, payloads: Sequence[str], **fields: str) -> list[str]:
        self.group, tasks = self._client.submit(function, payloads, self._fields | fields)
        return tasks

    def _prepare(self) -> None:
        client = self._client
        try:
            details = client.endpoint_details()
        except UnexplainedRefusalError:  # an endpoint may take tasks from users it tells nothing
            details = {}
        source = inspect.getsource(bootstrap)
        self._registration = {
            "function_name": "run",
            "function_code": source,
            "serialized": False,
            "meta": {"python_version": platform.python_version(), "sdk_version": SDK_VERSION},
        }
        bound_to = client.endpoint if details.get("high_assurance") else None
        if bound_to:
            self._registration["ha_endpoint_id"] = bound_to
        described = repr((client.address, client.account.key, bound_to, source))
        self._function_key = hashlib.sha256(described.encode()).hexdigest()
        self._fields = {
            "create_queue": True,
            "user_runtime": user_runtime(details),
            "result_serializers": _JSON_RESULTS,
        }
        if self._endpoint_config:
            self._fields["user_endpoint_config"] = self._endpoint_config

    def _function(self) -> tuple[str, bool]:
        """The function's id, and whether it was registered just now."""
        account, key = self._client.account, self._function_key
        with account.lock:
            if key not in account.functions:
                try:
                    account.functions[key] = _FUNCTIONS.read(key)
                except FedspanError:
                    return self._register(), True
            return account.functions[key], False

    def _register(self) -> str:
        function = self._client.register_function(self._registration)
        self._client.account.functions[self._function_key] = function
        with contextlib.suppress(FedspanError):  # a read-only home costs a registration per run
            _FUNCTIONS.write(self._function_key, {"id": function})
        return function


def user_runtime(endpoint_details: Mapping[str, Any]) -> dict[str, Any]:
    """The service starts another user endpoint, with workers and batch jobs of its own, for each
    value of this field. So it changes only where the endpoint's template has a use for it."""
    template = str(endpoint_details.get("user_config_template"))
    written_by_fedspan = "FEDSPAN_PRIVATE_ERRORS" in template
    if written_by_fedspan and "user_runtime" not in template:
        return _FIXED
    # A facility's template may choose the workers' Python by these versions.
    batch: Any = (
        Client(authorizer=NullAuthorizer(), do_version_check=False).create_batch().prepare()
    )
    return {**batch["user_runtime"], "platform": _FIXED["platform"]}
