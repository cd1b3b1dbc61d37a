"""A client's turn is as if it had the model, and the process, to itself."""

import copy
import os
import random
import threading
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

from orchestrator import Federation, Privacy, Training
from orchestrator.algorithms import Pooled
from orchestrator.support import threads
from tests.helpers import blobs, site, small_net, train
from tests.train.stand_in import act_as_a_gpu

MASK = (torch.arange(24).view(6, 4) % 3 > 0).double()


def counts(net, hidden):
    net.calls += 1
    return hidden * (1 + net.calls / 20)


def remembers(net, hidden):
    net.recent.append(hidden.detach().mean(0))
    net.notes["seen"][len(hidden)] = net.notes["seen"].get(len(hidden), 0) + 1
    return hidden - sum(net.recent) / sum(net.notes["seen"].values())


def carries_a_state(net, hidden):
    net.carried = hidden.mean(0) + 0.5 * getattr(net, "carried", torch.zeros(6)).detach()
    return hidden + net.carried


def keeps_statistics(net, hidden):
    net.centre.data.lerp_(hidden.detach().mean(0), 0.3)
    net.spread += hidden.detach().abs().mean().numpy()
    return (hidden - net.centre) / net.spread[0]


def draws(net, hidden):
    chance = torch.rand((), generator=net.torch).item()
    return hidden * (net.python.random() + net.numpy.random() + chance)


def anneals(net, hidden):
    net.config.temperature *= 0.9
    return hidden / net.config.temperature


def freezes(net, hidden):
    net.steps += 1
    net.side.requires_grad_(not 2 < net.steps < 8)
    return hidden + net.side(hidden)


def adds_hooks(net, hidden):
    if not net.is_hooked:
        net.is_hooked, scale = True, float(len(hidden))
        net.last.weight.register_hook(lambda gradient: gradient / scale)
        net.last.register_forward_hook(lambda layer, _, scores: scores + layer.bias.flip(0))
    return hidden


def replaces_a_layer(net, hidden):
    hidden = net.activation(hidden)
    if len(hidden) < 4:
        net.activation = nn.LeakyReLU(len(hidden) / 4)
    return hidden


HABITS = [counts, remembers, carries_a_state, keeps_statistics, draws, anneals, freezes]
HABITS += [adds_hooks, replaces_a_layer]


class Net(nn.Module):
    def __init__(self, habits):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.side, self.last = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.activation, self.habits = nn.Identity(), habits
        self.register_buffer("centre", torch.zeros(6), persistent=False)
        self.double()
        self.calls, self.steps, self.is_hooked, self.spread = 0, 0, False, np.ones(1)
        self.recent, self.notes = deque(maxlen=3), {"seen": {}}
        self.config = SimpleNamespace(temperature=2.0)
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)
        self.torch = torch.Generator().manual_seed(0)
        self.first.weight.register_hook(lambda gradient: gradient * MASK)
        self.first.bias.register_post_accumulate_grad_hook(halve)

    def forward(self, inputs):
        hidden = self.first(inputs).tanh()
        for habit in self.habits:
            hidden = habit(self, hidden)
        return self.last(hidden)


def halve(parameter):
    parameter.grad /= 2


def plain_loop(build, clients, rounds):
    """Each client has a model of its own, into which the mean is loaded."""
    models, mean = [build() for _ in clients], copy.deepcopy(build().state_dict())
    for _ in range(rounds):
        for model, (inputs, labels) in zip(models, clients, strict=True):
            model.load_state_dict(mean)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for batch, targets in zip(inputs.split(4), labels.split(4), strict=True):
                optimizer.zero_grad()
                functional.cross_entropy(model(batch), targets).backward()
                optimizer.step()
        sizes = [len(labels) for _, labels in clients]
        states = list(zip(sizes, (model.state_dict() for model in models), strict=True))
        mean = {name: sum(n * own[name] for n, own in states) / sum(sizes) for name in mean}
    return mean


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_clients_end_where_they_would_with_a_model_each(seed, monkeypatch):
    """Half of the runs are stopped and resumed, so that a new worker takes each client's state."""
    draw = random.Random(seed)
    habits = [*HABITS[seed : seed + 1], *draw.sample(HABITS, 0 if seed == 11 else 2)]
    clients = [blobs(draw.randrange(5, 14), n).tensors for n in range(draw.choice([3, 18]))]
    clients = [(inputs.double(), labels) for inputs, labels in clients]
    if seed % 3 == 2:
        act_as_a_gpu(monkeypatch)
    data = [(TensorDataset(*own), TensorDataset(*own)) for own in clients]
    options = {"training": Training(lr=0.1, batch_size=4, shuffle=False), "out": "run"}
    for rounds in (1, 3) if seed % 2 else (3,):
        with Federation([site("a", data, device="cpu")]) as federation:
            resume = {"resume": True} if Path("run").exists() else {}
            run = federation.train(Net(habits), rounds=rounds, **options, **resume)
    due = plain_loop(lambda: Net(habits), clients, 3)
    torch.testing.assert_close(run.model.state_dict(), due, rtol=0, atol=1e-12)


@pytest.mark.slow
def test_a_clients_other_processes_have_its_attributes():
    clients = [
        (inputs.double(), labels) for inputs, labels in (blobs(n, n).tensors for n in (8, 12))
    ]
    training = Training(lr=0.1, batch_size=4, shuffle=False, processes=2)
    place = site("a", [TensorDataset(*own) for own in clients], device="cpu")
    run = train([place], Net([counts, anneals]), rounds=2, training=training)
    due = plain_loop(lambda: Net([counts, anneals]), clients, 2)
    torch.testing.assert_close(run.model.state_dict(), due)


def test_a_hooks_mask_follows_the_model_to_the_device(other_device):
    model, mask = small_net(), torch.arange(4) % 2
    model[0].weight.register_hook(lambda gradient: gradient * mask)
    trained = train([site("a", blobs(20), device=other_device)], model).model
    assert (trained[0].weight != model[0].weight).all(0).tolist() == [False, True] * 2


class Locking(nn.Linear):
    def forward(self, inputs):
        self.lock = threading.Lock()
        return super().forward(inputs)


def test_what_cannot_be_kept_is_named():
    [event] = train([site("a", blobs(8))], Locking(4, 3)).events
    assert "model.lock cannot be pickled" in event["message"]


def test_only_a_client_that_changed_something_has_a_state(monkeypatch):
    from endpoint_functions.site.workspace import Workspace

    written, write = [], Workspace.write_state
    monkeypatch.setattr(Workspace, "write_state", lambda *a: written.append(a[3]) or write(*a))
    pruned = small_net(batch_norm=True)
    prune.l1_unstructured(pruned[0], "weight", 0.5)
    train([site("a", [(blobs(8), blobs(4))] * 2)], pruned, rounds=2)
    train([site("a", blobs(8))], Net([counts]), privacy=Privacy(epsilon=8))
    assert not written
    train([site("a", blobs(8))], Net([counts]))
    assert [list(state) for state in written] == [["_attributes"]]


class FromFile(torch.utils.data.Dataset):
    """It opens its relative path for each sample."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.full((4,), float(Path("value").read_text())), index % 3


def in_north():
    os.chdir("north")
    return FromFile()


def mean_input(model, batches, optimizer):
    mean = torch.cat([inputs for inputs, _ in batches]).mean()
    os.chdir("/")
    return mean


@pytest.mark.parametrize("pooled", [False, True])
def test_each_client_reads_from_its_own_working_directory(pooled, tmp_path):
    Path("north").mkdir()
    Path("north/value").write_text("7")
    Path("value").write_text("1")
    clients = [in_north, FromFile(), lambda: FromFile(), in_north]
    options = {"algorithm": Pooled()} if pooled else {}
    training = Training(loop=mean_input)
    run = train([site("a", clients)], small_net(), rounds=2, training=training, **options)
    assert [record["train_loss"] for record in run.history] == [4, 4]
    assert Path.cwd() == tmp_path


@pytest.mark.parametrize(("asked", "due"), [("", 4), ("1", 1), ("3,2", 3), ("64", 4), ("x", 4)])
def test_local_workers_keep_to_omp_num_threads(asked, due, monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert threads.worker_threads(2) == due


@pytest.mark.slow
def test_a_workers_own_hooks_replace_none_that_came_with_the_model(monkeypatch):
    """A fresh worker numbers its hooks as a fresh script does."""
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    model, (inputs, labels) = nn.Linear(4, 3).double(), blobs(8).tensors
    for _ in range(8):
        model.register_forward_pre_hook(lambda _, given: (given[0] + 1,))
    data = TensorDataset(inputs.double(), labels)
    run = train([site("a", data, executor=None)], model, rounds=1, training=Training(lr=1))
    functional.cross_entropy(model(inputs.double()), labels).backward()
    torch.testing.assert_close(run.model.weight, model.weight - model.weight.grad)
