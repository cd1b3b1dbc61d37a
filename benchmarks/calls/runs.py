"""What is done with a finished run. The size is its rounds, or its model's weights."""

import io
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

from benchmarks.calls import case
from benchmarks.calls.analyses import SIZES, hospitals, trained
from orchestrator import Run, Training, apply_weights, extract_weights
from orchestrator.storage.files import CHECKPOINT, HISTORY, RUN
from orchestrator.storage.history import save_outline
from orchestrator.views.report import write_report

ROUNDS = 10, 2000


@cache
def run_of(rounds):
    """A real run's folder, with its last round repeated."""
    run, folder = trained(), Path(f"run-{rounds}").absolute()
    shutil.copytree(run.folder, folder)
    records = (run.history[-1] | {"round": n, "test_loss": n**-0.1} for n in range(1, rounds + 1))
    (folder / HISTORY).write_text("".join(json.dumps(record) + "\n" for record in records))
    for path, key in ((folder / CHECKPOINT, "round"), (folder / RUN, "rounds")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: rounds}))
    save_outline(folder, rounds)
    return folder


def history(folder):
    return pd.read_json(folder / HISTORY, lines=True)


def drawn(figure):
    figure.savefig(io.BytesIO(), format="svg")


def curves(*tables, columns=("test_loss", "test_accuracy")):
    figure = Figure(layout="constrained")
    for axes, column in zip(
        figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True
    ):
        for table in tables:
            table.plot(x="round", y=column, ax=axes)
    drawn(figure)


@case("`Run.load(...).history`", *ROUNDS)
def load(rounds):
    folder = run_of(rounds)
    return lambda: Run.load(folder).history, lambda: history(folder)


@case("`Run.plot`", *ROUNDS)
def plot(rounds):
    folder = run_of(rounds)
    return lambda: drawn(Run.load(folder).plot()), lambda: curves(history(folder))


@case("`Run.compare` of three", *ROUNDS)
def compare(rounds):
    folders = dict.fromkeys("abc", run_of(rounds))
    return (
        lambda: drawn(Run.compare({name: Run.load(folders[name]) for name in folders})),
        lambda: curves(*map(history, folders.values())),
    )


@case("`fedspan report`, once started", *ROUNDS)
def report(rounds):
    folder = run_of(rounds)
    figures = write_report(folder, False)[0].read_text().count("<picture")

    def theirs():
        table = history(folder)
        return [curves(table, columns=["test_loss"]) for _ in range(figures)]

    return lambda: write_report(folder, False), theirs


def network(weights, inputs):
    width = weights // inputs
    return torch.nn.Sequential(torch.nn.Linear(inputs, width), torch.nn.Linear(width, 2))


@case("`Run.export`", 1000, 5_000_000)
def export(weights):
    [inputs] = trained().schema["shape"]
    once = {"rounds": 1, "training": Training(steps=1, batch_size=2), "evaluate_every": None}
    run = hospitals(SIZES[0]).train(network(weights, inputs), **once)

    def theirs():
        shapes = [{0: torch.export.Dim("batch")}]
        program = torch.export.export(run.model, (torch.ones(2, inputs),), dynamic_shapes=shapes)
        torch.export.save(program, "plain.pt2")

    return lambda: run.export(tempfile.mkdtemp(dir=".")), theirs


@case("`extract_weights` and `apply_weights`", 1000, 20_000_000)
def weights(count):
    model = network(count, 100)
    return lambda: apply_weights(model, extract_weights(model)), lambda: model.load_state_dict(
        {name: tensor.clone() for name, tensor in model.state_dict().items()}
    )
