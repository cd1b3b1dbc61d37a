"""`fedspan describe`, `regress`, `survival` and `evaluate`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from endpoint_functions.common.errors import FedspanError
from orchestrator.cli import options
from orchestrator.support.limits import cap_threads

_TABLES, _FIGURES = (".csv", ".md", ".tex"), (".pdf", ".png", ".svg")
_FIELDS = ("rows", "errors", "warnings", "log_rank", "used", "dropped", "left_out")

MinCount = Annotated[int, typer.Option(help="Smaller counts stay at their sites.")]
AsJson = Annotated[bool, typer.Option("--json", help="For a program to read.")]
By = Annotated[
    str | None,
    typer.Option(help='The column that makes the groups, or "" for none.', metavar="COLUMN"),
]
Save = Annotated[
    list[Path] | None,
    typer.Option(
        help="The table as .csv, .md or .tex, or the figure as .pdf, .png or .svg. Repeats.",
        metavar="FILE",
    ),
]


@options.takes_flags
def describe(
    flags: options.Flags,
    by: By = None,
    min_count: MinCount = 5,
    save: Save = None,
    as_json: AsJson = False,
    out: options.IgnoredOut = None,
) -> None:
    """Show each site's data in figures and warn of what differs, or compare groups."""
    _analyze("describe", flags, {"by": by}, min_count, save or [], as_json)


@options.takes_flags
def regress(
    flags: options.Flags,
    family: Annotated[str | None, typer.Option(help="linear, logistic, poisson or cox.")] = None,
    terms: Annotated[
        list[str] | None,
        typer.Option("--term", help="A column, A:B or site. Repeats. Default: every column."),
    ] = None,
    reference: Annotated[
        list[str] | None,
        typer.Option(help="The level to compare with. Repeats.", metavar="COLUMN=LEVEL"),
    ] = None,
    min_count: MinCount = 5,
    save: Save = None,
    as_json: AsJson = False,
) -> None:
    """Fit a regression to all the sites' rows. Without flags, fit those that the file names."""
    if not all("=" in text for text in reference or ()):
        raise FedspanError("--reference is a column and its level, as in --reference sex=female")
    levels = dict(text.split("=", 1) for text in reference) if reference else None
    given = {"family": family, "terms": terms or None, "reference": levels}
    _analyze("regress", flags, given, min_count, save or [], as_json)


@options.takes_flags
def survival(
    flags: options.Flags,
    by: By = None,
    min_count: MinCount = 5,
    save: Save = None,
    as_json: AsJson = False,
) -> None:
    """Estimate Kaplan-Meier curves, and compare groups by a log-rank test."""
    _analyze("survival", flags, {"by": by}, min_count, save or [], as_json)


def evaluate(
    run: options.Folder,
    file: options.Edited = None,
    by: By = None,
    on: Annotated[str, typer.Option(help="test, validation or all.")] = "test",
    model: options.OwnModel = None,
    save: Save = None,
    as_json: AsJson = False,
) -> None:
    """Measure a run's model at its sites for each group. Without --by, as the file names them."""
    cap_threads()
    from orchestrator.cli.hand_over import load_run
    from orchestrator.cli.invocation import Invocation
    from orchestrator.experiment.schema import parse

    folder, files = run.expanduser().absolute(), _checked(save or [])
    invocation, trained = Invocation.resumed(folder, file, None, []), load_run(folder, model)
    if not (columns := [by] if by else [own.by for own in parse(invocation.table).evaluate]):
        raise FedspanError("name the column that makes the groups, as with --by sex")
    with invocation.opened() as (federation, config):
        asked = {key: getattr(config, key) for key in ("objective", "training", "secure_sum")}
        _refuse_privacy(config.privacy)
        for number, column in enumerate(columns, 1):
            found = federation.evaluate(trained, by=column, on=on, **asked)
            typer.echo(json.dumps(found) if as_json else "\n" * (number > 1) + str(found["groups"]))
            _save(found["groups"], files, f"-{number}" * (len(columns) > 1))


def _analyze(
    method: str,
    flags: options.Flags,
    given: dict[str, Any],
    min_count: int,
    files: Sequence[Path],
    as_json: bool,
) -> None:
    """Flags change the file's one analysis of this kind, or take the place of its several."""
    cap_threads()
    from orchestrator.cli.invocation import Invocation
    from orchestrator.experiment.schema import parse

    invocation, files = Invocation.of(flags), _checked(files)
    with invocation.opened() as (federation, config):
        named = [own.model_dump() for own in getattr(parse(invocation.table), method)] or [{}]
        if given := {name: value for name, value in given.items() if value is not None}:
            named = [named[0] | given if len(named) == 1 else given]
        if method == "regress" and "family" not in named[0]:
            raise FedspanError("name the regression, as with --family logistic")
        named = [{key: value for key, value in own.items() if value != ""} for own in named]
        _refuse_privacy(config.privacy if method != "describe" or named[0] else None)
        more: dict[str, Any] = {"min_count": min_count}
        if method == "describe":
            objective = config.objective if "objective" in invocation.table else None
            more |= {"objective": objective, "secure_sum": config.secure_sum}
        for number, arguments in enumerate(named, 1):
            found = getattr(federation, method)(**arguments, **more)
            fields = {key: getattr(found, key) for key in _FIELDS if hasattr(found, key)}
            typer.echo(json.dumps(fields) if as_json else "\n" * (number > 1) + str(found))
            _save(found, files, f"-{number}" * (len(named) > 1))


def _refuse_privacy(privacy: object) -> None:
    """Open sites would answer, and a rehearsal would promise what locked ones refuse."""
    from endpoint_functions.study.analyses import NOT_PRIVATE

    if privacy:
        raise FedspanError(NOT_PRIVATE)


def _checked(files: Sequence[Path]) -> list[Path]:
    """Before any site is asked."""
    for file in files:
        if file.suffix.lower() not in _TABLES + _FIGURES or not file.expanduser().parent.is_dir():
            kinds = ", ".join(_TABLES + _FIGURES)
            raise FedspanError(f"--save {file} must be in a folder that exists, and end in {kinds}")
    return [file.expanduser().absolute() for file in files]


def _save(found: Any, files: Sequence[Path], suffix: str) -> None:
    for file in (file.with_stem(file.stem + suffix) for file in files):
        if file.suffix.lower() in _TABLES:
            found.save(file)
        elif hasattr(found, "plot"):
            found.plot().savefig(file, dpi=300)
        else:
            raise FedspanError(f"only groups have a figure to save as {file.name}. Add --by")
