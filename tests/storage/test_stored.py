"""What a release stored still opens and resumes. Never edit or regenerate anything in `stored/`.

Each `stored/release-*/` is a user's folder as that release left it: programs, data, runs stopped
after round 2 with their workspaces, and what the same runs gave unbroken. That of 0.2 also has
three locked sites, whose paths begin with /proc/self/cwd so that a copy works in any folder.
"""

import hashlib
import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from endpoint_functions.common.keys import read_key
from endpoint_functions.locked import audit
from endpoint_functions.locked.approvals import all_approvals
from endpoint_functions.secure.record import MaskRecord
from endpoint_functions.study.file import read_study
from orchestrator import Data, Federation, Run, Training
from orchestrator.algorithms import Scaffold
from orchestrator.endpoints import locked_folder
from orchestrator.endpoints.records import find
from orchestrator.experiment.building import config_of
from orchestrator.experiment.files import read_experiment
from orchestrator.experiment.schema import parse
from orchestrator.views.report import write_report
from tests.cli.commands import spawn
from tests.helpers import site, train
from tests.storage.releases import STORED, copy_of

RELEASE = STORED / "release-0.1"
STOPPED = sorted(path.name for path in (RELEASE / "stopped").iterdir())
WITH_OWN_CODE = {"own-class", "own-loss", "own-algorithm", "keep-local", "command"}


def marked(cases):
    slow = {"hugging-face": pytest.mark.slow}
    return [pytest.param(case, marks=slow.get(case, ())) for case in cases]


def test_nothing_stored_has_changed():
    listed = STORED.with_suffix(".sha256").read_text().splitlines()
    found = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(STORED).as_posix()}"
        for path in STORED.rglob("*")
        if path.is_file()
    ]
    assert set(found) == set(listed)


def scaffold_with_int8(folder, rounds):
    """Client state, server state and residuals on both sides."""
    return train(
        [site("a", Data("digits").split(2), workspace=folder / "workspace")],
        "logistic",
        rounds=rounds,
        training=Training(lr=0.05),
        algorithm=Scaffold(),
        compression="int8",
        out=folder / "run",
        resume=True,
    )


def test_the_first_stored_run_opens_and_resumes(tmp_path):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "old")
    (folder / "workspace").chmod(0o700)
    old = Run.load(folder / "run")
    measured = Federation([site("a", "digits")]).evaluate(old.model)
    assert measured["test_loss"] == pytest.approx(old.history[1]["test_loss"], rel=1e-4)
    resumed, unbroken = scaffold_with_int8(folder, 3), scaffold_with_int8(tmp_path / "new", 3)
    assert resumed.history[:2] == old.history
    assert resumed.events == []
    assert resumed.history[2]["test_loss"] == pytest.approx(
        unbroken.history[2]["test_loss"], rel=1e-3
    )


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    return copy_of("0.1", tmp_path, monkeypatch)


@pytest.fixture
def folder_of_0_2(tmp_path, monkeypatch):
    return copy_of("0.2", tmp_path, monkeypatch)


def assert_weights_as_released(found, released, tolerance=2e-5):
    torch.testing.assert_close(load_file(found), load_file(released), rtol=0, atol=tolerance)


def assert_as_if_unbroken(case, tolerance=2e-5):
    run, unbroken = Run.load(f"stopped/{case}/run"), Path("unbroken", case)
    assert (run.status, run.events) == ("finished", [])
    for file in unbroken.rglob("*.safetensors"):
        assert_weights_as_released(run.folder / file.relative_to(unbroken), file, tolerance)
    history = map(json.loads, (unbroken / "history.jsonl").read_text().splitlines())
    for now, then in zip(run.history, history, strict=True):
        for key in ("round", "clients", "samples", "steps", "train_loss", "test_loss"):
            expected = None if then[key] is None else pytest.approx(then[key], rel=1e-4)
            assert now[key] == expected, key


def skip_if_code_is_compiled_otherwise(case):
    if case in WITH_OWN_CODE and sys.version_info[:2] != (3, 11):
        pytest.skip("the run holds hashes of the bytecode that Python 3.11 made of the user's code")


@pytest.mark.slow
@pytest.mark.parametrize("case", marked(STOPPED))
def test_a_stopped_run_opens_with_its_model_and_report(case, users_folder):
    folder = users_folder / "stopped" / case / "run"
    own_model = None
    if case in WITH_OWN_CODE - {"own-loss"}:
        own_model = importlib.import_module("own_parts").Net(5 if case == "command" else 6)
    run = Run.load(folder, own_model)
    assert [record["round"] for record in run.history] == [1, 2]
    assert len(run.clients) == 3
    weights = run.model.state_dict()
    for name, tensor in load_file(folder / "model.safetensors").items():
        assert torch.equal(weights[name], tensor)
    assert len(run.models) == (3 if case in ("ditto", "keep-local") else 0)
    for number, model in enumerate(run.models.values()):
        for name, tensor in load_file(folder / "models" / f"{number}.safetensors").items():
            assert torch.equal(model.state_dict()[name], tensor)
    page, *tables = write_report(folder, True)
    assert run.clients[0]["site"] in page.read_text()
    assert tables


def assert_resumes(case):
    skip_if_code_is_compiled_otherwise(case)
    before = Run.load(f"stopped/{case}/run").history
    resumed = importlib.import_module("program").train(case, f"stopped/{case}")
    assert resumed.history[:2] == before
    assert_as_if_unbroken(case)


@pytest.mark.parametrize("case", marked(case for case in STOPPED if case != "command"))
def test_a_stopped_run_resumes_to_the_unbroken_result(case, users_folder):
    assert_resumes(case)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["secure-sum", "adapter", "own-class", "validation", "folds"])
def test_a_run_of_0_2_resumes_to_the_unbroken_result(case, folder_of_0_2):
    assert_resumes(case)


@pytest.mark.slow
def test_a_private_run_of_0_2_goes_on_spending_from_its_ledgers(folder_of_0_2):
    before = Run.load("stopped/private/run")
    spent = [row["epsilon"] for row in before.privacy]
    resumed = importlib.import_module("program").train("private", "stopped/private")
    assert (resumed.status, resumed.history[:2]) == ("finished", before.history)
    unbroken = map(json.loads, Path("unbroken/private/history.jsonl").read_text().splitlines())
    expected = [record["epsilon"] for record in unbroken]
    assert [record["epsilon"] for record in resumed.history] == pytest.approx(expected, rel=1e-3)
    assert max(spent) == pytest.approx(expected[1], rel=1e-3)


def test_the_records_of_a_locked_site_of_0_2_open(folder_of_0_2):
    study, run = read_study(Path("heart.study")), Run.load("locked-run")
    assert (study.secure_sum, study.privacy["epsilon"], len(run.history)) == (True, 3, 2)
    assert len(run.predict("north.csv")) == 300
    for name in ("north", "south", "east"):
        folder = locked_folder(name)
        assert [approval.study.code for approval in all_approvals(folder)] == [study.code]
        asked = [entry["asked"] for entry in audit.read(folder).entries]
        assert (asked.count("approve"), asked.count("train")) == (1, 2)
        (masks,) = (path for path in (folder / "masks").iterdir() if not path.suffix)
        context, numbers = masks.read_text().splitlines()[-1].split()
        record = MaskRecord.for_own_key(masks, read_key(folder / "key.pem"))
        assert (record.claim(context, numbers), record.claim(context, "0" * 64)) == (True, False)


@pytest.mark.slow
def test_the_command_resumes_a_run_that_it_began(users_folder):
    skip_if_code_is_compiled_otherwise("command")
    saved = Path("stopped/command/run/experiment.json")
    moved = json.loads(saved.read_text()) | {"directory": str(users_folder)}
    saved.write_text(json.dumps(moved))
    done = spawn("resume", saved.parent, "--rounds", 4)
    assert done.returncode == 0, done.stderr
    assert_as_if_unbroken("command", tolerance=1e-4)


@pytest.mark.slow
def test_seeded_runs_give_what_the_release_gave(users_folder):
    seeded = importlib.import_module("seeded")
    with seeded.federation() as federation:
        for case, (model, options) in seeded.CASES.items():
            run = seeded.train(federation, model, {**options, "out": f"runs/{case}"})
            # A last bit can tip a value to the next of int8's steps.
            tolerance = 2e-3 if case == "int8" else 2e-5
            released = RELEASE / "seeded" / f"{case}.safetensors"
            assert_weights_as_released(run.folder / "model.safetensors", released, tolerance)


def test_registered_endpoints_and_an_experiment_that_names_them(users_folder, monkeypatch):
    monkeypatch.setenv("FEDSPAN_HOME", str(users_folder / "home"))
    cluster, partner = find("cluster"), find("0d7a5f52-8a43-4f4e-b1d6-91c2e07c5b22")
    assert (partner.name, partner.options) == ("partner", None)
    written = json.loads(Path("home/endpoints/cluster.json").read_text())
    for name, value in written.pop("options").items():
        assert getattr(cluster.options, name) == value
    for name in written.keys() - {"format"}:
        assert getattr(cluster, name) == written[name]

    config = config_of(parse(read_experiment(Path("endpoints.toml"))))
    first, second = config.sites
    assert first.data == Data("/project/xrays", holdout=0.2, size=224).split(4)[:2]
    assert (first.endpoint, first.training) == ("cluster", {"epochs": 2, "precision": "bf16"})
    assert (second.data, second.endpoint_config) == (Data("/data/xrays"), {"account": "imaging"})
    assert (config.model.name, config.model.pretrained) == ("resnet18", True)
    assert (config.algorithm.mu, config.schedule.size) == (0.01, 2)
    assert (config.rounds, config.evaluate_every) == (20, 2)
