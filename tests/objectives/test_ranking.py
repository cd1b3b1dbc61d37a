"""Metrics that come from histograms of scores, against those of the pooled scores."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from endpoint_functions.common.curves import ROC_RATES, wilson
from endpoint_functions.objectives import as_objective, histograms
from endpoint_functions.objectives.average_precision import average_precision
from endpoint_functions.objectives.ranking import ranking_metrics, ranks
from endpoint_functions.train.measure import add_counts, counts_to_json
from tests.objectives.pooling import merged, replies

RECALLS = np.linspace(0, 1, 101)


def tagged(samples, tags, prevalence, spread):
    """Scores that crowd far below 0, as those of rare tags do. The AUROC is about 0.92."""
    torch.manual_seed(0)
    y = (torch.rand(samples, tags) < prevalence).float()
    y[-1], y[-2] = 1, 0
    return -6 + spread * (torch.randn(samples, tags) + 2 * y), y


def exact_auroc(logits, y):
    """Mann and Whitney's statistic, which scipy computes for many columns at once."""
    positives = y.sum(0).double().numpy()
    ordered = (stats.rankdata(logits, axis=0) * y.numpy()).sum(0) - positives * (positives + 1) / 2
    return (ordered / positives / (len(y) - positives)).mean()


@pytest.mark.parametrize(
    ("samples", "tags", "prevalence", "spread"),
    [(50_000, 1, 0.01, 1), (3000, 1, 0.05, 0.01), (3000, 200, 0.005, 0.5), (3000, 30, 0.3, 1)],
)
def test_auroc_and_auprc_of_crowded_scores(samples, tags, prevalence, spread):
    logits, y = tagged(samples, tags, prevalence, spread)
    found = merged("multilabel", logits, y)
    assert found["auroc"] == pytest.approx(reference.roc_auc_score(y, logits), abs=0.001)
    assert found["auprc"] == pytest.approx(reference.average_precision_score(y, logits), abs=0.003)


@pytest.mark.slow
def test_the_most_tags_keep_the_auroc_and_fit_in_a_reply():
    logits, y = tagged(30, 100_000, 0.1, 0.5)
    objective = as_objective("multilabel")
    (reply,) = replies(objective, logits, y, ())
    assert len(reply) < 5_000_000
    found = objective.metrics(add_counts([json.loads(reply)]))
    assert found["auroc"] == pytest.approx(exact_auroc(logits, y), abs=0.001)
    assert "auprc" not in found


@pytest.mark.slow
def test_a_thousand_classes_have_an_auroc_and_no_confusion_matrix():
    torch.manual_seed(0)
    y = torch.arange(1000)
    logits = torch.randn(1000, 1000) + 2 * torch.eye(1000)
    found = merged("classification", logits, y)
    assert found["auroc"] == pytest.approx(
        exact_auroc(logits.softmax(1), torch.eye(1000)), abs=1e-3
    )
    assert len(json.dumps(found)) < 8000


@pytest.mark.parametrize("classes", [2, 3])
def test_a_model_that_is_sure_is_still_ranked(classes):
    torch.manual_seed(0)
    y, logits = torch.randint(classes, (300,)), torch.randn(300, classes)
    logits += torch.eye(classes)[y] + 22 * torch.eye(classes)[0]
    chances = logits.double().softmax(1)
    expected = reference.roc_auc_score(torch.eye(classes)[y], chances)
    assert merged("classification", logits, y)["auroc"] == pytest.approx(expected, abs=1e-3)


def test_memory_stays_bounded_over_many_batches(monkeypatch):
    monkeypatch.setattr(histograms, "_MOST_PENDING", 5000)
    logits, y = tagged(100_000, 1, 0.2, 1)
    parts = zip(logits.split(1000), y.bool().split(1000), strict=True)
    total = add_counts({"scores": ranks(*part)} for part in parts)["scores"]
    cells, counts = total.filled()
    assert len(cells) < 14_000
    assert counts.sum() == 100_000
    assert ranking_metrics(total)["auroc"] == pytest.approx(exact_auroc(logits, y), abs=1e-3)


@pytest.mark.parametrize("decimals", [0, 3])
def test_two_classes_with_and_without_ties(decimals):
    torch.manual_seed(0)
    y = (torch.rand(499) < 0.3).long()
    logits = (torch.randn(499) + 2 * y - 1).round(decimals=decimals) + 0.01
    found, chances = merged("classification", logits, y), logits.double().sigmoid()
    assert found["auroc"] == pytest.approx(reference.roc_auc_score(y, logits))
    assert found["auprc"] == pytest.approx(reference.average_precision_score(y, logits))
    assert found["brier"] == pytest.approx(reference.brier_score_loss(y, chances))
    false, true, _ = reference.roc_curve(y, logits)
    assert found["roc"] == pytest.approx(np.interp(ROC_RATES, false, true), abs=1e-4)
    happened, predicted = calibration_curve(y, chances, n_bins=10)
    bins = np.array(found["calibration"])
    assert bins[:, :2] == pytest.approx(np.stack([predicted, happened], 1), abs=1e-4)
    assert bins[:, 2].sum() == 499
    interval = stats.binomtest(int(((logits > 0) == y).sum()), 499).proportion_ci(method="wilson")
    assert found["accuracy_interval"] == pytest.approx(list(interval), abs=1e-6)


def test_calibration_of_many_classes_is_that_of_the_best_guess():
    torch.manual_seed(0)
    logits, y = 2 * torch.randn(500, 4), torch.randint(4, (500,))
    confidence, guesses = logits.softmax(1).max(1)
    happened, predicted = calibration_curve(guesses == y, confidence, n_bins=10)
    bins = np.array(merged("classification", logits, y)["calibration"])
    assert bins[:, :2] == pytest.approx(np.stack([predicted, happened], 1), abs=1e-4)


@pytest.mark.parametrize(
    ("positives", "negatives", "auroc"),
    [(100, 100, 0.8), (15, 150, 0.7), (20, 20, 0.95), (30, 300, 0.98), (200, 200, 0.95)],
)
def test_the_interval_covers_the_true_auroc(positives, negatives, auroc):
    torch.manual_seed(0)
    y = (torch.arange(positives + negatives) < positives)[:, None]
    samples = torch.randn(600, len(y), 1) + 2**0.5 * stats.norm.ppf(auroc) * y
    found = [ranking_metrics(ranks(logits, y))["auroc_interval"] for logits in samples]
    covered = np.mean([low <= auroc <= high for low, high in found])
    assert 0.93 <= covered <= 0.995


@pytest.mark.parametrize(("trials", "accuracy"), [(30, 0.9), (200, 0.7)])
def test_the_interval_covers_the_true_accuracy(trials, accuracy):
    shares = np.random.default_rng(0).binomial(trials, accuracy, 2000) / trials
    found = [wilson(share, trials) for share in shares]
    assert 0.93 <= np.mean([low <= accuracy <= high for low, high in found]) <= 0.98


@pytest.mark.parametrize(
    "wrong",
    [{"gaps": [-1]}, {"gaps": [2**21]}, {"counts": [0]}, {"counts": []}, {"rankings": 10**9}],
)
def test_damaged_histograms_are_refused(wrong):
    with pytest.raises(ValueError, match="histograms"):
        add_counts([{"scores": {"rankings": 1, "gaps": [5], "counts": [1]} | wrong}])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "boxes", "detections"), [(1200, 20, 150), (1200, 100, 400), (80, 400, 2500)]
)
def test_map_of_many_classes(classes, boxes, detections):
    """Matching is tested against pycocotools elsewhere. Here each box has one detection."""
    torch.manual_seed(0)
    overlaps = (0.4 + 0.6 * torch.rand(classes, detections)) * (torch.arange(detections) < boxes)
    logits = torch.randn(classes, detections) + 3 * overlaps - 4
    hit = overlaps[:, None] >= torch.linspace(0.5, 0.95, 10)[:, None]
    ranking = torch.arange(10 * classes).view(classes, 10, 1)
    counted = histograms.Histograms.of(10 * classes, ranking, logits[:, None], hit)
    reply = json.dumps(
        counts_to_json({"boxes": torch.full((classes,), boxes), "detections": counted})
    )
    assert len(reply) < 5_000_000

    order = logits.argsort(descending=True)[:, None].expand_as(hit)
    expected = []
    for hits in hit.gather(2, order).cumsum(2).flatten(0, 1).numpy():
        best = np.maximum.accumulate((hits / np.arange(1, detections + 1))[::-1])[::-1]
        expected.append(np.append(best, 0)[np.searchsorted(hits / boxes, RECALLS)].mean())
    found = average_precision(add_counts([json.loads(reply)]))
    assert found["map"] == pytest.approx(np.mean(expected), abs=0.005)
    assert found["map50"] == pytest.approx(np.mean(expected[::10]), abs=0.005)
