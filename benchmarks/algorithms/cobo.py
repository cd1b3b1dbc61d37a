"""CoBo on Fashion-MNIST: eight clients of 300 samples, in four groups whose labels are shifted."""

import gzip
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.common import fashion_mnist_folder, print_table, use_one_core
from orchestrator import Data, Federation, Run, Site, Training
from orchestrator.algorithms import Alone, CoBo, FedAvg

SHIFTS = (0, 0, 1, 1, 2, 2, 3, 3)


def read(name: str, header: int) -> torch.Tensor:
    content = gzip.decompress(Path(fashion_mnist_folder(), f"t10k-{name}-ubyte.gz").read_bytes())
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)


@torch.no_grad()
def accuracy(run: Run) -> float:
    """The clients' mean on the whole test set: their own shares of it are only 50 images."""
    images, labels = read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8)
    images = (images - run.schema["mean"][0]) / run.schema["std"][0]
    models = list(run.models.values()) or [run.model] * len(SHIFTS)
    return statistics.mean(
        float((model(images).argmax(1) == (labels + shift) % 10).float().mean())
        for model, shift in zip(models, SHIFTS, strict=True)
    )


def main() -> None:
    root = fashion_mnist_folder()
    parts = [
        Data("FashionMNIST", root=root, relabel=shift).split(200)[index]
        for index, shift in enumerate(SHIFTS)
    ]
    algorithms = {
        "FedAvg": FedAvg(),
        "Alone": Alone(),
        "CoBo, told the groups": CoBo(graph=[[one == other for other in SHIFTS] for one in SHIFTS]),
        "CoBo": CoBo(),
    }
    rows = []
    use_one_core()
    with Federation([Site("here", parts, workers=1)]) as federation:
        for name, algorithm in algorithms.items():
            with tempfile.TemporaryDirectory() as out:
                run = federation.train(
                    "mlp",
                    rounds=60,
                    training=Training(
                        lr=0.03, batch_size=30
                    ),  # no small last batch to jolt a model
                    algorithm=algorithm,
                    evaluate_every=None,
                    out=out,
                )
                rows.append([name, f"{100 * accuracy(run):.1f}"])
    print_table(["algorithm", "accuracy"], rows)
    print_table([f"shift {shift}" for shift in SHIFTS], run.history[-1]["collaboration"])


if __name__ == "__main__":
    main()
