"""The process of a registered endpoint: whether and where it runs, starting and stopping it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.locked import proof
from orchestrator.endpoints import lock_files, locked_sites
from orchestrator.endpoints.records import Record
from orchestrator.endpoints.template import ENGINES, TEMPLATE
from orchestrator.service.identities import CLIENT_ID, CLIENT_SECRET, credentials_for

PROGRAM = "globus-compute-endpoint"
_STALE_SECONDS = 90  # a live endpoint touches its pid file every 15 s
_START_SECONDS = 120
_ONLINE_SECONDS = 60
_STOP_SECONDS = 30
_FIREWALL = (
    "A firewall must let this machine reach port 443 of auth.globus.org, compute.api.globus.org "
    "and compute.amqps.globus.org."
)


@dataclass(frozen=True)
class Running:
    host: str
    pid: int | None  # None on another node, where the number means nothing here


def folder_of(record: Record) -> Path:
    if record.folder is None:
        raise FedspanError(
            f"{record.name!r} only names an endpoint that someone else runs. Ask its operator"
        )
    return Path(record.folder)


def program() -> Path:
    """globus-compute-endpoint, from this Python's environment where it is there."""
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    found = shutil.which(PROGRAM, path=search)
    if found is None:
        raise FedspanError(
            f"running an endpoint needs {PROGRAM} (Linux only), which is not installed. "
            'In a clone of fedspan, run: pip install ".[endpoint]"'
        )
    return Path(found)


def running(record: Record) -> Running | None:
    pid_file = folder_of(record) / "daemon.pid"
    here = socket.gethostname()
    try:
        pid, age = int(pid_file.read_text()), time.time() - pid_file.stat().st_mtime
    except (FileNotFoundError, ValueError):
        # An endpoint outlives the deletion of its folder for a while.
        if record.host == here and record.pid and _is_endpoint(record.pid, record):
            return Running(here, record.pid)
        return None
    started_by_fedspan = pid == record.pid
    if (record.host == here or not started_by_fedspan) and _is_endpoint(pid, record):
        return Running(here, pid)
    if age > _STALE_SECONDS or (started_by_fedspan and record.host == here):
        return None
    return Running(record.host if started_by_fedspan and record.host else "another node", None)


def running_here(record: Record) -> int | None:
    """The endpoint's pid, or None if it is stopped. One that runs elsewhere is refused."""
    state = running(record)
    if state and state.pid is None:
        raise FedspanError(
            f"endpoint {record.name!r} is running on {state.host}, and this is "
            f"{socket.gethostname()}. Log in to that node and run the command there"
        )
    return state.pid if state else None


def start(record: Record) -> Record:
    """Start the endpoint unless it runs here, and return it with its id once it is online."""
    _check_files(record)
    if is_starting := not running_here(record):
        run_program(record, *_start_arguments(record), "--detach")
    record = _wait_for_process(record)
    describe_to_gate(record)
    if record.holds_key and not proof.holds(folder_of(record) / proof.FILE):
        stop(record)
        if not is_starting:  # it was upgraded while it ran
            return start(record)
        raise FedspanError(
            f"endpoint {record.name!r} stays down, because this {PROGRAM} did not run the test of "
            'its lock. In a clone of fedspan, run: pip install ".[endpoint]"'
        )
    _wait_until_online(record)
    return record


def foreground_start(record: Record) -> Callable[[], NoReturn]:
    """A function by which this process becomes the endpoint, as systemd and containers expect."""
    _check_files(record)
    if record.id is None or running_here(record):
        fix = "stop" if record.id else "register"
        state = "is running already" if record.id else "has never started"
        raise FedspanError(
            f"endpoint {record.name!r} {state}. First run: fedspan endpoint {fix} {record.name}"
        )
    command, environment = [str(program()), *_start_arguments(record)], _environment(record)
    replace(record, host=socket.gethostname(), pid=os.getpid()).save()
    describe_to_gate(record)

    def become() -> NoReturn:
        if os.getpgid(0) != os.getpid():  # as it ends, it signals its whole process group
            os.setsid()
        os.execve(command[0], command, environment)

    return become


def _check_files(record: Record) -> None:
    folder = folder_of(record)
    needed = [TEMPLATE, *lock_files.FILES] if record.holds_key else [TEMPLATE]
    if not all((folder / file).exists() for file in needed):
        raise FedspanError(
            f"the files of endpoint {record.name!r} are gone from {folder}. "
            f"Write them again with: fedspan endpoint register {record.name}"
        )
    if record.holds_key:
        locked_sites.check_key(record)


def _start_arguments(record: Record) -> list[str]:
    """It also clears what an earlier start has left."""
    _remove_pid_files(folder_of(record))
    (folder_of(record) / proof.FILE).unlink(missing_ok=True)
    # Without its endpoint.json, the endpoint would ask the service for a new id.
    same_id = ["--endpoint-uuid", record.id] if record.id and not _saved_id(record) else []
    return ["start", record.name, *same_id]


def describe_to_gate(record: Record) -> None:
    if record.holds_key and record.options:
        folder, tested = locked_sites.folder_for(record.name), folder_of(record) / proof.FILE
        locked_sites.describe(folder, record.id, record.name, record.options.workspace, tested)


def _wait_for_process(record: Record) -> Record:
    folder = folder_of(record)
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        # The daemon writes both files and then takes its title, after the command has returned.
        with contextlib.suppress(FileNotFoundError, ValueError):
            pid = int((folder / "daemon.pid").read_text())
            if _is_endpoint(pid, record) and (endpoint := _saved_id(record)):
                record = replace(record, id=endpoint, host=socket.gethostname(), pid=pid)
                record.save()
                return record
        time.sleep(0.05)
    raise FedspanError(
        f"endpoint {record.name!r} did not start within {_START_SECONDS} s. "
        f"See why with: fedspan endpoint logs {record.name}"
    )


def _wait_until_online(record: Record) -> None:
    """An endpoint that cannot reach the service's broker runs on, and takes no tasks."""
    from orchestrator.service.client import ServiceClient  # the SDK is slow to import
    from orchestrator.service.errors import TemporaryError

    deadline = time.monotonic() + _ONLINE_SECONDS
    with (
        _as_owner(record),
        contextlib.closing(ServiceClient(credentials_for(None), str(record.id))) as client,
    ):
        while time.monotonic() < deadline:
            with contextlib.suppress(TemporaryError):
                if client.endpoint_status() == "online":
                    return
            time.sleep(2)
    raise FedspanError(
        f"endpoint {record.name!r} runs as {record.id}, but after {_ONLINE_SECONDS} s the service "
        f"does not call it online. {_FIREWALL} The last takes AMQP, which does not go through "
        "HTTPS_PROXY. The endpoint keeps trying; see: "
        f"fedspan endpoint logs {record.name}"
    )


def stop(record: Record) -> bool:
    """Stop the endpoint and its workers. False if it was not running."""
    pid = running_here(record)
    if pid is None:
        return False
    psutil = require("psutil", "endpoint")
    with contextlib.suppress(psutil.NoSuchProcess):
        core = psutil.Process(pid)
        # Local workers are orphans: only the session of their user endpoint marks them.
        sessions = {_session(child.pid) for child in [core, *core.children()]}
        sessions -= {None, os.getsid(0)}
        core.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        while _is_endpoint(pid, record) and time.monotonic() < deadline:
            time.sleep(0.05)
        led = [process for process in psutil.process_iter() if _session(process.pid) in sessions]
        for process in {core, *led}:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    _remove_pid_files(folder_of(record))
    return True


def run_program(record: Record, *arguments: str) -> None:
    """Run globus-compute-endpoint as the endpoint's owner, logging in first if need be."""
    command, environment = program(), _environment(record)
    # The login keeps the terminal, to show an address and read the pasted code.
    if record.owner is None and subprocess.call([command, "login"], env=environment):
        raise FedspanError(
            "the Globus login did not finish. Run `fedspan login` in a terminal, "
            "or use client credentials with --identity"
        )
    try:
        done = subprocess.run(
            [command, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_START_SECONDS,
            check=False,
        )
        said = "\n".join(done.stdout.strip().splitlines()[-8:])
        if done.returncode == 0:
            return
        _raise_if_lock_failed(record, done.stdout)
    except subprocess.TimeoutExpired:
        said = f"no answer in {_START_SECONDS} s"
    raise FedspanError(
        f"`{PROGRAM} {arguments[0]}` failed for {record.name!r}:\n{said}\n"
        f"Check the credentials. {_FIREWALL} More is in: fedspan endpoint logs {record.name}"
    )


def _raise_if_lock_failed(record: Record, output: str) -> None:
    _, failed, fault = output.rpartition(f"{lock_files.STAYS_DOWN}: ")
    if failed:
        raise FedspanError(
            f"endpoint {record.name!r} stays down, because its lock failed the test: "
            f"{fault.strip()}. If its files were edited, delete {folder_of(record) / TEMPLATE} "
            f"and run `fedspan endpoint register {record.name}`. Otherwise install fedspan again"
        )


def _environment(record: Record) -> dict[str, str]:
    environment = dict(os.environ)
    environment["PATH"] = os.pathsep.join([str(program().parent), environment.get("PATH", "")])
    environment["GLOBUS_COMPUTE_USER_DIR"] = str(folder_of(record).parent)
    credentials = credentials_for(record.options.identity if record.options else None)
    if record.owner is None:
        if credentials:
            del environment[CLIENT_ID], environment[CLIENT_SECRET]
    elif credentials and credentials.client_id == record.owner:
        environment |= {CLIENT_ID: credentials.client_id, CLIENT_SECRET: credentials.secret}
    else:
        raise FedspanError(
            f"endpoint {record.name!r} belongs to the client {record.owner}, and an owner cannot "
            f"change. Set {CLIENT_ID} and {CLIENT_SECRET} to that client's, or save them with "
            "`fedspan login NAME` and register again with --identity NAME"
        )
    return environment


@contextlib.contextmanager
def _as_owner(record: Record) -> Iterator[None]:
    """The SDK finds a login only through the environment, so take on the endpoint's."""
    ours, owners = dict(os.environ), _environment(record)
    try:
        os.environ.clear()
        os.environ.update(owners)
        yield
    finally:
        os.environ.clear()
        os.environ.update(ours)


def _saved_id(record: Record) -> str | None:
    try:
        return str(json.loads((folder_of(record) / "endpoint.json").read_text())["endpoint_id"])
    except (FileNotFoundError, ValueError):
        return None


def _is_endpoint(pid: int, record: Record) -> bool:
    """Pids are reused, so a process counts only if its title names this endpoint."""
    try:
        title = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False
    label = _saved_id(record) or record.id or record.name
    return b"Globus Compute Endpoint" in title and label.encode() in title


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _remove_pid_files(folder: Path) -> None:
    """Left by a killed process, these would block the next start for a minute and a half."""
    for path in [folder / "daemon.pid", *folder.glob(f"{ENGINES}/*/daemon.pid")]:
        path.unlink(missing_ok=True)
