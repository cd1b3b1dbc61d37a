"""What the benchmarks show, at a size that takes seconds."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from benchmarks.algorithms.robust import accuracy
from orchestrator import Federation, Training
from orchestrator.algorithms import Alone, CoBo, FedAvg
from tests.helpers import blobs, site, small_net, train

pytestmark = pytest.mark.slow


def test_robust_rules_withstand_flipped_updates_that_ruin_fedavg():
    federation = Federation([site("a", [blobs(40, seed) for seed in range(10)])])
    options = {"model": small_net(), "rounds": 4, "training": Training(lr=0.3, steps=3)}
    options["test"] = blobs(500, 20)
    clean = accuracy(federation, "fedavg", flipped=False, **options)
    assert accuracy(federation, "fedavg", flipped=True, **options) < 0.5 < clean
    for name in ("median", "trimmedmean", "multikrum"):
        assert accuracy(federation, name, flipped=True, **options) > clean - 0.03


def test_cobo_finds_the_groups_and_beats_fedavg_and_training_alone():
    """The two clients of a group each lack a class that the other has."""

    def client(index):
        inputs, labels = blobs(200, index, features=16, classes=4).tensors
        shifted, seen = (labels + index // 2) % 4, labels[:100] != index % 2
        return (
            TensorDataset(inputs[:100][seen], shifted[:100][seen]),
            TensorDataset(inputs[100:], shifted[100:]),
        )

    torch.manual_seed(0)
    model, sites = torch.nn.Linear(16, 4), [site("a", [client(index) for index in range(8)])]
    options = {"rounds": 12, "evaluate_every": 12, "training": Training(lr=0.02, batch_size=100)}
    cobo, alone, fedavg = (
        train(sites, model, algorithm=each, **options).history[-1]
        for each in (CoBo(gamma=0.5), Alone(), FedAvg())
    )
    groups = np.kron(np.eye(4), np.ones((2, 2)))
    np.testing.assert_array_equal(np.round(cobo["collaboration"]), groups)
    assert cobo["test_accuracy"] > max(alone["test_accuracy"], fedavg["test_accuracy"])
