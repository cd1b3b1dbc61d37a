"""Runs at locked sites: what works, and what the approved study refuses."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

from endpoint_functions.locked.gate import Gate
from endpoint_functions.study import terms
from orchestrator import Data, Federation, FedspanError, Model, Privacy, Run, Site, Training
from orchestrator import algorithms as a
from tests.cli.commands import write
from tests.helpers import assert_same_bits, site, train
from tests.locked.clinics import agree_on, fedspan, stepping_as, write_experiment

NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(width), nn.Tanh(), nn.Linear(width, 2))

    def forward(self, x):
        return self.layers(x)

def prepare(table):
    return table.drop(columns="chol")

loss = nn.CrossEntropyLoss(label_smoothing=0.1)

def rows(scale):
    import os
    with open(os.environ["FEDSPAN_STUDY_DATA"]) as file:
        return scale * (len(file.readlines()) - 1)

def other():
    return 1
"""


def locked_run(model="logistic", **options):
    with Federation.from_study("heart.study") as federation:
        return federation.train(model, **{"rounds": 2, **options})


def open_run(clinics, model="logistic", data=None, **options):
    sites = [site(one.name, Data(one.data, label="disease", **(data or {}))) for one in clinics]
    with stepping_as(clinics):
        return train(sites, model, **{"rounds": 2, **options})


@pytest.mark.slow
def test_a_study_from_the_commands_equals_the_open_run(clinics):
    code = agree_on(clinics, 'model = "logistic"\nstudy = { expires = 2999-06-30 }')
    assert code in fedspan("study", "show", "heart.study")
    fedspan("run", "heart.toml", "--lr", 0.02, "--rounds", 3, "--seed", 4, "--out", "run")
    run = Run.load("run")
    expected = open_run(clinics, rounds=3, seed=4, training=Training(lr=0.02))
    assert_same_bits(run.model, expected.model)
    for key in ("train_loss", "test_loss", "test_accuracy"):
        assert [r[key] for r in run.history] == [r[key] for r in expected.history]
    assert all(facts["locked"] for facts in json.loads(Path("run/run.json").read_text())["sites"])
    assert not [path for one in clinics for path in one.workspace.glob("run-*")]
    assert not clinics[0].refusals


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ('{ name = "FedProx", mu = 0.3 }', a.FedProx(0.3)),
        ('"Scaffold"', a.Scaffold()),
        ('"FedAdam"', a.FedAdam(server_lr=0.3)),
        ('"CoBo"', a.CoBo()),
        ('"Ditto"', a.Ditto()),
    ],
)
def test_algorithms_give_what_they_do_at_open_sites(clinics, name, algorithm):
    agree_on(clinics, f'model = "logistic"\nalgorithm = {name}')
    run, expected = locked_run(algorithm=algorithm), open_run(clinics, algorithm=algorithm)
    assert run.models.keys() == expected.models.keys()
    for name, model in (run.models or {None: run.model}).items():
        assert_same_bits(model, expected.models[name] if name else expected.model)


@pytest.mark.slow
def test_compression_a_store_and_a_resume_keep_the_bits(clinics):
    agree_on(clinics, 'model = "logistic"\nalgorithm = "Scaffold"', site='store = "shared"')
    stored, answer = [], clinics[0].answer

    def looking(envelope):
        with suppress(FileNotFoundError):  # the orchestrator tidies up meanwhile
            stored.extend(path.read_bytes() for path in Path("shared").glob("*-0/*"))
        return answer(envelope)

    clinics[0].service = looking
    options = {"algorithm": a.Scaffold(), "compression": "int8"}
    locked_run(out="run", **options)
    run = locked_run(out="run", rounds=4, resume=True, **options)
    assert_same_bits(run.model, open_run(clinics, rounds=4, **options).model)
    assert stored
    assert not any(word in blob for blob in stored for word in (b"weight", b"logistic", b"terms"))
    assert "freed" in fedspan("clean", "run", "--yes")


@pytest.mark.slow
def test_a_renewed_study_goes_on_with_its_client_state(clinics):
    text = 'model = "logistic"\nalgorithm = "Scaffold"\nstudy = {{ expires = {} }}'
    agree_on(clinics, text.format("2999-01-01"))
    locked_run(out="run", algorithm=a.Scaffold())
    agree_on(clinics, text.format("2999-02-01"))
    run = locked_run(out="run", rounds=3, resume=True, algorithm=a.Scaffold())
    assert_same_bits(run.model, open_run(clinics, rounds=3, algorithm=a.Scaffold()).model)


def test_open_and_test_sites_join_a_study(open_clinics):
    north, south, east = open_clinics(300, 200, 100)
    text = write_experiment([north]).read_text()
    text += f'[[sites]]\nname = "south"\nendpoint = "{south.address}"\nrole = "test"\n'
    text += 'data = { label = "disease" }\n[[sites]]\nname = "mine"\nexecutor = "pool.py:pool"\n'
    write("pool.py", "from concurrent.futures import ThreadPoolExecutor as pool")
    write("heart.toml", text + f'data = {{ source = "{east.data}", label = "disease" }}\n')
    fedspan("study", "write", "heart.toml")
    assert "'mine' takes part too, and is not locked" in north.approve()
    south.approve()
    fedspan("run", "heart.toml", "--rounds", 1, "--out", "run")
    rows = {row["site"]: row for row in Run.load("run").site_history}
    assert rows["south"]["test_samples"] == 200
    assert "train" not in {entry["asked"] for entry in south.log}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": "mlp"}, "model is mlp, and was approved as logistic"),
        ({"model": Model("logistic", outputs=9)}, r"model is logistic \(outputs = 9\)"),
        ({"model": nn.Linear(5, 2)}, "model is another Linear, and was approved as logistic"),
        ({"objective": "regression"}, "objective is regression, and was approved as classif"),
        ({"algorithm": a.FedProx(0.1)}, r"learner is fedprox \(mu = 0.1\)"),
        ({"algorithm": a.FedAdam()}, "algorithm is FedAdam"),
        ({"training": Training(weight_decay=10.0)}, "training.weight_decay is 10.0"),
        ({"training": Training(max_samples=25)}, "training.max_samples is 25"),
        ({"training": Training(loader_workers=9)}, "training.loader_workers is 9"),
        ({"training": Training(compile=True)}, "training.compile is True"),
        ({"training": Training(processes=2)}, "training.processes is 2"),
    ],
)
def test_what_differs_from_the_study_is_refused_by_the_site(clinic, change, words):
    code = agree_on([clinic])
    with pytest.raises(FedspanError, match=f"{code}: .*{words}.*ask the site to approve it"):
        locked_run(**change)
    assert code in clinic.refusals[0]
    assert not any("updates" in entry.get("left", ()) for entry in clinic.log)


def test_an_edited_experiment_is_told_what_differs(clinic):
    agree_on([clinic])
    write_experiment([clinic], 'model = "logistic"\nstudy = { min_count = 1 }', 'label = "pain"')
    with pytest.raises(FedspanError) as refusal:
        fedspan("run", "heart.toml")
    assert "min_count is 1, and was approved as 5" in str(refusal.value)
    assert "data.label at 'north' is 'pain', and was approved as 'disease'" in str(refusal.value)
    assert "is not approved" in clinic.refusals[0]


@pytest.mark.parametrize(
    "change",
    [{"training": Training(lr=lambda round: 0.1)}, {"objective": lambda output, target: 0}],
)
def test_code_from_a_cell_is_refused_with_the_fix(clinic, change):
    agree_on([clinic])
    with pytest.raises(FedspanError, match=r"none of the study's files.*top level of a \.py file"):
        locked_run(**change)


def test_another_researchers_key_is_refused(clinic):
    agree_on([clinic])
    (clinic.folder.parents[1] / "researcher.pem").unlink()
    with pytest.raises(FedspanError, match="approved no study for your key"):
        locked_run()
    assert [entry["asked"] for entry in clinic.log] == ["approve", None]


def test_a_site_without_a_study_says_that_it_is_locked(clinic, monkeypatch):
    with Federation([Site("north", "any.csv", endpoint=clinic.address)]) as federation:
        (row,) = federation.check("logistic").rows
    assert row["locked"]
    assert "fedspan study write" in row["problems"][0]


@pytest.mark.slow
def test_revoking_takes_effect_at_once_and_the_run_can_go_on_later(clinics):
    code = agree_on(clinics)

    def revoke(record):
        if record["round"] == 1:
            fedspan("study", "revoke", code.upper().replace("-", " "), "--endpoint", "south")

    with pytest.raises(FedspanError, match=f"'south'.*revoked study {code}"):
        locked_run(rounds=4, on_round=revoke, out="run")
    asked = [(entry["asked"], "updates" in entry.get("left", ())) for entry in clinics[1].log]
    assert not any(left for _, left in asked[asked.index(("revoke", False)) + 2 :])
    clinics[1].approve()
    run = locked_run(rounds=4, out="run", resume=True)
    assert_same_bits(run.model, open_run(clinics, rounds=4).model)


def test_nothing_leaves_from_a_task_that_was_running_when_its_study_ended(clinic, monkeypatch):
    code, handle = agree_on([clinic]), Gate._handle

    def revoked_meanwhile(gate, request, *arguments, **options):
        answer = handle(gate, request, *arguments, **options)
        if request.get("task", {}).get("kind") == "train":
            fedspan("study", "revoke", code, "--endpoint", "north")
        return answer

    monkeypatch.setattr(Gate, "_handle", revoked_meanwhile)
    with pytest.raises(FedspanError, match="revoked"):
        locked_run()
    assert not any("updates" in entry.get("left", ()) for entry in clinic.log)


def test_a_study_holds_through_its_last_day_and_no_longer(clinic, monkeypatch):
    agree_on([clinic], 'model = "logistic"\nstudy = { expires = 2999-06-30 }')
    real = terms.datetime

    def set_clock(*moment):
        clock = type("Clock", (), {"now": lambda zone: real(*moment, tzinfo=zone)})
        monkeypatch.setattr(terms, "datetime", clock)

    set_clock(2999, 6, 30, 23, 59)
    assert len(locked_run().history) == 2
    set_clock(2999, 7, 1, 0, 0)
    with pytest.raises(FedspanError, match="expired after 2999-06-30"):
        locked_run()


@pytest.mark.slow
def test_check_describe_and_evaluate_need_no_settings_repeated(clinics):
    agree_on(clinics, 'model = "logistic"\nalgorithm = "FedProx"\ntraining = { momentum = 0.5 }')
    run = locked_run(algorithm=a.FedProx(), training=Training(momentum=0.5))
    with Federation.from_study("heart.study") as federation:
        check, pooled = federation.check("logistic"), federation.evaluate(run)
        rows = federation.describe().rows
    assert check.ok
    assert [(row["locked"], row["samples"]) for row in check.rows] == [
        (True, one.samples("train")) for one in clinics
    ]
    assert pooled["test_loss"] == pytest.approx(run.history[-1]["test_loss"])
    assert next(r["count"] for r in rows if r["site"] is None and r["column"] == "age") == 500


def test_a_number_may_be_written_either_way(clinic):
    agree_on([clinic], 'model = "logistic"\nalgorithm = { name = "FedProx", mu = 1 }')
    assert locked_run(algorithm=a.FedProx(1.0), training=Training(momentum=0)).history


@pytest.mark.slow
def test_a_test_site_reports_beside_a_secure_sum(open_clinics):
    clinics = open_clinics(300, 200, 100)
    text = write_experiment(clinics, 'model = "logistic"\nsecure_sum = true').read_text()
    write("heart.toml", text + 'role = "test"\n')
    fedspan("study", "write", "heart.toml")
    for clinic in clinics:
        clinic.approve()
    run = locked_run(secure_sum=True)
    assert [row["test_samples"] for row in run.site_history if row["site"] == "east"] == [100] * 2
    for found, plain in zip(
        run.model.parameters(), open_run(clinics[:2]).model.parameters(), strict=True
    ):
        torch.testing.assert_close(found, plain, rtol=0, atol=1e-6)


def answer_at(folder, envelope):
    return Gate(folder).answer(envelope)


@pytest.mark.slow
def test_approved_code_runs_from_the_study_and_no_other(clinic):
    write("code/net.py", NET)
    text = """
    model = { name = "code/net.py:Net", width = 3 }
    objective = "code/net.py:loss"
    study = { calls = ["code/net.py:rows"] }
    """
    data = 'label = "disease", prepare = "code/net.py:prepare"'
    agree_on([clinic], text.replace("    ", ""), data)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        clinic.service = lambda sealed: worker.submit(answer_at, clinic.folder, sealed).result()
        fedspan("run", "heart.toml", "--rounds", 2, "--out", "run")
        import net

        expected = open_run(
            [clinic], lambda: net.Net(3), {"prepare": net.prepare}, objective=net.loss
        )
        run = locked_run(lambda: net.Net(3), objective=net.loss)
        assert_same_bits(run.model, expected.model)
        assert_same_bits(Run.load("run", model=net.Net(3)).model, expected.model)
        with Federation.from_study("heart.study") as federation:
            loss = federation.evaluate(run, objective=net.loss)["test_loss"]
            assert loss == pytest.approx(expected.history[-1]["test_loss"])
            assert federation.call(net.rows, 2) == {"north": 600}
            with pytest.raises(FedspanError, match=r"calls is \[net.py:other\]"):
                federation.call(net.other)
            with pytest.raises(FedspanError, match="argument of the call is code"):
                federation.call(net.rows, net.other)
        rewired = net.Net(3)
        rewired.layers[1] = nn.ReLU()
        with pytest.raises(FedspanError, match="model is another Net"):
            locked_run(rewired, objective=net.loss)
        write("code/net.py", NET.replace("Tanh", "ReLU"))
        with pytest.raises(FedspanError, match=r"the file net\.py was edited"):
            fedspan("run", "heart.toml")
        with pytest.raises(FedspanError, match=r"differs from the net\.py in the study"):
            locked_run("code/net.py:Net", objective="code/net.py:loss")


@pytest.mark.slow
def test_a_study_with_both_protections_refuses_a_run_without_either(open_clinics):
    clinics = open_clinics(300, 200, 250)
    agree_on(clinics, 'model = "logistic"\nsecure_sum = true\nprivacy = { epsilon = 3 }')
    both = {"secure_sum": True, "privacy": Privacy(epsilon=3)}
    for change, words in {
        "secure_sum": (False, "secure_sum is False, and was approved as True"),
        "privacy": (Privacy(epsilon=30), r"privacy\.epsilon is 30.*, and was approved as 3"),
    }.items():
        with pytest.raises(FedspanError, match=words[1]):
            locked_run(**both | {change: words[0]})
    with pytest.raises(FedspanError, match="privacy is none"):
        locked_run(secure_sum=True)
    with Federation.from_study("heart.study") as federation:
        assert federation.check("logistic").ok
        assert federation.describe().rows
        run = federation.train("logistic", rounds=3, **both)
    assert run.history[-1]["test_samples"] == sum(one.samples("test") for one in clinics)
    assert len(run.history) == 3
    assert [row["epsilon"] for row in run.privacy] == pytest.approx([3] * 3, abs=0.1)
    assert "has spent epsilon" in fedspan("study", "audit", "--endpoint", "north")
    # The budget is the data's.
    with pytest.raises(FedspanError, match=r"budget .* is spent.*needs a new study"):
        locked_run(rounds=3, **both)
