"""The workloads: random images, plain SGD and one epoch, unless a variant says otherwise."""

import functools
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

DEVICE = os.environ.get("BENCH_DEVICE", "cuda")
SHRINK = int(os.environ.get("BENCH_SHRINK", "1"))
"""Divides the samples, the clients and the rounds, to try the scripts without a GPU."""
SAMPLES, HELD_OUT, PHOTOS = 50_000 // SHRINK, 10_000 // SHRINK, 12_800 // SHRINK


@dataclass(frozen=True)
class Work:
    model: str
    all_clients: int
    sampled: int
    batch: int
    all_rounds: int
    evaluate_every: int | None = 1
    variant: str = ""
    lr = 0.01
    trains = True

    @property
    def clients(self):
        return max(1, self.all_clients // SHRINK)

    @property
    def per_round(self):
        return max(1, self.sampled // SHRINK)

    @property
    def rounds(self):
        return max(3, self.all_rounds // SHRINK)

    def build(self):
        torch.manual_seed(0)
        if self.model != "cnn":
            from torchvision.models import get_model

            return get_model(self.model, num_classes=10)
        return nn.Sequential(  # that of pfl's benchmark on CIFAR-10
            *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Dropout(0.25), nn.Flatten(), nn.Linear(12544, 128), nn.ReLU(), nn.Dropout(0.5)),
            nn.Linear(128, 10),
        )

    def samples_of(self, client):
        size = SAMPLES // self.clients
        return tuple(side[client * size :][:size] for side in resident(SAMPLES))

    def after_round(self, model, round):
        if self.evaluate_every and round % self.evaluate_every == 0:
            self.outcome(model)
        elif DEVICE == "cuda":
            torch.cuda.synchronize()

    @torch.no_grad()
    def outcome(self, model):
        """The accuracy on the held-out images."""
        batches = zip(*(side.split(1000) for side in resident(HELD_OUT)), strict=True)
        right = sum((model.eval()(images).argmax(1) == labels).sum() for images, labels in batches)
        model.train()
        return float(right) / HELD_OUT


G1, G2 = Work("cnn", 1000, 50, 10, 41, evaluate_every=10), Work("resnet18", 100, 10, 50, 21)
WORKLOADS = {
    "g1": G1,
    "g1-private": replace(G1, variant="private", all_rounds=11),
    "g2": G2,
    **{
        f"g2-{variant}": replace(G2, variant=variant)
        for variant in ("uneven", "adam", "fedprox", "scaffold", "augmented")
    },
    "g3": Work("resnet18", 4, 4, 125, 5),
    "jpeg": Work("resnet50", 1, 1, 128, 3, evaluate_every=None, variant="photos"),
}


def chosen():
    return WORKLOADS[sys.argv[1]]


def pixels(count):
    generator = np.random.default_rng(count)
    return generator.integers(256, size=(count, 32, 32, 3), dtype=np.uint8), generator.integers(
        10, size=count
    )


@functools.cache
def resident(count):
    images, labels = (torch.from_numpy(side).to(DEVICE) for side in pixels(count))
    return (images.permute(0, 3, 1, 2).contiguous() - 127.5) / 73.9, labels


def photo_folder():
    """JPEG files of 500 by 375, which compress about as photographs do."""
    generator = np.random.default_rng(0)
    for number in range(PHOTOS):
        path = Path("photos", str(number % 10), f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(generator.integers(256, size=(94, 125, 3), dtype=np.uint8))
        coarse.resize((500, 375)).save(path, quality=90)
    return "photos"
