"""The extra processes that help a worker with one client. They are kept between clients."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from endpoint_functions.bootstrap import SetupError
from endpoint_functions.train.distributed import batch_job
from endpoint_functions.train.distributed.errors import RankLostError, is_lost_connection
from endpoint_functions.train.distributed.placement import Placement
from endpoint_functions.train.distributed.rendezvous import (
    NODES_STARTED,
    STOP,
    Store,
    for_one_node,
    for_several_nodes,
    store_of_fit,
)

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from endpoint_functions.train.distributed.node import main; main(sys.argv[1])"
)
_WATCH_SECONDS, _READY_SECONDS = 0.1, 0.01
_SECONDS_TO_END = 5


class RankPool:
    """The ranks above 0, as rank 0 sees them. `fit_data_parallel` borrows one through `borrowed`.

    It owns their rendezvous, and the commands that start them: one for the rest of this node, and
    `srun` or `mpiexec` for all other nodes. A command ends as soon as one of its ranks does.
    """

    def __init__(self, placement: Placement, shared_folder: Path) -> None:
        self.placement, self.shared_folder = placement, shared_folder
        self._fits = 0
        self._commands: list[subprocess.Popen[bytes]] = []
        self._launcher: list[str] = []
        self._server: Store | None = None
        if placement.nodes == 1:
            self._rendezvous = for_one_node()
        else:
            self._launcher = batch_job.launcher(placement.nodes)
            self._rendezvous, self._server = for_several_nodes(shared_folder)
        self._store = self._rendezvous.connect()

    def start(self) -> None:
        if self.placement.processes > 1:
            self._start_nodes([])
        if self._launcher:
            self._start_nodes(self._launcher)

    def _start_nodes(self, launcher: list[str]) -> None:
        settings = {
            **vars(self._rendezvous),
            "processes": self.placement.processes,
            "worker": None if launcher else os.getpid(),
        }
        paths = [str(Path(__file__).parents[3]), *map(str, sys.path)]
        program = [sys.executable, "-c", _START, json.dumps(settings, default=str)]
        self._commands.append(
            subprocess.Popen(
                [*launcher, *program, *(path or "." for path in paths)],
                stdin=subprocess.DEVNULL,
                env=batch_job.launcher_environment() if launcher else None,
            )
        )

    def is_whole(self) -> bool:
        return self._is_running() and self._rendezvous.folder.exists()

    def _is_running(self) -> bool:
        return all(command.poll() is None for command in self._commands)

    def order_fit(self, order: Any, seconds: float) -> Store:
        """Give every rank `order`, and wait until all are ready. Returns the store of that fit."""
        self._fits += 1
        store = store_of_fit(self._store, self._fits)
        self._rendezvous.write_order(self._fits, order)
        store.set("ordered", "")
        ready = [f"ready/{rank}" for rank in range(1, self.placement.world_size)]
        give_up = time.monotonic() + seconds
        while not store.check(ready):
            if not self._is_running() or time.monotonic() > give_up:
                raise self._cause([])
            time.sleep(_READY_SECONDS)
        return store

    @contextlib.contextmanager
    def watched(self, abort: Callable[[], None]) -> Iterator[None]:
        """If a rank fails within it, the block raises that rank's error, or `RankLostError`.

        A thread then calls `abort`, because NCCL would leave rank 0 waiting until its time limit.
        """
        done, broken = threading.Event(), threading.Event()

        def watch() -> None:
            while not done.wait(_WATCH_SECONDS):
                if not self._is_running():
                    broken.set()
                    abort()
                    # Rank 0's own connection may be taken up by a wait.
                    (self._server or self._store).set(STOP, "")
                    return

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            try:
                yield
            finally:
                done.set()
                watcher.join()
        except Exception as error:
            # To rank 0, another's failure is a lost connection, which can come before the news.
            if not (broken.is_set() or is_lost_connection(error)):
                raise
            symptoms = [error]
        else:
            if not broken.is_set():
                return
            symptoms = []
        raise self._cause(symptoms)

    def close(self) -> None:
        if self._rendezvous.folder.exists():  # a file store would wait for it to come back
            self._store.set(STOP, "")
        for command in self._commands:
            _end(command)
        del self._store, self._server
        shutil.rmtree(self._rendezvous.folder, ignore_errors=True)

    def _cause(self, symptoms: list[Exception]) -> Exception:
        """A rank writes its error down before it leaves the group, so by now it can be read."""
        errors = self._rendezvous.read_errors()
        if own := [error for error in errors if not is_lost_connection(error)]:
            return own[0]
        status = self._commands[-1].poll()
        if status is not None and self._store.add(NODES_STARTED, 0) < self.placement.nodes - 1:
            return SetupError(
                f"`{shlex.join(self._launcher)}` ended with status {status} before the job's other "
                "nodes answered. Its reason is in the job's output (`fedspan endpoint logs`). They "
                f"must see {sys.executable} and the workspace, and reach {self._rendezvous.address}"
            )
        seen = [str(error).strip().partition("\n")[0][:300] for error in symptoms + errors]
        return RankLostError(
            "one of the processes that train a client together died or stopped answering, perhaps "
            "for lack of memory. If it happens again, lower processes or batch_size"
            + (f". The others saw: {seen[0]}" if seen else "")
        )


def _end(command: subprocess.Popen[bytes]) -> None:
    """Killing `srun` or `mpiexec` can leave their processes behind, so that comes last."""
    for insist in (command.terminate, command.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            command.wait(_SECONDS_TO_END)
            return
        insist()
    command.wait()


_lock = threading.Lock()  # torch.distributed has one default group a process
_kept: list[RankPool] = []


@contextlib.contextmanager
def borrowed(placement: Placement, shared_folder: Path) -> Iterator[RankPool]:
    """The process's pool. After any failure it is closed, and the next is new."""
    with _lock:
        if _kept:
            same = (_kept[0].placement, _kept[0].shared_folder) == (placement, shared_folder)
            if not (same and _kept[0].is_whole()):
                _kept.pop().close()
        is_new = not _kept
        pool = RankPool(placement, shared_folder) if is_new else _kept.pop()
        try:
            if is_new:
                pool.start()
            yield pool
        except BaseException:
            pool.close()
            raise
        _kept.append(pool)


def dismiss() -> None:
    """End the kept processes, unless another thread is using them."""
    if _lock.acquire(blocking=False):
        try:
            while _kept:
                _kept.pop().close()
        finally:
            _lock.release()
