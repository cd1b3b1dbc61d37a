"""`regress` equals statsmodels and lifelines on the pooled rows, or says why there is no result."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from lifelines import CoxPHFitter
from lifelines.datasets import load_lung, load_rossi

from endpoint_functions.statistics.regression import FEW_CARRY
from orchestrator import Federation, FedspanError
from orchestrator.describe import regression
from orchestrator.support.formatting import with_interval
from tests.describe.patients import federation, patients, pooled, replies, saved, watched
from tests.helpers import site
from tests.locked.clinics import fedspan

LABELS = {"linear": "pressure", "logistic": "ill", "poisson": "visits"}
SURVIVAL = {"time": "days", "event": "died"}
EXACTLY = {"precision": 1e-13, "r_precision": 1e-16}


@pytest.fixture
def frames():
    return [patients(rows, seed) for seed, rows in enumerate((300, 200, 120))]


def reference(family, formula, frame, **options):
    frame = frame.assign(ill=(frame.ill == "yes").astype(int))
    formula = f"{LABELS[family]} ~ {formula}"
    if family == "linear":
        return smf.ols(formula, frame).fit(**options)
    model = smf.logit if family == "logistic" else smf.poisson
    return model(formula, frame).fit(disp=0, tol=1e-10, **options)


def assert_equal(found, estimates, errors, **others):
    def ours(name):
        return re.sub(r"C\((\w+).*?\)\)", r"\1", name).replace("[T.", "=").replace("]", "")

    table = pd.DataFrame(found).set_index("term").rename({"intercept": "Intercept"})
    assert len(table) == len(estimates)
    for key, expected in {"estimate": estimates, "std_error": errors, **others}.items():
        own = table.loc[list(map(ours, expected.index)), key]
        np.testing.assert_allclose(own, expected, rtol=1e-6, atol=1e-12, err_msg=key)


@pytest.mark.parametrize("family", LABELS)
def test_it_equals_statsmodels_in_ten_masked_exchanges(frames, family):
    frames[1].loc[:6, "age"] = np.nan
    frames[2].loc[:3, LABELS[family]] = None
    frames[2] = frames[2][frames[2].pain != "mild"].iloc[:, ::-1]
    sites, executors = watched(frames, label=LABELS[family])
    terms = ["Age", "year", "sex", "pain", "age:sex", "site"]
    found = sites.regress(family, terms, reference={"pain": "none"})
    rows = pooled(frames).dropna()
    formula = "age + year + sex + C(pain, Treatment('none')) + age:sex + site"
    exact = reference(family, formula, rows)
    low, high = exact.conf_int().T.itertuples(index=False)
    ends = {"low": pd.Series(low, exact.params.index), "high": pd.Series(high, exact.params.index)}
    assert_equal(found, exact.params, exact.bse, p=exact.pvalues, **ends)
    assert (found.used, found.used + found.dropped) == (len(rows), len(pooled(frames)))
    assert ("ratio" in found[1]) == (family != "linear")
    outline, *steps = replies(executors[0])
    assert len(steps) < 10 and not any(step.get("entries") for step in steps)
    assert list(outline["entries"]) == ["outline"]


def test_cox_equals_lifelines_stratified_by_site(frames):
    found = federation(frames, **SURVIVAL).regress("cox", ["age", "year", "pain", "sex", "age:sex"])
    exact = CoxPHFitter().fit(
        pooled(frames),
        "days",
        "died",
        strata=["site"],
        formula="age + year + pain + sex + age:sex",
        fit_options=EXACTLY,
    )
    # By default it takes "Very bad" for the reference, as capitals sort first.
    again = federation(frames, **SURVIVAL).regress(
        "cox", ["age", "year", "pain", "sex", "age:sex"], reference={"pain": "very bad"}
    )
    summary = exact.summary
    assert_equal(again, exact.params_, exact.standard_errors_, ratio=summary["exp(coef)"])
    assert [row["term"] for row in found][2:4] == ["pain=none", "pain=Very bad"]


def test_published_results():
    rossi = federation([load_rossi()], time="week", event="arrest").regress("cox")
    estimates = {row["term"]: row["estimate"] for row in rossi}
    published = {"fin": -0.3794222, "age": -0.0574377, "prio": 0.0914971}
    assert {name: estimates[name] for name in published} == pytest.approx(published, abs=1e-7)
    spector = federation([sm.datasets.spector.load().data], label="GRADE").regress("logistic")
    expected = [-13.0213, 2.8261, 0.0952, 2.3787]
    assert [row["estimate"] for row in spector] == pytest.approx(expected, abs=1e-4)


def test_small_institutions_sit_out_and_the_result_says_so():
    frames = [own for _, own in load_lung().groupby("inst")]
    found = federation(frames, time="time", event="status").regress("cox", ["age", "sex"])
    rows = pooled(frames)[["time", "status", "age", "sex", "site"]]
    rows = rows[~rows.site.isin(found.left_out)]
    exact = CoxPHFitter().fit(rows, "time", "status", strata=["site"], fit_options=EXACTLY)
    assert_equal(found, exact.params_, exact.standard_errors_)
    assert found.used == len(rows) > 100
    assert {f"s{n}" for n, own in enumerate(frames) if len(own) < 9} <= found.left_out.keys()
    assert all(f"'{name}'" in repr(found) for name in found.left_out)


@pytest.mark.parametrize("family", ["linear", "logistic", "cox"])
def test_patients_with_several_rows_get_clustered_errors(frames, family):
    for number, own in enumerate(frames):
        own["who"] = own.index // (3 - number) + 1000 * number
        own["days"] += np.random.default_rng(number).random(len(own))
    rows, options = pooled(frames), {"label": LABELS[family]} if family in LABELS else SURVIVAL
    found = federation(frames, group="who", **options).regress(family, ["age", "sex"])
    if family == "cox":
        fit = {"strata": ["site"], "cluster_col": "who", "fit_options": EXACTLY}
        exact = CoxPHFitter().fit(rows, "days", "died", formula="age + sex", **fit)
        assert_equal(found, exact.params_, exact.standard_errors_)
    else:
        clusters = {"groups": rows.who, "use_correction": False}
        exact = reference(family, "age + sex", rows, cov_type="cluster", cov_kwds=clusters)
        assert_equal(found, exact.params, exact.bse)


@pytest.mark.parametrize("family", ["logistic", "poisson"])
def test_rare_events_and_large_numbers_need_no_more_exchanges(family):
    frame = patients(20_000, 0, baseline=-6).assign(year=lambda own: 1.7e9 + 1e5 * own.year)
    sites, executors = watched([frame], label=LABELS[family])
    found = sites.regress(family, ["age", "pain", "year"], reference={"pain": "Very bad"})
    exact = reference(family, "age + pain + year", frame.assign(year=(frame.year - 1.9e9) / 1e5))
    for figures in (exact.params, exact.bse):
        figures["year"] /= 1e5
    assert_equal(found[1:], exact.params[1:], exact.bse[1:] / [1, 1, 1, 1])
    assert len(replies(executors[0])) <= 10


@pytest.mark.parametrize("family", [*LABELS, "cox"])
def test_columns_far_from_zero_give_the_fit_of_the_centred_ones(frames, family):
    options = {"label": LABELS[family]} if family in LABELS else SURVIVAL
    terms, offset = ["age", "year", "sex", "age:sex"], 1.7e9
    if family == "cox":
        fit = {"strata": ["site"], "formula": " + ".join(terms), "fit_options": EXACTLY}
        exact = CoxPHFitter().fit(pooled(frames), "days", "died", **fit)
        estimates, covariance = exact.params_, exact.variance_matrix_
    else:
        exact = reference(family, " + ".join(terms), pooled(frames))
        estimates, covariance = exact.params, exact.cov_params()
    back = pd.DataFrame(np.eye(len(estimates)), estimates.index, estimates.index)
    back.loc["sex[T.Male]", "age:sex[T.Male]"] = -offset
    if family != "cox":
        back.loc["Intercept", "age"] = -offset
    estimates = back @ estimates
    if family == "linear":
        estimates["Intercept"] += offset
    far = [own.assign(age=own.age + offset, pressure=own.pressure + offset) for own in frames]
    errors = pd.Series(np.diag(back @ covariance @ back.T) ** 0.5, estimates.index)
    assert_equal(federation(far, **options).regress(family, terms), estimates, errors)


@pytest.mark.parametrize("sites", [1, 3])
@pytest.mark.parametrize("column", ["age", "pressure"])
def test_no_standard_error_gives_an_outliers_value(frames, sites, column):
    frames = [frames[2][:20], *frames[:2]] if sites > 1 else frames[:1]
    frames[0].loc[3, column] = 9999
    with pytest.raises(FedspanError, match=f"(?s)s0.*value of '{column}' lies so far out"):
        federation(frames, label="pressure").regress("linear", ["age"])


def test_a_sites_outlier_that_is_none_of_the_pool_and_a_level_of_five_are_fitted(frames):
    frames[2].loc[3, "age"] = 190
    frames = [own.assign(twin=1 * (own.index < 5) * (n == 0)) for n, own in enumerate(frames)]
    found = federation(frames, label="pressure").regress("linear", ["age", "twin"])
    exact = reference("linear", "age + twin", pooled(frames))
    assert_equal(found, exact.params, exact.bse)


def test_a_skewed_column_is_fitted_though_one_value_makes_most_of_its_variance(frames):
    frames = [own.assign(lab=np.exp((own.age - 55) / 9)) for own in frames]
    frames[0].loc[3, "lab"] = 35 * pooled(frames).lab.std()
    squares = (pooled(frames).lab - pooled(frames).lab.mean()) ** 2
    assert 0.6 < squares.max() / squares.sum() < 0.7
    exact = reference("linear", "lab", pooled(frames))
    found = federation(frames, label="pressure").regress("linear", ["lab"])
    assert_equal(found, exact.params, exact.bse)


def test_spellings_clients_workers_and_relabelling_change_nothing(frames):
    clean = federation(frames, label="ill").regress("logistic", ["age", "sex"])
    frames[1]["sex"] = frames[1].sex.str.upper()
    frames[0].loc[:9, "sex"] = frames[0].sex.str.lower()
    frames[2]["ill"] = frames[2].ill.mask((frames[2].ill == "yes") & (frames[2].age > 60), "very")
    data = saved(frames, label="ill", relabel={"very": "yes"})
    sites = [site(f"s{n}", own.split(3), workers=2) for n, own in enumerate(data)]
    tested = site("held", data[0], role="test")
    found = Federation([*sites, tested]).regress("logistic", ["age", "sex"])
    assert found.rows == [pytest.approx(row) for row in clean]
    assert list(found.left_out) == ["held"]


@pytest.mark.parametrize(
    ("family", "terms", "message"),
    [
        ("logistic", ["age", "sex", "marker"], "separation: 'marker'"),
        ("logistic", ["age", "ward"], "separation: 'ward=b'"),
        ("logistic", ["sex", "score"], "separation: 'score'"),
        ("poisson", ["age", "unseen"], "separation: 'unseen'"),
        ("cox", ["age", "alive"], "separation: 'alive'"),
        ("linear", ["age", "sex", "months"], "'age', 'months' are collinear"),
        ("cox", ["age", "country"], "'country' has one value"),
        ("linear", ["age", "one"], "'one' has one value"),
        ("linear", ["kilopascals"], "give the outcome exactly"),
        ("cox", ["age", "site"], "stratified by site already"),
        ("linear", ["age:sex"], "needs the term 'age'"),
        ("linear", ["agee"], "no column 'agee'.*Did you mean 'age'"),
        ("linear", ["pressure"], "is the outcome"),
        ("linear", "age + sex", "terms is a list"),
        ("logit", None, "no family 'logit'"),
        ("linear", ["rare"], "s0.*too few of its patients have some value of 'rare'"),
        ("linear", ["dose"], "too few of its patients have some value of 'dose'"),
        ("linear", ["few", "sex", "few:sex"], "some value of 'few:sex'"),
        ("linear", ["name"], "over 100 different values"),
    ],
)
def test_what_has_no_result_is_named(frames, family, terms, message):
    for number, own in enumerate(frames):
        ill, half = own.ill == "yes", own.index % 2 == 0
        few = own.groupby("sex").cumcount() < np.where(own.sex == "Male", 20, 2)
        own[["marker", "unseen", "alive", "few"]] = np.c_[
            ill & half, (own.visits == 0) & half, (own.died == 0) & half, few
        ].astype(int)
        frames[number] = own.assign(
            ward=np.where(~ill & half, "b", "a"),
            score=ill + own.index / 1000,
            months=12 * own.age,
            country=number,
            one=0.1,
            kilopascals=own.pressure / 8,
            rare=np.where(own.index < 4, "x", "y"),
            dose=np.where(own.index < 4, own.index + 0.5, 0),
            name=[f"Doe {n}" for n in own.index],
        )
    options = {"label": LABELS[family]} if family in LABELS else SURVIVAL
    with pytest.raises(FedspanError, match=f"(?s){message}") as raised:
        federation(frames, **options).regress(family, terms)
    assert "Doe" not in str(raised.value)


@pytest.mark.parametrize("family", ["logistic", "poisson", "cox"])
def test_a_site_refuses_coefficients_that_single_out_a_row(frames, monkeypatch, family):
    def steep(ask, *_):
        centre = np.array([0, frames[0].pressure.max()])
        assert ask(centre, np.array([0, 0.01])) is not None
        assert ask(centre, np.array([0, 5.0])) is None
        raise FedspanError(FEW_CARRY)

    monkeypatch.setattr(regression, "fitted", steep)
    options = {"label": LABELS[family]} if family in LABELS else SURVIVAL
    with pytest.raises(FedspanError, match=FEW_CARRY):
        federation(frames[:1], **options).regress(family, ["pressure"])


def test_sites_without_enough_events_or_values_sit_out(frames):
    frames[1]["ill"] = np.where(frames[1].index < 4, "no", "yes")
    frames[2]["age"] = np.nan
    found = federation(frames, label="ill").regress("logistic", ["age"])
    assert "too few events" in found.left_out["s1"] and "no value of 'age'" in found.left_out["s2"]
    assert (found.used, found.dropped) == (300, 0)
    with pytest.raises(FedspanError, match=r"(?s)no site can take part.*too few patients"):
        federation([frames[0][:11]], label="pressure").regress("linear", ["age", "year", "days"])


def test_its_table_and_plot(frames):
    frames = [own.assign(pain=own.pain.replace("mild", r"$\x$")) for own in frames]
    found = federation(frames, label="ill").regress("logistic", ["age", "pain"])
    found.save("odds.md")
    text, row = Path("odds.md").read_text(), found[-1]
    assert r"| &emsp;\$\\x\$ | reference |  |" in text
    assert "Very bad | {ratio:.2f} ({ratio_low:.2f} to {ratio_high:.2f})".format(**row) in text
    assert "Logistic regression of ill = yes" in text and "It used 620 rows" in text
    plot = found.plot()
    plot.savefig("odds.png")
    drawn = [list(line.get_xdata()) for line in plot.axes[0].lines]
    assert [row["ratio_low"], row["ratio_high"]] in drawn


def test_the_command_takes_flags_in_place_of_a_file(frames):
    saved(frames[:1])
    data = ["regress", "--data", "s0.csv", "--label", "ill"]
    model = ["--family", "logistic", "--term", "sex", "--reference", "sex=male"]
    _, row = json.loads(fedspan(*data, *model, "--json"))["rows"]
    odds = frames[0].groupby("sex").ill.agg(lambda own: (own == "yes").sum() / (own == "no").sum())
    assert (row["term"], row["ratio"]) == ("sex=Female", pytest.approx(odds.Female / odds.Male))
    for flags, message in [
        ([], "--family logistic"),
        ([*model, "--save", "odds.docx"], "end in .csv"),
        ([*model, "--set", "privacy.epsilon=3"], "no noise can be added"),
    ]:
        with pytest.raises(FedspanError, match=message):
            fedspan(*data, *flags)


def test_a_wide_interval_keeps_the_digits_that_tell_its_end_from_one():
    assert with_interval(16.88, 1.42, 200.57) == "16.88 (1.42 to 200.57)"
    assert with_interval(5100.2, 4200.3, 6000.1) == "5,100 (4,200 to 6,000)"
