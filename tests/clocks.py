"""Clocks that a test moves, so that its result does not depend on how busy the machine is."""

import math
import threading

from endpoint_functions.site import shares, worker
from endpoint_functions.train import batches, client, cohort
from orchestrator.session.session import Session


class WorkerClock(threading.local):
    """In place of the `time` module at sites in this process. Each worker has its own time."""

    now = 0.0

    def monotonic(self):
        return self.now

    time = perf_counter = monotonic

    def sleep(self, seconds):
        self.now += seconds


def stop_the_sites_clocks(monkeypatch):
    """From now on, time passes at a site only by `spend`. It starts at 0."""
    clock = WorkerClock()
    for module in (batches, client, shares, cohort, worker):
        monkeypatch.setattr(module, "time", clock)


def spend(seconds):
    batches.time.sleep(seconds)


def lift_deadlines(monkeypatch, unless=lambda exchange: False):
    """A short deadline is then for the exchange that is meant to miss it, and no other."""
    next_ended = Session.next_ended

    def patiently(session, among, timeout=math.inf):
        for exchange in among:
            if not unless(exchange):
                exchange.due = math.inf
        return next_ended(session, among, timeout)

    monkeypatch.setattr(Session, "next_ended", patiently)
