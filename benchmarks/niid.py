"""FedAvg under NIID-Bench's Fashion-MNIST protocol. Run it again to continue after a stop."""

import argparse
from pathlib import Path

from benchmarks.common import fashion_mnist_folder, print_table
from orchestrator import Data, Federation, Site, Training

PUBLISHED = "88.09 +- 0.29"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/niid"))
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()

    data = Data("FashionMNIST", root=fashion_mnist_folder(), normalize=False)
    site = Site("here", data.split(10, "dirichlet:0.5"), workers=arguments.workers)
    with Federation([site]) as federation:
        run = federation.train(
            "lenet",
            rounds=arguments.rounds,
            training=Training(epochs=10, batch_size=64, lr=0.01, momentum=0.9, weight_decay=1e-5),
            out=arguments.out,
            resume=arguments.out.exists(),
        )
    best = max(run.history, key=lambda record: record["test_accuracy"])
    row = [f"{100 * best['test_accuracy']:.2f}", best["round"], PUBLISHED]
    print_table(["best accuracy", "in round", "Flower's reproduction"], [row])


if __name__ == "__main__":
    main()
