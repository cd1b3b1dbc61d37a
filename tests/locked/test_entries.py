"""One form for all that leaves a site: a new statistic needs no guard, and no rule disagrees."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from endpoint_functions.objectives import as_objective
from endpoint_functions.site import tasks
from endpoint_functions.wire.messages import Task
from orchestrator import Data, Federation, FedspanError, Training
from orchestrator.training.setup import send_surveys
from tests.describe.tables import row
from tests.locked.clinics import agree_on
from tests.secure.traffic import watched_sites


@pytest.fixture
def newton(monkeypatch, tmp_path):
    """The one file, found as the package's own are."""
    folder = tmp_path / "more-tasks"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("newton_task.py"), folder)
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(folder)])
    monkeypatch.setitem(tasks.KINDS, "newton", tasks.find_kinds()["newton"])
    yield
    del sys.modules[f"{tasks.__name__}.newton_task"]


def fitted(federation, secure_sum):
    weights = np.zeros(3)
    with federation._temporary_session(Training(), secure_sum) as session:
        for survey in session.as_ended(send_surveys(session, as_objective("classification"), 60)):
            survey.answer()
        for _ in range(7):
            task = Task(kind="newton", arguments={"weights": weights.tolist()})
            total = session.pool.add_up(task, "the step failed")
            weights += total["step"]["hessian"].inverse().mv(total["step"]["gradient"]).numpy()
    return weights, total["cases"]


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_a_new_statistic_is_one_file(open_clinics, newton, locked, masked):
    clinics = open_clinics(300, 200, 120)
    with clinics[2].data.open("a") as file:
        file.write("120,200,none,1\n" * 2)
    sites, executors = watched_sites([Data(one.data, label="disease") for one in clinics])
    if locked:
        agree_on(clinics, f'model = "logistic"\nsecure_sum = {str(masked).lower()}')
    with Federation.from_study("heart.study") if locked else Federation(sites) as federation:
        weights, cases = fitted(federation, masked)
    pool = pd.concat(pd.read_csv(one.data) for one in clinics)
    exact = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    exact.fit(pool[["age", "chol"]], pool.disease)
    np.testing.assert_allclose(weights, [*exact.coef_[0], *exact.intercept_], rtol=1e-6)
    assert cases["by label"].tolist() == pool.disease.value_counts().sort_index().tolist()
    assert ("over 110" in cases) != locked
    answers = [answer for _, answer in clinics[0].messages] if locked else executors[0].answers
    assert any("step" in one.get("reply", {}).get("entries", ()) for one in answers) != masked


def test_a_private_site_refuses_a_statistic_that_does_not_declare_privacy(clinics, newton):
    agree_on(clinics, 'model = "logistic"\nprivacy = { epsilon = 3 }')
    with Federation.from_study("heart.study") as federation:  # noqa: SIM117
        with pytest.raises(FedspanError, match="'newton' would not be private"):
            fitted(federation, False)


@pytest.mark.parametrize("seed", range(4))
def test_the_survey_and_describe_withhold_the_same_cells(clinic, seed):
    random, rows = np.random.default_rng(seed), 200

    def with_few(values, few):
        values = np.array(values, float)
        values[random.choice(rows, len(few), replace=False)] = few
        return values

    columns = {
        "two_positives": with_few(np.zeros(rows), [1, 1]),
        "one_dose": with_few(np.zeros(rows), [137.5]),
        "few_gaps": with_few(random.normal(120, 15, rows).round(), [np.nan] * (1 + seed)),
        "few_values": with_few(np.full(rows, np.nan), random.normal(size=9)),
        "outlier": with_few(random.normal(240, 40, rows).round(), [1412]),
        "ordinary": random.normal(55, 9, rows),
    }
    pd.DataFrame(columns | {"ill": random.integers(0, 2, rows)}).to_csv(clinic.data, index=False)
    text, data = 'model = "logistic"\nstudy = { min_count = 10 }', 'label = "ill", missing = "mean"'
    agree_on([clinic], text, data)
    with Federation.from_study("heart.study") as federation:
        described = federation.describe()
        federation.train("logistic", rounds=1)
    entries = (answer.get("reply", {}).get("entries", {}) for _, answer in clinic.messages)
    surveyed = next(own["summary"] for own in entries if "summary" in own)["inputs"]["moments"]
    shown = {name: row(described, "north", name) for name in columns}
    assert {name for name in columns if shown[name]["mean"]} == {"few_gaps", "ordinary"}
    for name, values in columns.items():
        count, mean, _ = surveyed[name]
        if shown[name]["mean"] is None:
            assert mean != pytest.approx(np.nanmean(values), rel=1e-4)
        else:
            assert mean == shown[name]["mean"]
        assert shown[name]["count"] in (None, count) or shown[name]["mean"] is None
    assert (surveyed["few_gaps"][0], surveyed["few_values"][0]) == (195.5, 0)
    assert surveyed["two_positives"][1:] == surveyed["one_dose"][1:] == [0, 0]
    assert surveyed["outlier"][1] == pytest.approx(240, abs=10)
