"""A workload with fedspan's default settings, checkpoints and history included."""

import os

import numpy as np
from torchvision.transforms import v2

from benchmarks.gpu import host
from benchmarks.gpu.work import DEVICE, HELD_OUT, SAMPLES, chosen, photo_folder, pixels
from benchmarks.speed.work import report
from orchestrator import Data, Federation, Privacy, Site, Training
from orchestrator.algorithms import FedAvg, FedProx, Scaffold
from orchestrator.schedules import Sync

work = chosen()
kind = {"fedprox": FedProx, "scaffold": Scaffold}.get(work.variant, FedAvg)


class Reporting(kind):
    """Tells the time without `on_round`, which would make each round wait for its checkpoint."""

    def step(self, round, update):
        report(round=round.number)
        return super().step(round, update)


if work.variant == "photos":
    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    clients = Data(photo_folder(), holdout=0, size=224, transform=transform)
else:
    for name, count in (("train", SAMPLES), ("test", HELD_OUT)):
        np.savez(name, **dict(zip("xy", pixels(count), strict=True)))
    crop_and_flip = v2.Compose([v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip()])
    options = {"transform": crop_and_flip} if work.variant == "augmented" else {}
    scheme = "dirichlet:0.5" if work.variant == "uneven" else "iid"
    clients = Data("train.npz", test="test.npz", **options).split(work.clients, scheme)
is_hollow = "BENCH_HOST" in os.environ
with Federation([Site("here", clients, device=DEVICE, workers=1 if is_hollow else None)]) as sites:
    if is_hollow:
        sites.call(host.leave_out_the_device)
    run = sites.train(
        work.build(),
        rounds=work.rounds,
        training=Training(
            optimizer="adam" if work.variant == "adam" else "sgd",
            lr=1e-3 if work.variant == "adam" else work.lr,
            batch_size=work.batch,
        ),
        schedule=Sync(work.per_round / work.clients),
        evaluate_every=work.evaluate_every,
        privacy=Privacy(epsilon=8) if work.variant == "private" else None,
        algorithm=Reporting(0.01) if kind is FedProx else Reporting(),
    )
assert not any("not replayed" in event["message"] for event in run.events), run.events
report(outcome=run.history[-1].get("test_accuracy", 0))
