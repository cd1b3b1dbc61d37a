"""Accuracy on Fashion-MNIST when two of ten IID clients flip their updates and scale them by 10."""

import tempfile
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from benchmarks.common import fashion_mnist_folder, print_table, use_one_core
from orchestrator import Data, Federation, FedspanError, Learner, Model, Site, Training
from orchestrator.algorithms import ALGORITHMS, Client

FAULTY, SCALE = 2, 10
NAMES = ("fedavg", "median", "trimmedmean", "multikrum", "krum", "normclip")


class Flipping(Learner):
    def train(self, client: Client) -> Mapping[str, Mapping[str, Tensor]]:
        client.fit()
        start, weights = client.received["model"], client.weights()
        if client.index < FAULTY:
            weights |= {n: start[n] - SCALE * (weights[n] - start[n]) for n in client.parameters}
        return {"model": weights}


def accuracy(federation: Federation, name: str, *, flipped: bool, **options: Any) -> float:
    """That of the last round which ended. A run that has diverged stops with an error."""
    algorithm = ALGORITHMS[name]()
    if flipped:
        algorithm.learner = Flipping()
    history: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as out:
        try:
            federation.train(algorithm=algorithm, on_round=history.append, out=out, **options)
        except FedspanError as error:
            if "NaN" not in str(error):
                raise
    return float([each["test_accuracy"] for each in history if each["test_accuracy"]][-1])


def main() -> None:
    parts = Data("FashionMNIST", root=fashion_mnist_folder()).split(10)
    training = Training(steps=20, lr=0.05)
    options = {"model": Model("mlp", hidden=32), "rounds": 20, "training": training}
    rows = []
    use_one_core()
    with Federation([Site("here", parts, workers=1)]) as federation:
        for name, flipped in [("fedavg", False), *((name, True) for name in NAMES)]:
            every = 1 if flipped and name == "fedavg" else 20
            found = accuracy(federation, name, flipped=flipped, evaluate_every=every, **options)
            rows.append([name, FAULTY * flipped, f"{100 * found:.1f}"])
    print_table(["algorithm", "faulty clients", "accuracy"], rows)


if __name__ == "__main__":
    main()
