"""Time to 80% on Fashion-MNIST when one site in four is ten times slower."""

import statistics
import tempfile
import time
from pathlib import Path

from torch.nn import functional

from benchmarks.common import fashion_mnist_folder, print_table
from orchestrator import Data, Federation, Site, Training
from orchestrator.schedules import Buffered, Sync

STEP_SECONDS = 0.01
"""Steps are padded to this, or ten times this, so that four sites on two cores do not compete."""


def paced(seconds):
    def loop(model, batches, optimizer):
        started = time.monotonic()
        for steps, (images, labels) in enumerate(batches, 1):
            optimizer.zero_grad()
            functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            time.sleep(max(0, started + steps * seconds - time.monotonic()))

    return loop


def main():
    data = Data("FashionMNIST", root=fashion_mnist_folder())
    sites = [
        Site(
            f"s{i}", part, workers=1, training={"loop": paced(STEP_SECONDS * (10 if i == 3 else 1))}
        )
        for i, part in enumerate(data.split(4))
    ]
    results = {"Sync": [], "Buffered(3)": []}
    with tempfile.TemporaryDirectory() as folder, Federation(sites) as federation:
        federation.train("mlp", rounds=1, training=Training(steps=1), out=Path(folder, "warm"))
        for seed in range(3):
            for name, schedule in {"Sync": Sync(), "Buffered(3)": Buffered(3)}.items():
                run = federation.train(
                    "mlp",
                    rounds=200,
                    training=Training(steps=40, batch_size=64, lr=0.1),
                    schedule=schedule,
                    test=data,
                    seed=seed,
                    out=Path(folder, f"{name}-{seed}"),
                    on_round=lambda record: record["test_accuracy"] >= 0.8,
                )
                assert run.history[-1]["test_accuracy"] >= 0.8
                results[name].append((sum(r["seconds"] for r in run.history), len(run.history)))
    medians = {
        name: [*map(statistics.median, zip(*runs, strict=True))] for name, runs in results.items()
    }
    print_table(
        ["Schedule", "Seconds to 80%", "Rounds", "Share of Sync's time"],
        [[n, f"{s:.1f}", r, f"{s / medians['Sync'][0]:.2f}"] for n, (s, r) in medians.items()],
    )


main()
