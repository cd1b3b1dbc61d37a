"""The `Channel` to one site's workers, which all share one connection and so one batch job."""

import json
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.transfer.supervisor import Kind
from orchestrator.transport.pool import Pool
from orchestrator.transport.ssh.connection import Connection, json_of
from orchestrator.transport.ssh.login import Login

GRACE_SECONDS = 10.0
"""How long a call that nobody waits for may keep its worker. A new one is slow on a cluster."""


class SshChannel:
    """It connects at the first call, and again at the first one after a connection has ended."""

    def __init__(self, login: Login, workers: int) -> None:
        self._login, self._workers = login, workers
        self._pool = Pool(lambda slot: _Worker(self, slot), GRACE_SECONDS)
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._closed = False

    def call(self, request: dict[str, Any]) -> Future[Any]:
        return self._pool.submit(request, self._workers)

    def ask(self, kind: Kind, about: dict[str, Any], content: bytes = b"") -> Future[bytes]:
        """Ask the supervisor, which needs no free worker."""
        try:
            return self._connected().ask(kind, about, content)
        except FedspanError as error:
            failed: Future[bytes] = Future()
            failed.set_exception(error)
            return failed

    def kill(self, slot: int) -> None:
        if self._connection:
            self._connection.ask(Kind.KILL, {"slot": slot})

    def queue_note(self) -> str | None:
        return self._connection.queue_note if self._connection else None

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._pool.stop(_closed())
        if self._connection:
            self._connection.close()

    def _connected(self) -> Connection:
        with self._lock:
            if self._closed:
                raise _closed()
            last = self._connection
            if last and not last.error:
                return last
            # All calls fail with a connection, so that a refused login is not tried for each.
            self._connection = Connection(
                self._login, self._workers, self._pool.stop, proven=bool(last and last.proven)
            )
            return self._connection


def _closed() -> FedspanError:
    return FedspanError("its connection was closed")


@dataclass
class _Worker:
    """The supervisor starts a slot's process at its first call."""

    channel: SshChannel
    slot: int

    def submit(self, request: dict[str, Any]) -> Future[Any]:
        answer: Future[Any] = Future()

        def relay(done: Future[bytes]) -> None:
            try:
                answer.set_result(json_of(done.result()))
            except FedspanError as error:
                answer.set_exception(error)

        content = json.dumps(request).encode()
        self.channel.ask(Kind.CALL, {"slot": self.slot}, content).add_done_callback(relay)
        return answer

    def kill(self) -> None:
        self.channel.kill(self.slot)
