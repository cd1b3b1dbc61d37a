"""What the services need from this machine, and plumbing for their processes."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = {
    "iproute2": "ip",
    "make": "make",
    "munge": "munged",
    "openssh-client": "ssh",
    "openssh-server": "sshd",
    "rabbitmq-server": "rabbitmq-server",
    "slurm-client": "sbatch",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
}


def needs(*packages):
    """Skip the calling test unless these Debian packages are installed. In CI, fail it."""
    missing = [package for package in packages if not _installed(package)]
    if missing:
        skip(f"needs {', '.join(missing)}: sudo apt-get install {' '.join(missing)}")


def skip(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _installed(package):
    if package in PROGRAMS:
        return shutil.which(PROGRAMS[package], path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    if not shutil.which(query[0]):
        return False
    return subprocess.run(query, capture_output=True, text=True).stdout == "installed"


def is_isolated():
    return os.environ.get("FEDSPAN_ISOLATED") == "1"


def require_isolation():
    if not is_isolated():
        raise RuntimeError("services start only under tests/services/isolated")


def isolate():
    """Start this script again under `isolated`, unless it is there already."""
    if not is_isolated() and not os.environ.get("FEDSPAN_ISOLATING"):
        script = str(ROOT / "tests/services/isolated")
        os.environ["FEDSPAN_ISOLATING"] = "1"
        os.execv(script, [script, sys.executable, *sys.orig_argv[1:]])
    require_isolation()


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return value


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


@contextmanager
def environment(**variables):
    """Set variables, and afterwards restore these and no others."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        yield


@contextmanager
def background(command, log, ready, **variables):
    """Run a server until the block ends, entering it once `ready()`."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        wait_for(lambda: process.poll() is not None or ready(), f"{command[0]}; see {log}")
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()
