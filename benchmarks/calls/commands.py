"""Commands in a process of their own, beside a script. The size is rows, or a run's rounds."""

import subprocess
import sys
import uuid
from pathlib import Path

import pandas as pd

from benchmarks.calls import case
from benchmarks.calls.analyses import FORM, SIZES, UNUSED, tables, trained
from benchmarks.calls.runs import run_of
from orchestrator.endpoints.registration import lock_account
from tests.locked.clinics import Clinic, fedspan, write_experiment

LAST_ROUND = "import json; print([json.loads(line) for line in open('{}/history.jsonl')][-1])"
TENSORS = f"""
import sys, pandas as pd, torch
frame = pd.read_csv(sys.argv[1], **{FORM})
table = pd.get_dummies(frame.drop(columns={UNUSED}), dtype=float)
x = torch.from_numpy(((table - table.mean()) / table.std()).fillna(0).to_numpy("float32"))
model = torch.nn.Linear(x.shape[1], 2)
"""
EPOCHS = """
y, optimizer = torch.tensor(frame.label), torch.optim.SGD(model.parameters(), 0.01)
for batch in [batch for _ in range(3) for batch in torch.randperm(len(x)).split(32)]:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
    optimizer.step()
"""


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def command(*arguments):
    return python("-m", "orchestrator", *arguments)


@case("`fedspan --help`", 1)
def usage(_):
    script = "import typer; a = typer.Typer(rich_markup_mode=None); a.command()(lambda: 0); a()"
    return command("--help"), python("-c", script, "--help")


@case("`fedspan status`", 10, 10_000)
def status(rounds):
    return command("status", run_of(rounds)), python("-c", LAST_ROUND.format(run_of(rounds)))


@case("`Run.load(...).history` in a new process, which must not import torch", 10)
def history(rounds):
    ours = f"import sys, orchestrator; orchestrator.Run.load('{run_of(rounds)}').history"
    theirs = f"import pandas; pandas.read_json('{run_of(rounds)}/history.jsonl', lines=True)"
    return python("-c", f"{ours}; assert 'torch' not in sys.modules"), python("-c", theirs)


@case("`fedspan clean`", 1)
def clean(_):
    return command("clean", trained().folder), python("-c", "import shutil; shutil.rmtree('x', 1)")


@case("`fedspan run`, 3 rounds", SIZES[0])
def run(rows):
    path, sets = tables(2 * rows)[0], ["data.missing=mean", f"data.ignore={UNUSED[:-1]}"]
    flags = "--model=logistic", "--rounds=3", *(f"--set={one}" for one in sets)
    return command("run", "--data", path, *flags), python("-c", TENSORS + EPOCHS, path)


@case("`fedspan predict`", SIZES[1])
def predict(rows):
    script = f"{TENSORS}pd.DataFrame(model(x).softmax(1).detach()).to_csv(sys.stdout)"
    path = tables(2 * rows)[0]
    return command("predict", trained().folder, path), python("-c", script, path)


@case("`fedspan study write`, `show`, `approve`, `audit` and `revoke`, once started", *SIZES)
def study(rows):
    name = f"clinic-{rows}"
    lock_account(name, str(uuid.uuid4()), str(Path(name).absolute()))
    clinic = Clinic(name)
    clinic.data = tables(2 * rows)[0]
    experiment = write_experiment([clinic], data=f'ignore = {UNUSED[:-1]}, missing = "mean"')

    def ours():
        code = fedspan("study", "write", experiment).strip()
        fedspan("study", "show", "heart.study")
        clinic.approve()
        fedspan("study", "audit", "--endpoint", name)
        fedspan("study", "revoke", code, "--endpoint", name)

    return ours, lambda: pd.read_csv(clinic.data, **FORM).describe(include="all")
