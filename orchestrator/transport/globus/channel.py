"""A site behind a Globus Compute endpoint.

This does not use the SDK's `Executor`, which merges tasks past the size limit, stops
for good at one refusal, unpickles results, matches them only twice a second and blocks exit.
"""

import contextlib
import json
import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any

from globus_compute_sdk.serialize import ComputeSerializer

from endpoint_functions.common.errors import FedspanError
from orchestrator.service.client import ServiceClient
from orchestrator.service.errors import TemporaryError, offline
from orchestrator.service.identities import credentials_for
from orchestrator.transport.channel import UnreachableError
from orchestrator.transport.globus.outcomes import (
    JSON,
    PENDING,
    outcome_of_result,
    outcome_of_status,
)
from orchestrator.transport.globus.results import Listener
from orchestrator.transport.globus.submitter import Submitter

REQUEST_BYTES = 9_950_000  # the service's 10 MB, less room for the other fields
_TASKS_PER_REQUEST = 128
_FIRST_CHECK_SECONDS = 5.0
_LONGEST_CHECK_SECONDS = 60.0
_FIRST_POLL_SECONDS = 0.5
# A round's calls come in a quick run, one for each site and task, and share a request.
_QUIET_SECONDS, _LONGEST_GATHERING_SECONDS = 0.03, 0.5


@dataclass(frozen=True)
class _Call:
    future: Future[Any]
    payload: str
    size: int


@dataclass(frozen=True)
class _Task:
    future: Future[Any]
    group: str | None
    submitted_at: float  # by the wall clock, which goes on while a laptop sleeps


class GlobusChannel:
    """The `Channel` to one endpoint, for all the sites that are there.

    It owns the calls that wait to be sent and the tasks that wait for a result. One thread sends
    calls in batches and checks on tasks during a silence, and a `Listener` receives results on
    another. Neither keeps Python alive.
    """

    def __init__(
        self,
        endpoint: str,
        *,
        identity: str | None = None,
        endpoint_config: Mapping[str, Any] | None = None,
    ) -> None:
        try:
            config = json.loads(json.dumps(dict(endpoint_config or {})))
        except (TypeError, ValueError) as error:
            raise FedspanError(f"endpoint_config must be a dict of JSON values: {error}") from None
        self._room = REQUEST_BYTES - len(json.dumps(config))
        self._closed = threading.Event()
        self._client = ServiceClient(
            credentials_for(identity), endpoint, identity=identity, closed=self._closed
        )
        self._pacer = self._client.account.pacer
        self._submitter = Submitter(self._client, config)
        self._changed = threading.Condition()
        self._unsent: deque[_Call] = deque()
        self._open: dict[str, _Task] = {}
        # A result can overtake the answer that tells its task's id.
        self._early: dict[str, Any] | None = None
        self._heard_at = self._checked_at = self._called_at = time.monotonic()
        self._gap = False  # a result may have been missed since the last check
        self._fetch_failed = False
        self._sender = threading.Thread(target=self._work, name="fedspan-globus", daemon=True)
        self._listener: Listener | None = None

    def call(self, request: dict[str, Any]) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            payload = ComputeSerializer.pack_buffers(
                [JSON.serialize([request]), JSON.serialize({})]
            )
        except (TypeError, ValueError) as error:
            return _settle(future, FedspanError(f"a request must be JSON: {error}"))
        # The payload is ASCII, and travels as a string inside more JSON.
        size = len(payload) + payload.count('"') + payload.count("\\") + 16
        if size > self._room:
            message = f"a request of {size:,} bytes is past Globus Compute's limit of 10 MB"
            return _settle(future, FedspanError(message))
        with self._changed:
            if self._closed.is_set():
                return _settle(future, _closed())
            self._unsent.append(_Call(future, payload, size))
            self._called_at = time.monotonic()
            if self._sender.ident is None:
                self._sender.start()
            self._changed.notify()
        return future

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            abandoned = [call.future for call in self._unsent]
            abandoned += [task.future for task in self._open.values()]
            self._unsent.clear()
            self._open.clear()
            self._changed.notify()
        for future in abandoned:
            _settle(future, _closed())

    def _work(self) -> None:
        while not self._closed.is_set():
            with self._changed:
                wait = self._until_check()
                if not self._unsent and (wait is None or wait > 0):
                    if not self._closed.is_set():
                        self._changed.wait(wait)
                    continue
            if wait is not None and wait <= 0:
                self._check()
            if self._unsent:
                self._send()
        if self._listener:
            self._listener.stop()
        self._client.close()

    def _send(self) -> None:
        self._gather()
        calls = self._take_batch()
        if not calls:
            return
        try:
            tasks = self._submitter.submit([call.payload for call in calls])
        except FedspanError as error:
            self._early = None
            for call in calls:
                _settle(call.future, _for_caller(error))
            return
        group = self._submitter.group
        with self._changed:
            self._heard_at = time.monotonic()
            for task, call in zip(tasks, calls, strict=True):
                self._open[task] = _Task(call.future, group, time.time())
            early, self._early = self._early or {}, None
        for task, outcome in early.items():
            self._finish(task, outcome)
        if self._closed.is_set():
            self.close()
        elif group and (self._listener is None or self._listener.group != group):
            self._listen_to(group)

    def _gather(self) -> None:
        """Wait for the request rate, and then for a pause in the calls."""
        self._closed.wait(self._pacer.delay())
        give_up = time.monotonic() + _LONGEST_GATHERING_SECONDS
        while (pause := min(self._called_at + _QUIET_SECONDS, give_up) - time.monotonic()) > 0:
            if self._closed.wait(pause):
                return

    def _listen_to(self, group: str) -> None:
        if self._listener:
            self._listener.stop()
        self._listener = Listener(self._client, group, self._on_result, self._on_gap)
        try:
            self._listener.start()
        except RuntimeError:  # a login node's limit on threads; polling does without
            self._listener.disconnected = True

    def _take_batch(self) -> list[_Call]:
        calls: list[_Call] = []
        room = self._room
        with self._changed:
            while self._unsent and self._unsent[0].size <= room and len(calls) < _TASKS_PER_REQUEST:
                call = self._unsent.popleft()
                if not call.future.cancelled():
                    calls.append(call)
                    room -= call.size
            self._early = {} if calls else None
        return calls

    def _until_check(self) -> float | None:
        """Checks cost requests, so they thin out as a silence grows."""
        if not self._open:
            return None
        if self._gap:
            return 0
        least = _FIRST_POLL_SECONDS if self._must_poll() else _FIRST_CHECK_SECONDS
        last = max(self._checked_at, self._heard_at)
        pause = min(max(least, (last - self._heard_at) / 2), _LONGEST_CHECK_SECONDS)
        return last + pause - time.monotonic()

    def _must_poll(self) -> bool:
        """Whether some open task's result will not come from the listener."""
        listener = self._listener
        if listener is None or listener.disconnected or self._fetch_failed:
            return True
        return any(task.group != listener.group for task in self._open.values())

    def _check(self) -> None:
        """Fetch results that the listener may have missed, and notice a stopped endpoint."""
        with self._changed:
            self._open = {key: task for key, task in self._open.items() if not task.future.done()}
            missed, self._gap = self._gap or self._must_poll(), False
        quiet = time.monotonic() - self._heard_at
        if missed:
            self._fetch()
        due = quiet >= _FIRST_CHECK_SECONDS and self._pacer.delay() == 0  # tasks go first
        if self._open and due and self._is_offline():
            self._fetch()
            self._fail_open_tasks(offline(self._client.endpoint))
        self._checked_at = time.monotonic()

    def _is_offline(self) -> bool:
        try:
            return self._client.endpoint_status() == "offline"
        except FedspanError:  # this says nothing about the tasks, whose results may still come
            return False

    def _fetch(self) -> None:
        with self._changed:
            tasks = dict(self._open)
        ids = list(tasks)
        self._fetch_failed = False
        try:
            for start in range(0, len(ids), _TASKS_PER_REQUEST):
                statuses = self._client.task_statuses(ids[start : start + _TASKS_PER_REQUEST])
                for task, status in statuses.items():
                    outcome = outcome_of_status(status, time.time() - tasks[task].submitted_at)
                    if outcome is not PENDING:
                        self._finish(task, outcome)
        except TemporaryError:
            self._fetch_failed = True
        except FedspanError as error:  # such as a login that no longer meets a policy
            self._fail_open_tasks(error)

    def _fail_open_tasks(self, error: FedspanError) -> None:
        with self._changed:
            lost, self._open = self._open, {}
        for task in lost.values():
            _settle(task.future, _for_caller(error))

    def _on_gap(self) -> None:
        with self._changed:
            self._gap = True
            self._changed.notify()

    def _on_result(self, task: str, failed: bool, text: str) -> None:
        self._finish(task, outcome_of_result(failed, text))

    def _finish(self, task: str, outcome: Any) -> None:
        with self._changed:
            self._heard_at = time.monotonic()
            waiting = self._open.pop(task, None)
            if waiting is None and self._early is not None:
                self._early[task] = outcome
        if waiting is not None:
            _settle(waiting.future, outcome)


def _for_caller(error: FedspanError) -> FedspanError:
    """A new exception for each call, of the kind that the `Channel` protocol names."""
    kind = UnreachableError if isinstance(error, TemporaryError) else FedspanError
    return kind(*error.args)


def _closed() -> FedspanError:
    return FedspanError("the connection to the endpoint was closed")


def _settle(future: Future[Any], outcome: Any) -> Future[Any]:
    with contextlib.suppress(InvalidStateError):  # cancelled: nobody waits any more
        if isinstance(outcome, FedspanError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
    return future
