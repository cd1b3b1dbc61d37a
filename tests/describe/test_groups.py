"""`describe(by=)`, `evaluate(by=)`, and `call` on a site's table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from orchestrator import Data, Federation, FedspanError
from tests.describe.patients import federation, patients, pooled, replies, saved, watched
from tests.helpers import site


@pytest.fixture
def frames():
    return [patients(rows, seed) for seed, rows in enumerate((300, 200, 12))]


@pytest.mark.parametrize("sites", [1, 3])
def test_table_one_by_group_is_exact_though_a_site_has_small_cells(frames, sites):
    together, executors = watched(frames[:sites])
    found, rows = together.describe(by="Ill"), pooled(frames[:sites])
    shown = {(row["group"], row["column"]): row for row in found.rows}
    for group, own in [*rows.groupby("ill"), (None, rows)]:
        assert shown[group, "pain"]["categories"] == own.pain.value_counts().to_dict()
        age = shown[group, "age"]
        expected = len(own), own.age.mean(), own.age.std(), None
        assert (age["count"], age["mean"], age["std"], age["site"]) == pytest.approx(expected)
        assert age["quantiles"][0.5] == pytest.approx(own.age.median(), abs=1)
    no, yes = (own for _, own in rows.groupby("ill"))
    gap = abs(no.age.mean() - yes.age.mean()) / np.sqrt((no.age.var() + yes.age.var()) / 2)
    assert shown[None, "age"]["smd"] == pytest.approx(gap)
    a, b = ((own.sex == "Male").mean() for own in (no, yes))
    gap = abs(a - b) / np.sqrt((a * (1 - a) + b * (1 - b)) / 2)
    assert shown[None, "sex"]["smd"] == pytest.approx(gap)
    found.save("one.csv")
    table = pd.read_csv("one.csv", index_col=0, dtype=str)
    assert list(table) == ["ill = no", "ill = yes", "overall", "SMD"]
    assert table.SMD["sex"] == f"{gap:.2f}" and table.overall["samples"] == str(len(rows))
    found.plot().savefig("one.png")
    if sites > 1:
        assert not any(reply.get("entries") for reply in replies(executors[2])[1:])


@pytest.mark.parametrize("sites", [1, 3])
def test_spellings_of_a_category_are_one_row_and_one_group(frames, sites):
    frames, rows = frames[:sites], pooled(frames[:sites])
    frames[0].loc[:2, "sex"] = frames[0].sex.str.lower()
    frames[0].loc[:9, "ill"] = frames[0].ill.str.title()
    for own in frames[1:]:
        own[["sex", "ill"]] = own[["sex", "ill"]].apply(lambda texts: texts.str.upper())
    found = federation(frames).describe(by="ill")
    shown = {row["group"]: row["categories"] for row in found if row["column"] == "sex"}
    groups = [*rows.groupby("ill"), (None, rows)]
    assert shown == {group: own.sex.value_counts().to_dict() for group, own in groups}


@pytest.mark.parametrize("label", [None, "stage"])
@pytest.mark.parametrize("relabel", [{2: 1, 3: 1}, {0: "no", 1: "yes", 2: "yes", 3: "yes"}])
def test_the_label_is_described_and_makes_groups_after_relabel(frames, relabel, label):
    frames = [own[["age"]].assign(stage=own.visits.clip(upper=3)) for own in frames[:2]]
    rows = pooled(frames)
    rows["stage"] = [str(relabel.get(stage, stage)) for stage in rows.stage]
    together, sizes = federation(frames, label=label, relabel=relabel), rows.stage.value_counts()
    means = {row["group"]: row["mean"] for row in together.describe(by="stage") if row["group"]}
    assert means == pytest.approx(rows.groupby("stage").age.mean().to_dict())
    (whole,) = (row for row in together.describe() if row["column"] == "stage" and not row["site"])
    assert whole["categories"] == sizes.to_dict()
    found = together.evaluate(together.train("logistic", rounds=1), by="stage", on="all")
    assert {name: own["test_samples"] for name, own in found["groups"].items()} == sizes.to_dict()


@pytest.mark.parametrize("relabel", [1, [1, 0], {0: 1, 1: 0}])
def test_no_analysis_passes_over_a_relabelling_by_class_numbers(frames, relabel):
    with pytest.raises(FedspanError, match="relabel speaks of class numbers"):
        federation(frames[:1], label="ill", relabel=relabel).regress("logistic", ["age"])


def test_declared_genotypes_stay_apart_where_a_site_lacks_one_or_has_few(frames):
    frames = [own[["age", "ill", "days", "died"]].copy() for own in frames]
    for own, genes in zip(frames, (["AA", "Aa"], ["AA"], ["Aa"]), strict=True):
        own["gene"] = np.resize(genes, len(own))
    frames[1].loc[:2, "gene"] = "aa"
    sizes = pooled(frames).gene.value_counts().drop("aa").to_dict()
    together = federation(frames, categorical=["gene"], time="days", event="died")
    assert {
        r["group"]: r["at_risk"] for r in together.survival(by="gene") if not r["time"]
    } == sizes
    described = (row for row in together.describe(by="gene") if row["column"] == "age")
    assert {row["group"]: row["count"] for row in described if row["group"]} == sizes
    together = federation(frames, categorical=["gene"], label="ill")
    found = together.evaluate(together.train("logistic", rounds=1), by="gene", on="all")
    assert {name: own["test_samples"] for name, own in found["groups"].items()} == sizes


def test_a_small_cell_of_a_group_follows_from_nothing_that_is_shown(frames):
    frames = frames[:2]
    for own in frames:
        own.loc[(own.ill == "yes") & (own.pain == "mild") & (own.index > 12), "pain"] = "none"
        own.loc[:1, "ill"] = "Jo Doe"
    assert 0 < len(pooled(frames).query("ill == 'yes' and pain == 'mild'")) < 5
    found = federation(frames).describe(by="ill")
    pain = {row["group"]: row["categories"] for row in found if row["column"] == "pain"}
    assert pain.keys() == {"no", "yes", None} and "Doe" not in repr(found)
    assert pain["yes"].get("mild") is None and pain[None]["mild"] is None


@pytest.mark.parametrize("sites", [1, 2])
@pytest.mark.parametrize(("by", "message"), [("pressure", "a few values"), ("sx", "mean 'sex'")])
def test_a_column_that_makes_no_groups_is_named(frames, sites, by, message):
    with pytest.raises(FedspanError, match=message):
        federation(frames[:sites]).describe(by=by)


@pytest.mark.parametrize("on", ["test", "all"])
def test_metrics_by_a_column_that_the_model_ignores_and_a_site_lacks_a_value_of(frames, on):
    frames = [own[["age", "sex", "pain", "ill"]] for own in frames[:2]]
    frames[1] = frames[1][frames[1].pain != "mild"].assign(pain=lambda own: own.pain.str.upper())
    frames[0] = frames[0].assign(pain=frames[0].pain.mask(frames[0].index % 50 == 0))
    sites, held = [], [own[80:] for own in frames]
    for number, own in enumerate(frames):
        own[:80].to_csv(f"train{number}.csv", index=False)
        held[number].to_csv(f"test{number}.csv", index=False)
        data = Data(f"train{number}.csv", test=f"test{number}.csv", label="ill", ignore=["pain"])
        sites.append(site(f"s{number}", data.split(2)))
    together = Federation(sites)
    run = together.train("logistic", rounds=1)
    found, rows = together.evaluate(run, by="pain", on=on), pooled(held if on == "test" else frames)
    chances = [one["probabilities"]["yes"] for one in run.predict(rows[["age", "sex"]])]
    rows = rows.assign(chance=chances, ill=rows.ill == "yes", pain=rows.pain.str.lower())
    assert list(found["groups"]) == ["mild", "none", "Very bad"] and len(found["sites"]) == 2
    for name, metrics in found["groups"].items():
        own = rows[rows.pain == name.lower()]
        assert metrics["test_samples"] == len(own)
        assert metrics["test_accuracy"] == pytest.approx(((own.chance > 0.5) == own.ill).mean())
        low, high = metrics["test_auroc_interval"]
        exact = roc_auc_score(own.ill, own.chance)
        assert low < exact < high and metrics["test_auroc"] == pytest.approx(exact, abs=0.005)
    found["groups"].save("groups.md")
    assert f"({low:.2f} to {high:.2f})" in Path("groups.md").read_text()
    found["groups"].plot().savefig("groups.png")


def test_a_function_gets_the_prepared_rows_that_its_site_has(frames):
    def prepare(frame):
        return frame.rename(columns={"age": "Age (years)"})[frame.age > 50]

    def seen(frame, column):
        return list(frame.columns), frame[column].sum()

    (data,) = saved(frames[:1], prepare=prepare, ignore=["YEAR"], label="ill")
    one, other = data.split(2)
    sites = Federation([site("all", data), site("one", one), site("other", other)])
    found = sites.call(seen, "Age (years)", data=True)
    expected = prepare(frames[0]).drop(columns="year")
    assert found["all"] == (list(expected), expected["Age (years)"].sum())
    assert found["one"][1] + found["other"][1] == found["all"][1] > found["one"][1]
    with pytest.raises(FedspanError, match="its data is none"):
        Federation([site("a", "digits")]).call(seen, "x", data=True)


def test_a_method_of_ones_own_through_the_secure_sum(frames):
    def sums(frame):
        with Path("calls").open("a") as file:
            file.write(".")
        x = frame[["age", "year"]].to_numpy(float)
        pair = len(frame), torch.tensor([frame.age.sum()])
        return {"squares": x.T @ x, "visits": frame.visits.value_counts(), "pair": pair}

    sites, executors = watched(frames)
    found, rows = sites.call(sums, data=True, secure_sum=True), pooled(frames)
    assert len(Path("calls").read_text()) in (3, 6)  # again where the sites' keys differ
    expected = sums(rows)
    np.testing.assert_array_equal(found["squares"], expected["squares"])
    assert found["visits"] == expected["visits"].to_dict() and found["pair"] == expected["pair"]
    assert not any(reply.get("entries") for reply in replies(executors[0]))
    cells = sites.call(lambda own: own.groupby(["sex", "year"]).size(), data=True, secure_sum=True)
    assert cells == rows.groupby(["sex", "year"]).size().to_dict()
    with pytest.raises(FedspanError, match="holds a str, which cannot be added up"):
        sites.call(lambda: {"a": "text"}, secure_sum=True)
    with pytest.raises(FedspanError, match="differ in form"):
        sites.call(lambda frame: [1] if len(frame) > 100 else 1, data=True, secure_sum=True)
