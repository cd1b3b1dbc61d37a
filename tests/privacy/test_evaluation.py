"""The noised evaluation: what one patient can change in it, and whether its intervals hold."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch import nn

from endpoint_functions.data.samples import Resident
from endpoint_functions.objectives import as_objective, noised
from endpoint_functions.objectives.base import prepared
from endpoint_functions.objectives.whole_client import metrics_of
from endpoint_functions.train.measure import add_counts
from endpoint_functions.train.private import randomness
from endpoint_functions.train.private.evaluation import WEIGHT, as_counts, exact_table

CPU = torch.device("cpu")


def objective_for(outputs):
    name, target = ("classification", "classes") if outputs else ("regression", "values")
    return prepared(as_objective(name), {"target": target, "outputs": outputs or 1}, CPU)


def table_of(objective, outputs, targets, patients=None, model=None, notice=pytest.fail):
    samples = Resident(torch.arange(len(outputs)), outputs, targets)
    return exact_table(model or nn.Identity(), objective, [samples], patients, CPU, notice)


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    monkeypatch.setattr(randomness, "urandom", np.random.default_rng(0).bytes)


@pytest.mark.parametrize("classes", [0, 2, 5])
def test_one_patient_moves_the_table_by_at_most_one_however_many_rows_they_have(classes):
    objective, outputs = objective_for(classes), 3 * torch.randn(60, classes or 1)
    targets = torch.randint(classes, (60,)) if classes else torch.randn(60, 1)
    outputs[:3, 0] = torch.tensor([math.nan, math.inf, -1e30])
    patients = torch.cat([torch.zeros(20), torch.arange(40) // 3 + 1]).long()
    whole = table_of(objective, outputs, targets, patients)
    for patient in patients.unique():
        rest = patients != patient
        less = table_of(objective, outputs[rest], targets[rest], patients[rest])
        assert 0.9 * WEIGHT * bool(patient) <= (whole - less).abs().sum() <= WEIGHT


def test_the_noise_is_laplaces_at_one_over_epsilon():
    counts = as_counts(objective_for(2), torch.zeros(20_000, dtype=torch.int64), epsilon=0.5)
    assert stats.kstest(counts[noised.SCORES], stats.laplace(scale=2).cdf).pvalue > 0.01
    assert float(counts[noised.VARIANCE]) == stats.laplace(scale=2).var()


def test_a_sample_on_which_the_model_fails_adds_nothing_and_one_that_always_fails_is_an_error():
    class Picky(nn.Module):
        def forward(self, x):
            assert x.max() < 100
            return x

    objective, notices = objective_for(2), []
    outputs, targets = torch.tensor([[0.0, 1], [0, 413], [2, 0]]), torch.tensor([1, 1, 0])
    table = table_of(objective, outputs, targets, model=Picky(), notice=notices.append)
    assert torch.equal(table, table_of(objective, outputs[::2], targets[::2])) and notices
    with pytest.raises(RuntimeError, match="shapes"):
        table_of(objective, outputs, targets, model=nn.Linear(7, 2))


def test_with_little_noise_the_metrics_are_the_exact_ones():
    def metrics(classes, outputs, targets):
        objective = objective_for(classes)
        return metrics_of(
            objective, as_counts(objective, table_of(objective, outputs, targets), 1e3)
        )

    odds = 2 * torch.randn(1500)
    labels = torch.bernoulli(odds.sigmoid()).long()
    found = metrics(2, odds[:, None], labels)
    assert found["accuracy"] == pytest.approx(((odds > 0) == labels).numpy().mean(), abs=1e-4)
    assert found["auroc"] == pytest.approx(roc_auc_score(labels, odds), abs=0.005)
    brier = (odds.sigmoid() - labels).square().mean().item()
    assert found["brier"] == pytest.approx(brier, abs=0.003)
    large = [row for row in found["calibration"] if row[2] > 100]
    assert len(large) > 5 and all(abs(chance - happened) < 0.1 for chance, happened, _ in large)
    logits, labels = torch.randn(200, 4), torch.randint(4, (200,))
    right = (logits.argmax(1) == labels).numpy().mean()
    assert metrics(4, logits, labels)["accuracy"] == pytest.approx(right, abs=1e-3)
    guesses, values = torch.rand(200, 1), torch.rand(200, 1)
    error = (guesses - values).square().mean().item()
    assert metrics(0, guesses, values)["loss"] == pytest.approx(error, abs=2e-3)


@pytest.mark.parametrize(("patients", "share_ill"), [(250, 0.5), (2000, 0.1)])
def test_the_intervals_of_four_sites_cover_the_truth_as_often_as_they_say(patients, share_ill):
    random, objective, gap, covered = np.random.default_rng(1), objective_for(2), 1.6, []
    threshold = gap / 2 - math.log(share_ill / (1 - share_ill)) / gap
    truth = {
        "auroc": stats.norm.cdf(gap / math.sqrt(2)),
        "accuracy": np.dot(
            [1 - share_ill, share_ill], stats.norm.cdf([threshold, gap - threshold])
        ),
    }
    for _ in range(300):
        ill = random.random(patients) < share_ill
        odds = torch.tensor(gap * (random.normal(size=patients) + gap * ill - threshold))
        cells = noised.score_cells(torch.stack([0 * odds, odds], 1), torch.tensor(ill).long(), True)
        tables = (WEIGHT * part.sum(0).long() for part in cells.tensor_split(4))
        found = metrics_of(objective, add_counts(as_counts(objective, own, 1.5) for own in tables))
        ends = {name: found[f"{name}_interval"] for name in truth}
        covered.append([low <= truth[name] <= high for name, (low, high) in ends.items()])
    assert all(0.92 <= share < 0.995 for share in np.mean(covered, 0))


def test_a_table_that_is_mostly_noise_gives_no_metric():
    objective = objective_for(2)
    table = table_of(objective, torch.randn(5, 2), torch.randint(2, (5,)))
    assert metrics_of(objective, as_counts(objective, table, 0.1)) == {"noised": True}
