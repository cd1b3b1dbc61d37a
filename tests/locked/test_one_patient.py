"""Under a private study, one patient changes no answer but those that are charged."""

import copy
import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from endpoint_functions.data import loading
from endpoint_functions.objectives import as_objective
from endpoint_functions.privacy.ledger import charges_in
from endpoint_functions.site.tasks import KINDS
from endpoint_functions.study.leaving import ANSWERS
from endpoint_functions.train.private import randomness
from orchestrator import Data, Federation, FedspanError, Privacy, Run, Training
from orchestrator.algorithms import Ditto, FedAvg
from tests.helpers import site
from tests.locked.clinics import agree_on, fedspan, write_experiment
from tests.locked.test_approvals import PRIVATE, epsilons, private_run
from tests.locked.test_gate import changed, with_blob
from tests.locked.test_limits import add_rows, replies

pytestmark = pytest.mark.slow

TIMES = ("loading", "training", "seconds")
SCHEMAS = [
    (["std"], [1e-36, 1e-36]),  # overflows for a value far from the mean
    (["mean"], [1e19, -1e19]),
    (["categories", "pain"], ["fabry", "none", "other"]),
    (["classes"], ["0", "2"]),
    (["classes"], ["0", "1", "01"]),
    (["outputs"], 1),
    (["shape"], [4]),
]


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    monkeypatch.setattr(randomness, "urandom", np.random.default_rng(0).bytes)


def admit_one(clinic, part):
    """An unusual patient, who falls into this part of the data."""
    before = clinic.data.read_text()
    for age in range(97, 997):
        clinic.data.write_text(f"{before}{age},1e6,Fabry,1\n")
        loading.forget()
        own = Data(clinic.data, label="disease", validation=0.1)
        rows = getattr(loading.opened(own, as_objective("classification")).parts(own), part)
        if before.count("\n") - 1 in rows:
            return
    raise AssertionError("no such patient was found")


def every_request(clinic, algorithm, secure_sum):
    """Those of an honest researcher, and then some that try to tell patients apart."""
    options = {"privacy": Privacy(3), "algorithm": algorithm(), "secure_sum": secure_sum}
    with Federation.from_study("heart.study") as federation:
        federation.describe()
        assert federation.check("logistic").ok
        run = federation.train("logistic", rounds=2, training=Training(steps=2), **options)
        with suppress(FedspanError):  # the noise may drown it
            federation.evaluate(run.model)
    sent = [message["request"] for message, _ in clinic.messages]
    evaluation = [one for one in sent if one.get("task", {}).get("kind") == "evaluate"][-1]
    odd = [
        with_blob(
            evaluation, "job", lambda job, edit=edit: changed(job, ["schema", *edit[0]], edit[1])
        )
        for edit in SCHEMAS
    ]
    parts = [{"test": "all"}, {"test": "test", "validation": "test"}, {"test": "validation"}]
    odd += [changed(evaluation, ["task", "arguments", "parts"], own) for own in parts]
    odd += [changed(evaluation, ["task", "kind"], kind) for kind in KINDS]
    odd = [changed(one, ["task", "id"], f"0000000-odd{n}") for n, one in enumerate(odd)]
    run_id = {"run": evaluation["run"]}
    odd += [{"op": "probe", "lock": "any", **run_id}, {"op": "hello", "device": None, **run_id}]
    odd += [{"op": "carry", "step": "receive", "inbound": {"carrier": "chunks"}, **run_id}]
    return [*sent[:-1], *odd, sent[-1]]


def without_times(value):
    if isinstance(value, dict):
        return {key: without_times(own) for key, own in value.items() if key not in TIMES}
    return [without_times(own) for own in value] if isinstance(value, list) else value


def answers_to(requests, clinic):
    """Each without what was charged for, and with the charge in its place."""
    ledger, launch, found = clinic.folder / "ledgers/patients.jsonl", time.time_ns(), []
    for request in copy.deepcopy(requests):
        before = len(charges_in(ledger))
        answer = without_times(clinic.ask(request, launch=launch))
        answer.pop("free_bytes", None)  # other programs use this disk
        if charges := charges_in(ledger)[before:]:
            answer["charges"] = [(own.account, own.rate, own.noise, own.steps) for own in charges]
        # A personal model was charged for as it was trained.
        is_personal = request.get("task", {}).get("kind") == "personalize"
        if (charges or is_personal) and "reply" in answer:
            answer.pop("outbound")
            for counts in answer["reply"]["entries"].values():
                del counts["noised scores"]
                answer["reply"]["clients"] = None  # the metrics that follow from that table
        found.append(answer)
    return found


@pytest.mark.parametrize(
    ("part", "algorithm", "secure_sum"),
    [("train", Ditto, False), ("test", FedAvg, False), ("validation", FedAvg, True)],
)
def test_two_tables_that_differ_by_one_patient_give_the_same_answers_but_for_the_charged(
    clinics, part, algorithm, secure_sum
):
    north, home = clinics[0], clinics[0].folder.parents[1]
    terms = f"{PRIVATE}\nsecure_sum = {json.dumps(secure_sum)}"
    terms += f'\nalgorithm = "{algorithm.__name__}"'
    agree_on(clinics, terms, 'label = "disease", validation = 0.1')
    shutil.copytree(home, "unspent")

    def start_again():
        shutil.rmtree(home)
        shutil.rmtree(north.workspace)
        shutil.copytree("unspent", home)

    requests = every_request(north, algorithm, secure_sum)
    assert {one["op"] for one in requests} == ANSWERS.keys()
    assert {one["task"]["kind"] for one in requests if "task" in one} == KINDS.keys()
    start_again()
    without_her = answers_to(requests, north)
    start_again()
    admit_one(north, part)
    north.approve()
    assert answers_to(requests, north) == without_her
    accounts = [charge[0] for answer in without_her for charge in answer.get("charges", ())]
    assert accounts.count("data") >= 2 and accounts.count("held out") >= 2
    assert "fabry" not in json.dumps([answer for _, answer in north.messages]).lower()


def test_a_run_is_evaluated_once_at_its_end_and_each_further_evaluation_costs_more(clinic):
    agree_on([clinic], PRIVATE, 'label = "disease", holdout = 0.4')
    run = private_run(rounds=3, evaluate_every=1, training=Training(lr=0.5, batch_size=64))
    assert ["test_auroc" in record for record in run.history] == [False, False, True]
    assert epsilons(clinic.folder)["held out"] == pytest.approx(1.5)
    with Federation([site("open", Data(clinic.data, label="disease", holdout=0.4))]) as federation:
        exact = federation.evaluate(run)
    for name in ("test_accuracy", "test_auroc"):
        low, high = run.history[-1][f"{name}_interval"]
        assert low < exact[name] < high and exact[name] != run.history[-1][name]
        assert high - low > np.diff(exact[f"{name}_interval"])
    with Federation.from_study("heart.study") as federation:
        for _ in range(2):
            assert federation.evaluate(run)["test_samples"] == exact["test_samples"]
        with pytest.raises(FedspanError, match="noise is too large"):
            federation.evaluate(run), federation.evaluate(run)
        with pytest.raises(FedspanError, match="held-out patients have spent"):
            with suppress(FedspanError):
                federation.evaluate(run)
            federation.evaluate(run)
    assert epsilons(clinic.folder)["held out"] == pytest.approx(3 - 3 / 32)
    assert "Evaluation has spent" in fedspan("study", "audit", "--endpoint", "north")
    status = fedspan("status", run.folder)
    assert "With 95% confidence: test accuracy" in status and "fault" not in status


def test_evaluations_that_are_asked_for_share_half_the_budget_and_none_ends_a_run(clinic):
    agree_on([clinic], PRIVATE)
    private_run(rounds=5, evaluate_every=2, on_round=lambda record: record["round"] == 3, out="run")
    charges = charges_in(clinic.folder / "ledgers/patients.jsonl")
    spent = [1 / charge.noise for charge in charges if charge.account == "held out"]
    assert spent[0] == pytest.approx(0.5) and len(spent) == 2 and sum(spent) <= 1.5
    assert ["test_samples" in record for record in Run.load("run").history] == [False, True, True]
    with Federation.from_study("heart.study") as federation:
        for _ in range(5):
            with suppress(FedspanError):
                federation.evaluate(Run.load("run"))
    run = private_run(rounds=5, evaluate_every=2, out="run", resume=True)
    assert run.status == "finished" and "held-out patients have spent" in run.events[-1]["message"]


def test_a_test_site_and_an_open_site_are_evaluated_beside_a_private_one(open_clinics):
    north, south, east = open_clinics(300, 200, 400)
    text = write_experiment([north, south], PRIVATE).read_text() + 'role = "test"\n'
    Path("heart.toml").write_text(text)
    fedspan("study", "write", "heart.toml")
    north.approve(), south.approve()
    own = site("own", Data(east.data, label="disease", holdout=0.5))
    with Federation([*Federation.from_study("heart.study").sites, own]) as federation:
        run = federation.train("logistic", rounds=1, privacy=Privacy(3), training=Training(lr=0.5))
    rows = {row["site"]: row for row in run.site_history}
    assert epsilons(south.folder) == pytest.approx({"held out": 1.5})
    assert rows["south"]["test_samples"] == 200 and "test_loss" not in rows["south"]
    assert "test_loss" in rows["own"]
    pooled = run.history[-1]
    assert pooled["test_samples"] == rows["north"]["test_samples"] + rows["own"]["test_samples"]
    assert pooled["test_accuracy"] == pytest.approx(rows["own"]["test_accuracy"], abs=0.1)


def test_nothing_else_measures_the_held_out_patients(clinic):
    agree_on([clinic], f"{PRIVATE}\ntraining = {{ evaluate_local = true }}")
    with pytest.raises(FedspanError, match=r"without noise\. Leave out evaluate_local"):
        private_run(training=Training(steps=1, evaluate_local=True))
    assert not any(reply["entries"] for reply in replies(clinic, "train"))
    agree_on([clinic], PRIVATE)
    with pytest.raises(FedspanError, match="patience would need many evaluations"):
        private_run(patience=2, evaluate_every=1)


def test_personal_models_are_evaluated_with_noise_too(clinics):
    agree_on(clinics, f'{PRIVATE}\nalgorithm = "Ditto"')
    run = private_run(algorithm=Ditto(), evaluate_every=1)
    assert run.models.keys() == {"north", "south"} and run.history[-1]["test_samples"]
    assert epsilons(clinics[0].folder) == pytest.approx({"data": 3, "held out": 1.5}, abs=0.01)


def test_patients_are_counted_and_protected_where_rows_have_a_group(clinic):
    header, *rows = clinic.data.read_text().splitlines()[:101]
    visits = [f"P{number},{row}" for number, row in enumerate(rows) for _ in range(6)]
    clinic.data.write_text("\n".join([f"patient,{header}", *visits, ""]))
    add_rows(clinic, *["P100,50,200,Fabry,1"] * 30)
    data = 'label = "disease", group = "patient", categorical = ["pain"]'
    agree_on([clinic], 'model = "logistic"\nprivacy = { epsilon = 3, unit = "sample" }', data)
    with Federation.from_study("heart.study") as federation:
        federation.describe()
        run = federation.train("logistic", rounds=1, privacy=Privacy(3, unit="sample"))
    assert run.privacy[0]["unit"] == "group"
    assert {own.unit for own in charges_in(clinic.folder / "ledgers/patients.jsonl")} == {
        "group of 'patient'"
    }
    assert "fabry" not in json.dumps(clinic.messages).lower()
    assert clinic.profile.min_rows > 4 * 30
