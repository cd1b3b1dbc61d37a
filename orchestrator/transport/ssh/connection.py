"""One run of `ssh`, from the login to whatever ends it."""

import io
import itertools
import json
import os
import re
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from endpoint_functions.common.bounded_json import refuse_deep
from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.common.text import printable
from endpoint_functions.transfer.supervisor import (
    SERVING,
    BrokenLinkError,
    GuardedProcess,
    Kind,
    Link,
    how_it_ended,
)
from orchestrator.transport.caller import error_at_site
from orchestrator.transport.channel import UnreachableError, WorkerLostError
from orchestrator.transport.ssh.login import LOGGED_IN, STARTED, Login, program

MOST_LINES_OF_CHATTER = 100_000
_SSH_FAILED = 255
_OUTAGE = re.compile(
    r"Connection (refused|closed|reset)|timed out|No route|unreachable|Broken pipe|closed by remote"
)
_NO_SUCH_HOST = re.compile(r"Could not resolve|not known|name resolution")


class Connection:
    """Its futures fail as a `Channel`'s do. Its threads never keep Python alive."""

    def __init__(
        self, login: Login, workers: int, on_end: Callable[[FedspanError], None], *, proven: bool
    ) -> None:
        """`proven` says that this login has worked, so that trouble is likelier to pass."""
        self._login, self._program, self._on_end = login, program(workers), on_end
        self.proven, self._logged_in, self._serving = proven, False, False
        self.error: FedspanError | None = None
        self._said: deque[str] = deque(maxlen=20)
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future[bytes]] = {}
        self._lock = threading.Lock()
        try:
            self._process = process = GuardedProcess(
                login.command(len(self._program)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},  # a jump host's ssh would ask
            )
        except OSError as error:
            raise FedspanError(
                f"ssh cannot be started here ({error.strerror}). Install OpenSSH's client"
            ) from error
        assert process.stdin and process.stdout and process.stderr
        self._input, self._output, self._errors = process.stdin, process.stdout, process.stderr
        self._link = Link(self._output.fileno(), self._input.fileno())
        self._reading_errors = _started(self._read_errors)
        _started(self._run)

    @property
    def queue_note(self) -> str | None:
        """Between the login and Python's start, the last thing said, such as a job's number."""
        if self._logged_in and not self._serving and not self.error:
            return self._last_words(1)
        return None

    def ask(self, kind: Kind, about: dict[str, Any], content: bytes = b"") -> Future[bytes]:
        answer: Future[bytes] = Future()
        answer.set_running_or_notify_cancel()
        with self._lock:
            if self.error:
                answer.set_exception(self.error)
            else:
                self._waiting[number := next(self._numbers)] = answer
                self._link.send(kind, number, about, content)
        return answer

    def close(self) -> None:
        self._process.end()

    def _run(self) -> None:
        broken, error = None, None
        try:
            if self._start_supervisor():
                for frame in self._link.frames():
                    self._take(*frame)
        except BrokenLinkError as cause:
            broken = cause
        except FedspanError as refusal:
            error = refusal
        if not (broken or error):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
        self._process.end()
        status = self._process.wait()
        self._reading_errors.join(1)
        self._finish(error or self._explain(status, broken))

    def _finish(self, error: FedspanError) -> None:
        self._on_end(error)
        with self._lock:
            self.error, waiting, self._waiting = error, self._waiting, {}
        for answer in waiting.values():
            answer.set_exception(error)
        self._link.close()
        self._output.close()
        if not self._serving:
            self._input.close()

    def _start_supervisor(self) -> bool:
        if not self._skip_to(STARTED):
            return False
        with suppress(OSError):  # its output will say why it has ended
            self._link.write(self._program)
        if not self._skip_to(SERVING):
            return False
        self._said.clear()
        self.proven = self._serving = True
        _started(self._send)
        self._login.remember()
        return True

    def _send(self) -> None:
        with self._input:
            self._link.keep_sending()

    def _skip_to(self, mark: bytes) -> bool:
        """Past whatever login scripts and launchers print."""
        for _ in range(MOST_LINES_OF_CHATTER):
            if not (line := self._link.reader.readline(4096)):
                return False
            if line.endswith(mark):
                return True
            self._hear(line)
        raise FedspanError(
            f"{self._login.ssh} prints without end, and starts no Python. Check its login scripts "
            f"and python={self._login.python!r}"
        )

    def _read_errors(self) -> None:
        with io.BufferedReader(self._errors) as errors:  # type: ignore[type-var]
            while line := errors.readline(4096):
                if not self._serving:  # the login's beats, which say nothing of a job's node
                    self._link.listener.missed = 0
                if line.endswith(LOGGED_IN):
                    self._logged_in = True
                    self._said.clear()
                else:
                    self._hear(line)

    def _hear(self, line: bytes) -> None:
        if text := line.decode(errors="replace").strip():
            self._said.append(printable(text, 300))

    def _last_words(self, lines: int) -> str:
        return " ".join(list(self._said.copy())[-lines:]).rstrip(".")

    def _take(self, kind: Kind, number: int, about: bytes, content: bytes) -> None:
        error: FedspanError | None = None
        if kind == Kind.FAILED:
            error = error_at_site(json_of(about))
        elif kind == Kind.LOST:
            error = WorkerLostError(" ".join(printable(json_of(about), 1000).split()))
        with self._lock:
            answer = self._waiting.pop(number, None)
        if answer:
            answer.set_exception(error) if error else answer.set_result(content)

    def _explain(self, status: int, broken: BrokenLinkError | None) -> FedspanError:
        host, python = self._login.ssh, self._login.python
        said = f" ({words})" if (words := self._last_words(3)) else ""
        if broken and not self._logged_in:
            return UnreachableError(
                f"the login to {host} did not finish: {broken}{said}. See that `ssh {host} true` "
                "ends without asking anything"
            )
        if broken:
            return UnreachableError(f"the connection to {host} was given up: {broken}")
        is_cut = status == _SSH_FAILED or status < 0
        if is_cut and not self._logged_in:
            return self._explain_login(said)
        if is_cut:
            return UnreachableError(f"the connection to {host} was cut{said}")
        if self._serving:  # as at a batch job's time limit
            return WorkerLostError(f"its Python on {host} ended with {how_it_ended(status)}{said}")
        if not self._logged_in:
            return FedspanError(
                f"the shell on {host} ran no command{said}. See that `ssh {host} true` works, and "
                f"that python={python!r} is a whole command"
            )
        return (UnreachableError if self.proven else FedspanError)(
            f"python={python!r} did not start on {host}{said}. Name a command that starts Python "
            "3.11 or newer in your home folder there, and passes its input and output on"
        )

    def _explain_login(self, said: str) -> FedspanError:
        host, everything = self._login.ssh, self._last_words(len(self._said))
        if "Host key verification failed" in everything:
            return FedspanError(
                f"ssh does not trust the key of {host}{said}. Run `ssh {host}` in a terminal, "
                "and compare the fingerprint that it shows with the machine's"
            )
        if re.search(r"Permission denied \(|Too many authentication failures", everything):
            return FedspanError(
                f"{host} refused the login{said}. fedspan answers no prompt: install a key with "
                f"`ssh-copy-id {host}`, unlock it with `ssh-add`, or for a second factor open a "
                "shared connection (ControlMaster) first"
            )
        passes = self.proven or (
            _OUTAGE.search(everything) and not _NO_SUCH_HOST.search(everything)
        )
        return (UnreachableError if passes else FedspanError)(
            f"ssh cannot reach {host}{said}. See that `ssh {host}` works from here"
        )


def json_of(content: bytes) -> Any:
    try:
        refuse_deep(content)
        return json.loads(content.decode())
    except ValueError:
        raise BadReplyError("its answer is not JSON") from None


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="fedspan-ssh", daemon=True)
    thread.start()
    return thread
