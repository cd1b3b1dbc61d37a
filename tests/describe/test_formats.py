"""Sites that saved the same values in different formats give the same results."""

import numpy as np
import pandas as pd
import pytest

from endpoint_functions.data import Preprocessor
from endpoint_functions.data.sources.names import plain_form
from endpoint_functions.data.unlabelled.openers import open_unlabelled
from orchestrator import Data, Federation
from tests.data.opening import read
from tests.helpers import site, train

ROWS = np.arange(120)
FRAME = pd.DataFrame(
    {
        "dose": np.float32([0.1, 0.3, 2.5])[ROWS % 3],
        "level": np.float32([0.7, 1.1])[ROWS // 7 % 2],
        "day": pd.to_datetime(["2024-01-02 10:30", "2024-02-03 00:00"])[ROWS % 2],
        "smoker": ROWS % 5 < 2,
        "label": ROWS % 4 < 1,
    }
)
LEVELS = {
    "dose": {"0.1": 40, "0.3": 40, "2.5": 40},
    "day": {"2024-01-02 10:30:00": 60, "2024-02-03": 60},
    "smoker": {"False": 72, "True": 48},
}


@pytest.fixture
def sites():
    FRAME.to_csv("a.csv", index=False)
    FRAME.assign(smoker=np.where(FRAME.smoker, "TRUE", "FALSE")).to_csv("b.csv", index=False)
    FRAME.to_parquet("a.parquet")
    FRAME.to_json("a.jsonl", orient="records", lines=True, date_format="iso", double_precision=6)
    sources = ["a.csv", "b.csv", "a.parquet", "a.jsonl", lambda: FRAME]
    return [
        site(f"s{n}", Data(own, categorical=["dose", "smoker"], holdout=0))
        for n, own in enumerate(sources)
    ]


def test_a_description_has_one_spelling_of_each_category(sites):
    for row in Federation(sites).describe().rows:
        if row["column"] in LEVELS:
            times = 1 if row["site"] else len(sites)
            assert row["categories"] == {k: n * times for k, n in LEVELS[row["column"]].items()}


@pytest.mark.parametrize("by", [*LEVELS, "level"])
def test_every_site_joins_the_same_groups(sites, by):
    rows = Federation(sites[1:]).describe(by=by).rows
    found = {row["group"]: row["count"] for row in rows if row["column"] == "label"}
    expected = LEVELS.get(by, {"0.7": 63, "1.1": 57})
    assert found == {None: 480, **{name: 4 * count for name, count in expected.items()}}


@pytest.mark.parametrize("chosen", [slice(1), slice(4, 5), slice(5)])
def test_a_run_has_the_same_classes_and_inputs(sites, chosen):
    run = train(sites[chosen], "logistic")
    assert (run.schema["classes"], run.schema["shape"]) == (["False", "True"], [8])
    assert run.schema["categories"]["dose"] == ["0.1", "0.3", "2.5"]
    assert all(client["labels"] == {"False": 90, "True": 30} for client in run.clients)
    assert run.predict(FRAME) == run.predict("a.parquet")
    chances = [[p["probabilities"]["True"] for p in run.predict(own)] for own in (FRAME, "b.csv")]
    np.testing.assert_allclose(*chances, rtol=1e-5)


def test_relabel_and_classes_name_booleans_either_way(sites):
    for source in ("a.csv", lambda: FRAME):
        for names in ({"True": "ill", "False": "well"}, {"1": "ill", "0": "well"}):
            found = read(Data(source, relabel=names, holdout=0))
            assert found.names() == np.where(FRAME.label, "ill", "well").tolist()
        assert read(Data(source, classes=["0", "1"])).schema["classes"] == ["0", "1"]


def test_a_stored_model_keeps_the_long_spellings_that_it_learned(sites):
    schema = read(Data("a.parquet", categorical="dose", ignore=["level", "day", "smoker"])).schema
    schema["categories"]["dose"] = ["0.10000000149011612", "0.30000001192092896", "2.5"]
    inputs = open_unlabelled("a.parquet", Preprocessor(schema)).batch(np.arange(3))
    assert inputs.tolist() == np.eye(3).tolist()


def test_only_the_traces_of_a_format_are_dropped():
    for name in ("0.1234567891", "1.03125", "3.14159", "2024-01-02 00:00:01", "0.1000000015"):
        assert plain_form(name) == name
    assert plain_form("2024-01-02T10:30:00.500Z") == "2024-01-02 10:30:00.5+00:00"
    assert plain_form(repr(float(np.float32(3e-7)))) == "3e-07"
