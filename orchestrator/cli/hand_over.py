"""`fedspan predict` and `fedspan export`."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import options
from orchestrator.support.limits import cap_threads

if TYPE_CHECKING:
    from orchestrator.results.run import Run


def predict(
    run: options.Folder,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A file or folder. It needs no labels.")
    ],
    assignments: options.DataOptions = None,
    model: options.OwnModel = None,
    client: options.Client = None,
) -> None:
    """Predict for new samples with a run's model, and write CSV to standard output."""
    cap_threads()
    from orchestrator.cli.overrides import assign
    from orchestrator.experiment.building import data_of
    from orchestrator.results.run import iter_predictions
    from orchestrator.views.spreadsheets import write_csv

    given: dict[str, Any] = {}
    for assignment in assignments or ():
        assign(given, assignment)
    out = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints is no part of it
        write_csv(iter_predictions(load_run(run, model), data_of(source, given), client), out)


def export(
    run: options.Folder,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    model: options.OwnModel = None,
    client: options.Client = None,
) -> None:
    """Write a run's model, its preprocessing and a card, for someone without fedspan."""
    cap_threads()
    written = load_run(run, model).export(folder, client=client)
    typer.echo(f"The model is in {written}. Its README.md says how to call it")


def load_run(folder: Path, model: str | None) -> "Run":
    """A model of the user's own is built as the run's experiment built it, unless one is named."""
    from endpoint_functions.common.errors import FedspanError
    from orchestrator.experiment.building import model_of
    from orchestrator.experiment.files import read_saved
    from orchestrator.experiment.schema import parse
    from orchestrator.results.run import Run
    from orchestrator.storage.files import EXPERIMENT, read_info

    folder = folder.expanduser().absolute()
    info = read_info(folder)
    if model is not None or info.get("model") or "schema" not in info:
        return Run.load(folder, model)
    if not (folder / EXPERIMENT).exists():
        raise FedspanError(
            "this run trained a model of your own, and a run folder holds no code. Name it, as in "
            "--model net.py:Net"
        )
    table, directory = read_saved(folder)
    with contextlib.chdir(directory):
        return Run.load(folder, model_of(parse(table).model))
