"""However a step's samples are cut up, its gradient is that of their pooled loss."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from endpoint_functions.objectives.survival import Survival
from endpoint_functions.study.profile import Size
from endpoint_functions.train.accumulation import Accumulation
from endpoint_functions.train.limits import Limits
from orchestrator import FedspanError, Objective, Privacy, Training
from orchestrator.algorithms import FedSGD
from tests.helpers import site, train

ROWS, RATE = 23, 0.5
WEIGHTS = torch.tensor([1.0, 9.0, 0.2])


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 7)

    def forward(self, tokens):
        return self.table(tokens)


class Penalized(Objective):
    def loss(self, model, batch):
        fit = F.cross_entropy(model(batch[0]), batch[1], weight=WEIGHTS)
        return 2 * fit + 0.1 * model.weight.square().sum()


def mostly_ignored(targets):
    """The early rows have few targets that count, and some have none."""
    chance = torch.linspace(0, 1, ROWS).view(-1, *[1] * (targets.ndim - 1))
    return targets.masked_fill(torch.rand(targets.shape) > chance, -100)


def weighted(output, targets):
    return F.cross_entropy(output, targets, weight=WEIGHTS, label_smoothing=0.1)


def masked(output, targets):
    known = targets > 0
    return ((output - targets).square() * known).sum() / known.sum().clamp(min=1)


def cox(output, targets):
    risks, (times, events) = output.flatten(), targets.T
    at_risk = (risks.exp() * (times[None] >= times[:, None])).sum(1)
    return ((at_risk.log() - risks) * events).sum() / events.sum().clamp(min=1)


def case(name):
    """The model, the inputs, the targets, the objective, and its loss written in plain torch."""
    torch.manual_seed(len(name))
    x, classes, linear = torch.randn(ROWS, 4), torch.randint(3, (ROWS,)), nn.Linear(4, 3)
    match name:
        case "ignored":
            return linear, x, mostly_ignored(classes), "classification", F.cross_entropy
        case "weights":
            return linear, x, classes, nn.CrossEntropyLoss(WEIGHTS), nn.CrossEntropyLoss(WEIGHTS)
        case "function":
            return linear, x, mostly_ignored(classes), weighted, weighted
        case "penalized":
            return linear, x, classes, Penalized(), None
        case "mask":
            return linear, x, mostly_ignored(torch.rand(ROWS, 3)), masked, masked
        case "sum":
            loss = nn.MSELoss(reduction="sum")
            return linear, x / 10, torch.rand(ROWS, 3) / 10, loss, loss
        case "tokens":
            tokens, targets = torch.randint(7, (2, ROWS, 9))
            by_position = lambda output, targets: F.cross_entropy(output.mT, targets)  # noqa: E731
            return Tokens(), tokens, mostly_ignored(targets), "causal_lm", by_position
        case "pixels":
            images, masks = torch.randn(ROWS, 2, 4, 4), torch.randint(3, (ROWS, 4, 4))
            model = nn.Conv2d(2, 3, 1)
            return model, images, mostly_ignored(masks), "segmentation", F.cross_entropy
    events = (mostly_ignored(torch.ones(ROWS)) > 0).float()
    targets = torch.stack([torch.randint(8, (ROWS,)).float(), events], 1)
    return nn.Linear(4, 1), x, targets, "survival", cox


MEANS = ["ignored", "weights", "function", "penalized", "mask", "tokens", "pixels"]


def stepped(model, loss_of):
    model = copy.deepcopy(model)
    loss = loss_of(model)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return model.state_dict(), loss.item()


def assert_takes_the_pooled_step(name, cuts=(ROWS,), algorithm=None, **settings):
    model, x, y, objective, loss = case(name)
    expected, value = stepped(model, lambda m: loss(m(x), y) if loss else objective.loss(m, (x, y)))
    parts = zip(x.split(cuts), y.split(cuts), strict=True)
    sites = [site(f"s{n}", TensorDataset(*part)) for n, part in enumerate(parts)]
    options = {"algorithm": algorithm} if algorithm else {}
    training = Training(lr=RATE, shuffle=False, **settings)
    run = train(sites, model, objective=objective, training=training, **options)
    torch.testing.assert_close(run.model.state_dict(), expected)
    if len(cuts) == 1:
        assert run.history[0]["train_loss"] == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize("name", [*MEANS, "sum", "events"])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_accumulated_batches_take_the_step_of_one(name, batch_size):
    assert_takes_the_pooled_step(name, batch_size=batch_size, accumulate=ROWS)


@pytest.mark.slow
def test_processes_take_the_step_of_one():
    for name in ("tokens", "sum"):
        assert_takes_the_pooled_step(name, batch_size=12, accumulate=2, processes=2)
    assert_takes_the_pooled_step("events", batch_size=2, accumulate=12, processes=2)


@pytest.mark.parametrize("name", MEANS)
def test_exact_gradients_take_the_pooled_step(name):
    assert_takes_the_pooled_step(name, (2, 9, 12), FedSGD(), batch_size=4)


@pytest.mark.parametrize("secure_sum", [False, True])
def test_exact_gradients_are_those_of_cox_stratified_by_site(secure_sum):
    model, x, y, _, _ = case("events")
    y[16:, 1] = 1  # a site that has nothing to add to its samples
    parts = list(zip(x.split(8), y.split(8), strict=True))
    expected, _ = stepped(
        model, lambda m: sum(cox(m(a), b) * b[:, 1].sum() for a, b in parts) / y[:, 1].sum()
    )
    sites = [site(f"s{n}", TensorDataset(*part)) for n, part in enumerate(parts)]
    options = {"algorithm": FedSGD(), "training": Training(lr=RATE), "secure_sum": secure_sum}
    run = train(sites, model, objective="survival", **options)
    torch.testing.assert_close(run.model.state_dict(), expected)


def test_a_locked_sites_weight_tells_of_no_few_events():
    limits = Limits(10, None, b"", Size(samples=700, patients=700))
    weights = [limits.coarse_weight(events, 700) for events in (0, 3, 10, 221, 222, 690, 695)]
    assert weights == [0.014, 0.014, 0.014, 0.32, 0.32, 0.99, 1]


def test_both_passes_of_survival_have_the_same_dropout_and_count_once():
    _, x, y, _, _ = case("events")
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    twin, batches = copy.deepcopy(model), list(zip(x.split(6), y.split(6), strict=True))
    torch.manual_seed(1)
    cox(torch.cat([twin(rows) for rows, _ in batches]), y).backward()
    torch.manual_seed(1)
    accumulation = Accumulation(Survival(), model, list(model.parameters()), nullcontext())
    accumulation.backward([(batch, len(batch[0]) / ROWS) for batch in batches], ROWS)
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_survival_in_steps_of_one_sample_is_refused():
    model, x, y, _, _ = case("events")
    sites = [site("a", TensorDataset(x, y))]
    with pytest.raises(FedspanError, match=r"^survival compares .* accumulate"):
        train(sites, model, objective="survival", training=Training(batch_size=1))


@pytest.mark.parametrize("name", ["weights", "function", "penalized"])
def test_class_weights_count_under_privacy(name):
    model, x, _, objective, loss = case(name)
    x, y = x[:21], torch.arange(21) % 3  # so the samples' mean weight is the classes'
    expected, _ = stepped(model, lambda m: loss(m(x), y) if loss else objective.loss(m, (x, y)))
    options = {"privacy": Privacy(noise=1e-6, clip=100), "training": Training(lr=RATE)}
    run = train([site("a", TensorDataset(x, y))], model, objective=objective, **options)
    torch.testing.assert_close(run.model.state_dict(), expected, atol=1e-4, rtol=0)
