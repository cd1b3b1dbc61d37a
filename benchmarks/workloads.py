"""Full-size named models on generated files: four clients against the same data pooled."""

import argparse
import contextlib
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.common import print_table
from orchestrator import Data, Federation, Model, Site, Training
from tests.workloads import samples


class Workload(NamedTuple):
    model: Model
    objective: str
    data: Callable[[], Data]
    metric: str
    constant: float
    """At least what the best constant prediction scores."""
    rounds: int
    training: Training


def adam(lr: float, **options: float) -> Training:
    return Training(optimizer="adam", lr=lr, batch_size=8, **options)


def commands() -> Data:
    return Data(samples.speech_commands("commands", speakers=8, takes=8))


def findings() -> Data:
    return Data(samples.findings("scans", 600), group="patient", holdout=0.2, size=32)


def scenes() -> Data:
    return Data(samples.voc("voc", count=256, side=64))


# There is one object in an image, so few proposals are needed.
FEW = {"rpn_post_nms_top_n_train": 32, "rpn_post_nms_top_n_test": 8, "box_batch_size_per_image": 16}
DETECTOR = Model("fasterrcnn_mobilenet_v3_large_320_fpn", **FEW)
SEGMENTER = Model("lraspp_mobilenet_v3_large")

WORKLOADS = [
    Workload(
        Model("resnet18"), "classification", commands, "accuracy", 1 / 3, 10, adam(3e-4, epochs=2)
    ),
    Workload(
        Model("mobilenet_v2"),
        "classification",
        commands,
        "accuracy",
        1 / 3,
        30,
        adam(1e-3, epochs=2, lr_decay=0.95),
    ),
    Workload(Model("shufflenet_v2_x0_5"), "multilabel", findings, "auroc", 0.5, 12, adam(2e-3)),
    Workload(Model("timm/resnet10t"), "multilabel", findings, "auroc", 0.5, 5, adam(1e-3)),
    Workload(SEGMENTER, "segmentation", scenes, "mean_iou", 1 / 3, 25, adam(2e-3, epochs=3)),
    Workload(DETECTOR, "detection", scenes, "map50", 0.2, 20, adam(5e-4, epochs=2)),
]


def score(workload: Workload, clients: list[Data]) -> float:
    with Federation([Site("here", clients)]) as federation:
        run = federation.train(
            workload.model,
            rounds=workload.rounds,
            training=workload.training,
            objective=workload.objective,
            evaluate_every=workload.rounds,
        )
    return run.history[-1][f"test_{workload.metric}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default all")
    wanted, rows = parser.parse_args().models, []
    for each in (each for each in WORKLOADS if each.model.name in wanted or not wanted):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            data = each.data()
            pooled, federated = score(each, [data]), score(each, data.split(4))
        share = (federated - each.constant) / (pooled - each.constant)
        figures = (f"{value:.3f}" for value in (each.constant, pooled, federated, share))
        rows.append([each.model.name, each.metric, *figures])
    print_table(["model", "metric", "constant", "pooled", "federated", "share of the gain"], rows)


if __name__ == "__main__":
    main()
