"""Small data, and the plain PyTorch that runs are compared with."""

import copy

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset


def points(count, seed=0):
    """Four features and three classes, all of which occur."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    return TensorDataset(torch.randn(count, 4, generator=generator) + F.one_hot(labels, 4), labels)


def plain_fedavg(model, datasets, rounds, *, lr, steps=1, loss=F.cross_entropy, optimizer=None):
    """The state dict after FedAvg in which every step sees a client's whole data."""
    model = copy.deepcopy(model).train()
    total = sum(map(len, datasets))
    for _ in range(rounds):
        mean = {}
        for dataset in datasets:
            local = copy.deepcopy(model)
            stepper = (optimizer or torch.optim.SGD)(local.parameters(), lr=lr)
            for _ in range(steps):
                stepper.zero_grad()
                loss(local(dataset.tensors[0]), dataset.tensors[1]).backward()
                stepper.step()
            for name, tensor in local.state_dict().items():
                mean[name] = mean.get(name, 0) + tensor.double() * len(dataset) / total
        for name, tensor in model.state_dict().items():
            tensor.copy_(mean[name] if tensor.is_floating_point() else mean[name].round())
    return model.state_dict()


def assert_weights(model, expected, tolerance=1e-5):
    """Equal keys, shapes, dtypes and devices, and close values."""
    torch.testing.assert_close(model.state_dict(), expected, atol=tolerance, rtol=tolerance)
