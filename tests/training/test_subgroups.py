"""A subgroup that `prepare` picks is measured wherever it has rows."""

import pandas as pd
import pytest

from orchestrator import Data, Federation, FedspanError
from tests.helpers import site, train


def over_60(table):
    return table[table.age >= 60]


@pytest.fixture
def run():
    for name, youngest in {"young": 10, "old": 35, "older": 45}.items():
        rows = {"age": [youngest + n % 50 for n in range(100)], "label": ["a", "b", "b", "b"] * 25}
        pd.DataFrame(rows).to_csv(f"{name}.csv", index=False)
    return train([site(name, f"{name}.csv") for name in ("young", "old")], "logistic")


@pytest.mark.parametrize("secure_sum", [False, True])
def test_clients_without_such_rows_are_left_out_with_a_warning(run, secure_sum, caplog):
    young, old, older = (Data(f"{name}.csv", prepare=over_60) for name in ("young", "old", "older"))
    with Federation([site("a", young), site("b", [young, old]), site("c", older)]) as federation:
        found = federation.evaluate(run.model, on="all", secure_sum=secure_sum)
    pool = over_60(pd.concat(map(pd.read_csv, ["old.csv", "older.csv"])))
    guesses = [row["prediction"] for row in run.predict(pool[["age"]])]
    assert found["test_samples"] == len(pool) == 120
    assert found["test_accuracy"] == pytest.approx((pool.label == guesses).mean())
    assert "site 'a' has no samples" in caplog.text and "at 1 of its clients" in caplog.text


def test_nothing_else_passes_over_an_empty_table(run):
    young = Data("young.csv", prepare=over_60)
    with pytest.raises(FedspanError, match="prepare left no rows"):
        train([site("a", young), site("b", "old.csv")], "logistic")
    half_empty = Data("young.csv", test="old.csv", prepare=over_60)
    for data, message in ((young, "no site has a sample"), (half_empty, "prepare left no rows")):
        with Federation([site("a", data)]) as sites, pytest.raises(FedspanError, match=message):
            sites.evaluate(run.model, on="all")
