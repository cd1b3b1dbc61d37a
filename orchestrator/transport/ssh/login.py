"""Where to log in and how to start Python there, as the command line of `ssh`."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from endpoint_functions import bootstrap
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.hashing import digest
from endpoint_functions.transfer import supervisor
from orchestrator.support.home import NamedFiles
from orchestrator.transport.pool import ALLOCATOR_SETTINGS

LOGGED_IN, STARTED = b"fedspan: logged in\n", b"fedspan: started\n"
# `ssh` may paste a destination into a ProxyCommand, so it holds nothing that a shell acts on.
_DESTINATION = re.compile(
    r"(?:ssh://)?(?:\w[\w.@:%+=,/-]*@)?(?:\w[\w.:%+-]*|\[[\w.:%]+\](?::\d+)?)"
)
_OPTIONS = (
    "BatchMode=yes",  # nobody would see a prompt
    "ConnectTimeout=15",
    "ControlMaster=no",  # it uses a shared connection, but others must not come to depend on it
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "LogLevel=ERROR",
)
# Nothing reads the connection while a job is queued, and sshd signals no command that has no
# terminal. So this ends the login's process group once its beats can no longer be written.
_WATCH = (
    f"/bin/sh -c 'echo {LOGGED_IN.decode().strip()} >&2; (trap : PIPE; "
    "while kill -0 $PPID 2>/dev/null && echo >&2; do sleep 1; done; "
    "kill -s TERM -- -$PPID 2>/dev/null) </dev/null >/dev/null &'"
)
# Any Python can read this, even one that is too old for the rest.
_PROGRAM = """
import sys
if sys.version_info < (3, 11):
    sys.exit("%s is Python %s, and fedspan needs 3.11" % (sys.executable, sys.version.split()[0]))
sys.path[:] = filter(None, sys.path)
setup, names = {setup!a}, {{"__name__": "supervisor"}}
exec(compile(setup["supervisor"], "fedspan-supervisor", "exec"), names)
names["serve"](setup)
"""


@dataclass(frozen=True)
class Login:
    ssh: str
    python: str

    def __post_init__(self) -> None:
        if not (isinstance(self.ssh, str) and _DESTINATION.fullmatch(self.ssh)):
            raise FedspanError(
                "ssh takes one destination, such as 'me@lab' or 'ssh://me@lab:2222', not "
                f"{self.ssh!r}. Put any options under a Host in ~/.ssh/config"
            )
        if found := re.fullmatch(r"([^:/\[]+):(\d+)", self.ssh):
            raise FedspanError(f"ssh takes a port as 'ssh://{found[1]}:{found[2]}'")
        if not (isinstance(self.python, str) and self.python.strip() and self.python.isprintable()):
            raise FedspanError(
                f"python is a command on one line, such as 'venv/bin/python', not {self.python!r}"
            )

    @property
    def key(self) -> str:
        return digest(self.ssh, self.python)

    def remember(self) -> None:
        """A run folder names only the key. It may be anyone's, so it must hold no command."""
        with suppress(FedspanError):  # a read-only home only stops `fedspan clean`
            LOGINS.write(self.key, asdict(self))

    def command(self, program_bytes: int) -> list[str]:
        """It says `STARTED`, and then reads that many bytes of program from its input."""
        loader = (
            f'import io; print("{STARTED.decode().strip()}"); '
            f'exec(io.open(0, "rb", closefd=False).read({program_bytes}))'
        )
        options = [part for option in _OPTIONS for part in ("-o", option)]
        remote = f"{_WATCH}; {self.python} -u -c '{loader}'"
        return ["ssh", "-T", "-x", *options, "--", self.ssh, remote]


LOGINS = NamedFiles("logins", "SSH login", "It is saved again when a site uses it", Login)


def program(workers: int) -> bytes:
    setup = {
        "supervisor": Path(supervisor.__file__).read_text("utf-8"),
        "bootstrap": Path(bootstrap.__file__).read_text("utf-8"),
        "workers": workers,
        "environment": ALLOCATOR_SETTINGS,
    }
    return _PROGRAM.format(setup=setup).encode()
