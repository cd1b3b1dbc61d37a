"""The `fedspan` command. Each command imports what it needs when it runs, so help is quick."""

import signal
from typing import Annotated

import typer

from orchestrator.cli import data, endpoint, study
from orchestrator.cli.clean import clean
from orchestrator.cli.describe import describe, evaluate, regress, survival
from orchestrator.cli.failures import reporting_failures
from orchestrator.cli.hand_over import export, predict
from orchestrator.cli.login import login
from orchestrator.cli.run import check, resume, run
from orchestrator.cli.status import report, status

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is twice as quick, and reads the same in a log
)
for command in (
    *(run, describe, regress, survival, check, status, resume),
    *(report, evaluate, predict, export, clean, login),
):
    app.command()(command)
app.add_typer(data.app, name="data")
app.add_typer(endpoint.app, name="endpoint")
app.add_typer(study.app, name="study")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        typer.echo(f"fedspan {metadata.version('fedspan')}")
        raise typer.Exit


@app.callback()
def fedspan(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Train one PyTorch model across machines whose data cannot be pooled."""


def main() -> None:
    # `kill`, and a scheduler's time limit, end a run as cleanly as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with reporting_failures():
        app(prog_name="fedspan")
