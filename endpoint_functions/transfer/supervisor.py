"""The program at the far end of an SSH connection, and the frames that both ends speak.

It starts the site's workers, hands them calls, and reads and writes pieces of blobs. It computes
nothing itself, so it answers however busy they are, and ends them when the connection ends.

This file's text is sent down the connection, so it uses only the standard library.
"""

import enum
import io
import json
import os
import queue
import select
import signal
import struct
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

SERVING = b"fedspan: serving\n"
BEAT_SECONDS, SILENT_BEATS = 5.0, 9
"""An end that has nothing to say sends a beat. One that misses this many is given up."""
LARGEST_FRAME = 32 << 20
_HEADER = struct.Struct("!3sBQI")
_MAGIC = b"\xfeds"
_GARBLED = "something else there writes to the connection, such as a launcher that labels lines"
_WORKER = (
    "import sys; from multiprocessing.connection import Connection; "
    "line = Connection(int(sys.argv.pop())); setup = line.recv(); names = {'__name__': 'worker'}; "
    "exec(compile(setup['supervisor'], 'fedspan-supervisor', 'exec'), names); "
    "names['work'](line, setup)"
)


class Kind(enum.IntEnum):
    """A frame has a kind, a number that its answer repeats, a line of JSON and then any bytes."""

    BEAT = 0
    CALL = 1
    KILL = 2
    WRITE = 3
    READ = 4
    DONE = 5
    FAILED = 6
    LOST = 7


class BrokenLinkError(Exception):
    """The other end is silent, or sends what is no frame."""


class _Listener(io.RawIOBase):
    """Counts silence in beats and not by a clock, so time spent suspended is nobody's fault."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self.missed = descriptor, 0
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._poll.poll(BEAT_SECONDS * 1000):
            self.missed += 1
            if self.missed >= SILENT_BEATS:
                raise BrokenLinkError(f"it was silent for {BEAT_SECONDS * SILENT_BEATS:g} s")
        self.missed = 0
        return os.readv(self._descriptor, [buffer])


class Link:
    """Frames over two byte streams. Sending never blocks, and one thread receives."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.listener = _Listener(incoming)
        self.reader, self._outgoing = io.BufferedReader(self.listener), outgoing
        self._unsent: queue.SimpleQueue[tuple[Kind, int, bytes, bytes] | None] = queue.SimpleQueue()

    def send(self, kind: Kind, number: int, about: object = None, content: bytes = b"") -> None:
        self._unsent.put((kind, number, json.dumps(about).encode() + b"\n", content))

    def close(self) -> None:
        self._unsent.put(None)

    def write(self, content: bytes) -> None:
        rest = memoryview(content)
        while rest:
            rest = rest[os.write(self._outgoing, rest) :]

    def keep_sending(self) -> None:
        with suppress(OSError):  # the receiving thread finds out why
            while frame := self._next():
                kind, number, about, content = frame
                header = _HEADER.pack(_MAGIC, kind, number, len(about) + len(content))
                # In one write, as TCP holds back a second small packet until the first has arrived.
                # Slurm holds back output until its line ends.
                self.write(b"".join((header, about, content, b"\n")))

    def _next(self) -> tuple[Kind, int, bytes, bytes] | None:
        try:
            return self._unsent.get(timeout=BEAT_SECONDS)
        except queue.Empty:
            return Kind.BEAT, 0, b"\n", b""

    def frames(self) -> Iterator[tuple[Kind, int, bytes, bytes]]:
        """Each frame but the beats, until the stream ends."""
        while len(header := self.reader.read(_HEADER.size)) == _HEADER.size:
            magic, kind, number, size = _HEADER.unpack(header)
            if magic != _MAGIC or kind > max(Kind):
                raise BrokenLinkError(_GARBLED)
            if size > LARGEST_FRAME:
                raise BrokenLinkError(f"it sent {size:,} bytes at once, past {LARGEST_FRAME:,}")
            about = self.reader.readline(size)
            content, end = self.reader.read(size - len(about)), self.reader.read(1)
            if not end:
                return
            if end != b"\n":
                raise BrokenLinkError(_GARBLED)
            if kind != Kind.BEAT:
                yield Kind(kind), number, about, content


class GuardedProcess(subprocess.Popen[bytes]):
    """A process without a terminal. It and its children end with this one, however that ends."""

    def __init__(self, command: list[str], **options: Any) -> None:
        super().__init__(command, start_new_session=True, bufsize=0, **options)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", 'read line; kill -s KILL -- "-$0"', str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._ending = threading.Lock()

    def end(self) -> None:
        with self._ending:
            if self._guard.returncode is None:
                self._guard.communicate(b"\n")
        self.kill()


def how_it_ended(status: int) -> str:
    return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"


def _bootstrap(setup: dict[str, Any]) -> ModuleType:
    module = ModuleType("fedspan_bootstrap")
    exec(compile(setup["bootstrap"], "fedspan-bootstrap", "exec"), vars(module))
    return module


def work(line: Connection, setup: dict[str, Any]) -> None:
    """A worker's whole life."""
    os.set_inheritable(line.fileno(), False)
    bootstrap = _bootstrap(setup)
    while True:
        line.send_bytes(json.dumps(bootstrap.run(json.loads(line.recv_bytes()))).encode())
        if process := sys.modules.get("endpoint_functions.common.process"):
            process.declare_replaceable()


class _Worker:
    def __init__(self, setup: dict[str, Any]) -> None:
        self._line, theirs = Pipe()
        flags = sys.orig_argv[1:-2]  # what `python` gave the interpreter, without -c and its text
        with theirs:
            self.process = GuardedProcess(
                [sys.executable, *flags, "-P", "-c", _WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=setup["environment"] | dict(os.environ),
            )
        self._setup: dict[str, Any] | None = setup
        self._output: deque[bytes] = deque(maxlen=3)
        self._reading = threading.Thread(target=self._read_output, daemon=True)
        self._reading.start()

    def _read_output(self) -> None:
        with io.BufferedReader(self.process.stdout) as output:  # type: ignore[type-var]
            while line := output.readline(300):
                self._output.append(line)

    def call(self, request: bytes) -> bytes | None:
        """None if it died. A child that it has forked may keep the line open all the same."""
        with suppress(OSError, EOFError):
            if self._setup:
                self._line.send(self._setup)
                self._setup = None
            self._output.clear()
            self._line.send_bytes(request)
            while self.process.poll() is None:
                if self._line.poll(0.5):
                    return self._line.recv_bytes()
        return None

    def cause_of_death(self, *, private: bool) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.process.end()
        self._reading.join(1)
        last = "" if private else b"".join(self._output.copy()).decode(errors="replace").strip()
        ended = f"a worker ended with {how_it_ended(self.process.wait())}"
        return f"{ended}, after it printed: {last}" if last else ended


class _Supervisor:
    def __init__(self, link: Link, setup: dict[str, Any]) -> None:
        self._link, self._setup, self._bootstrap = link, setup, _bootstrap(setup)
        self._workers: dict[int, _Worker] = {}

    def handle(self, kind: Kind, number: int, about: Any, content: bytes) -> None:
        workspace = self._bootstrap.workspace_path(about.get("workspace"))
        try:
            if kind == Kind.CALL:
                if (slot := about["slot"]) not in self._workers:
                    self._workers[slot] = _Worker(self._setup)
                call = (self._workers[slot], number, content)
                threading.Thread(target=self._call, args=call, daemon=True).start()
            elif kind == Kind.KILL:
                if worker := self._workers.pop(about["slot"], None):
                    worker.process.end()
                self._link.send(Kind.DONE, number)
            else:
                workspace = workspace.expanduser().absolute()
                path = _inside(workspace, about["path"])
                if kind == Kind.WRITE:
                    self._bootstrap.prepare_worker(workspace)
                    _write(workspace, path, about, content)
                piece = _read(path, about) if kind == Kind.READ else b""
                self._link.send(Kind.DONE, number, None, piece)
        except Exception as error:
            self._link.send(Kind.FAILED, number, self._bootstrap.describe_error(error, workspace))

    def _call(self, worker: _Worker, number: int, request: bytes) -> None:
        if (answer := worker.call(request)) is None:
            private = self._bootstrap.has_private_errors()
            self._link.send(Kind.LOST, number, worker.cause_of_death(private=private))
        else:
            self._link.send(Kind.DONE, number, None, answer)


def _inside(workspace: Path, relative: str) -> Path:
    if Path(relative).is_absolute() or ".." in Path(relative).parts:
        raise ValueError(f"{relative!r} is not in the workspace")
    return workspace / relative


def _write(workspace: Path, path: Path, about: dict[str, Any], piece: bytes) -> None:
    """Pieces gather in a draft, and the last makes it the blob. Any of them may come twice."""
    if path.exists():
        return
    draft = _inside(workspace, about["draft"])
    for folder in (path.parent.parent, path.parent, draft.parent):
        folder.mkdir(mode=0o700, exist_ok=True)
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(about["offset"])
        file.write(piece)
    if about["last"]:
        draft.replace(path)


def _read(path: Path, about: dict[str, Any]) -> bytes:
    """A blob that is gone has no bytes."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(about["offset"])
        return file.read(about["size"])
    return b""


def serve(setup: dict[str, Any]) -> None:
    """`setup` has this file's text and `bootstrap.py`'s, and the workers' number and variables."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        sys.exit("srun started several copies of Python. Give it --ntasks 1")
    if setup["workers"] > 1:  # each would start a thread for every core
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        setup["environment"]["OMP_NUM_THREADS"] = str(max(1, cores // setup["workers"]))
    link = Link(0, os.dup(1))
    os.dup2(2, 1)
    link.write(SERVING)
    threading.Thread(target=link.keep_sending, daemon=True).start()
    supervisor = _Supervisor(link, setup)
    with suppress(BrokenLinkError, OSError):
        for kind, number, about, content in link.frames():
            supervisor.handle(kind, number, json.loads(about), content)
    os._exit(0)  # which ends the workers
