"""Worker processes on this machine. Every local site of every federation shares one pool."""

import fcntl
import functools
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import loky

from endpoint_functions import bootstrap
from endpoint_functions.common.process import declare_replaceable
from orchestrator.transport.channel import WorkerLostError
from orchestrator.transport.pool import ALLOCATOR_SETTINGS, Pool

GRACE_SECONDS = 2.0
"""How long a call that nobody waits for may keep its worker. A new worker takes seconds too."""

_WORKER_ENVIRONMENT = {
    # A library that starts a thread for each core would oversubscribe. Each call sets torch's.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # On a shared machine, threads that spin for long take the cores from those they wait for.
    "GOMP_SPINCOUNT": "3000",
    # Nobody sees a worker's bars, and their lock would outlive it and be warned of.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    **ALLOCATOR_SETTINGS,
}


def _die_when_cut(lifeline: Connection) -> None:
    """Have Linux kill this process group once the pipe's other end closes.

    A thread cannot act while a call holds the GIL. A parent-death signal would not do either: it
    comes as soon as the thread that started the worker ends.
    """
    if sys.platform == "linux":
        end = os.dup(lifeline.fileno())
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def _start_worker(parent: int, lifeline: Connection) -> None:
    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    declare_replaceable()
    os.setpgrp()  # Ctrl-C is the orchestrator's to handle
    _die_when_cut(lifeline)
    # loky would take cached data for a leak, and restart the worker.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = 1 << 62
    gc.disable()
    importlib.import_module("endpoint_functions.entry")
    gc.freeze()
    gc.enable()


def _serve(request: dict[str, Any], folder: str, environment: dict[str, str]) -> dict[str, Any]:
    """Relative paths and fedspan's settings mean what they mean to the user right now."""
    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith("FEDSPAN_")]:
        del os.environ[name]
    os.environ.update(environment)
    return bootstrap.run(request)


class _Worker:
    """An executor of one process, so that its death or replacement disturbs no other."""

    def __init__(self, slot: int) -> None:
        self.slot = slot
        workers_end, self._lifeline = multiprocessing.Pipe(duplex=False)
        self.executor = loky.ProcessPoolExecutor(
            1,
            initializer=_start_worker,
            initargs=(os.getpid(), workers_end),
            env=_WORKER_ENVIRONMENT,
        )
        self.executor.submit(int)  # loky starts the process at the first call
        _stop_at_exit()

    def submit(self, request: dict[str, Any]) -> Future[Any]:
        answer: Future[Any] = Future()

        def relay(running: Future[Any]) -> None:
            if error := running.exception():
                answer.set_exception(_death(error))
            else:
                answer.set_result(running.result())

        settings = {k: v for k, v in os.environ.items() if k.startswith("FEDSPAN_")}
        try:
            self.executor.submit(_serve, request, os.getcwd(), settings).add_done_callback(relay)  # noqa: PTH109
        except loky.BrokenProcessPool as error:  # it died while idle
            answer.set_exception(_death(error))
        return answer

    def kill(self) -> None:
        self.executor.shutdown(wait=False, kill_workers=True)


def _death(error: BaseException) -> WorkerLostError:
    return WorkerLostError(f"a local worker died. {' '.join(str(error).split())[:300]}")


_pool = Pool(_Worker, GRACE_SECONDS)


@functools.cache
def _stop_at_exit() -> None:
    """loky waits for running calls in a hook of this kind. The last one registered runs first."""
    threading._register_atexit(_pool.stop)  # type: ignore[attr-defined]


class LocalChannel:
    def __init__(self, limit: int) -> None:
        """`limit` is how many calls may run at once on this machine."""
        self._limit, self._open = limit, True
        _pool.join(warm=min(limit, 4))

    def call(self, request: dict[str, Any]) -> Future[Any]:
        return _pool.submit(request, self._limit)

    def close(self) -> None:
        if self._open:
            self._open = False
            _pool.leave()
