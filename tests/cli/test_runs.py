"""A run's life through the command: errors, resume, detaching, status, cleaning and reports."""

import json
import os
import platform
import signal
import subprocess
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

from orchestrator import Run
from orchestrator.storage import liveness
from orchestrator.storage.files import read_info
from orchestrator.storage.folder import RunFolder
from orchestrator.storage.history import read_history
from tests import helpers
from tests.cli.commands import FEDSPAN, IN_PROCESS, experiment, spawn, write
from tests.services.machine import wait_for

SMALL = """
    rounds = 2
    model = "logistic"
    data = { source = "digits", clients = 2 }
    training = { steps = 2 }
"""
STATEFUL = f'algorithm = "Scaffold"\n{SMALL}'


def amend(run, **facts):
    Path(run, "run.json").write_text(json.dumps(read_info(Path(run)) | facts))


@pytest.mark.slow
def test_resume_adds_rounds_from_another_folder(fedspan, monkeypatch, tmp_path):
    file = experiment(STATEFUL, "project/e.toml")
    fedspan("run", file, "--lr", 0.3, "--rounds", 4, "--out", "whole")
    fedspan("run", file, "--lr", 0.3, "--out", "parts")
    file.unlink()
    monkeypatch.chdir("whole")
    fedspan("resume", "../parts", "--rounds", 4)
    assert "model of round 4" in fedspan("resume", "../parts").out
    helpers.assert_same_bits(Run.load(tmp_path / "parts").model, Run.load(".").model)


def test_what_cannot_be_resumed_or_overwritten(fedspan):
    file = experiment(SMALL)
    fedspan("run", file, "--out", "run")
    saved = Path("run/experiment.json").read_bytes()
    assert "already holds" in fedspan("run", file, "--lr", 1, "--out", "run", status=1).err
    assert Path("run/experiment.json").read_bytes() == saved
    assert "training.lr was" in fedspan("resume", "run", "--set", "training.lr=1", status=1).err
    assert "already has 2 rounds" in fedspan("resume", "run", "--rounds", 1, status=1).err
    Path("run/experiment.json").write_text('{"format": 2}')
    assert "Upgrade fedspan" in fedspan("resume", "run", status=1).err
    Path("run/experiment.json").unlink()
    assert "started from Python" in fedspan("resume", "run", status=1).err
    for command in ("resume", "status", "clean", "report"):
        assert "not a run folder" in fedspan(command, "nowhere", status=1).err
    assert not Path("nowhere").exists()


BROKEN = """
    import torch

    class AtSite(torch.nn.Linear):
        def __init__(self):
            super().__init__(64, 10)

        def forward(self, images):
            return 1 / 0

    def here():
        return [][0]
"""


@pytest.mark.parametrize(
    ("model", "line", "kind"),
    [("AtSite", "return 1 / 0", "ZeroDivisionError"), ("here", "return [][0]", "IndexError")],
)
def test_an_error_shows_only_the_users_own_frames(fedspan, model, line, kind):
    write("broken_models.py", BROKEN)
    said = fedspan("run", experiment(SMALL), "--model", f"broken_models.py:{model}", status=1).err
    assert line in said and kind in said
    assert "endpoint_functions" not in said and "orchestrator/" not in said


def test_status_of_a_finished_and_a_failed_run(fedspan):
    fedspan("run", experiment(SMALL), "--out", "run")
    accuracy = read_history(Path("run"))[-1]["test_accuracy"]
    said = fedspan("status", "run").out
    assert "finished" in said and "2 of 2" in said and f"{accuracy:.1%}" in said
    fedspan("run", experiment(SMALL), "--data", "/nowhere", "--out", "bad", status=1)
    facts = json.loads(fedspan("status", "bad", "--json").out)
    assert (facts["status"], facts["round"]) == ("failed", 0) and "/nowhere" in facts["error"]


def test_a_run_on_another_host_is_live_while_its_pulse_lasts(fedspan, monkeypatch):
    fedspan("run", experiment(SMALL), "--out", "run")
    amend("run", status="running", host="login7", pid=os.getpid())
    assert "running: process" in fedspan("status", "run").out
    for command in ("clean", "resume"):
        assert "on login7. Stop it first" in fedspan(command, "run", status=1).err
    os.utime("run/run.json", (0, time.time() - 600))
    assert "killed" in fedspan("status", "run").out
    monkeypatch.setattr(liveness, "PULSE_SECONDS", 0.01)
    with closing(RunFolder(Path("run"), resume=True)):
        wait_for(lambda: liveness.silence(Path("run")) < 60, "the run", 200)


@pytest.mark.slow
def test_clean_frees_one_run_and_nothing_else(fedspan):
    file = experiment(STATEFUL, sites=f'{IN_PROCESS}workspace = "space"')
    fedspan("run", file, "--out", "first")
    fedspan("run", file, "--out", "second")
    write("space/notes.txt", "mine")
    ours = Path("space", f"run-{read_info(Path('first'))['id']}-0")
    held = sum(path.stat().st_size for path in ours.rglob("*") if path.is_file())
    others = {path for path in Path().rglob("*") if not path.is_relative_to(ours)}
    done = fedspan("clean", "first")
    assert f"here: freed {held / 1000:.1f} kB" in done.out and "client state" in done.err
    assert set(Path().rglob("*")) == others
    assert "nothing was left" in fedspan("clean", "first").out
    assert "client state is gone" in fedspan("resume", "first", "--rounds", 3, status=1).err
    fedspan("resume", "second", "--rounds", 3)


def test_clean_frees_every_run_of_a_sweep(fedspan):
    file = experiment(STATEFUL, sites=f'{IN_PROCESS}workspace = "space"')
    for out in ("grid/a/seed-0", "grid/b/seed-0"):
        fedspan("run", file, "--out", out)
    assert "grid/b/seed-0" in fedspan("status", "grid", status=1).err
    assert len(list(Path("space").glob("run-*"))) == 2
    done = fedspan("clean", "grid")
    assert "here in a/seed-0: freed" in done.out and done.err.count("client state") == 1
    assert not list(Path("space").glob("run-*"))


def test_clean_empties_the_store_and_names_what_it_cannot_reach(fedspan):
    sites = f'{IN_PROCESS}store = "store"\n{IN_PROCESS.replace("here", "far")}'
    fedspan("run", experiment(SMALL, sites=sites), "--out", "run")
    info = read_info(Path("run"))
    left = write(f"store/fedspan-{info['id']}-0/blob", "left by a kill")
    foreign = write("store/fedspan-another-0/blob", "another run's")
    here, far = info["sites"]
    amend("run", sites=[here, far | {"host": "node9", "workspace": "/scratch/w"}])
    done = fedspan("clean", "run", status=1)
    assert f"On node9, remove /scratch/w/run-{info['id']}-1" in done.err
    assert "here: " in done.out and not left.exists() and foreign.exists()


def test_clean_finds_the_default_workspace_of_a_site_that_never_answered(fedspan, monkeypatch):
    monkeypatch.setenv("FEDSPAN_WORKSPACE", str(Path("elsewhere").absolute()))
    site = {"name": "here", "endpoint": None, "local": False, "workspace": None}
    with closing(RunFolder(Path("run"), resume=False)) as folder:
        folder.update_info(status="failed", sites=[site])
    left = write(f"elsewhere/run-{folder.info['id']}-0/blobs/blob", "left by a kill")
    assert "here: freed" in fedspan("clean", "run").out and not left.exists()


@pytest.mark.slow
def test_report_lists_what_it_wrote(fedspan):
    fedspan("run", experiment(SMALL), "--out", "run")
    paths = [Path(line) for line in fedspan("report", "run", "--csv").out.splitlines()]
    assert {path.suffix for path in paths} == {".html", ".csv"} and all(map(Path.exists, paths))


def test_staging(fedspan):
    assert "digits is in" in fedspan("data", "stage", "digits").out
    assert "Did you mean 'CIFAR10'?" in fedspan("data", "stage", "CIFRA10", status=1).err
    assert "no pretrained weights" in fedspan("data", "stage", "--model", "mlp", status=1).err
    assert "name what to fetch" in fedspan("data", "stage", status=1).err


@pytest.mark.slow
def test_a_detached_run_outlives_its_terminal_and_a_kill_is_noticed(fedspan):
    file = experiment(STATEFUL)
    command = [*FEDSPAN, "run", str(file), "--rounds=100000", "--out=run", "--detach"]
    # The shell hangs up on its whole process group, as the end of an ssh session does.
    login = ["sh", "-c", '"$@" && kill -HUP 0', "sh", *command]
    hear_hangups = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # `nohup` ignores them
    done = subprocess.run(
        login, capture_output=True, text=True, start_new_session=True, preexec_fn=hear_hangups
    )
    run = Path("run")
    assert run.exists(), done.stderr
    pid = read_info(run)["pid"]
    try:
        assert done.returncode == -signal.SIGHUP, done.stderr
        assert f"kill {pid}" in done.stdout
        reached = len(read_history(run))
        wait_for(lambda: len(read_history(run)) > reached + 2, "the run", 200)
        assert f"running: process {pid} on {platform.node()}" in fedspan("status", run).out
        assert "still going" in fedspan("clean", run, status=1).err
        assert "still going" in fedspan("resume", run, "--detach", status=1).err
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: "killed" in fedspan("status", run).out, "the run", 200)
    assert Run.load(run).status == "killed"
    log = (run / "run.log").read_bytes()
    assert b"round 1" in log and b"\x1b" not in log and b"\r" not in log
    rounds = len(read_history(run)) + 1
    assert f"model of round {rounds}" in fedspan("resume", run, "--rounds", rounds).out


@pytest.mark.slow
def test_mistakes_are_shown_instead_of_detaching(fedspan):
    file = experiment(SMALL)
    assert "lenet" in fedspan("run", file, "--model", "lenett", "--detach", status=1).err
    assert not Path("runs").exists()
    done = fedspan("run", file, "--data", "/nowhere", "--detach", status=1)
    assert "no file or folder at /nowhere" in done.err and "background" not in done.out


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_names_the_folder_to_resume(number):
    command = [*FEDSPAN, "run", str(experiment(SMALL)), "--rounds=100000", "--out=my run"]
    run = Path("my run").absolute()
    with Path("log").open("w") as log:
        process = subprocess.Popen(
            command,
            stderr=log,
            # A test run in the background inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        wait_for(lambda: process.poll() is not None or read_history(run), "the run", 200)
        process.send_signal(number)
        assert process.wait(60) == 130
    finally:
        process.kill()
    said = Path("log").read_text()
    assert f"fedspan resume '{run}'" in said and "Traceback" not in said
    assert "interrupted" in spawn("status", run).stdout


def test_a_run_says_what_it_trains_and_which_label_it_guessed(fedspan):
    write("visits.csv", "age,outcome,smoker\n" + "30,ill,0\n40,well,1\n" * 10)
    file = experiment('data = "visits.csv"\nrounds = 1')
    assert "the label is the last column, 'smoker'" in fedspan("check", file).out
    said = fedspan("run", file, "--label", "outcome", "--lr", 0.5, "--out", "run").err
    assert said.startswith(
        "data: 'visits.csv', label='outcome' (1 client at 1 site)\n"
        "training mlp with FedAvg, lr 0.5, batch size 32\n"
    )
    assert Run.load("run").schema["classes"] == ["ill", "well"]
    assert "has all its rounds" in fedspan("resume", "run").err
    assert f"It holds runs, such as {Path.cwd() / 'run'}" in fedspan("status", ".", status=1).err


def test_a_run_that_fails_partway_shows_the_users_frame_and_how_to_resume(fedspan):
    write("rates.py", "def rate(number):\n    return 0.1 / (2 - number)\n")
    file = experiment('rounds = 3\ndata = "digits"\ntraining = { lr = "rates.py:rate" }')
    said = fedspan("run", file, "--out", "run", status=1).err
    assert "return 0.1 / (2 - number)" in said and "Traceback" not in said
    assert said.endswith(
        "1 round is saved. If the fix changes no setting, continue with: "
        f"fedspan resume {Path('run').absolute()}\n"
    )
