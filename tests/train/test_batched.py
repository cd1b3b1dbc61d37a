"""Clients that step together end where their own turns would."""

import copy
import math
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from endpoint_functions.objectives.classification import Classification
from endpoint_functions.train import cohort
from endpoint_functions.train.batched import choice, layers, steps
from orchestrator import Data, Training
from orchestrator.algorithms import FedProx
from tests.helpers import assert_same_bits, blobs, site, small_net, train


@pytest.fixture(params=[0, math.inf], ids=["whole", "factored"])
def either_form(request, monkeypatch):
    monkeypatch.setattr(layers, "STACK_COST", request.param)


@pytest.fixture
def group_sizes(monkeypatch):
    sizes, real = [], cohort.train_group

    def noting(worker, assignments, mu):
        result = real(worker, assignments, mu)
        sizes.append(result and len(assignments))
        return result

    monkeypatch.setattr(cohort, "train_group", noting)
    return sizes


def run_on(data, model=None, device="cpu", **training):
    parts = Data(data).split(9)
    settings = Training(lr=0.1, batch_size=8, **training)
    return train(
        [site("a", parts, device=device)], model or small_net(), rounds=2, training=settings
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"momentum": 0.9, "weight_decay": 0.01, "epochs": 2}, {"max_samples": 11}, {"steps": 5}],
)
def test_a_group_equals_its_clients_one_by_one(settings, group_sizes, monkeypatch):
    monkeypatch.setattr(layers, "STACK_COST", math.inf)
    data = blobs(9 * 20 + 2)
    together, again = run_on(data, **settings), run_on(data, **settings)
    assert group_sizes == [7] * 4  # two clients have a sample more, and train alone
    monkeypatch.setattr(choice, "MOST_VALUES", 0)
    alone = run_on(data, **settings)
    assert_same_bits(together.model, again.model)
    torch.testing.assert_close(together.model.state_dict(), alone.model.state_dict())
    for key in ("train_loss", "samples", "steps"):
        assert together.history[1][key] == pytest.approx(alone.history[1][key])


def uneven_clients():
    return [blobs(1 + 5 * client % 37, seed=client) for client in range(20)]


def assert_equals_one_by_one(monkeypatch, sites, model, **options):
    together = train(sites, model, rounds=2, **options)
    monkeypatch.setattr(choice, "MOST_VALUES", 0)
    alone = train(sites, model, rounds=2, **options)
    torch.testing.assert_close(together.model.state_dict(), alone.model.state_dict())
    for key in ("train_loss", "samples", "steps", "clients"):
        assert together.history[1][key] == pytest.approx(alone.history[1][key])


@pytest.mark.slow
@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize(
    ("clients", "mu", "settings"),
    [
        (uneven_clients, 0, {}),
        (uneven_clients, 2, {"momentum": 0.9, "weight_decay": 0.01, "epochs": 2}),
        (uneven_clients, 2, {"steps": 5}),
        (uneven_clients, 0, {"max_samples": 11}),
        (lambda: Data(blobs(400)).split(20, "quantity:3"), 0, {}),
        (lambda: Data(blobs(400)).split(20), 2, {}),
    ],
)
def test_unequal_clients_and_fedprox_equal_their_own_turns(
    clients, mu, settings, group_sizes, monkeypatch
):
    options = {"algorithm": FedProx(mu)} if mu else {}
    training = Training(lr=0.1, batch_size=8, **settings)
    assert_equals_one_by_one(
        monkeypatch, [site("a", clients())], small_net(), training=training, **options
    )
    assert group_sizes == [20, 20]


@pytest.mark.slow
@pytest.mark.parametrize(("mu", "momentum", "decay"), [(0, 0, 0), (0.5, 0.9, 0.1)])
def test_a_wide_layer_is_factored_and_takes_the_steps_of_a_plain_loop(
    mu, momentum, decay, group_sizes, monkeypatch
):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 100), nn.ReLU(True), nn.Linear(100, 3)).double()
    clients = [(torch.randn(n, 300).double(), torch.randint(3, (n,))) for n in range(1, 120, 6)]
    wanted = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    for inputs, labels in clients:
        own = copy.deepcopy(model)
        optimizer = torch.optim.SGD(own.parameters(), 0.1, momentum, weight_decay=decay)
        for batch, targets in zip(inputs.split(32), labels.split(32), strict=True):
            optimizer.zero_grad()
            pairs = zip(own.parameters(), model.parameters(), strict=True)
            pull = sum((now - start.detach()).square().sum() for now, start in pairs)
            (functional.cross_entropy(own(batch), targets) + mu / 2 * pull).backward()
            optimizer.step()
        for name, weight in own.state_dict().items():
            wanted[name] += weight * len(labels) / sum(range(1, 120, 6))
    factored, real = [], layers.Factored.mean
    monkeypatch.setattr(layers.Factored, "mean", lambda *a: factored.append(real(*a)) or real(*a))
    run = train(
        [site("a", [TensorDataset(*own) for own in clients])],
        model,
        training=Training(lr=0.1, momentum=momentum, weight_decay=decay, shuffle=False),
        **({"algorithm": FedProx(mu)} if mu else {}),
    )
    assert (group_sizes, [mean.shape for mean in factored]) == ([20], [(100, 300)])
    torch.testing.assert_close(run.model.state_dict(), wanted)


class Written(nn.Module):
    """Three layers, and any `forward` over them."""

    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.pair, self.middle, self.last = nn.Linear(2, 2), nn.Linear(4, 4, False), nn.Linear(4, 3)
        self.way = forward.__name__

    def forward(self, inputs):
        return globals()[self.way](self, inputs)

    def rest(self, values):
        return self.last(self.middle(values.reshape(-1, 4)).tanh())


def by_position(net, inputs):
    return net.rest(net.pair(inputs.view(-1, 2, 2)))


def as_more_rows(net, inputs):
    return net.rest(net.pair(input=inputs.view(-1, 2)))


def with_a_layer_twice(net, inputs):
    return net.rest(net.middle(net.pair(inputs.view(-1, 2)).view(-1, 4)))


def positions_first(net, inputs):
    return net.rest(net.pair(inputs.view(-1, 2, 2).transpose(0, 1)).transpose(0, 1))


def in_reverse(net, inputs):
    return net.rest(net.pair(inputs.flip(0).view(-1, 2))).flip(0)


def reading_a_weight(net, inputs):
    return by_position(net, inputs + inputs @ net.middle.weight)


def without_a_layer(net, inputs):
    return net.rest(inputs)


def scaled_by_the_batch(net, inputs):
    return by_position(net, inputs / len(inputs))


def with_more_outputs(net, inputs):
    return by_position(net, inputs.to(net.last.weight.device, net.last.weight.dtype)), inputs


def with_a_loose_constraint(net, inputs):
    net.last.weight.data.clamp_(-5, 5)
    return by_position(net, inputs)


def filling_gaps(net, inputs):
    """Only on some values does it mix the samples."""
    return by_position(net, inputs.where(inputs < 6, inputs.mean(0)))


def through_numpy(net, inputs):
    values = inputs.cpu().numpy()
    return by_position(
        net, torch.from_numpy(np.where(values < 6, values, values.mean(0))).to(inputs)
    )


def by_place_in_the_batch(net, inputs):
    return by_position(
        net, inputs + (torch.arange(len(inputs), device=inputs.device) > 30)[:, None]
    )


def seldom_skipping(net, inputs):
    return by_position(net, inputs * (random.random() < 0.9))


def with_a_hook_on_a_value(net, inputs):
    outputs = by_position(net, inputs)
    if outputs.requires_grad:
        outputs.register_hook(lambda gradient: gradient - gradient.mean(0))
    return outputs


def with_some_columns(net, inputs):
    return by_position(net, torch.cat([inputs[:, [3, 0]], inputs[:, 1:3].softmax(-1)], 1))


def other_for_large_batches(net, inputs):
    return by_position(net, inputs * (2 if len(inputs) > 50 else 1))


SUITED = [with_some_columns, by_position, as_more_rows, with_a_layer_twice, with_more_outputs]
UNSUITED = [positions_first, in_reverse, reading_a_weight, without_a_layer, scaled_by_the_batch]
UNSUITED += [with_a_loose_constraint, filling_gaps, through_numpy, by_place_in_the_batch]
UNSUITED += [seldom_skipping, with_a_hook_on_a_value]


@pytest.mark.slow
@pytest.mark.parametrize("forward", SUITED + UNSUITED)
def test_any_forward_trains_as_it_would_alone(forward, group_sizes, monkeypatch):
    """Each takes a sample as several rows, whose factors would grow with the square of those."""
    monkeypatch.setattr(layers, "STACK_COST", math.inf)
    monkeypatch.delattr(layers.Factored, "times")
    training = Training(lr=0.1, batch_size=8, weight_decay=0.1)
    sites = [site("a", uneven_clients())]
    assert_equals_one_by_one(monkeypatch, sites, Written(forward), training=training)
    assert group_sizes == [20, 20] * (forward in SUITED)


@pytest.mark.slow
@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("objective", ["regression", "multilabel"])
def test_other_objectives_equal_their_own_turns(objective, group_sizes, monkeypatch):
    inputs = [own.tensors[0] for own in uneven_clients()]
    clients = [TensorDataset(own, (own[:, :3] > 0).float()) for own in inputs]
    options = {"objective": objective, "training": Training(batch_size=8)}
    assert_equals_one_by_one(monkeypatch, [site("a", clients)], small_net(), **options)
    assert group_sizes == [20, 20]


@pytest.mark.slow
def test_weights_in_half_precision_take_their_own_turns(group_sizes):
    run = run_on(blobs(180), small_net().bfloat16())
    assert (group_sizes, run.history[0]["clients"]) == ([], 9)


def test_what_the_gate_cannot_see_is_caught_by_the_comparison(group_sizes, monkeypatch):
    sites, model = [site("a", uneven_clients())], Written(other_for_large_batches)
    [event] = train(sites, model).events
    assert "so they train one at a time" in event["message"] and group_sizes == [None]
    assert_equals_one_by_one(monkeypatch, sites, model)


def test_replay_false_keeps_every_client_alone(group_sizes):
    run_on(blobs(180), replay=False)
    assert group_sizes == []


def clipped_by_norm(layer, gradients):
    return (gradients[0] / gradients[0].norm().clamp(min=1),)


@pytest.mark.slow
def test_a_backward_hook_sees_one_clients_gradient(group_sizes, monkeypatch):
    model = small_net()
    model[2].register_full_backward_pre_hook(clipped_by_norm)
    assert_equals_one_by_one(monkeypatch, [site("a", uneven_clients())], model)
    assert group_sizes == []


@pytest.mark.slow
def test_none_is_padded_to_one_clients_large_batch(group_sizes, monkeypatch):
    sites, training = [site("a", [blobs(500), *uneven_clients()])], Training(batch_size=500)
    assert_equals_one_by_one(monkeypatch, sites, small_net(), training=training)
    assert group_sizes == [20, 20]


def test_outputs_are_measured_before_they_pile_up(monkeypatch):
    monkeypatch.setattr(steps, "MOST_KEPT", 20)
    torch.manual_seed(0)
    kept, wanted = steps.Losses(Classification(), 3), torch.zeros(3).double()
    for sizes in ([2, 2, 1], [2, 2], [2, 1], [2], [1]):
        outputs = torch.randn(len(sizes), sizes[0], 3, requires_grad=True)
        targets = torch.randint(3, outputs.shape[:2])
        kept.backward(outputs.flatten(0, 1), targets.flatten(), torch.tensor(sizes))
        for client, size in enumerate(sizes):
            own = outputs[client, :size].detach(), targets[client, :size]
            wanted[client] += functional.cross_entropy(*own, reduction="sum")
        assert sum(own.numel() for _, own, _ in kept._kept) <= 20
    torch.testing.assert_close(kept.sums(), wanted, rtol=1e-6, atol=0)


class Centring(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0)


@pytest.mark.slow
def test_a_model_that_mixes_a_batchs_samples_is_never_padded(group_sizes, monkeypatch):
    model = nn.Sequential(Centring(), small_net())
    assert_equals_one_by_one(monkeypatch, [site("a", uneven_clients())], model)
    assert group_sizes == []


def test_targets_that_are_ignored_are_never_padded(group_sizes, monkeypatch):
    clients = uneven_clients()
    clients[3].tensors[1][0] = -100
    assert_equals_one_by_one(monkeypatch, [site("a", clients)], small_net())
    assert group_sizes == [None, None]


@pytest.mark.slow
@pytest.mark.usefixtures("either_form")
def test_a_group_gives_on_the_device_what_it_gives_on_the_cpu(other_device, group_sizes):
    training = Training(lr=0.1, batch_size=16, momentum=0.9)
    there, here = (
        train([site("a", uneven_clients(), device=device)], small_net(), training=training)
        for device in (other_device, "cpu")
    )
    assert group_sizes == [20, 20]
    torch.testing.assert_close(there.model.state_dict(), here.model.state_dict())


@pytest.mark.slow
def test_alike_clients_give_on_the_device_what_they_give_on_the_cpu(other_device, group_sizes):
    there, here = (run_on(blobs(180), device=d, momentum=0.9) for d in (other_device, "cpu"))
    assert group_sizes == [9] * 4
    torch.testing.assert_close(there.model.state_dict(), here.model.state_dict())


def test_a_model_that_draws_random_numbers_trains_client_by_client(group_sizes):
    run = run_on(blobs(180), nn.Sequential(nn.Dropout(0.2), small_net()))
    assert group_sizes == []
    assert run.history[1]["train_loss"] < run.history[0]["train_loss"]


def test_one_diverging_client_does_not_spoil_its_group():
    inputs, labels = blobs(180).tensors
    inputs[0] = torch.inf
    run = run_on(TensorDataset(inputs, labels))
    assert [record["clients"] for record in run.history] == [8, 8]
    assert "client 'a/" in run.events[0]["message"]


def test_a_subclass_of_a_built_in_objective_gets_the_model_itself(group_sizes):
    class Inspecting(Classification):
        def loss(self, model, batch):
            return super().loss(model, batch) + 0 * model.head.weight.sum()

    model = nn.Sequential(OrderedDict(head=nn.Linear(4, 3)))
    run = train([site("a", Data(blobs(180)).split(9))], model, objective=Inspecting())
    assert (group_sizes, run.history[0]["clients"]) == ([], 9)
