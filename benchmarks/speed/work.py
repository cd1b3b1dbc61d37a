"""The workloads, and the plain PyTorch that the other frameworks run them with."""

import functools
import gzip
import json
import os
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

CORES = len(os.sched_getaffinity(0))
LR, BATCH, CONSTANT = 0.05, 32, 1e-3


@dataclass(frozen=True)
class Work:
    model: str
    clients: int
    per_round: int
    rounds: int
    split: str = "iid"
    evaluates: bool = False
    mu: float = 0.0
    own_datasets: bool = False
    """Whether fedspan is given a TensorDataset for each client, and not the files."""
    sites: int = 1
    secure_sum: bool = False
    batch = BATCH
    lr = LR

    @property
    def trains(self):
        return self.model != "resnet18"

    def build(self):
        torch.manual_seed(0)
        if self.model == "resnet18":
            from torchvision.models import resnet18

            return resnet18(num_classes=10)
        if self.model == "mlp":
            return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
        return nn.Sequential(
            *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
        )

    def samples_of(self, client):
        images, labels = fashion_mnist("train")
        if self.split.startswith("dirichlet"):
            rows = dirichlet_rows(self.clients)[client]
            return images[rows], labels[rows]
        size = len(labels) // self.clients
        return images[client * size :][:size], labels[client * size :][:size]

    def train(self, model, optimizer, client):
        """One client's round. Returns its number of samples."""
        if not self.trains:
            add_constant(model)
            return 1
        images, labels = self.samples_of(client)
        start = [weight.detach().clone() for weight in model.parameters()] if self.mu else []
        for batch in torch.randperm(len(labels)).split(BATCH) if len(labels) else ():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            for weight, anchor in zip(model.parameters(), start, strict=False):
                weight.grad.add_(weight.detach() - anchor, alpha=self.mu)
            optimizer.step()
        return len(labels)

    def after_round(self, model, round):
        """pfl evaluates in none of these workloads."""

    @torch.no_grad()
    def outcome(self, model):
        """Shows that the work was done: test accuracy, or how far the constant moved a weight."""
        if not self.trains:
            return float((model.fc.bias - self.build().fc.bias).mean() / CONSTANT)
        images, labels = fashion_mnist("t10k")
        return float((model.eval()(images).argmax(1) == labels).float().mean())


WORKLOADS = {
    "w1": Work("lenet", 10, 10, rounds=3),
    "w1-sites": Work("lenet", 10, 10, rounds=3, sites=10),
    "w1-secure": Work("lenet", 10, 10, rounds=3, sites=10, secure_sum=True),
    "w2": Work("resnet18", 8, 8, rounds=4),
    "w2-32": Work("resnet18", 32, 32, rounds=3),
    "w3": Work("mlp", 1000, 100, rounds=40),
    "w3-100k": Work("mlp", 100_000, 100, rounds=40, split="draw:60"),
    "w3-own": Work("mlp", 1000, 100, rounds=40, own_datasets=True),
    "w4": Work("mlp", 1000, 100, rounds=40, split="dirichlet:0.5", evaluates=True),
    "w4-prox": Work("mlp", 1000, 100, rounds=40, split="dirichlet:0.5", evaluates=True, mu=0.01),
}


@torch.no_grad()
def add_constant(model, *_):
    for parameter in model.parameters():
        parameter.add_(CONSTANT)


@functools.cache
def fashion_mnist(part):
    def read(kind, header):
        path = Path(os.environ["FASHION_MNIST"], f"{part}-{kind}-ubyte.gz")
        return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)[header:])

    images = read("images-idx3", 16).view(-1, 1, 28, 28).float().sub_(72.94).div_(90.02)
    return images, read("labels-idx1", 8).long()


@functools.cache
def dirichlet_rows(clients):
    """Each class is shared out in Dirichlet(0.5) proportions."""
    random, labels = np.random.RandomState(0), fashion_mnist("train")[1].numpy()
    owners = np.zeros_like(labels)
    for label in range(10):
        rows = random.permutation(np.flatnonzero(labels == label))
        ends = np.rint(random.dirichlet([0.5] * clients).cumsum() * len(rows))
        owners[rows] = np.searchsorted(ends, np.arange(len(rows)), side="right")
    return [torch.from_numpy(np.flatnonzero(owners == client)) for client in range(clients)]


def chosen():
    return WORKLOADS[sys.argv[1]]


def report(**facts):
    """A line for the driver, with the time and this process's peak memory."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print("\nFACT", json.dumps({"time": time.time(), "memory": peak, **facts}), flush=True)


@functools.cache
def resident_model(work):
    """For a framework that calls a function for each client, so that it too builds only once."""
    return work.build()
