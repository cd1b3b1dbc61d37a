"""`fedspan clean`."""

import sys
from typing import Annotated

import typer

from endpoint_functions.common.errors import FedspanError
from orchestrator.cli import options
from orchestrator.support.formatting import size
from orchestrator.support.limits import cap_threads


def clean(
    run: options.Folder,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask about client state.")] = False,
    timeout: options.Timeout = 120,
) -> None:
    """Free the space that a run, or each run of a sweep, takes at its sites. The folder stays."""
    from orchestrator.storage.files import RUN, swept
    from orchestrator.storage.liveness import refuse_live

    given = run.expanduser().absolute()
    folders = [given] if (given / RUN).exists() else swept(given) or [given]
    for folder in folders:
        refuse_live(folder)
    cap_threads()
    from orchestrator.session.cleaning import clean_sites, has_client_state

    if any(map(has_client_state, folders)):
        which = "this run" if folders == [given] else "a run of this sweep"
        typer.echo(
            f"Warning: {which} keeps client state at its sites, and that goes too. Its model and "
            "history stay, but it cannot be resumed afterwards.",
            err=True,
        )
        if not yes and sys.stdin.isatty():
            typer.confirm("Go on?", abort=True)
    missed = []
    for folder in folders:
        within = "" if folder == given else f" in {folder.relative_to(given)}"
        for site, outcome in clean_sites(folder, timeout):
            if isinstance(outcome, FedspanError):
                missed.append(f"- site {site!r}{within}: {outcome}")
            elif outcome:
                typer.echo(f"{site}{within}: freed {size(outcome)}")
            else:
                typer.echo(f"{site}{within}: nothing was left")
    if missed:
        raise FedspanError("\n".join(["not every site was cleaned:", *missed]))
