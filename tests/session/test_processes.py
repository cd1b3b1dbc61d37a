"""A run whose own process is paused or killed, and clients that try to end theirs."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator import Training
from orchestrator.schedules import Sync
from orchestrator.session.session import Session
from orchestrator.transport import event_loop
from tests.faults import Scripted, is_training
from tests.helpers import site, train
from tests.services.machine import wait_for
from tests.training.toys import Scalar, constant, half_square

STUCK = """
import os, pathlib, subprocess
from orchestrator import Federation, Site, Training

def loop(*_):
    child = subprocess.Popen(["sleep", "600"])
    pathlib.Path("draft").write_text(f"{os.getpid()} {child.pid}")
    os.rename("draft", "pids")
    sum(range(10**13))  # one call, which never lets go of the GIL

Federation([Site("a", "digits")]).train("logistic", rounds=1, training=Training(loop=loop))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def state_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "Z"


def test_a_pause_longer_than_the_deadline_is_not_blamed_on_the_site(monkeypatch):
    paused, ticks, tick = [], threading.Semaphore(0), Session._show_statuses

    def counted_tick(session):
        tick(session)
        if paused:
            ticks.release()

    def pausing(request, run):
        if is_training(request):
            paused.append(86_400)  # to a process that is stopped, the clock jumps
            for _ in range(2):  # deadlines are looked at after each tick
                assert ticks.acquire(timeout=120)
        return run(request)

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(paused))
    monkeypatch.setattr(event_loop, "time", clock)
    monkeypatch.setattr(Session, "_show_statuses", counted_tick)
    sites = [site("a", constant(1, 2), executor=Scripted(pausing))]
    run = train(sites, Scalar(), objective=half_square, schedule=Sync(deadline=3600))
    assert (run.history[0]["clients"], run.events) == (1, [])


@pytest.mark.slow
def test_a_stuck_worker_and_its_children_die_with_a_killed_orchestrator():
    script = subprocess.Popen([sys.executable, "-c", STUCK])
    wait_for(Path("pids").exists, "the worker", 200)
    os.kill(script.pid, signal.SIGKILL)
    script.wait()
    pids = Path("pids").read_text().split()
    wait_for(lambda: all(state_of(pid) == "Z" for pid in pids), "their end", 10)


@pytest.mark.slow
def test_sys_exit_fails_only_the_client_that_calls_it():
    def loop(model, batches, optimizer):
        _, targets = next(iter(batches))
        if targets[0] == 100:
            sys.exit(3)
        model.w.data += targets[0]

    clients = [constant(1, 2), constant(100, 2), constant(3, 2)]
    run = train([site("a", clients)], Scalar(), training=Training(loop=loop))
    assert run.model.w.item() == 2
    assert "client 'a/1': SystemExit: 3" in run.events[0]["message"]
