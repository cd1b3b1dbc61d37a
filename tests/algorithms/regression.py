"""Least squares at five unequal clients, as fedspan's inputs and again in NumPy alone.

Every step takes a client's whole data, so each update rule can be followed exactly.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Training
from tests.helpers import site, train

SIZES = np.array([6, 10, 4, 12, 8])
SHARES = SIZES / SIZES.sum()
STEPS = [3, 3, 5, 5, 5]
CLIENTS = range(5)
NAMES = ["a/0", "a/1", "b/0", "b/1", "b/2"]
LR, ROUNDS = 0.1, 4
START = np.array([0.5, -0.3, 0.2, 0.1])

_random = np.random.default_rng(0)
INPUTS = [np.c_[_random.normal(size=(size, 3)), np.ones(size)] for size in SIZES]
TARGETS = [inputs @ _random.normal(size=4) for inputs in INPUTS]


def loss(i, w):
    return np.mean((INPUTS[i] @ w - TARGETS[i]) ** 2) / 2


def gradient(i, w):
    return INPUTS[i].T @ (INPUTS[i] @ w - TARGETS[i]) / SIZES[i]


def sgd(i, w, term=lambda w: 0, *, lr=LR, momentum=0.0):
    velocity = 0
    for _ in range(STEPS[i]):
        velocity = momentum * velocity + gradient(i, w) + term(w)
        w = w - lr * velocity
    return w


def trained(w):
    return np.array([sgd(i, w) for i in CLIENTS])


def half_square(output, target):
    return (output[:, 0] - target).square().mean() / 2


def sites(**options):
    data = [
        TensorDataset(torch.tensor(inputs[:, :3]), torch.tensor(targets))
        for inputs, targets in zip(INPUTS, TARGETS, strict=True)
    ]
    return [
        site("a", data[:2], training={"steps": STEPS[0]}, **options),
        site("b", data[2:], training={"steps": STEPS[2]}),
    ]


def run(algorithm, training=None, at=None, **options):
    model = nn.Linear(3, 1, dtype=torch.float64)
    model.load_state_dict(
        {"weight": torch.tensor(START[None, :3]), "bias": torch.tensor(START[3:])}
    )
    return train(
        at or sites(),
        model,
        algorithm=algorithm,
        training=Training(**{"lr": LR, **(training or {})}),
        objective=half_square,
        **{"rounds": ROUNDS, **options},
    )


def vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def assert_global(result, expected, atol=1e-11):
    np.testing.assert_allclose(vector(result.model), expected, rtol=0, atol=atol)


def assert_personal(result, expected):
    found = [vector(result.models[name]) for name in NAMES]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-11)
