"""A study names each analysis, and its sites answer no other."""

import json
import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import orchestrator
from endpoint_functions.site.tasks import analyses
from endpoint_functions.study.file import read_study
from orchestrator import Federation, FedspanError
from orchestrator.describe import queries
from tests.cli.commands import write
from tests.describe.patients import patients
from tests.helpers import site
from tests.locked.clinics import _own_imports, agree_on, fedspan, write_experiment
from tests.test_docs import DOCS, blocks

ODDS = 'regress = { family = "logistic", terms = ["age", "pain"] }'


def pool(clinics):
    return pd.concat(pd.read_csv(one.data) for one in clinics)


def entries(clinic):
    return {
        name for _, sent in clinic.messages for name in sent.get("reply", {}).get("entries", ())
    }


def write_like_the_ucis(path, seed, rows=200):
    """No header, ? for a gap, and the first hospital's codes with a decimal point."""
    random = np.random.default_rng(seed)
    table = random.integers(0, 2, (rows, 14)).astype(float)
    table[:, [0, 7]] = random.normal([54, 140], [9, 22], (rows, 2)).round()
    table[:, 2], table[:, 9] = random.integers(1, 5, rows), random.exponential(1, rows).round(1)
    risk = (table[:, 0] - 54) / 20 + table[:, 1] + (table[:, 2] == 4) + table[:, 9] / 2 - 1.5
    table[:, 13] = (random.logistic(risk + seed / 3) > 0) * random.integers(1, 5, rows)
    cells = np.char.mod("%g" if seed else "%.1f", table)
    cells[:, 3:13][random.random((rows, 10)) < 0.03 * seed] = "?"
    np.savetxt(path, cells, fmt="%s", delimiter=",")
    return path


def check_the_tutorial(hospitals):
    """Its lines as they stand on open sites, and then over these locked ones, by their names."""
    found = [text for _, _, text in blocks(DOCS / "tutorials/hospital-study.md")]
    start = next(place for place, text in enumerate(found) if text.startswith("def clean"))
    code, script, experiment, commands = found[start : start + 4]
    assert len(list(filter(None, (code + script).splitlines()))) <= 15
    write("heart.py", code)
    for seed, (name, hospital) in enumerate(hospitals.items()):
        hospital.data = write_like_the_ucis(Path(f"processed.{name}.data").absolute(), seed)
        experiment = experiment.replace(f'"{name}", identity = "{name}"', f'"{hospital.address}"')
    write("paper.toml", re.sub(r".*identity.*\n", "", experiment))
    fedspan("study", "write", "paper.toml")
    for hospital in hospitals.values():
        hospital.approve("paper.study")
    names, outputs = {}, [Path("table1.md"), Path("odds.md")]
    with _own_imports(["heart"]), patch.dict(vars(orchestrator), Site=site):
        exec(re.sub(r"names = .*", f"names = {list(hospitals)}", script), names)
    rows = pd.concat(
        names["clean"](pd.read_csv(one.data, names=names["header"], na_values="?")).assign(site=n)
        for n, one in hospitals.items()
    )
    formula = "I(1 * (disease == 'yes')) ~ age + sex + pain + exang + oldpeak + site"
    exact = smf.logit(formula, rows).fit(disp=0).params
    assert sorted(row["estimate"] for row in names["odds"]) == pytest.approx(sorted(exact))
    expected = [path.read_text() for path in outputs]
    for path in (*outputs, Path("forest.pdf")):
        path.unlink()
    with _own_imports(["heart"]), Federation.from_study("paper.study") as names["federation"]:
        exec("\n".join(script.splitlines()[-4:]), names)
    assert [path.read_text() for path in outputs] == expected
    assert Path("forest.pdf").read_bytes().startswith(b"%PDF")
    return commands.splitlines(), dict(zip(outputs, expected, strict=True))


@pytest.mark.slow
def test_the_tutorials_tables_and_forest_plot(open_clinics):
    names = ["cleveland", "hungarian", "switzerland", "va"]
    hospitals = dict(zip(names, open_clinics(30, 30, 30, 30), strict=True))
    commands, tables = check_the_tutorial(hospitals)
    for line, (path, expected) in zip(commands, tables.items(), strict=True):
        path.unlink()
        with _own_imports(["heart"]):
            fedspan(*line.split()[1:])
        assert path.read_text() == expected


def test_a_study_of_analyses_alone(clinics):
    agree_on(clinics, f'{ODDS}\ndescribe = {{ by = "disease" }}')
    shown = " ".join(fedspan("study", "show", "heart.study").split())
    assert "may ask for a logistic regression on 'age', 'pain'." in shown
    assert "may ask for a description for each value of 'disease'." in shown
    assert "For each step of `regress`: how many rows" in shown and "sums leave masked" in shown
    assert "For `survival`" not in shown and "For an evaluation" not in shown
    found = json.loads(fedspan("regress", "heart.toml", "--json", "--save", "odds.png"))
    exact = smf.logit("disease ~ age + pain", pool(clinics)).fit(disp=0).params
    estimates = [row["estimate"] for row in found["rows"]]
    np.testing.assert_allclose(estimates, exact.iloc[[0, 3, 1, 2]], rtol=1e-6)
    assert Path("odds.png").read_bytes().startswith(b"\x89PNG")
    assert f"{pool(clinics).disease.sum()}" in fedspan(
        "describe", "heart.toml", "--save", "one.tex"
    )
    assert "disease = 1" in Path("one.tex").read_text()
    assert entries(clinics[0]) == {"outline", "groups"}
    with Federation.from_study("heart.study") as federation:
        with pytest.raises(
            FedspanError, match="does not include a logistic regression on 'age'\\."
        ):
            federation.regress("logistic", ["age"])
        with pytest.raises(FedspanError, match="asked to train, which the study does not include"):
            federation.train("mlp", rounds=1)


def test_the_sites_themselves_hold_to_the_study(clinics, monkeypatch):
    agree_on(clinics, ODDS)
    federation, usual = Federation.from_study("heart.study"), queries.Question.task

    def asks_for_more(self, kind, **more):
        self._analysis = self._analysis.model_copy(update={"terms": ["chol"]})
        return usual(self, kind, **more)

    with (
        monkeypatch.context() as changed,
        pytest.raises(FedspanError, match="regression on 'chol'"),
    ):
        changed.setattr(queries.Question, "task", asks_for_more)
        federation.regress("logistic", ["age", "pain"])
    assert "does not include" in clinics[0].refusals[0]
    with pytest.raises(FedspanError, match="only with all the sites that train"):
        Federation(federation.sites[:1]).regress("logistic", ["age", "pain"])
    monkeypatch.setattr(analyses, "MOST_ANSWERS", 10)
    federation.regress("logistic", ["age", "pain"])
    with pytest.raises(FedspanError, match="the 10 answers that it allows"):
        federation.regress("logistic", ["age", "pain"])


def test_survival_with_gaps_from_the_command(clinics):
    for seed, clinic in enumerate(clinics):
        rows = patients(300, seed)[["age", "sex", "days", "died"]]
        rows.assign(age=rows.age.mask(rows.index < 6)).to_csv(clinic.data, index=False)
    text = """survival = { by = "sex" }
    regress = [{ family = "cox" }, { family = "cox", terms = ["sex"] }]"""
    agree_on(clinics, text, 'time = "days", event = "died"')
    assert "Log-rank test" in fedspan("survival", "heart.toml", "--save", "curves.svg")
    printed = fedspan("regress", "heart.toml", "--save", "cox.csv")
    assert "dropped 12 for" in printed and "dropped 0 for" in printed
    assert pd.read_csv("cox-2.csv").term.tolist() == ["sex=Male"]


def test_an_evaluation_by_group_leaves_no_few_patients_over(clinics):
    rows = pd.read_csv(clinics[0].data)
    rows.assign(pain=rows.pain.mask(rows.index < 2)).to_csv(clinics[0].data, index=False)
    agree_on(clinics, 'model = "logistic"\nrounds = 1\nevaluate = { by = "pain" }')
    fedspan("run", "heart.toml", "--out", "run")
    found = json.loads(fedspan("evaluate", "run", "--on", "all", "--json", "--save", "groups.png"))
    sizes = {name: own["test_samples"] for name, own in found["groups"].items()}
    north, expected = rows[2:].pain.value_counts(), pool(clinics).pain.value_counts().to_dict()
    expected[north.idxmin()] -= north.min()  # or the total less the groups would be those two
    assert sizes == expected
    with pytest.raises(FedspanError, match="does not include an evaluation of the model for each"):
        fedspan("evaluate", "run", "--by", "disease")


def test_a_function_is_summed_in_a_study_with_a_secure_sum(clinics):
    write("sums.py", "def ages(frame):\n    return frame.age.sum()\n")
    agree_on(clinics, 'secure_sum = true\nstudy = { calls = ["sums.py:ages"] }')
    with Federation.from_study("heart.study") as federation:
        assert (
            federation.call("sums.py:ages", data=True, secure_sum=True) == pool(clinics).age.sum()
        )
        with pytest.raises(FedspanError, match="Give secure_sum=True"):
            federation.call("sums.py:ages", data=True)
    assert not entries(clinics[0])


def test_a_private_study_has_no_analysis_and_says_why(clinic):
    private = 'model = "logistic"\nprivacy = { epsilon = 3 }'
    with pytest.raises(FedspanError, match="exact figures, to which no noise can be added"):
        fedspan("study", "write", write_experiment([clinic], f"{private}\n{ODDS}"))
    agree_on([clinic], private)
    with pytest.raises(FedspanError, match="exact figures, to which no noise can be added"):
        Federation.from_study("heart.study").describe(by="pain")


def test_only_a_study_with_analyses_has_the_new_format(clinic):
    for text, number in (("", 1), (ODDS, 2)):
        code = fedspan("study", "write", write_experiment([clinic], text)).strip()
        fields = json.loads(Path("heart.study").read_text())
        assert (fields["format"], "analyses" in fields) == (number, number == 2)
        assert read_study(Path("heart.study")).code == code
