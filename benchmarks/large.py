"""What a large model costs beside its steps: a round's time, and each process's memory."""

import argparse
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.common import print_table
from orchestrator import Federation, Site, Training
from orchestrator.algorithms import DiLoCo

WIDTH, LAYERS = 2048, 30
MODEL_BYTES = 4 * LAYERS * WIDTH * (WIDTH + 1)


def network() -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def samples() -> TensorDataset:
    draws = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(8, WIDTH, generator=draws), torch.arange(8))


def set_gradients(model: nn.Module, batches: Any, optimizer: Any) -> None:
    """A step without the arithmetic, which a GPU would make short."""
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()


def save_and_sync(folder: str) -> float:
    weights, seconds = network().state_dict(), []
    for number in range(3):
        started = time.perf_counter()
        with Path(folder, f"{number}.pt").open("wb") as file:
            torch.save(weights, file)
            os.fsync(file.fileno())
        seconds.append(time.perf_counter() - started)
        Path(file.name).unlink()
    return statistics.median(seconds)


def own_memory(process: psutil.Process) -> int:
    """Without mapped files, which the system takes back when it needs to."""
    memory = process.memory_info()
    return memory.rss - memory.shared


@contextmanager
def peaks() -> Iterator[dict[int, int]]:
    """The most memory that this process and each below it has had, by its id."""
    found: dict[int, int] = {}
    done, root = threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.05):
            for process in (root, *root.children(recursive=True)):
                try:
                    found[process.pid] = max(found.get(process.pid, 0), own_memory(process))
                except psutil.NoSuchProcess:
                    continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()


def rounds(options: argparse.Namespace) -> None:
    training = Training(optimizer="adamw", lr=1e-3, keep_optimizer=True, loop=set_gradients)
    training = Training(**vars(training) | {"optimizer_options": {"fused": True}})
    sites = [Site(name, samples, workers=1) for name in "ab"]
    idle = own_memory(psutil.Process())
    with tempfile.TemporaryDirectory() as out:
        with peaks() as most, Federation(sites) as federation:
            run = federation.train(
                network,
                algorithm=DiLoCo(),
                training=training,
                compression=options.compression,
                rounds=options.rounds,
                evaluate_every=0,
                out=Path(out, "run"),
            )
        seconds = statistics.median(record["seconds"] for record in list(run.history)[1:])
        unit = save_and_sync(out)
    models = (most[os.getpid()] - idle) / MODEL_BYTES
    print_table(
        ["seconds a round", "to save and sync", "ratio", "the orchestrator's memory, in models"],
        [[f"{seconds:.2f}", f"{unit:.2f}", f"{seconds / unit:.1f}", f"{models:.1f}"]],
    )


WORK = {"round": rounds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORK)
    parser.add_argument("--compression")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    WORK[options.work](options)


if __name__ == "__main__":
    main()
