"""`fedspan endpoint`: bring a site online, and look after it."""

import json
import os
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from endpoint_functions.common.errors import FedspanError
from orchestrator.endpoints import daemon, locked_sites
from orchestrator.endpoints.options import DEFAULT_WALLTIME, Options
from orchestrator.endpoints.records import RECORDS, Record, find
from orchestrator.endpoints.template import ENGINES
from orchestrator.support.home import home

app = typer.Typer(help="Bring a site online, and look after it.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The endpoint's name.")]


def _option(text: str, *flags: str) -> Any:
    return typer.Option(*flags, help=text, show_default=False)


def _batch(text: str, *flags: str) -> Any:
    return typer.Option(*flags, help=text, show_default=False, rich_help_panel="Batch jobs")


@app.command()
def register(
    name: Name,
    endpoint: Annotated[
        str | None, _option("Only name this id or address, which someone else runs.", "--id")
    ] = None,
    locked: Annotated[
        bool | None, _option("Run only the studies that this site approves, and no sent code.")
    ] = None,
    workspace: Annotated[
        Path | None, _option("A folder that all workers share. Default: ~/.fedspan/workspace.")
    ] = None,
    data_root: Annotated[Path | None, _option("Where data sets named in a run are.")] = None,
    private_errors: Annotated[
        bool | None, _option("Keep exception text and file names in this site's log.")
    ] = None,
    identity: Annotated[str | None, _option("Credentials saved by `fedspan login NAME`.")] = None,
    gpus: Annotated[int | None, _option("GPUs per node.", "--gpus", "--gpus-per-node")] = None,
    workers: Annotated[int | None, _option("Workers per node. Default: one per GPU, or 1.")] = None,
    cores: Annotated[
        int | None, _option("Cores per node. Default: all, or 4 per worker in a batch job.")
    ] = None,
    idle: Annotated[float | None, _option("Minutes to keep idle workers. Default: 15.")] = None,
    setup: Annotated[
        list[str] | None, _option("A shell line to run before workers start. Repeats.")
    ] = None,
    scheduler: Annotated[str | None, _batch("local (the default), slurm or pbs.")] = None,
    account: Annotated[str | None, _batch("The project to charge.")] = None,
    partition: Annotated[str | None, _batch("Where to queue.", "--partition", "--queue")] = None,
    walltime: Annotated[str | None, _batch(f"A job's length. Default: {DEFAULT_WALLTIME}.")] = None,
    nodes: Annotated[int | None, _batch("Nodes per job. Default: 1.")] = None,
    one_worker: Annotated[
        bool | None, _batch("One worker for the whole job, as Training(nodes=...) needs.")
    ] = None,
    exclusive: Annotated[bool | None, _batch("Ask for whole nodes.")] = None,
    interface: Annotated[
        str | None, _batch("This node's network interface that compute nodes can reach.")
    ] = None,
    directives: Annotated[
        list[str] | None, _batch("What follows #SBATCH or #PBS on a line. Repeats.", "--directive")
    ] = None,
) -> None:
    """Configure an endpoint, start it and print its address. Run it again to change options."""
    from orchestrator.endpoints import registration

    chosen = {
        "locked": locked,
        "workspace": _absolute(workspace),
        "data_root": _absolute(data_root),
        "private_errors": private_errors,
        "identity": identity,
        "gpus": gpus,
        "workers": workers,
        "cores": cores,
        "idle": idle,
        "setup": setup or None,
        "scheduler": scheduler,
        "account": account,
        "partition": partition,
        "walltime": walltime,
        "nodes": nodes,
        "one_worker": one_worker,
        "exclusive": exclusive,
        "interface": interface,
        "directives": directives or None,
    }
    given = {key: value for key, value in chosen.items() if value is not None}
    with registration.exclusively(name):
        if endpoint is None:
            options = _updated_options(name, registration.existing(name), given)
            record = registration.register(name, options)
        elif locked and given.keys() <= {"locked", "workspace"}:
            chosen_workspace = _absolute(workspace) or str(home() / "workspace")
            record = registration.lock_account(name, endpoint, chosen_workspace)
        elif given:
            raise FedspanError(
                "--id only names an endpoint that someone else runs and configures. "
                f"Leave out --{next(iter(given)).replace('_', '-')}"
            )
        else:
            record = registration.name_endpoint(name, endpoint)
    if record.options:
        for warning in [*record.options.warnings(), *locked_sites.warnings(record)]:
            typer.echo(f"{warning}.", err=True)
    typer.echo(_how_to_use(record))


@app.command("list")
def list_endpoints(
    as_json: Annotated[bool, _option("Print JSON, for scripts.", "--json")] = False,
) -> None:
    """Show each named endpoint, and the node that it runs on."""
    rows = [_describe(RECORDS.read(name)) for name in RECORDS.names()]
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
    elif not rows:
        typer.echo("No endpoints yet. Make one with: fedspan endpoint register NAME")
    else:
        keys = ["name", "status", "node", "scheduler", "locked", "address"]
        shown = [row | {"locked": "yes" if row["locked"] else "no"} for row in rows]
        table = [keys] + [[row[key] or "-" for key in keys] for row in shown]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for line in table:
            typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())


@app.command()
def start(
    name: Name,
    foreground: Annotated[
        bool, _option("Stay in the foreground, for systemd or a container.", "--foreground")
    ] = False,
) -> None:
    """Start a registered endpoint on this node."""
    from orchestrator.endpoints.registration import exclusively

    if foreground:
        with exclusively(find(name).name):
            become = daemon.foreground_start(find(name))
        become()
    with exclusively(find(name).name):
        record = daemon.start(find(name))
    typer.echo(f"{record.name} is running as {record.address}")


@app.command()
def stop(name: Name) -> None:
    """Stop an endpoint, its workers and its batch jobs."""
    from orchestrator.endpoints.registration import exclusively

    with exclusively(find(name).name):
        stopped = daemon.stop(find(name))
    typer.echo(f"{name} has stopped" if stopped else f"{name} was not running")


@app.command()
def logs(
    name: Name, lines: Annotated[int, typer.Option(min=1, help="Lines from each log.")] = 20
) -> None:
    """Show the end of the endpoint's log, its latest job's output and its private errors."""
    record = find(name)
    folder = daemon.folder_of(record)
    patterns = [
        "endpoint.log",
        f"{ENGINES}/*/endpoint.log",
        # Slurm's and PBS's files end in .stdout and .stderr, and a local job's in .out and .err.
        f"{ENGINES}/*/submit_scripts/*[.d]out",
        f"{ENGINES}/*/submit_scripts/*[.d]err",
    ]
    groups = [list(folder.glob(pattern)) for pattern in patterns]
    if record.options:
        workspace = Path(record.options.workspace)
        groups += [list(workspace.glob(file)) for file in ("workers.log", "errors.log")]
    newest = [max(paths, key=os.path.getmtime) for paths in groups if paths]
    for path in newest:
        with path.open(errors="replace") as file:
            typer.echo(f"==> {path} <==\n{''.join(deque(file, lines))}")
    if not newest:
        typer.echo(f"{name} has no logs yet")


@app.command()
def remove(name: Name) -> None:
    """Stop an endpoint, delete it from the service and forget it. Its workspace stays.

    A locked one revokes its studies and retires its key. Its log and its budgets stay.
    """
    from orchestrator.endpoints import registration

    with registration.exclusively(find(name).name):
        for code in registration.remove(find(name)):
            typer.echo(f"Study {code} is revoked")
    typer.echo(f"{name} is removed")


def _absolute(path: Path | None) -> str | None:
    return None if path is None else str(path.expanduser().absolute())


def _updated_options(name: str, record: Record | None, given: dict[str, Any]) -> Options:
    """Options left out keep their value, so a second run cannot drop --locked."""
    if record and record.options:
        kept = record.options
    else:
        kept = Options(str(home() / "workspace"), os.environ.get("FEDSPAN_DATA") or None)
        kept = replace(kept, locked=locked_sites.folder_for(name).exists())  # as before its removal
    if given.get("locked", kept.locked) and given.get("private_errors") is False:
        raise FedspanError("a locked endpoint keeps its errors private. Drop --no-private-errors")
    if given.get("scheduler", kept.scheduler) != kept.scheduler:
        kept = kept.without_scheduler()
    # An empty value clears an option.
    changes = dict(given)
    for key, value in given.items():
        if key in ("account", "partition", "interface"):
            changes[key] = value or None
        elif key in ("setup", "directives"):
            changes[key] = [line for line in value if line]
    return replace(kept, **changes)


def _describe(record: Record) -> dict[str, Any]:
    shown = ("scheduler", "workspace", "data_root", "identity", "private_errors")
    row: dict[str, Any] = {"name": record.name, "id": record.id, "status": "external", "node": None}
    row["address"] = str(record.address) if record.address else None
    row["locked"] = record.public_key is not None
    if record.options is None:
        return row | dict.fromkeys(shown)
    if record.holds_key and not (locked_sites.folder_for(record.name) / locked_sites.KEY).exists():
        row.update(status="key lost")
    elif process := daemon.running(record):
        row.update(status="running", node=process.host)
    else:
        row.update(status="stopped")
    return row | {key: getattr(record.options, key) for key in shown}


def _how_to_use(record: Record) -> str:
    """The endpoint's address, in lines to paste at the orchestrator."""
    if record.public_key:
        return _how_to_use_locked(record)
    fields = {"data": '"/path/at/this/site"', "endpoint": f'"{record.address}"'}
    if options := record.options:
        if options.identity:
            fields["identity"] = f'"{options.identity}"'
        if options.workers_per_job > 1:
            fields["workers"] = str(options.workers_per_job)
    in_python, in_toml = dict(fields), dict(fields)
    if options and options.one_worker:
        in_python["training"] = f'{{"nodes": {options.nodes}, "processes": "all"}}'
        in_toml["training"] = f'{{ nodes = {options.nodes}, processes = "all" }}'
    arguments = ", ".join(f"{key}={value}" for key, value in in_python.items())
    state = f"is running on {record.host} as" if record.options else "names"
    return "\n".join(
        [
            f"{record.name} {state} {record.address}",
            "",
            "In a notebook:",
            f'    Site("{record.name}", {arguments})',
            "",
            "In an experiment file:",
            "    [[sites]]",
            f'    name = "{record.name}"',
            *(f"    {key} = {value}" for key, value in in_toml.items()),
        ]
    )


def _how_to_use_locked(record: Record) -> str:
    """A locked site names its own data, when it approves a study."""
    state = (
        f"is running on {record.host}, locked, as" if record.options else "names the locked site"
    )
    lines = [f"{record.name} {state} {record.address}", "", "In the study's experiment file:"]
    # A saved name works only on this machine, and a site's own file is written elsewhere.
    endpoint = record.address if record.options else record.name
    lines += ["    [[sites]]", f'    name = "{record.name}"', f'    endpoint = "{endpoint}"']
    if record.options and record.options.workers_per_job > 1:
        lines.append(f"    workers = {record.options.workers_per_job}")
    if record.holds_key:
        lines += [
            "",
            "When the study's file comes, approve it here:",
            f"    fedspan study approve FILE --endpoint {record.name} --data /path/at/this/site",
            "",
            f"Back up {locked_sites.folder_for(record.name)}, which holds the key.",
        ]
    return "\n".join(lines)
