"""Each faster way to run a step gives what the ordinary one gives."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from endpoint_functions.site.tasks import evaluate
from orchestrator import Data, Training
from orchestrator.algorithms import FedProx
from orchestrator.training import evaluation
from tests.helpers import assert_same_bits, blobs, site, small_net, train


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_close_and_keeps_the_weights_in_full(precision, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    sites = [site("a", blobs(200), device=device)]
    half, full = (
        train(sites, small_net(), rounds=2, training=Training(lr=0.1, precision=each)).model
        for each in (precision, "fp32")
    )
    torch.testing.assert_close(half.state_dict(), full.state_dict(), rtol=0, atol=0.02)
    assert not torch.equal(half[0].weight, full[0].weight)


@pytest.mark.slow
def test_a_compiled_model_takes_the_same_steps(monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, inputs):  # the default one needs a C++ compiler, and half a minute
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model: real(model, backend=backend))
    sites = [site("a", blobs(64))]
    compiled = train(sites, small_net(), rounds=2, training=Training(compile=True))
    assert graphs
    assert_same_bits(compiled.model, train(sites, small_net(), rounds=2).model)


def test_a_step_that_overflows_fp16_is_not_lost():
    inputs, labels = blobs(32).tensors
    sites = [site("a", TensorDataset(30 * inputs, labels))]
    start = nn.Linear(4, 3)
    half, full = (
        train(sites, start, training=Training(precision=p)).model for p in ("fp16", "fp32")
    )
    assert (full.weight - start.weight).abs().max() > 0.05
    torch.testing.assert_close(half.weight, full.weight, rtol=0, atol=0.005)


def test_a_grad_scaler_in_an_own_loop_does_not_drown_the_correction():
    def run_with(scaled):
        def loop(model, batches, optimizer):
            scaler = torch.GradScaler("cpu", enabled=scaled)
            for inputs, labels in batches:
                optimizer.zero_grad()
                scaler.scale(nn.functional.cross_entropy(model(inputs), labels)).backward()
                scaler.step(optimizer)
                scaler.update()

        training = Training(optimizer="adam", batch_size=8, loop=loop)
        return train([site("a", blobs(64))], small_net(), training=training, algorithm=FedProx(10))

    torch.testing.assert_close(*(run_with(each).model.state_dict() for each in (True, False)))


def test_pooling_comes_before_the_relu_and_changes_no_bit(monkeypatch):
    class Untouched(nn.Sequential):
        pass

    def relu(layer, inputs):
        widths.add(inputs.shape[-1])
        return inputs.relu()

    def trained(kind):
        widths.clear()
        return train([site("a", "digits", device="cpu")], kind(*layers)).model

    widths = set()
    monkeypatch.setattr(nn.ReLU, "forward", relu)
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 4, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 10)]
    plain = trained(Untouched)
    assert widths == {6}
    fast = trained(nn.Sequential)
    assert 3 in widths
    assert_same_bits(fast, plain)
    assert list(map(type, fast)) == list(map(type, layers))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "resnet18"])
def test_torchvision_models_take_the_steps_of_a_plain_loop(name):
    """They train channels last, and ShuffleNet reshapes its activations with `view`."""
    import torchvision

    torch.manual_seed(0)
    inputs, tags = torch.randn(8, 3, 32, 32).double(), torch.rand(8, 3).round().double()
    model = torchvision.models.get_model(name, num_classes=3).double()
    training = Training(batch_size=4, shuffle=False)
    sites = [site("a", TensorDataset(inputs, tags))]
    run = train(sites, model, objective="multilabel", training=training)
    optimizer = torch.optim.SGD(model.parameters(), training.lr)
    for batch, wanted in zip(inputs.split(4), tags.split(4), strict=True):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(batch), wanted).backward()
        optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("own_datasets", [False, True])
@pytest.mark.parametrize("stops", [False, True])
def test_many_clients_are_evaluated_in_one_pass_with_the_same_metrics(
    own_datasets, stops, monkeypatch
):
    clients = Data((blobs(300), blobs(400, seed=1)), validation=0.2).split(110, "quantity:5")
    if own_datasets:
        clients = [(blobs(2, n), blobs(1 + n % 3, 200 + n)) for n in range(110)]
    passes, real = [], evaluate._in_one_pass

    def noting(worker, assignments):
        passes.append((counts := real(worker, assignments)) is not None)
        return counts

    options = {"rounds": 3 if stops else 2, "on_round": lambda record: record["round"] == 2}
    monkeypatch.setattr(evaluate, "_in_one_pass", noting)
    together = train([site("a", clients)], small_net(), **options)
    monkeypatch.setattr(evaluation, "ALWAYS_LISTED", 1000)
    alone = train([site("a", clients)], small_net(), **options)
    assert passes == [True] * (1 + stops)
    for own, other in zip(together.history, alone.history, strict=True):
        names = [
            key
            for key, value in other.items()
            if key.startswith(("test_", "val")) and isinstance(value, float)
        ]
        assert [own[key] for key in names] == pytest.approx([other[key] for key in names], rel=1e-5)
    assert together.clients == alone.clients and "test_loss" in alone.clients[0]
