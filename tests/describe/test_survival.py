"""`survival` against lifelines and statsmodels on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from lifelines.datasets import load_lung, load_rossi
from statsmodels.duration.survfunc import survdiff

from endpoint_functions.entries.analyses import LifeTables
from endpoint_functions.statistics.survival import FollowUp
from orchestrator import FedspanError
from orchestrator.describe.survival import _curve
from tests.describe.patients import federation, patients, pooled, replies, watched

SURVIVAL = {"time": "days", "event": "died"}


@pytest.fixture
def frames():
    frames = [patients(rows, seed) for seed, rows in enumerate((500, 300, 120))]
    return [own.assign(days=own.days - own.index / 1234.5) for own in frames]


def assert_hides_small_counts(curve, times, events):
    for start, end in zip(curve.time, curve.time[1:], strict=False):
        assert events[(times > start) & (times <= end)].sum() >= 5
    assert curve.at_risk.tolist() == [len(times), *((times > t).sum() for t in curve.time[1:])]


def test_curves_are_close_and_the_log_rank_test_is_exact(frames):
    frames[2] = frames[2][frames[2].pain != "mild"]
    frames[1].loc[:7, "pain"] = None
    sites, executors = watched(frames, **SURVIVAL)
    found, rows = sites.survival(by="pain"), pooled(frames).dropna()
    statistic, p = survdiff(rows.days, rows.died, rows.pain, strata=rows.site)
    assert found.log_rank == pytest.approx({"statistic": statistic, "degrees": 2, "p": p})
    assert (found.used, found.dropped) == (len(rows), 8)
    for group, curve in pd.DataFrame(found).groupby("group"):
        own = rows[rows.pain == group]
        exact = KaplanMeierFitter().fit(own.days, own.died, timeline=curve.time)
        expected = np.c_[exact.survival_function_, exact.confidence_interval_]
        errors = np.abs(curve[["survival", "low", "high"]].to_numpy() - expected)
        assert errors[:-1].max() < 0.005  # the last interval is long, and has few patients
        assert errors[-1].max() < (expected[-1, 2] - expected[-1, 1]) / 5
        assert len(curve) > 10 and not set(curve.time[1:]) & set(own.days[own.days % 1 > 0])
        assert_hides_small_counts(curve, own.days, own.died)
    outline, summed = replies(executors[0])
    assert outline["entries"]["curves"].keys() == {"grids", "sits_out"}
    assert not summed.get("entries")
    found.plot().savefig("curves.png")
    assert "Log-rank test, stratified by site" in repr(found)


@pytest.mark.parametrize("sites", [1, 3])
def test_without_losses_between_its_times_a_curve_is_exact(sites):
    rows = load_rossi()
    frames = [rows[number::sites] for number in range(sites)]
    found = federation(frames, time="week", event="arrest").survival()
    curve = pd.DataFrame(found)
    exact = KaplanMeierFitter().fit(rows.week, rows.arrest, timeline=curve.time)
    expected = np.c_[exact.survival_function_, exact.confidence_interval_]
    np.testing.assert_allclose(curve[["survival", "low", "high"]], expected, rtol=1e-9)
    assert_hides_small_counts(curve, rows.week, rows.arrest)
    assert found.log_rank is None


@pytest.mark.parametrize("sites", [1, 3, "inst"])
def test_a_figure_is_close_to_kaplan_and_meiers_or_a_range_that_holds_it(sites):
    rows = load_lung()
    frames = [own for _, own in rows.groupby("inst" if sites == "inst" else rows.index % sites)]
    found = federation(frames, time="time", event="status").survival(by="sex")
    rows = pooled(frames).query("site not in @found.left_out")
    cells = [line[-1].split()[0] for line in found._grid()[1:]]
    for row, cell in zip(found, cells, strict=True):
        own = rows[rows.sex == int(row["group"])]
        exact = KaplanMeierFitter().fit(own.time, own.status).predict(row["time"])
        assert row["survival"] == pytest.approx(
            exact, abs={1: 0.001, 3: 0.006, "inst": 0.02}[sites]
        )
        first, *last = map(float, cell.split("\N{EN DASH}"))
        assert first <= exact <= last[0] if last else abs(first - exact) <= 0.01
    bars = len(found.plot().axes[0].collections) - 2
    assert bars == sum(len(cell) > 5 for cell in cells) and bool(bars) == (sites != 1)


@pytest.mark.parametrize("seed", range(30))
def test_the_bounds_hold_whatever_the_order_of_events_and_losses(seed):
    random = np.random.default_rng(seed)
    times = np.r_[1:6, 11:16, random.integers(0, 21 + seed % 2, 40)].astype(float)
    events = np.r_[[True] * 10, random.random(40) < (times[10:] % 10 / 10) ** (seed % 3)]
    sites, grid, site = random.integers(0, 1 + seed % 4, 50), [10, 20], object.__new__(FollowUp)
    site._min_count = 2
    table = sum(site._life_table(times[sites == n], events[sites == n], grid) for n in range(4))
    exact = KaplanMeierFitter().fit(times, events)
    for row in list(_curve(grid, table, 2))[1:]:
        assert row["least"] - 1e-12 <= exact.predict(row["time"]) <= row["most"] + 1e-12


def test_small_institutions_sit_out():
    frames = [own for _, own in load_lung().groupby("inst")]
    found = federation(frames, time="time", event="status").survival(by="sex")
    assert list(found.left_out) == [f"s{n}" for n, own in enumerate(frames) if len(own) < 5]
    rows = pooled(frames).query("site not in @found.left_out")
    statistic, _ = survdiff(rows.time, rows.status, rows.sex, strata=rows.site)
    assert found.log_rank["statistic"] == pytest.approx(statistic)


def test_a_site_without_one_whole_row_sits_out(frames):
    found = federation([frames[0], frames[1].assign(died=None)], **SURVIVAL).survival(by="sex")
    assert (found.used, found.dropped, list(found.left_out)) == (500, 0, ["s1"])


def test_no_site_counts_on_a_grid_that_none_has_offered(frames, monkeypatch):
    usual = LifeTables.wanted

    def finer(self, outlines):
        return [[name, key, list(range(900))] for name, key, _ in usual(self, outlines)]

    monkeypatch.setattr(LifeTables, "wanted", finer)
    with pytest.raises(FedspanError, match="times that no site has offered"):
        federation(frames, **SURVIVAL).survival()


@pytest.mark.parametrize(
    ("options", "by", "message"),
    [
        ({"label": "ill"}, None, "needs two columns"),
        ({"time": "days", "event": "visits"}, None, "an event is 1 if it was seen"),
        ({"time": "sex", "event": "died"}, None, "'sex' must hold numbers"),
        ({"time": "days", "event": "never"}, None, "no site has 5 events"),
        (SURVIVAL, "pressure", "over 100 different values"),
        (SURVIVAL | {"group": "age"}, None, "one row for each patient"),
    ],
)
def test_bad_input_is_named(frames, options, by, message):
    with pytest.raises(FedspanError, match=message):
        federation([own.assign(never="no") for own in frames[:2]], **options).survival(by=by)
