"""200 rounds in which 30% of tasks fail, are delayed or run twice."""

import logging
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from benchmarks.common import print_table
from orchestrator import Algorithm, Data, Federation, FedspanError, Learner, Model, Site
from orchestrator.schedules import Sync

ROUNDS, SITES, DEADLINE = 200, 3, 2.0
FAULTS = ["lost before", "lost after", "delayed", "late", "run twice"]


class Tallying(Learner):
    def train(self, client):
        turns = client.state.get("own", {"turns": torch.zeros(())})["turns"] + 1
        client.state["own"] = {"turns": turns}
        client.scalars[str(client.index)] = float(turns)
        return super().train(client)


class Audited(Algorithm):
    """Each client reports its own count of turns, which must rise by one with each that counts."""

    learner = Tallying()

    def step(self, round, update):
        round.notes["turns"] = dict(update.scalars)
        round.notes["folded"] = list(update.clients)
        return super().step(round, update)


class Unreliable(Executor):
    def __init__(self, seed, struck):
        self.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._link, self._random, self._struck = ThreadPoolExecutor(4), random.Random(seed), struck

    def submit(self, function, request):
        fault = None
        if request["op"] == "run" and request["task"]["round"] > 1:
            faulty = self._random.random() < 0.3
            fault = self._random.choices(FAULTS, [3, 3, 3, 1, 5])[0] if faulty else None
            self._struck[fault] += 1
        return self._link.submit(self._carry, function, request, fault)

    def _carry(self, function, request, fault):
        if fault == "lost before":
            raise ConnectionError(fault)
        answer = self.worker.submit(function, request).result()
        if fault == "lost after":
            raise ConnectionError(fault)
        if fault == "run twice":
            answer = self.worker.submit(function, request).result()
        time.sleep({"delayed": 0.2, "late": DEADLINE + 0.2}.get(fault, 0))
        return answer


def main():
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers, which are more than the cores
    logging.getLogger("fedspan").setLevel(logging.ERROR)
    struck, memory = Counter(), {}
    executors = [Unreliable(seed, struck) for seed in range(SITES)]
    parts = Data("digits").split(2 * SITES)

    def note_memory(record):
        workers = [psutil.Process(pid) for each in executors for pid in each.worker._processes]
        sizes = [process.memory_info().rss / 1e6 for process in (psutil.Process(), *workers)]
        memory[record["round"]] = sizes[0], max(sizes[1:])

    with tempfile.TemporaryDirectory() as folder:
        sites = [
            Site(f"s{i}", parts[2 * i : 2 * i + 2], executor=each, workspace=Path(folder, "w"))
            for i, each in enumerate(executors)
        ]

        def train(rounds, deadline):
            return Federation(sites).train(
                Model("mlp"),
                rounds=rounds,
                algorithm=Audited(),
                schedule=Sync(quorum=1, deadline=deadline),
                evaluate_every=None,
                out=Path(folder, "run"),
                resume=True,
                on_round=note_memory,
            )

        train(1, deadline=600)  # the workers start
        for resumes in range(10):
            try:
                run = train(ROUNDS, DEADLINE)
                break
            except FedspanError as error:  # all three sites can be late in one round
                print(f"stop {resumes + 1}: {error}")
    counted = Counter()
    for record in run.history:
        assert len(set(record["folded"])) == len(record["folded"]) == record["clients"]
        counted.update(map(str, record["folded"]))
        assert record["turns"] == {client: counted[client] for client in record["turns"]}
    print(f"{counted.total()} updates in {len(run.history)} rounds each counted once")
    print(
        "tasks by fault:", dict(struck), "\nevents:", dict(Counter(e["kind"] for e in run.events))
    )
    print_table(
        ["Round", "Orchestrator, MB", "Largest worker, MB"],
        [[round, *(f"{size:.0f}" for size in memory[round])] for round in (10, 50, 100, ROUNDS)],
    )


if __name__ == "__main__":
    main()
