"""Figures of tables, against pandas."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from endpoint_functions.data.tables import chunk
from endpoint_functions.entries.columns import Columns
from endpoint_functions.objectives import Objective
from endpoint_functions.statistics import columns as store
from endpoint_functions.statistics.small_cells import site_figures
from endpoint_functions.statistics.sources import gathered
from orchestrator import Data, FedspanError
from orchestrator.describe.summary import Summary
from tests.describe.tables import describe, figures_of, repeated, row, written
from tests.helpers import site
from tests.memory import TRIES, traced


def describe_clients(clients, objective, min_count):
    with gathered(clients, objective) as columns:
        return site_figures(columns, min_count)


def hospital(seed, rows=200):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.integers(30, 80, rows),
            "chol": random.normal(240 + 10 * seed, 50, rows).round(1),
            "sex": random.choice(["F", "M"], rows),
            "ill": random.integers(0, 2, rows),
        }
    )
    frame.loc[: 9 + seed, "chol"] = np.nan
    return frame


def test_each_site_and_the_pool_equal_pandas():
    frames = {name: hospital(seed, 200 + 50 * seed) for seed, name in enumerate("abc")}
    found = describe([written(name, frame) for name, frame in frames.items()])
    assert found.warnings == [] and len(json.loads(json.dumps(found.rows))) == 16
    for name, frame in {**frames, None: pd.concat(frames.values())}.items():
        for column in ("age", "chol", "ill"):
            own, values = row(found, name, column), frame[column].dropna()
            assert (own["count"], own["missing"]) == (len(values), len(frame) - len(values))
            assert (own["mean"], own["std"]) == pytest.approx((values.mean(), values.std()))
            error = row(found, name, column, "errors")["quantiles"][0.5]
            assert abs(own["quantiles"][0.5] - values.median()) <= error + 1e-9
            assert error <= 0.3 * values.std()
            assert sum(item["count"] for item in own["histogram"]) == len(values)
            for low, high, count in map(dict.values, own["histogram"]):
                inside = values.between(low or -np.inf, high or np.inf, "left")
                assert count == (values == low if low == high else inside).sum()
        assert row(found, name, "sex")["categories"] == frame["sex"].value_counts().to_dict()
    assert row(found, "a", "ill")["categories"]["1"] == frames["a"]["ill"].sum()


@pytest.mark.parametrize("seed", range(60))
def test_every_estimate_is_within_its_stated_error(seed):
    random = np.random.default_rng(seed)
    digits, scale = random.integers(0, 3), random.choice([1, 3, 40])
    sites = [
        (scale * random.standard_t(3, random.integers(12, 300)) + random.normal(0, scale))
        .round(digits)
        .clip(random.choice([0, -np.inf]))
        for _ in range(random.integers(1, 5))
    ]
    pool = Summary([figures_of(store.Column(own, int(random.integers(0, 7))), 5) for own in sites])
    values = np.concatenate(sites)
    truths = [values.mean(), values.std(ddof=1), *np.quantile(values, list(pool.quantiles))]
    for estimate, truth in zip(
        [pool.mean, pool.std, *pool.quantiles.values()], truths, strict=True
    ):
        assert estimate is None or abs(estimate.value - truth) <= estimate.error + 1e-9
    assert pool.count.least <= len(values) <= pool.count.most
    for low, high, size in pool.histogram:
        inside = (values >= (-np.inf if low is None else low)) & (
            values < (np.inf if high is None else high)
        )
        assert size.least <= (values == low if low == high else inside).sum() <= size.most


def test_a_few_missing_values_leave_the_pool_a_close_mean():
    frames = [hospital(0), hospital(1)]
    frames[0].loc[:1, "age"] = np.nan
    found = describe([written(name, frame) for name, frame in zip("ab", frames, strict=True)])
    pooled, error = row(found, None, "age"), row(found, None, "age", "errors")["mean"]
    assert (pooled["count"], pooled["missing"]) == (None, None)
    assert abs(pooled["mean"] - pd.concat(frames)["age"].mean()) <= error < 0.1


def test_min_count_is_the_users():
    sites = [written("a", {"ward": repeated(east=30, north=40, south=8)})]
    assert row(describe(sites), "a", "ward")["categories"] == {"east": 30, "north": 40, "south": 8}
    assert row(describe(sites, min_count=10), "a", "ward")["categories"] == {
        "east": None,
        "north": 40,
    }
    with pytest.raises(FedspanError, match="min_count"):
        describe(sites, min_count=0)


def test_prepare_frames_test_files_and_ignored_columns():
    frame = hospital(0)
    hospital(1, 50).to_csv("test.csv", index=False)
    sites = [
        written("a", frame, prepare=lambda t: t.assign(old=t.age > 60), ignore=["sex"]),
        site("b", lambda: frame),
        written("c", frame, test="test.csv", label="ill", validation=0.2),
    ]
    found = describe(sites)
    assert row(found, "a", "old")["categories"]["1"] == (frame.age > 60).sum()
    assert [row(found, name, "sex")["count"] for name in ("a", "b", "c", None)] == [
        0,
        200,
        250,
        450,
    ]


def test_a_site_describes_only_its_own_parts_and_each_row_once():
    hospital(0).assign(place=repeated(x=120, y=50, z=30)).to_csv("all.csv", index=False)
    parts = Data("all.csv", label="ill", missing="mean").split(3, "column:place")
    again = Data("all.csv", label="ill", missing="mean").split(4)
    found = describe([site("x", parts[0]), site("yz", parts[1:]), site("all", again)])
    ages = pd.read_csv("all.csv").groupby("place").age
    counts = sorted(row(found, name, "age")["count"] for name in ("x", "yz", "all"))
    assert counts == [80, 120, 200]
    assert row(found, "x", "age")["mean"] == pytest.approx(ages.mean()["x"])


def test_warnings_name_the_column_and_the_sites():
    other = hospital(1).drop(columns="age")
    other["chol"] /= 38.67
    other["sex"] = other["sex"].map({"F": "female", "M": "male"})
    found = describe([written("a", hospital(0)), written("b", other)])
    columns, units, codes = found.warnings
    assert "no 'age' at 'b'" in columns and row(found, None, "age")["missing"] == 200
    assert units.startswith("'chol' may be in other units") and "at 'b'" in units
    assert "'female', 'male' at 'a'" in codes and "'F', 'M' at 'b'" in codes


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ill": lambda t: t.ill + 1}, "'0' at 'b'"),
        ({"sex": lambda t: (t.sex == "F") * 1}, "categories of 'sex' differ"),
        ({"age": lambda t: t.age * 12}, "'age' may be in other units"),
        ({"age": lambda t: np.where(t.age > 50, "old", "young")}, "text at 'b'"),
        ({"chol": lambda t: t.chol.fillna(0)}, "'chol' is often 0 at 'b'"),
        ({"chol": np.nan}, "missing of 'chol' at 'b'"),
    ],
)
def test_one_difference_gives_one_warning(change, words):
    sites = [written("a", hospital(0)), written("b", hospital(1).assign(**change))]
    (warning,) = describe(sites).warnings
    assert words in warning


def test_another_population_and_letter_case_give_no_warning():
    older = hospital(1).assign(age=lambda t: t.age + 15, sex=repeated(f=20, m=180))
    assert describe([written("a", hospital(0)), written("b", older)]).warnings == []


def test_the_users_text_stays_text():
    cells = ["<script>alert(1)</script>"] * 10 + ["\x1b[31mred"] * 10
    pd.DataFrame({"<b>x": cells, "age": range(20)}).to_csv("a.csv", index=False)
    found = describe([site("<i>", "a.csv")])
    page, text = found._repr_html_(), repr(found)
    assert "&lt;script&gt;" in page and "image/svg+xml" in page and "\x1b" not in page + text
    assert not any(tag in page for tag in ("<script", "<i>", "<b>x"))
    assert "10 (50%)" in text and "9.5 (5.9)" in text


def test_a_narrow_terminal_loses_nothing(monkeypatch):
    found = describe([written(name, hospital(seed)) for seed, name in enumerate("abcd")])
    wide = repr(found).partition("Counts")[0]
    monkeypatch.setenv("COLUMNS", "70")
    narrow = repr(found).partition("Counts")[0]
    assert max(map(len, narrow.splitlines())) <= 70 and set(narrow.split()) == set(wide.split())


def test_a_site_that_fails_is_named():
    with pytest.raises(FedspanError, match=r"site 'b'.*nowhere"):
        describe([written("a", hospital(0)), site("b", "/nowhere.csv")])


@pytest.mark.parametrize(
    "change", [{"count": [9, 3]}, {"mean": float("nan")}, {"kind": "codes"}, {"histogram": [1]}]
)
def test_malformed_figures_are_refused(monkeypatch, change):
    def changed(entry, value, honest=Columns.write):
        figures = honest(entry, value)
        figures["columns"]["sex"] |= change
        return figures

    monkeypatch.setattr(Columns, "write", changed)
    with pytest.raises(FedspanError, match="site 'a' sent a reply that was refused"):
        describe([written("a", hospital(0))])


@pytest.mark.slow
def test_memory_holds_a_chunk_or_a_column_and_never_the_table(monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 2**13)
    monkeypatch.setattr(store, "IN_MEMORY_BYTES", 2**16)
    values = np.random.default_rng(0).integers(0, 1000, (20_000, 40))
    pd.DataFrame(values).add_prefix("x").to_csv("a.csv", index=False)
    pd.DataFrame(values[:50]).add_prefix("x").to_csv("small.csv", index=False)
    describe_clients([Data("small.csv")], Objective(), 5)  # what it imports is not its memory

    def peak():
        with traced() as memory:
            figures = describe_clients([Data("a.csv")], Objective(), 5)
        assert figures.columns["x39"].mean == pytest.approx(values[:, 39].mean())
        return memory.peak

    assert any(peak() < 0.6 * values.nbytes for _ in TRIES)


def clinical(random, kind, size):
    if kind == "mostly_zero":
        return np.where(random.random(size) < 0.6, 0, random.uniform(0.1, 4, size).round(1))
    if kind == "round_numbers":
        exact = random.normal(131, 18, size)
        return np.where(random.random(size) < 0.7, exact.round(-1), exact.round())
    return random.normal(0, 30, size).round(random.integers(0, 3))


@pytest.mark.parametrize("secure_sum", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_every_printed_digit_is_true(seed, secure_sum):
    random, kinds = np.random.default_rng(seed), ("mostly_zero", "round_numbers", "signed")
    frames = {
        name: pd.DataFrame({kind: clinical(random, kind, size) for kind in kinds})
        for name, size in {"a": 300, "b": 120, "c": 40}.items()
    }
    frames["b"].iloc[:2] = np.nan
    frames = {name: frame.assign(ward="east") for name, frame in frames.items()}
    found = describe([written(*pair) for pair in frames.items()], secure_sum=secure_sum)
    tables = [*([] if secure_sum else frames.values()), pd.concat(frames.values())]
    checked, name = 0, None
    for line in found._table()[1]:
        name = line.heading if line.starts_block else name
        if line.heading not in ("mean (SD)", "median [IQR]"):
            continue
        for cell, table in zip(line.cells, tables, strict=True):
            own = table[name]
            truths = own.quantile([0.5, 0.25, 0.75])
            truths = [own.mean(), own.std()] if "SD" in line.heading else truths
            for text, truth in zip(re.split(r" [(\[]|, ", cell.text[:-1]), truths, strict=False):
                ends = re.split(r" to |(?<=\d)-", text)
                if len(ends) == 2:
                    assert float(ends[0]) - 1e-9 <= truth <= float(ends[1]) + 1e-9
                elif text.strip("*"):
                    half = 10.0 ** -len(text.partition(".")[2]) / 2
                    assert abs(float(text) - truth) <= half + 1e-9
                checked += 1
    assert checked >= 14 * len(tables)
    assert row(found, None, "mostly_zero")["quantiles"][0.5] == 0
    assert row(found, None, "round_numbers")["quantiles"][0.5] == pytest.approx(130, abs=1)


def test_an_even_spread_is_not_drawn_with_its_open_bins_at_the_edges():
    found = describe([written("a", {"age": np.linspace(30, 80, 60).round(1)})])
    (line,) = (line for line in found._table()[1] if line.axis)
    assert min(line.cells[0].bars) > 0.6
