"""Two rounds under a protection, beside the same run without. The size is its sites or clients."""

from functools import partial

import torch
from torch.utils.data import TensorDataset

from benchmarks.calls import case
from benchmarks.ratios import site
from endpoint_functions.privacy import accounting
from orchestrator import Data, Federation, Privacy, Training


def train(sites, **options):
    with Federation(sites) as federation:
        federation.train("mlp", rounds=2, **options)


@case("a secure sum", 10, 100)
def secure_sum(count):
    sites = [site(f"s{n}", part) for n, part in enumerate(Data("digits").split(count))]
    plain = partial(train, sites, training=Training(steps=1))
    return partial(plain, secure_sum=True), plain


@case("privacy at uneven clients", 10, 1000)
def privacy(count):
    inputs = torch.randn(60 * count, 20, generator=torch.Generator().manual_seed(0))
    data = Data(TensorDataset(inputs, inputs[:, :3].argmax(1)))
    sites = [site("a", data.split(count, "dirichlet:0.5"))]

    def private():
        for name in ("_divergence", "epsilon_of", "affordable", "noise_for"):
            getattr(accounting, name).cache_clear()  # as in a new process
        train(sites, privacy=Privacy(epsilon=8))

    return private, partial(train, sites)
