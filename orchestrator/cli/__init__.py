"""The `fedspan` command. Each command imports what it needs when it runs, so help is quick."""

import signal
from typing import Annotated

import typer

from endpoint_functions.errors import FedspanError
from orchestrator.cli import endpoint
from orchestrator.cli.login import login
from orchestrator.cli.run import resume, run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (run, resume, login):
    app.command()(command)
app.add_typer(endpoint.app, name="endpoint")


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
    try:
        app(prog_name="fedspan")
    except FedspanError as error:
        typer.echo(f"fedspan: {error}", err=True)
        raise SystemExit(1) from None
