"""Logins that fail, connections that end, and workers that must end with them."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from endpoint_functions.transfer import supervisor
from orchestrator import FedspanError, Site
from orchestrator.transport.channel import UnreachableError, WorkerLostError
from orchestrator.transport.ssh import channel as channels
from orchestrator.transport.ssh import login
from orchestrator.transport.ssh.channel import SshChannel
from orchestrator.transport.ssh.login import Login
from tests.helpers import train
from tests.services import wait_for
from tests.services.sshd import PYTHON, Cable, free_port, make_key

pytestmark = pytest.mark.services

# In place of `bootstrap.run`, so that a worker starts without torch.
RUN = """
def run(request):
    exec(request["code"], names := {"request": request, "os": os})
    return names.get("answer")
"""
# It forks a child, and then holds the GIL for ever.
STUCK = """
child = os.fork()
if child:
    os.symlink(f"{{os.getppid()}} {{os.getpid()}} {{child}}", {0!r})
import re
re.match("(a*)*b", "a" * 100) if child else __import__("signal").pause()
"""


@pytest.fixture
def connect(monkeypatch, tmp_path):
    opened = []
    (tmp_path / "bootstrap.py").write_text(Path(login.bootstrap.__file__).read_text() + RUN)
    monkeypatch.setattr(login.bootstrap, "__file__", str(tmp_path / "bootstrap.py"))

    def connect(ssh, python=PYTHON, workers=1):
        opened.append(SshChannel(Login(ssh, python), workers))
        return opened[-1]

    yield connect
    for channel in opened:
        channel.close()


def ask(channel, expression):
    return channel.call({"code": f"answer = {expression}"}).result(120)


def get_stuck(channel, tmp_path):
    return channel.call({"code": STUCK.format(str(tmp_path / "pids"))}), stuck_processes(tmp_path)


def stuck_processes(tmp_path):
    """The supervisor, its worker and that one's child."""
    wait_for((tmp_path / "pids").is_symlink, "the worker")
    return [int(pid) for pid in str((tmp_path / "pids").readlink()).split()]


def wait_until_gone(pids):
    wait_for(lambda: not any(Path(f"/proc/{pid}/cwd").exists() for pid in pids), "their end")


def refusal(channel):
    error = channel.call({"code": ""}).exception(120)
    assert type(error) is FedspanError, "it would be tried again"
    return str(error)


def test_a_refused_login_is_tried_once_for_all_calls(connect, network, lab):
    network.alias("stranger", lab, User="stranger")
    channel = connect("stranger", workers=1)
    with channel._pool._lock:
        calls = [channel.call({"code": ""}) for _ in range(3)]
    for call in calls:
        assert "refused the login (stranger@127.0.0.1: Permission denied" in str(call.exception())
    assert lab.log.read_text().count("Invalid user stranger") == 1
    assert "Failed password" not in lab.log.read_text()


def test_a_key_that_is_unknown_or_changed_is_not_trusted(connect, network, lab):
    known = network.folder / "known_hosts"
    other = make_key(network.folder / "other").with_suffix(".pub").read_text()
    known.write_text(before := f"{known.read_text()}changed {other}")
    for name in ("unknown", "changed"):
        network.alias(name, lab, HostKeyAlias=name)
        assert f"does not trust the key of {name}" in refusal(connect(name))
    assert known.read_text() == before


def test_a_jump_host_asks_nobody(connect, network, lab, monkeypatch, tmp_path):
    (tmp_path / "ask").write_text(f"#!/bin/sh\ntouch {tmp_path}/asked; echo yes\n")
    (tmp_path / "ask").chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(tmp_path / "ask"))
    monkeypatch.setenv("DISPLAY", ":99")
    network.alias("new-gateway", lab, HostKeyAlias="new-gateway")
    network.alias("behind", lab, ProxyJump="new-gateway")
    assert "Host key verification failed" in refusal(connect("behind"))
    assert not (tmp_path / "asked").exists()


def test_a_name_without_an_address_fails_and_a_closed_port_is_an_outage(connect, network, lab):
    # Its label is too long for any resolver to be asked.
    network.alias("typo", lab, HostName="x" * 64 + ".invalid")
    assert "Could not resolve hostname" in refusal(connect("typo"))
    network.alias("down", lab, Port=free_port())
    with pytest.raises(UnreachableError, match="Connection refused"):
        ask(connect("down"), "1")


@pytest.mark.parametrize(
    ("python", "cause"),
    [
        ("venv/bin/python", "venv/bin/python: No such file or directory"),
        ("true", "python='true' did not start on lab. Name a command"),
        ("cat", "invalid option"),
        (f"{PYTHON} </dev/null", "passes its input and output on"),
        ("python3 'oops", "syntax error"),
        ("yes --", "prints without end"),
    ],
    ids=["absent", "silent", "other", "deaf", "quote", "endless"],
)
def test_a_wrong_python_fails_with_the_cause(connect, lab, python, cause):
    assert cause in refusal(connect("lab", python))


def test_an_account_without_a_shell_fails_with_the_cause(connect, network):
    network.machine("closed", shell="/usr/sbin/nologin")
    assert "account is currently not available" in refusal(connect("closed"))


def test_missing_libraries_are_named_with_the_line_that_installs_them(lab):
    with pytest.raises(FedspanError, match=f"`{sys.executable} -m pip install torch numpy"):
        train([Site("lab", "digits", ssh="lab", python=f"{sys.executable} -S")], "mlp")


def test_the_users_configuration_cannot_spoil_the_stream(connect, network, lab):
    options = {"RequestTTY": "force", "RemoteCommand": "tmux", "ExitOnForwardFailure": "yes"}
    network.alias("fancy", lab, LocalForward=f"127.0.0.1:{lab.port} 127.0.0.1:1", **options)
    assert ask(connect("fancy", f"cd / && {PYTHON}"), "os.getcwd()") == "/"


def test_a_shared_connection_is_used_and_left_open(connect, network, lab, tmp_path_factory):
    network.alias("shared", lab, ControlPath=tmp_path_factory.mktemp("s") / "socket")
    with subprocess.Popen(["ssh", "-M", "-N", "shared"]) as master:
        check = ["ssh", "-q", "-O", "check", "shared"]
        try:
            wait_for(lambda: subprocess.run(check).returncode == 0, "the shared connection")
            logins, channel = lab.logins(), connect("shared")
            pids = ask(channel, "[os.getpid(), os.getppid()]")
            channel.close()
            wait_until_gone(pids)
            assert lab.logins() == logins
            assert subprocess.run(check).returncode == 0
        finally:
            master.terminate()


def test_workers_share_one_login_and_each_has_its_own_slot(connect, lab, tmp_path):
    logins, channel = lab.logins(), connect("lab", workers=2)
    os.mkfifo(pipe := str(tmp_path / "pipe"))
    meet = "open({!r}, {!r}).close(); answer = request['slot']"
    calls = [channel.call({"code": meet.format(pipe, mode)}) for mode in "rw"]
    assert [call.result(120) for call in calls] == [0, 1]
    assert lab.logins() == logins + 1


@pytest.mark.parametrize("private", [0, 1])
def test_a_crash_costs_only_its_worker(connect, lab, private):
    channel = connect("lab", f"FEDSPAN_PRIVATE_ERRORS={private} {PYTHON}")
    parent = ask(channel, "os.getppid()")
    with pytest.raises(WorkerLostError, match="signal 9") as caught:
        ask(channel, "os.write(2, b'row 7\\n'), os.kill(os.getpid(), 9)")
    assert ("row 7" in str(caught.value)) != private
    assert ask(channel, "os.getppid()") == parent


def test_a_call_that_is_given_up_frees_its_worker(connect, lab, tmp_path, monkeypatch):
    monkeypatch.setattr(channels, "GRACE_SECONDS", 0)
    call, (parent, *others) = get_stuck(channel := connect("lab"), tmp_path)
    call.cancel()
    assert ask(channel, "os.getppid()") == parent
    wait_until_gone(others)


def test_workers_end_with_a_killed_supervisor(connect, lab, tmp_path):
    call, pids = get_stuck(channel := connect("lab"), tmp_path)
    os.kill(pids[0], signal.SIGKILL)
    assert isinstance(call.exception(120), UnreachableError | WorkerLostError)
    wait_until_gone(pids)
    assert ask(channel, "1") == 1


@pytest.mark.parametrize("queued", [False, True])
def test_nothing_outlives_a_killed_orchestrator(connect, lab, tmp_path, queued):
    python = f"ln -s $$ {tmp_path}/pids; exec sleep 600 #" if queued else PYTHON
    script = f"""
from orchestrator.transport.ssh import channel, login
login.bootstrap.__file__ = {login.bootstrap.__file__!r}
channel = channel.SshChannel(login.Login("lab", {python!r}), 1)
channel.call({{"code": {STUCK.format(str(tmp_path / "pids"))!r}}}).result()
"""
    with subprocess.Popen([sys.executable, "-c", script]) as orchestrator:
        try:
            pids = stuck_processes(tmp_path)
        finally:
            orchestrator.kill()
    wait_until_gone(pids)


def test_a_silent_connection_is_given_up_and_opened_again(connect, network, lab, tmp_path):
    assert supervisor.BEAT_SECONDS * (supervisor.SILENT_BEATS + 1) < 60
    with closing(Cable(lab)) as cable:
        network.alias("far", lab, Port=cable.port)
        call, _ = get_stuck(channel := connect("far"), tmp_path)
        cable.silence()
        listener = channel._connection._link.listener

        def has_noticed():
            listener.missed = supervisor.SILENT_BEATS - 1
            return call.done()

        wait_for(has_noticed, "the last beat")
        with pytest.raises(UnreachableError, match="silent for 45 s"):
            call.result()
        assert ask(channel, "1") == 1


def test_workers_end_when_the_orchestrator_falls_silent(connect, network, lab, tmp_path):
    with closing(Cable(lab)) as cable:
        network.alias("far", lab, Port=cable.port)
        # At this signal, the supervisor is one beat from the end of its patience.
        (tmp_path / "sitecustomize.py").write_text(
            "import gc, signal\n"
            "signal.signal(signal.SIGUSR1, lambda *_: [setattr(each, 'missed', 8) "
            "for each in gc.get_objects() if type(each).__name__ == '_Listener'])"
        )
        channel = connect("far", f"PYTHONPATH={tmp_path} {sys.executable}")
        _, pids = get_stuck(channel, tmp_path)
        cable.silence()
        os.kill(pids[0], signal.SIGUSR1)
        wait_until_gone(pids)
