"""What the commands that train or check have in common. Importing this imports torch."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from endpoint_functions.common.atomic import replacing
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.description import recipe_of
from endpoint_functions.models import Model
from orchestrator.cli import overrides
from orchestrator.cli.failures import StoppedPartwayError, is_explained
from orchestrator.cli.options import Flags
from orchestrator.cli.status_text import figures, resume_line
from orchestrator.experiment import schema
from orchestrator.experiment.building import config_of
from orchestrator.experiment.files import read_experiment, read_saved, saved_form
from orchestrator.federation import Federation
from orchestrator.site import check_apart_from, spec_of
from orchestrator.storage.files import CHECKPOINT, EXPERIMENT, MODEL, MODELS, read_info, read_json
from orchestrator.storage.folder import RunFolder, new_folder
from orchestrator.storage.history import skim_history
from orchestrator.support.formatting import counted, printable
from orchestrator.training.config import RunConfig
from orchestrator.training.launch import STILL_RUNNING

MOST_SOURCES_NAMED = 4


@dataclass(frozen=True)
class Invocation:
    """An experiment as one command line gives it: a file or a saved run, with the flags applied.

    `run`, `resume`, `check` and `describe` each make one, and open it to get a federation and a
    run's config.
    """

    table: dict[str, Any]
    directory: Path
    """Where relative paths start."""
    origin: Path | None
    """The file that a mistake's message names."""

    @classmethod
    def of(cls, flags: Flags) -> "Invocation":
        file = None if flags.file is None else flags.file.expanduser()
        table = None if file is None else read_experiment(file)
        # A pipe, as from <(...), has no folder of its own.
        directory = file.parent.resolve() if file and file.is_file() else Path.cwd()
        with _with_file_prefix(file):
            return cls(overrides.apply(flags, table, directory), directory, file)

    @classmethod
    def resumed(
        cls, run: Path, file: Path | None, rounds: int | None, assignments: list[str]
    ) -> "Invocation":
        """The run's saved experiment, or `file` in its place."""
        table, directory = read_saved(run)
        if file is not None:
            edited = cls.of(Flags(file))
            table, directory = edited.table, edited.directory
        if rounds is None and not (file and "rounds" in table):
            rounds = read_info(run).get("rounds")  # an earlier resume may have raised it
        if rounds is not None:
            table["rounds"] = rounds
        for assignment in assignments:
            overrides.assign(table, assignment)
        return cls(table, directory, file)

    def folder(self, out: Path | None) -> Path:
        """The run's folder. --out is relative to the working directory, the key to its file."""
        with _with_file_prefix(self.origin):
            named = schema.parse(self.table).out
        if out is None and named:
            return self.directory / Path(named).expanduser()
        return (out or new_folder()).expanduser().absolute()

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[Federation, RunConfig]]:
        with contextlib.chdir(self.directory):
            with _with_file_prefix(self.origin):
                config = config_of(schema.parse(self.table))
                federation = Federation(config.sites)
            with federation:
                yield federation, config

    def claim(self, out: Path, federation: Federation) -> None:
        """Claim a folder for a new run, and leave in it what `resume` needs."""
        for site in federation.sites:  # `train` would refuse only after the files are written
            check_apart_from(spec_of(site), out)
        with contextlib.closing(RunFolder(out, resume=False)) as folder:
            folder.write(EXPERIMENT, saved_form(self.table, self.directory), indent=1)

    @contextlib.contextmanager
    def saved_if_accepted(self, run: Path) -> Iterator[None]:
        """Make this the experiment that later resumes read, unless the run refuses it.

        It is saved first, so that it also holds after a kill.
        """
        earlier, settings = read_json(run / EXPERIMENT), read_info(run).get("settings")
        _save_experiment(run, saved_form(self.table, self.directory))
        try:
            yield
        except BaseException:
            if read_info(run).get("settings") == settings:
                _save_experiment(run, earlier)
            raise


def _save_experiment(run: Path, saved: object) -> None:
    with replacing(run / EXPERIMENT) as file:
        file.write(json.dumps(saved, indent=1).encode())


def train(federation: Federation, config: RunConfig, out: Path, *, resume: bool) -> None:
    arguments = {name: value for name, value in vars(config).items() if name != "sites"}
    typer.echo(_opening(config), err=True)
    if resume and len(skim_history(out)[0]) == config.rounds:
        typer.echo("The run has all its rounds. To add more, give --rounds", err=True)
    try:
        run = federation.train(**arguments, out=out, resume=resume)
    except KeyboardInterrupt as interrupt:
        _, running, sites = str(interrupt).partition(STILL_RUNNING)
        typer.echo(f"\nfedspan: interrupted.{running}{sites} {resume_line(out)}", err=True)
        raise typer.Exit(130) from None
    except Exception as error:
        if is_explained(error) and (out / MODEL).exists() and read_info(out)["status"] == "failed":
            raise StoppedPartwayError(error, resume_line(out)) from error
        raise
    if run.history:
        best = read_json(out / CHECKPOINT)["best_round"] if config.patience else None
        kept = best or len(run.history)
        if config.algorithm.has_global_model:
            typer.echo(f"The model of round {kept} is in {out / MODEL}")
        if (out / MODELS).exists():
            typer.echo(f"The clients' own models are in {out / MODELS}")
        typer.echo(figures(run.history[kept - 1]))


def _opening(config: RunConfig) -> str:
    """What the defaults and flags came to."""
    clients = [client for site in config.sites for client in spec_of(site).clients]
    sources = list(dict.fromkeys(recipe_of(client).arguments for client in clients))
    data = "; ".join(sources[:MOST_SOURCES_NAMED])  # a source's own options have commas
    if len(sources) > MOST_SOURCES_NAMED:
        data += "; ..."
    model, training = config.model, config.training
    name = model.name if isinstance(model, Model) else getattr(model, "__name__", "your model")
    spread = f"{counted(len(clients), 'client')} at {counted(len(config.sites), 'site')}"
    return printable(
        f"data: {data} ({spread})\n"
        f"training {name} with {type(config.algorithm).__name__}, "
        f"lr {training.rate(1):g}, batch size {training.batch_size}"
    )


@contextlib.contextmanager
def _with_file_prefix(file: Path | None) -> Iterator[None]:
    try:
        yield
    except FedspanError as error:
        if file is None:
            raise
        raise FedspanError(f"{file}: {error}") from error
