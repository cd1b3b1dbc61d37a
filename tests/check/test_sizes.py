"""What a check says of memory and disk."""

import pytest
from torch import nn

from endpoint_functions import entry
from orchestrator import Federation, Training
from orchestrator.check import sizes
from tests.helpers import blobs, site

WEIGHTS = 4 * (4 * 500 + 500 + 500 * 3 + 3)


@pytest.fixture
def check(monkeypatch):
    def check(gpu_bytes, **training):
        found = entry.describe_device("cpu") | {"gpus": 4, "gpu_bytes": gpu_bytes}
        monkeypatch.setattr(entry, "describe_device", lambda *_: found)
        with Federation([site("a", blobs(8), device="cpu")]) as federation:
            model = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 3))
            return federation.check(model, training=Training(**training))

    return check


@pytest.mark.parametrize(("optimizer", "copies"), [("sgd", 3), ("adamw", 5)])
def test_a_device_holds_what_was_sent_the_weights_gradients_and_moments(check, optimizer, copies):
    found = check(10 * WEIGHTS, optimizer=optimizer)
    assert found.ok and found.rows[0]["device_bytes"] == copies * WEIGHTS
    assert "Forecast" not in repr(found)


def test_a_run_that_cannot_fit_is_told_how_many_gpus_it_needs(check, monkeypatch):
    monkeypatch.setattr(sizes, "WORTH_SAYING", 0)
    found = check(WEIGHTS * 9 // 10, optimizer="adamw")
    (problem,) = found.problems
    assert "Training(shard=True, processes='all', nodes=2) on 6 GPUs or more" in problem
    assert "Forecast: A site needs up to 80.1 kB on each device" in repr(found)
