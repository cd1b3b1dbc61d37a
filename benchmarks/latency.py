"""A small model's round over real endpoints on loopback, against a bare no-op through the SDK."""

import statistics
import tempfile
import time
from pathlib import Path
from uuid import uuid4

from benchmarks.common import print_table
from orchestrator import Data, Federation, Site
from tests.services import hosted_service, isolate, started_endpoints

ROUNDS, REPEATS = 6, 3  # with the set-up, this stays within one window of the request rate
RATE_WINDOW_SECONDS = 10


def nothing():
    return None


def bare_no_op(endpoint):
    from globus_compute_sdk import Executor

    seconds = []
    # A burst limit of 1 turns off the SDK's own throttle, which would flatter fedspan.
    with Executor(endpoint, task_group_id=uuid4(), api_burst_limit=1) as executor:
        for _ in range(ROUNDS):
            started = time.perf_counter()
            executor.submit(nothing).result(timeout=120)
            seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def main():
    isolate()
    with (
        tempfile.TemporaryDirectory() as folder,
        hosted_service(Path(folder)) as service,
        started_endpoints(service, "a", "b") as endpoints,
    ):
        parts = Data("digits").split(2)
        sites = [
            Site(e.name, part, endpoint=e.id) for e, part in zip(endpoints, parts, strict=True)
        ]
        rows = []
        with Federation(sites) as federation:

            def rounds(count):
                out = Path(folder, uuid4().hex)
                run = federation.train("logistic", rounds=count, evaluate_every=None, out=out)
                return [record["seconds"] for record in run.history[1:]]

            rounds(1)
            for _ in range(REPEATS):
                time.sleep(RATE_WINDOW_SECONDS)
                bare = bare_no_op(endpoints[0].id)
                time.sleep(RATE_WINDOW_SECONDS)
                ours = statistics.median(rounds(ROUNDS))
                rows.append([bare, ours, ours / bare])
            paced = statistics.mean(rounds(25)[10:])
        refused = service.traffic()
    medians = [f"{statistics.median(column):.3f}" for column in zip(*rows, strict=True)]
    print_table(
        ["Bare no-op, s", "Round, s", "Ratio", "Round at the request rate, s"],
        [[*medians, f"{paced:.2f}"]],
    )
    print(refused)


main()
