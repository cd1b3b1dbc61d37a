"""Sharing calls between worker processes that fedspan itself starts, here or over SSH."""

import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, Protocol

from endpoint_functions.common.allocator import LARGEST_ON_HEAP

# glibc would give each round's freed tensors back, and fault every page in again in the next.
ALLOCATOR_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(LARGEST_ON_HEAP),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class Worker(Protocol):
    slot: int
    """The lowest number that no other worker has. It chooses the worker's GPU."""

    def submit(self, request: dict[str, Any]) -> Future[Any]:
        """It fails as a `Channel`'s call does, and the worker is then replaced."""

    def kill(self) -> None: ...


@dataclass(eq=False)
class _Call:
    request: dict[str, Any]
    limit: int
    answer: Future[Any] = field(default_factory=Future)
    abandon: threading.Timer | None = None

    @property
    def site(self) -> object:
        return self.request.get("run")  # each site has a folder of its own


class Pool:
    def __init__(self, start_worker: Callable[[int], Worker], grace: float) -> None:
        """A call that nobody waits for keeps its worker for `grace` seconds."""
        self._start_worker, self._grace = start_worker, grace
        self._lock = threading.RLock()
        self._idle: list[Worker] = []
        self._busy: dict[_Call, Worker] = {}
        self._queue: deque[_Call] = deque()
        self._users = 0
        self._served: dict[int, object] = {}
        """By slot, the site of the worker's last call, whose data and state it may hold."""

    def join(self, warm: int) -> None:
        with self._lock:
            self._users += 1
            while len(self._idle) + len(self._busy) < warm:
                self._idle.insert(0, self._new_worker())

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.stop()

    def stop(self, error: BaseException | None = None) -> None:
        """End the workers. With an error, the calls that were not answered fail with it."""
        with self._lock:
            calls = [*self._busy, *self._queue]
            workers, self._idle, self._busy = [*self._idle, *self._busy.values()], [], {}
            self._queue.clear()
            for worker in workers:
                worker.kill()
        for call in calls:
            if call.abandon:
                call.abandon.cancel()
            if error:
                with contextlib.suppress(InvalidStateError):
                    call.answer.set_exception(error)

    def submit(self, request: dict[str, Any], limit: int) -> Future[Any]:
        """It waits while `limit` calls run."""
        call = _Call(request, limit)
        call.answer.add_done_callback(lambda _: self._abandoned(call))
        with self._lock:
            self._queue.append(call)
            self._advance()
        return call.answer

    def _new_worker(self) -> Worker:
        taken = {worker.slot for worker in (*self._idle, *self._busy.values())}
        return self._start_worker(next(slot for slot in itertools.count() if slot not in taken))

    def _advance(self) -> None:
        while self._queue and len(self._busy) < self._queue[0].limit:
            call = self._next_call()
            self._queue.remove(call)
            if call.answer.cancelled():
                continue
            worker = self._busy[call] = self._worker_for(call)
            self._served[worker.slot] = call.site
            running = worker.submit({**call.request, "slot": worker.slot})
            running.add_done_callback(functools.partial(self._finished, call))

    def _next_call(self) -> _Call:
        """The first, unless its site's worker is busy and another site's is waiting for a call."""
        first, idle = self._queue[0], {self._served.get(worker.slot) for worker in self._idle}
        if first.site in idle or all(c.site != first.site for c in self._busy):
            return first
        return next((call for call in self._queue if call.site in idle), first)

    def _worker_for(self, call: _Call) -> Worker:
        if not self._idle:
            return self._new_worker()
        own = [worker for worker in self._idle if self._served.get(worker.slot) == call.site]
        worker = (own or self._idle)[-1]
        self._idle.remove(worker)
        return worker

    def _finished(self, call: _Call, running: Future[Any]) -> None:
        error = running.exception()
        with self._lock:
            if call.abandon:
                call.abandon.cancel()
            if worker := self._busy.pop(call, None):
                worker.kill() if error else self._idle.append(worker)
            self._advance()
        with contextlib.suppress(InvalidStateError):
            if error:
                call.answer.set_exception(error)
            else:
                call.answer.set_result(running.result())

    def _abandoned(self, call: _Call) -> None:
        with self._lock:
            if call in self._busy:
                call.abandon = threading.Timer(self._grace, self._evict, [call])
                call.abandon.daemon = True
                call.abandon.start()

    def _evict(self, call: _Call) -> None:
        with self._lock:
            if worker := self._busy.pop(call, None):
                worker.kill()
            self._advance()
