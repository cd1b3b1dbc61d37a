"""A user's own model, objective, data, loop and algorithm."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Algorithm, Learner, Objective

ALPHA = 0.1


class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.body = nn.Linear(4, width)
        self.head = nn.Linear(width, 3)

    def forward(self, inputs):
        return self.head(torch.tanh(self.body(inputs)))


class Smoothed(Objective):
    def __init__(self, smoothing=0.1):
        self.smoothing = smoothing

    def loss(self, model, batch):
        inputs, labels = batch
        return nn.functional.cross_entropy(model(inputs), labels, label_smoothing=self.smoothing)


def doubled_loss(output, target):
    return 2 * nn.functional.cross_entropy(output, target)


def points():
    numbers = torch.arange(120)
    labels = numbers % 3
    inputs = (numbers[:, None] * torch.tensor([7, 11, 13, 17]) % 23) / 23 + labels[:, None] - 1.5
    return TensorDataset(inputs[:90], labels[:90]), TensorDataset(inputs[90:], labels[90:])


def halving(number):
    return 0.2 / 2**number


def loop(model, batches, optimizer):
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


class DynLearner(Learner):
    def train(self, client):
        start, drift = client.received["model"], client.state.setdefault("drift", {})

        def correct():
            for name, weight in client.parameters.items():
                weight.grad += ALPHA * (weight - start[name] + drift.get(name, 0))

        client.fit(correct)
        for name, weight in client.parameters.items():
            drift[name] = drift.get(name, 0) + weight.detach() - start[name]
        return {"model": client.weights()}


class FedDyn(Algorithm):
    learner = DynLearner()

    def step(self, round, update):
        mean, drift = update.tensors["model"], round.state.setdefault("drift", {})
        share = len(update.clients) / round.clients
        for name in round.parameters:
            drift[name] = drift.get(name, 0) + share * (mean[name] - round.model[name])
        return {**mean, **{name: mean[name] + drift[name] for name in drift}}
