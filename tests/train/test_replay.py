"""Replayed steps and overlapping clients give what ordinary steps give, or give way to them."""

import gc
import itertools
import random
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from endpoint_functions.learners import Learner
from endpoint_functions.site.worker import Worker
from endpoint_functions.train import cohort, replay, streams
from orchestrator import FedspanError, Training
from orchestrator.algorithms import Ditto, FedAvg, FedBN, FedNova, FedProx, Scaffold
from tests.helpers import site, train
from tests.train.stand_in import StandIn, act_as_a_gpu


class Counted(streams.Stream):
    """The real one, with the stand-in's counts."""

    def __init__(self, opened):
        super().__init__(torch.device("cuda", torch.cuda.current_device()))
        self.captures = self.replays = 0
        opened.append(self)

    def capture(self, step):
        again, result = super().capture(step)
        self.captures += 1

        def counted():
            self.replays += 1
            again()

        return counted, result


class Gpu:
    def __init__(self, device, opened):
        self.device, self.opened = device, opened

    @property
    def replays(self):
        return sum(stream.replays for stream in self.opened)

    def agree(self, model, clients=None, training=None, atol=1e-11, **options):
        """A run with the default settings, which must end where one without replay does."""
        training = training or Training(lr=0.05, batch_size=4)
        ordinary, found = (
            train(
                [site("a", clients or uneven(), device=self.device)],
                model,
                training=replace(training, replay=setting),
                **{"rounds": 2, "evaluate_every": None, **options},
            )
            for setting in (False, None)
        )
        assert not ordinary.events
        weights = (run.model.state_dict() for run in (found, ordinary))
        torch.testing.assert_close(*weights, rtol=0, atol=atol)
        for own, due in zip(found.history, ordinary.history, strict=True):
            assert (own["steps"], own["clients"]) == (due["steps"], due["clients"])
            assert own["train_loss"] == pytest.approx(due["train_loss"], abs=max(atol, 1e-6))
        return found


@pytest.fixture
def stand_in(monkeypatch):
    return Gpu("cpu", act_as_a_gpu(monkeypatch))


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    if request.param != "cuda":
        return request.getfixturevalue("stand_in")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    opened = []
    monkeypatch.setattr(streams, "open_stream", lambda device: Counted(opened))
    return Gpu("cuda", opened)


def uneven(sizes=(22, 17, 24, 10, 19), dtype=torch.float64):
    generator = torch.Generator().manual_seed(len(sizes))
    inputs = [torch.randn(size, 1, 4, 4, generator=generator, dtype=dtype) for size in sizes]
    return [TensorDataset(own, own.flatten(1)[:, :3].argmax(1)) for own in inputs]


def convolutional(*middle):
    torch.manual_seed(0)
    start = nn.Conv2d(1, 3, 2), *(middle or (nn.ReLU(), nn.MaxPool2d(1), nn.Dropout(0.3)))
    return nn.Sequential(*start, nn.Flatten(), nn.Linear(27, 3)).double()


def normed():
    return convolutional(nn.BatchNorm2d(3), nn.Tanh())


def partly_frozen():
    model = convolutional(nn.BatchNorm2d(3).requires_grad_(False).eval())
    model[0].requires_grad_(False)
    return model


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.unused = nn.LSTM(4, 4, batch_first=True), nn.Linear(2, 2)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.heads = nn.ModuleList([nn.Linear(16, 3), nn.Linear(16, 3)])
        self.double()

    def forward(self, images):
        hidden = self.attention(self.lstm(images[:, 0])[0]).flatten(1)
        return sum([head(hidden) for head in self.heads])


class Remembering(torch.optim.Optimizer):
    """It keeps the last gradient without copying it, which an ordinary step allows."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for own in self.param_groups[0]["params"]:
            if own.grad is not None:
                own -= self.defaults["lr"] * (2 * own.grad - self.state[own].get("last", 0))
                self.state[own]["last"] = own.grad


MODELS = [convolutional, normed, partly_frozen, Sequence]
SETTINGS = [
    {},
    {"momentum": 0.9, "weight_decay": 0.01, "epochs": 2},
    {"optimizer": "adam", "keep_optimizer": True, "optimizer_options": {"eps": 1e-3}},
    {"optimizer": Remembering, "max_grad_norm": 0.5},
    {"scheduler": partial(torch.optim.lr_scheduler.StepLR, step_size=2)},
    {"accumulate": 2, "steps": 4},
]
ALGORITHMS = [FedAvg, partial(FedProx, 0.5), Ditto, FedBN, Scaffold, FedNova]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_replayed_training_is_ordinary_training(seed, gpu):
    draw = random.Random(seed)
    settings, algorithm = SETTINGS[seed % 6], ALGORITHMS[(seed + seed // 6 * 3) % 6]
    if algorithm in (Scaffold, FedNova):  # they need plain SGD
        settings = draw.choice(SETTINGS[:2])
    model = normed if algorithm is FedBN else MODELS[seed % 4]
    clients = uneven([draw.randrange(10, 25) for _ in range(5)])
    training = Training(lr=0.05, batch_size=4, **settings)
    run = gpu.agree(model(), clients, training, algorithm=algorithm(), seed=seed)
    assert not run.events
    assert len(gpu.opened) > 1 and all(stream.captures for stream in gpu.opened[:3])
    assert gpu.replays > (10 if gpu.device == "cuda" else run.history[0]["steps"])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_replayed_and_keeps_its_graphs_across_evaluations(precision, gpu):
    clients = [(own, own) for own in uneven((16, 16), torch.float32)]
    training = Training(lr=0.05, batch_size=4, precision=precision)
    run = gpu.agree(convolutional().float(), clients, training, 1e-3, rounds=3, evaluate_every=1)
    assert not run.events
    assert [stream.captures for stream in gpu.opened] == [1, 1]


STEPS, SCALES = 0, []
MASK = torch.tensor([1.0, 0.0, 1.0], dtype=torch.float64)


class Odd(nn.Module):
    calls_of_all = 0

    def __init__(self, change):
        super().__init__()
        self.layers, self.change, self.calls = convolutional(), change, 0
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)
        self.register_buffer("mean", torch.zeros(()).double(), persistent=False)
        self.register_buffer("count", torch.zeros(()).double())

    def forward(self, images):
        return self.layers(TRAPS[self.change][0](self, images))


def counter(model, x):
    model.calls += 1
    return x * (1 + (model.calls > 6))


def running_mean(model, x):
    return x - model.mean.lerp_(x.mean(), 0.5)


def new_buffer(model, x):
    model.count = model.count + 1
    return x / model.count


def constraint(model, x):
    model.layers[0].weight.data.clamp_(-0.3, 0.3)
    return x


def global_counter(model, x):
    global STEPS
    STEPS += 1
    return x


def class_counter(model, x):
    Odd.calls_of_all += 1
    return x


TRAPS = {
    "item": (lambda _, x: x / (1 + x.abs().max().item()), "reads a tensor's values"),
    "branch": (lambda _, x: x if x.sum() > 0 else -x, "reads a tensor's values"),
    "list": (lambda _, x: x * max(x.flatten().tolist()), "because it "),
    "mask": (lambda _, x: x - x[x > 0].mean(), "boolean mask"),
    "constant": (lambda _, x: x * torch.tensor([2.0], device=x.device), "torch.tensor()"),
    "python": (lambda _, x: x * random.choice([0.5, 2.0]), "Python's `random`"),
    "seldom": (lambda _, x: x * (random.random() < 0.9), "Python's `random`"),
    "numpy": (lambda _, x: x * (np.random.rand() < 0.9), "changes rand"),
    "cpu": (lambda _, x: x * float(torch.rand(())), "because it "),
    "own python": (lambda model, x: x * (model.python.random() < 0.9), "Python's `random`"),
    "own numpy": (lambda model, x: x * (model.numpy.random() < 0.9), "changes model.numpy"),
    "counter": (counter, "changes model.calls"),
    "running mean": (running_mean, "not in the state dict"),
    "new buffer": (new_buffer, "changes model.count"),
    "constraint": (constraint, "writes to a weight"),
    "global": (global_counter, "changes STEPS"),
    "global list": (lambda _, x: SCALES.append(1) or x, "changes SCALES"),
    "class": (class_counter, "changes calls_of_all"),
    "clock": (lambda _, x: x * (time.time() > 0), "calls time()"),
    "print": (lambda _, x: print(end="") or x, "calls print()"),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_what_a_graph_would_freeze_takes_ordinary_steps_and_is_named(trap, gpu):
    run = gpu.agree(Odd(trap), uneven((22, 17)), rounds=1)
    [event] = run.events
    assert "not replayed" in event["message"] and TRAPS[trap][1] in event["message"]
    assert not any(stream.captures for stream in gpu.opened)


@pytest.mark.parametrize("trap", ["python", "counter", "item"])
def test_what_slipped_past_the_gate_is_caught_by_the_capture_or_the_comparison(
    trap, gpu, monkeypatch
):
    monkeypatch.setattr(replay, "COMPARED_EVERY", 3)
    watching = replay.watching

    class Blind:
        def __init__(self, roots, rule):
            self.watching = watching({}, lambda call: None)

        def __enter__(self):
            self.watch = self.watching.__enter__()
            return self.watch

        def __exit__(self, *error):
            self.watching.__exit__(*error)
            self.watch.objection, self.watch.snapshot = None, replay.Snapshot()

    monkeypatch.setattr(replay, "watching", Blind)
    [event] = gpu.agree(Odd(trap), uneven((60, 17)), rounds=1).events
    assert ("raised RuntimeError" if trap == "item" else "differed") in event["message"]


def test_a_hook_on_a_weight_is_replayed_in_every_lane(stand_in):
    model = convolutional()
    model[-1].weight.data[1] = 0
    model[-1].weight.register_hook(lambda gradient: gradient * MASK[:, None])
    run = stand_in.agree(model)
    assert not run.events and not run.model[-1].weight[1].any()
    assert all(stream.replays for stream in stand_in.opened) and len(stand_in.opened) == 3


class Closed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = convolutional()
        self.run = lambda images: self.layers(images)  # a copy's would call the first model

    def forward(self, images):
        return self.run(images)


def test_a_model_that_a_copy_would_lead_back_to_has_one_lane(gpu):
    assert not gpu.agree(Closed()).events
    assert len(gpu.opened) == 1 and gpu.replays


class Cooling(Learner):
    def __init__(self, every_step):
        self.every_step = every_step

    def train(self, client):
        dropout, steps = client.model[3], itertools.count()
        dropout.p = 0.1 * client.round

        def correct():
            dropout.p = 0.1 * (next(steps) // 5 % 4) if self.every_step else dropout.p

        client.fit(correct)
        return {"model": client.weights()}


def with_learner(learner):
    algorithm = FedAvg()
    algorithm.learner = learner
    return algorithm


@pytest.mark.parametrize("every_step", [False, True])
def test_a_graph_is_made_anew_when_a_learner_changes_what_it_froze(every_step, gpu):
    algorithm = with_learner(Cooling(every_step))
    assert not gpu.agree(convolutional(), uneven((48,)), algorithm=algorithm, rounds=3).events
    assert gpu.opened[0].captures >= 3


class WithScratch(Learner):
    def train(self, client):
        self.before = client.model[0].weight.detach().clone()
        return super().train(client)


def test_a_learner_that_holds_tensors_has_one_lane(gpu):
    gpu.agree(convolutional(), algorithm=with_learner(WithScratch()))
    assert len(gpu.opened) == 1 and gpu.replays


_collections = 0


def test_what_the_garbage_collector_calls_is_no_part_of_a_step(gpu):
    def count(phase, info):
        global _collections
        _collections += 1

    thresholds = gc.get_threshold()
    gc.callbacks.append(count)
    gc.set_threshold(20, 10**6)
    try:
        gpu.agree(convolutional())
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(count)
    assert gpu.replays and _collections and gc.isenabled()


def test_no_turn_reads_a_value_and_each_is_accepted_late_and_in_order(stand_in, monkeypatch):
    log, take, end = [], cohort._take_turn, cohort.end_turn

    def note_reads(frame, event, function):
        if event == "c_call" and function.__name__ in ("item", "tolist"):
            log.append("read")

    def taking(lane, assignment, *rest):
        log.append(f"take {assignment.client}")
        sys.setprofile(note_reads if lane.view.task.round == 2 else None)
        try:
            return take(lane, assignment, *rest)
        finally:
            sys.setprofile(None)

    def ending(client):
        assert client._replica.replayer.stream.is_joined
        log.append(f"end {client.index}")
        end(client)

    monkeypatch.setattr(cohort, "_take_turn", taking)
    monkeypatch.setattr(cohort, "end_turn", ending)
    sites = [site("a", uneven([20] * 4), device="cpu")]
    train(sites, normed(), rounds=2, training=Training(batch_size=4))
    assert ", ".join(log[-8:]) == "take 0, take 1, take 2, end 0, take 3, end 1, end 2, end 3"


def test_a_model_that_is_evaluated_and_then_trained_crosses_once(stand_in, monkeypatch):
    read, blobs = Worker.read, []
    monkeypatch.setattr(Worker, "read", lambda own, blob: blobs.append(blob) or read(own, blob))
    stand_in.agree(normed(), [(own, own) for own in uneven()], rounds=3, evaluate_every=1)
    assert len(blobs) == 6 + 4  # without lanes and with them


def test_one_clients_failure_spoils_no_other_lane(gpu):
    clients = uneven()
    clients[2].tensors[0][0] = torch.inf
    place, training = partial(site, "a", device=gpu.device), Training(batch_size=4)
    found, due = (
        train([place(clients)], normed(), rounds=2, training=replace(training, replay=setting))
        for setting in (None, False)
    )
    assert [record["clients"] for record in found.history] == [4, 4] and gpu.replays
    torch.testing.assert_close(found.model.state_dict(), due.model.state_dict())


@pytest.mark.parametrize("lanes", [1, 2, 20])
def test_the_lanes_follow_the_free_memory(lanes, stand_in, monkeypatch):
    monkeypatch.setattr(StandIn, "lanes", lanes)
    stand_in.agree(convolutional(), rounds=1)
    assert len(stand_in.opened) == min(lanes, 5)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_an_error_in_a_later_lane_leaves_ordinary_steps(error, stand_in, monkeypatch):
    capture = StandIn.capture

    def failing(stream, step):
        if stream is stand_in.opened[-1] and len(stand_in.opened) > 1:
            step()
            raise error("CUDA error: operation failed due to a previous error during capture")
        return capture(stream, step)

    monkeypatch.setattr(StandIn, "capture", failing)
    [event] = stand_in.agree(normed()).events
    assert "previous error during capture" in event["message"]


def test_replay_can_be_turned_off(stand_in):
    train([site("a", uneven(), device="cpu")], normed(), training=Training(replay=False))
    assert not stand_in.opened
    with pytest.raises(FedspanError, match="replay is None or False, not 'no'"):
        Training(replay="no")
