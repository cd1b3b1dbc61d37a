"""The survey's sums and `describe`, through a secure sum."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.utils.data import TensorDataset

from endpoint_functions.entries import Peers
from endpoint_functions.entries.columns import Columns
from endpoint_functions.entries.sums import Sums
from endpoint_functions.objectives.ranking import ranking_metrics, ranks
from orchestrator import Data, Federation, FedspanError, Model, Training
from tests.describe.tables import describe, repeated, row, written
from tests.helpers import site, train
from tests.secure.traffic import watched_sites

pytestmark = pytest.mark.slow


def frames():
    random = np.random.default_rng(0)
    for number, size in enumerate((30, 400, 150)):
        yield pd.DataFrame(
            {
                "age": random.normal(50 + 5 * number, 12, size).round(),
                "stamp": 1.7e12 + random.integers(0, 10**5, size),
                "trace": random.normal(0, 1e-12, size),
                "fixed": 0.1,
                "gappy": np.where(np.arange(size) % 5, random.lognormal(3, 1, size), np.nan),
                "grade": random.integers(1, 4, size),
                "ward": random.choice(["east", "west", f"own{number}"], size),
                "label": random.choice(["ill", "well"], size),
            }
        )


def tables(**options):
    return [written(f"s{n}", frame, **options) for n, frame in enumerate(frames())]


def texts():
    random = np.random.default_rng(0)
    for number in range(3):
        words = ["the", "of", "a", *(f"w{n}" for n in range(4 * number, 4 * number + 8))]
        lines = [" ".join(random.choice(words, 6)) for _ in range(80)]
        columns = {"body": lines}
        yield written(
            f"s{number}", columns, text="body", tokenizer="words", vocabulary=14, window=8
        )


CASES = {
    "table": (lambda: tables(missing="mean"), "logistic", {}),
    "targets": (
        lambda: tables(missing="mean", label="age"),
        "logistic",
        {"objective": "regression"},
    ),
    "images": (
        lambda: [site(f"s{n}", d) for n, d in enumerate(Data("digits").split(3))],
        "mlp",
        {},
    ),
    "words": (
        lambda: list(texts()),
        Model("gpt", width=8, layers=1, heads=1),
        {"objective": "causal_lm"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_schema_is_the_one_from_the_sites_own_figures(case, tmp_path):
    sites, model, options = CASES[case]
    plain, secure = (
        train(sites(), model, secure_sum=on, out=f"{on}", **options) for on in (False, True)
    )
    schemas = [
        json.loads((tmp_path / f"{on}/run.json").read_text())["schema"] for on in (False, True)
    ]
    assert schemas[1] == schemas[0]
    for key, value in plain.history[0].items():
        if value is not None and key.endswith(("_loss", "_rmse", "_accuracy")):
            assert secure.history[0][key] == pytest.approx(value, rel=1e-5)


def test_the_pool_is_described_as_pandas_describes_it():
    found, whole = describe(tables(), secure_sum=True), pd.concat(frames())
    assert {one["site"] for one in found.rows} == {None}
    for name in ("age", "stamp", "trace", "gappy"):
        ours, errors, values = row(found, None, name), row(found, None, name, "errors"), whole[name]
        assert (ours["count"], ours["missing"]) == (values.count(), values.isna().sum())
        assert ours["mean"] == pytest.approx(values.mean(), rel=1e-9, abs=0)
        assert ours["std"] == pytest.approx(values.std(), rel=1e-6, abs=0)
        for share in (0.25, 0.5, 0.75):
            error = errors["quantiles"][share]
            assert (
                abs(ours["quantiles"][share] - values.quantile(share)) <= error < values.std() / 4
            )
        for one in ours["histogram"]:
            low = -np.inf if one["low"] is None else one["low"]
            high = np.inf if one["high"] is None else one["high"]
            inside = values == low if low == high else values.between(low, high, "left")
            assert one["count"] == inside.sum() >= 5
    for name in ("grade", "ward", "label"):
        counts = whole[name].astype(str).value_counts().to_dict()
        assert row(found, None, name)["categories"] == counts
    assert row(found, None, "grade")["mean"] == pytest.approx(whole["grade"].mean())
    assert str(found).split()[:3] == ["pooled", "samples", "580"]
    assert "s0" not in found._repr_html_()


def test_small_cells_of_the_pool_are_withheld_and_those_of_a_site_are_counted():
    sites = [
        written("a", {"ward": repeated(east=40, west=30, north=25, attic=2), "x": [1.5] * 97}),
        written("b", {"ward": repeated(east=40, west=2, north=25), "x": [1.5] * 66 + [900]}),
        written("c", {"ward": repeated(east=40), "rare": [3.0, 4.0, *[None] * 38]}),
    ]
    found = describe(sites, secure_sum=True)
    assert row(found, None, "ward")["categories"] == {"east": None, "north": 50, "west": 32}
    assert row(found, None, "x")["mean"] is None
    rare = row(found, None, "rare")
    assert (rare["count"], rare["mean"], rare["histogram"]) == (None, None, None)
    assert "attic" not in str(found)
    assert any("there is no 'rare' at 'a', 'b'" in warning for warning in found.warnings)


def test_a_bin_needs_enough_people_and_not_only_enough_rows():
    random = np.random.default_rng(0)
    sites = []
    for name in "abc":
        people = np.repeat(np.arange(8), 20)
        columns = {"who": people, "x": 10 * people + random.random(160), "label": people % 2}
        sites.append(written(name, columns, group="who"))
    histogram = row(describe(sites, secure_sum=True), None, "x")["histogram"]
    assert len(histogram) > 1
    assert min(one["count"] for one in histogram) >= 5 * 20


def test_a_category_that_no_site_has_named_is_not_looked_up(monkeypatch):
    def with_a_name(entry, outlines, wanted=Columns.wanted):
        return wanted(entry, outlines) | {"named": {next(iter(outlines)): {"name": ["a7"]}}}

    for name in "abc":
        pd.DataFrame({"name": [f"{name}{n}" for n in range(30)]}).to_csv(f"{name}.csv", index=False)
    members, _ = watched_sites([Data(f"{name}.csv") for name in "abc"])
    monkeypatch.setattr(Columns, "wanted", with_a_name)
    with pytest.raises(FedspanError, match="a category that no site has named"):
        describe(members, secure_sum=True)


@pytest.mark.parametrize(("centre", "spread"), [(0, 1e-4), (0.7, 3e-4), (-2, 1e-3), (0, 1)])
def test_scores_that_lie_close_together_keep_their_auroc(centre, spread):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (3, 200), generator=generator)
    inputs = torch.randn(3, 200, generator=generator) + 1.2 * labels
    model = torch.nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.tensor([[spread]]), "bias": torch.tensor([centre])})
    sets = [TensorDataset(x[:, None], y) for x, y in zip(inputs, labels, strict=True)]
    with Federation([site(f"s{n}", own) for n, own in enumerate(sets)]) as federation:
        found = federation.evaluate(model, on="all", secure_sum=True)["test_auroc"]
    assert found == pytest.approx(roc_auc_score(labels.flatten(), inputs.flatten()), abs=0.005)


def test_close_scores_keep_their_auroc_in_each_round_beside_a_site_without_test_data(sent):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (5, 200), generator=generator)
    inputs = torch.randn(5, 200, generator=generator) + 1.2 * labels
    model = torch.nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.tensor([[1e-3]]), "bias": torch.tensor([-2.0])})
    sets = [TensorDataset(x[:, None], y) for x, y in zip(inputs, labels, strict=True)]
    datas = [Data(sets[0], test=sets[3]), Data(sets[1], test=sets[4]), Data(sets[2], holdout=0)]
    with Federation([site(f"s{n}", own) for n, own in enumerate(datas)]) as federation:
        run = federation.train(model, rounds=3, training=Training(lr=1e-5), secure_sum=True)
    expected = roc_auc_score(labels[3:].flatten(), inputs[3:].flatten())
    assert [one["test_auroc"] for one in run.history] == pytest.approx([expected] * 3, abs=0.005)
    assert any(task.kind == "evaluate" and "wanted" in task.setup for _, task in sent)


@pytest.mark.parametrize(("classes", "samples"), [(2, 60), (2, 2000), (10, 2000)])
@pytest.mark.parametrize(("centre", "spread"), [(0, 0.02), (0, 0.3), (0, 3), (-3, 0.01), (4, 0.1)])
def test_the_few_bins_of_many_sites_keep_auroc_and_auprc(classes, samples, centre, spread):
    generator, entry = torch.Generator().manual_seed(0), Sums("scores")
    positive = torch.nn.functional.one_hot(torch.randint(classes, (samples,), generator=generator))
    logits = centre + spread * (torch.randn(positive.shape, generator=generator) + positive)
    counts, peers = {"scores": ranks(logits, positive)}, Peers("0", list(map(str, range(1000))))
    wanted = entry.finer(entry.encode(counts, None, peers), None)
    total = entry.decode(entry.encode(counts, wanted, peers), wanted)["scores"]
    expected = roc_auc_score(positive, logits)
    assert ranking_metrics(total)["auroc"] == pytest.approx(expected, abs=0.005)
    expected = ranking_metrics(counts["scores"])["auprc"]  # as without a secure sum
    assert ranking_metrics(total)["auprc"] == pytest.approx(expected, abs=0.005)
