"""Small sites, data and models that many tests share."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Federation, Site


def site(name, data, **options):
    """A site in this process: the whole wire format, without the cost of starting a worker."""
    options.setdefault("executor", ThreadPoolExecutor(1))
    return Site(name, data, **options)


def blobs(count, seed=0, features=4, classes=3):
    """Points around one centre a class. Every seed has the same centres."""
    centres = 2 * torch.randn(classes, features, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator)
    return TensorDataset(
        centres[labels] + torch.randn(count, features, generator=generator), labels
    )


def small_net(seed=0, batch_norm=False):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(8)] if batch_norm else []
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def train(sites, model, **options):
    options.setdefault("rounds", 1)
    with Federation(sites) as federation:
        return federation.train(model, **options)


def assert_same_bits(one, other):
    """Compare two models or state dicts exactly."""
    one, other = (
        each.state_dict() if isinstance(each, nn.Module) else each for each in (one, other)
    )
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)
