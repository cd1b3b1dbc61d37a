"""The arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer


def _option(text: str, *flags: str, metavar: str | None = None) -> Any:
    return typer.Option(*flags, help=text, show_default=False, metavar=metavar)


Folder = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")]
Rounds = Annotated[int | None, _option("How many rounds the run has in all.")]
Assignments = Annotated[
    list[str] | None,
    _option("Any key of the file, as in algorithm.mu=0.1. Repeats.", "--set", metavar="KEY=VALUE"),
]
Out = Annotated[Path | None, _option("The run's folder. Default: a new one in runs/.")]
Detach = Annotated[bool, _option("Go on in the background, also after logout.", "--detach")]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds to wait for the sites.")]
Edited = Annotated[
    Path | None,
    typer.Argument(
        metavar="[EXPERIMENT.toml]", help="In place of the run's saved experiment.", readable=False
    ),
]
AcceptChanges = Annotated[
    bool, _option("Go on under other settings, code, data or sites.", "--accept-changes")
]
DataOptions = Annotated[
    list[str] | None,
    _option("An option of Data, as in text=body. Repeats.", "--set", metavar="KEY=VALUE"),
]
OwnModel = Annotated[str | None, _option("A model of your own, as file.py:name.")]
Client = Annotated[str | None, _option("Use this client's own model.")]
IgnoredOut = Annotated[Path | None, typer.Option(hidden=True)]
"""So that `check` and `describe` take a line that was written for `run`."""


@dataclass(frozen=True)
class Flags:
    """How a command is told an experiment: a file, and flags that override it."""

    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="EXPERIMENT.toml", help="Flags override what the file says.", readable=False
        ),
    ] = None
    data: Annotated[
        list[str] | None,
        _option("A data set's name, a path at the sites, or file.py:name. Once, or once a site."),
    ] = None
    # A list, so that a second one is refused, and does not silently replace the first.
    root: Annotated[list[str] | None, _option("The folder that holds data sets, at the sites.")] = (
        None
    )
    label: Annotated[str | None, _option("The column of a table to predict.")] = None
    clients: Annotated[int | None, _option("How many clients to divide the data between.")] = None
    partition: Annotated[
        str | None, _option("iid, dirichlet:A, classes:K, shards:K, quantity:A or column:NAME.")
    ] = None
    endpoints: Annotated[
        list[str] | None,
        _option("Repeats, and the clients are shared.", "--endpoint", metavar="NAME|UUID"),
    ] = None
    ssh: Annotated[
        list[str] | None, _option("A machine to log in to. Repeats too.", metavar="USER@HOST")
    ] = None
    python: Annotated[
        str | None, _option("The command that starts Python on those machines.", metavar="COMMAND")
    ] = None
    model: Annotated[str | None, _option("A name such as lenet or resnet18, or file.py:name.")] = (
        None
    )
    objective: Annotated[str | None, _option("A name such as regression, or file.py:name.")] = None
    algorithm: Annotated[str | None, _option("A name such as FedProx, or file.py:name.")] = None
    rounds: Rounds = None
    epochs: Annotated[int | None, _option("Passes over a client's data in each round.")] = None
    batch_size: Annotated[int | None, _option("Samples in each step.")] = None
    lr: Annotated[float | None, _option("The clients' learning rate.")] = None
    compression: Annotated[str | None, _option("Such as int8, int4 or topk:0.01, or none.")] = None
    secure_sum: Annotated[
        bool | None, _option("Learn only sums over the sites.", "--secure-sum/--no-secure-sum")
    ] = None
    seed: Annotated[int | None, _option("Decides the partition, first weights and shuffles.")] = (
        None
    )
    assignments: Assignments = None


def takes_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `Flags` in place of a command's first parameter."""
    shared = inspect.signature(Flags).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        flags = Flags(**{name: values.pop(name) for name in shared})
        command(flags, **values)

    gather.__signature__ = inspect.Signature([*shared.values(), *own])  # type: ignore[attr-defined]
    return gather
