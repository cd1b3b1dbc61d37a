"""The `fedspan` command."""

import typer

from endpoint_functions.errors import FedspanError
from orchestrator.cli import endpoint
from orchestrator.cli.login import login

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(endpoint.app, name="endpoint")
app.command()(login)


def main() -> None:
    try:
        app()
    except FedspanError as error:
        typer.echo(f"fedspan: {error}", err=True)
        raise SystemExit(1) from None
