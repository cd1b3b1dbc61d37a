"""Trying to solve for what a site withheld, with the rules in hand."""

import itertools
import json
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest

from endpoint_functions.entries.columns import Columns
from endpoint_functions.statistics.columns import Column
from tests.describe.tables import describe, figures_of, repeated, row, written


def tables(total, cells):
    """Every way to share `total` rows between the cells."""
    for cuts in itertools.combinations(range(total + cells - 1), cells - 1):
        yield np.diff([-1, *cuts, total + cells - 1]) - 1


@pytest.mark.parametrize("names", [None, ["a", "b", "c"]])
@pytest.mark.parametrize(
    ("total", "min_count"), [(6, 5), (8, 5), (11, 5), (12, 5), (19, 5), (13, 3)]
)
def test_no_small_cell_follows_from_all_that_a_site_says(total, min_count, names):
    """The solver knows the total and the three codes. The fourth cell is the missing values."""
    alike = defaultdict(list)
    for counts in tables(total, 4):
        column = Column(np.repeat([0.0, 1, 2], counts[:3]), int(counts[3]), names)
        alike[repr(figures_of(column, min_count))].append(counts)
    assert len(alike) > 5
    for said, candidates in alike.items():
        for values in map(set, np.transpose(candidates).tolist()):
            assert len(values) > 1 or not 0 < min(values) < min_count, (said, candidates)


@pytest.mark.parametrize("seed", range(4))
def test_the_pool_is_the_same_whatever_a_small_cell_holds(seed):
    """So no sum or difference of rows can tell the two tables apart."""
    random = np.random.default_rng(seed)
    others = [dict(zip("abc", random.integers(10, 40, 3).tolist(), strict=True)) for _ in range(2)]
    large, middle = random.integers(15, 40, 2).tolist()
    seen = []
    for few in random.permutation([1, 2, 3, 4])[:2].tolist():
        counts = [*others, {"a": large - few, "b": middle, "c": few}]
        columns = [repeated(**own) for own in counts]
        sites = [
            written(f"s{i}", {"text": own, "code": [ord(name) for name in own]})
            for i, own in enumerate(columns)
        ]
        found = describe(sites)
        seen.append((found.rows, found.errors, repr(found), found._repr_html_()))
    assert seen[0] == seen[1]
    assert row(found, "s2", "text")["categories"] == {"a": None, "b": middle}
    pooled_b = middle + sum(own["b"] for own in others)
    assert row(found, None, "text")["categories"] == {"a": None, "b": pooled_b, "c": None}


@pytest.mark.parametrize("seed", range(20))
def test_neither_the_histogram_nor_the_mean_tells_how_few_are_missing(seed):
    random = np.random.default_rng(seed)
    total, missing = int(random.integers(30, 400)), int(random.integers(1, 5))
    values = random.normal(120, 15, total - missing).round()
    figures = figures_of(Column(values, missing), 5)
    assert figures.count == (total - 4, total) and figures.missing == (0, 4)
    hidden, *shown = (size for _, _, size in figures.histogram)
    rest = total - sum(size.exact for size in shown)
    assert hidden == (rest - 4, rest) and hidden.least >= 5
    for count in range(total - 4, total):  # some whole sum fits each count
        assert abs(round(figures.mean * count) / count - figures.mean) <= figures.rounding


@pytest.mark.parametrize("seed", range(20))
def test_no_bin_is_small_and_no_figure_is_one_persons_value(seed):
    random = np.random.default_rng(seed)
    values = random.lognormal(3, 2, random.integers(5, 300))
    figures = figures_of(Column(values), 5)
    bins = figures.histogram
    assert bins[0].low is None and bins[-1].high is None
    for low, high, size in bins:
        inside = (values >= (-np.inf if low is None else low)) & (values < (high or np.inf))
        assert size.exact == inside.sum() >= 5 and low not in values


def test_a_mean_that_would_give_away_a_few_values_stays():
    assert figures_of(Column(np.array([0.0] * 50 + [57.3])), 5).mean is None
    assert figures_of(Column(np.array([0.5] * 50 + [57.3, 1.25, 88, 3.1])), 5).mean is None
    assert figures_of(Column(np.array([1.0, 2, 3, 4]), missing=50), 5).mean is None


def test_it_is_the_site_that_withholds(monkeypatch):
    arrived = []

    def tapped(entry, sent, read=Columns.read):
        arrived.append(sent)
        return read(entry, sent)

    monkeypatch.setattr(Columns, "read", tapped)
    columns = {
        "name": [f"Person {i // 3}" for i in range(120)],
        "ward": repeated(north=60, south=57, Isolation=3),
        "age": [*np.random.default_rng(0).integers(30, 70, 119), 104],
        "lab": [7.777, 8.888, *[None] * 118],
    }
    found = describe([written("a", columns, categorical=["ward"])])
    said = json.dumps([arrived, found.rows]) + repr(found)
    assert "south" in json.dumps(arrived)
    for secret in ("Person", "Isolation", "104", "7.777", "8.888", "8.33"):
        assert secret not in said
    assert (row(found, "a", "name")["count"], row(found, "a", "lab")["count"]) == (120, None)


def test_a_group_counts_as_one_person():
    columns = {
        "patient": [f"P{i // 10}" for i in range(300)],
        "job": repeated(nurse=150, clerk=140, senator=10),
        "born": np.repeat(1900 + 3 * np.arange(30) + 0.25, 10),
    }
    found = describe([written("a", columns, group="patient")])
    assert {row["column"] for row in found.rows} == {"job", "born"}
    assert row(found, "a", "job")["categories"] == {"clerk": None, "nurse": 150}
    assert all(item["count"] >= 50 for item in row(found, "a", "born")["histogram"])


def test_no_deviation_leaves_that_is_mostly_one_patients_many_rows():
    owners = np.repeat(np.arange(200), [30] + [3] * 199)
    values = np.random.default_rng(0).normal(240, 40, 200).round()[owners]
    assert figures_of(Column(values, owners=owners), 5).mean == pytest.approx(values.mean())
    figures = figures_of(Column(np.where(owners, values, 9876.5), owners=owners), 5)
    assert (figures.mean, figures.std) == (None, None)


@pytest.mark.parametrize(("visits", "value"), [(1, 9876.5), (30, 9876.5), (30, 240)])
def test_a_secure_sum_keeps_back_the_deviations_that_one_site_would(visits, value):
    patient = np.repeat(np.arange(210), [visits] + [3] * 209)
    values = np.random.default_rng(0).normal(240, 40, 210).round()[patient]
    rows = pd.DataFrame({"who": patient, "lab": np.where(patient, values, value)})
    rows["ward"] = np.where(patient % 2, "east", "west")
    sites = [written(f"s{n}", rows[patient % 3 == n], group="who") for n in range(3)]
    total = row(describe(sites, secure_sum=True), None, "lab")
    groups = {own["group"]: own for own in describe(sites, by="ward") if own["column"] == "lab"}
    assert groups["east"]["std"] == pytest.approx(rows.lab[rows.ward == "east"].std())
    west = rows.lab[rows.ward == "west"]
    for found, own in [(total, rows.lab), (groups[None], rows.lab), (groups["west"], west)]:
        expected = [None, None] if value > 240 else [own.mean(), own.std()]
        assert [found["mean"], found["std"]] == pytest.approx(expected)


def test_a_site_of_a_few_rows_names_only_its_columns():
    found = describe([written("a", {"age": [30, 41, 52], "sex": list("ffm")})])
    assert all(value is None for row in found.rows for value in list(row.values())[2:])


def test_no_deviation_leaves_that_is_mostly_one_outliers():
    values = np.random.default_rng(0).normal(240, 40, 300).round()
    assert figures_of(Column(values), 5).std == pytest.approx(values.std(ddof=1))
    figures = figures_of(Column(np.append(values, 1412)), 5)
    assert (figures.mean, figures.std) == (None, None)


@pytest.mark.parametrize("secure_sum", [False, True])
def test_one_patients_many_rows_are_a_small_cell_also_where_they_are_missing(secure_sum):
    seen = []
    for visits in (8, 9):
        patient = np.repeat(np.arange(41), [visits, 20 - visits, *[10] * 39])
        is_hers, half = patient == 0, np.where(patient < 20, "east", "west")
        table = {
            "patient": patient,
            "ward": np.where(is_hers, "Isolation", half),
            "floor": np.where(is_hers, None, half),
            "lab": np.where(is_hers, np.nan, patient * 1.5),
        }
        others = {"patient": 100 + patient, "ward": half, "floor": half, "lab": patient * 1.5}
        sites = [written(n, own, group="patient") for n, own in {"a": table, "b": others}.items()]
        found = describe(sites, secure_sum=secure_sum)
        rows = [row(found, None if secure_sum else "a", name) for name in ("ward", "floor", "lab")]
        assert [own["missing"] for own in rows] == [0, None, None]
        assert rows[2]["mean"] == pytest.approx(30, abs=1.5)
        seen.append([(own["count"], own["categories"]) for own in rows])
    assert seen[0] == seen[1]
