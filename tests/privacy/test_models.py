"""Each kind of model trains privately, in a form that suits that."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Data, Model, Privacy, Run, Training
from tests.cli.commands import write
from tests.helpers import blobs, site, small_net, train
from tests.workloads import samples

pytestmark = pytest.mark.slow  # importing Opacus alone takes seconds


@pytest.mark.parametrize(
    "name", ["shufflenet_v2_x0_5", "timm/test_resnet", "timm/test_efficientnet"]
)
def test_a_named_model_gets_group_norm(name):
    images = TensorDataset(torch.rand(6, 3, 32, 32), torch.arange(6) % 2)
    run = train([site("a", images)], Model(name), privacy=Privacy(3), training=Training(steps=1))
    for model in (run.model, Run.load(run.folder).model):
        kinds = {type(layer) for layer in model.modules()}
        assert nn.GroupNorm in kinds and not any("BatchNorm" in kind.__name__ for kind in kinds)
    assert len(train([site("a", images)], run, privacy=Privacy(3)).history) == 1


def test_a_named_detector_trains_with_its_batch_norm_frozen():
    few = {"rpn_post_nms_top_n_train": 2, "min_size": 64, "max_size": 64}
    model, data = Model("fasterrcnn_mobilenet_v3_large_320_fpn", **few), samples.voc("voc", 8)
    options = {"training": Training(steps=1), "evaluate_every": None, "objective": "detection"}
    run = train([site("a", Data(data))], model, privacy=Privacy(3), **options)
    assert run.schema["batch_norm"] == "frozen" and not run.events
    layers = [layer for layer in run.model.modules() if isinstance(layer, nn.BatchNorm2d)]
    assert layers and not any(layer.running_mean.any() for layer in layers)


def test_batch_norm_in_eval_keeps_its_statistics():
    model = small_net(batch_norm=True)
    model[1].eval()
    for unit in ("sample", "client"):
        run = train([site("a", blobs(20))], model, privacy=Privacy(3, unit=unit))
        assert not run.model[1].running_mean.any() and run.model[1].bias.any()


def test_a_language_model_trains_privately():
    write("text.txt", "the cat sat on the mat. " * 600)
    model, data = Model("gpt", width=8, layers=1, heads=2), Data("text.txt", window=8)
    training = Training(optimizer="adam", lr=0.05, steps=30, batch_size=128)
    options = {"objective": "causal_lm", "privacy": Privacy(3), "training": training}
    run = train([site("a", data)], model, **options)
    assert 2.9 < run.privacy[0]["epsilon"] <= 3
    # To guess evenly among the text's 11 characters is already far better than among 256 bytes.
    assert run.history[0]["test_loss"] < math.log(11)
