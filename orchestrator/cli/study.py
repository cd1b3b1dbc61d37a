"""`fedspan study`: writing a study, and approving, revoking and auditing it at a locked site."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from endpoint_functions.common.atomic import replacing
from endpoint_functions.common.errors import FedspanError, suggestion
from orchestrator.support.limits import cap_threads

if TYPE_CHECKING:
    from endpoint_functions.locked.approvals import Approval
    from endpoint_functions.study.terms import Study

app = typer.Typer(no_args_is_help=True, help="Write a study, and approve it at a locked site.")

File = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's file.", readable=False)]
Endpoint = Annotated[str, typer.Option(help="The locked endpoint on this machine.", metavar="NAME")]


@app.command()
def write(
    experiment: Annotated[Path, typer.Argument(metavar="EXPERIMENT.toml", readable=False)],
    out: Annotated[Path | None, typer.Option(help="Default: its name, ending in .study.")] = None,
) -> None:
    """Make the file that locked sites approve, and print its code."""
    cap_threads()
    from endpoint_functions.study.file import study_bytes
    from orchestrator.cli.invocation import Invocation
    from orchestrator.cli.options import Flags
    from orchestrator.site import spec_of

    out = (out or experiment.with_suffix(".study")).expanduser().absolute()
    with Invocation.of(Flags(experiment)).opened() as (federation, _):
        study = next(filter(None, (spec_of(site).study for site in federation.sites)), None)
    if study is None:
        raise FedspanError(
            f"no site of {experiment} is locked. Give each locked one its whole address, as "
            'endpoint = "ID:KEY", which `fedspan endpoint list` shows at the site'
        )
    if study.has_expired():
        raise FedspanError(f"study.expires is {study.expires}, which has passed. Give a later day")
    content = study_bytes(study)
    if out.is_dir() or (out.exists() and b'"researcher"' not in out.read_bytes()[:200]):
        raise FedspanError(f"{out} exists, and is not a study. Choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        file.write(content)
    typer.echo(study.code)
    typer.echo(
        f"That is the code of {out}. Send the file to each site, and the code by another way.",
        err=True,
    )


@app.command()
def show(
    file: File,
    endpoint: Annotated[
        str | None, typer.Option(help="Compare with this one's last approval.", metavar="NAME")
    ] = None,
) -> None:
    """Explain a study in words, with its code. None of it is run."""
    from endpoint_functions.study.file import read_study
    from orchestrator.endpoints import locked_folder
    from orchestrator.endpoints.locked_sites import folder_for
    from orchestrator.endpoints.records import RECORDS

    study = read_study(file)
    folders = [locked_folder(endpoint)] if endpoint else map(folder_for, RECORDS.names())
    own = (folder for folder in folders if endpoint or study.site_with(_key_in(folder)))
    typer.echo(_explanation(study, next(own, None)))


@app.command()
def approve(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="STUDY", help="Its file, or its code if it was approved before.", readable=False
        ),
    ],
    endpoint: Endpoint,
    data: Annotated[
        Path | None, typer.Option(help="This site's file or folder. Default: as it was approved.")
    ] = None,
    path: Annotated[
        list[str] | None,
        typer.Option(help="Its test, images, embeddings or tokenizer.", metavar="OPTION=PATH"),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    without_privacy: Annotated[
        bool, typer.Option("--without-privacy", help="Accept that it has no differential privacy.")
    ] = False,
    other_patients: Annotated[
        str | None,
        typer.Option(
            help="Name patients who are in no other data here. They get a budget of their own.",
            metavar="NAME",
        ),
    ] = None,
) -> None:
    """Show what a study would learn of this site's data, and then let it run on that data."""
    cap_threads()
    from endpoint_functions.locked import approvals, floors
    from endpoint_functions.study.file import read_study
    from orchestrator.endpoints import locked_folder
    from orchestrator.studies.trial import tried
    from orchestrator.views import study as view

    folder = locked_folder(endpoint)
    known, key = approvals.all_approvals(folder), _key_in(folder)
    before = None if file.exists() else _with_code(known, str(file))
    study = before.study if before else read_study(file)
    before = _with_code(known, study.code)
    site = study.site_with(key)
    if site is None:
        raise FedspanError(
            f"endpoint {endpoint!r} is not among the sites of {file}. Send the researcher its "
            "address, from `fedspan endpoint list`, and ask for a new study"
        )
    if study.has_expired():
        raise FedspanError(f"{file} expired after {study.expires}. Ask for a new study")
    if data is None and "source" not in site.data and not before:
        raise FedspanError("the study leaves the data to the site. Name it with --data PATH")
    if not re.fullmatch(approvals.PATIENTS, other_patients or ""):
        raise FedspanError("--other-patients takes a name of small letters, digits and dashes")
    given: dict[str, Any] = {"data": None, "paths": {}, "patients": ""}
    if before:
        given = before.model_dump(include=set(given))
        given["rules"] = 1 if before.format == 1 else before.rules  # so that its runs can go on
    if data:
        given |= {"data": _existing("--data", data), "paths": {}}
    given |= {"paths": dict(map(_named_path, path))} if path else {}
    given |= {} if other_patients is None else {"patients": other_patients}
    floors.refuse_weaker(study, folder)
    approvals.refuse_used_masks(folder, study, key)
    if not study.is_private and not without_privacy:
        raise FedspanError(
            f"nothing is approved. {view.WITHOUT_PRIVACY} Ask for a study with "
            "`privacy = { epsilon = 3 }`. If you trust this researcher as you would with the "
            "records themselves, add --without-privacy"
        )
    most = None if study.is_private else floors.read_floors(folder).evaluations
    approval = approvals.Approval.model_validate({"study": study, "evaluations": most, **given})
    earlier = _latest(study, known)
    if study.reads_with_code(site):
        typer.echo(view.code_of(study, earlier))
        _confirm("The data is read by this code. Run it now, to see what it makes?", yes)
    trial = tried(folder, approval, site)
    trial.store(folder)
    shown = {"fingerprint": trial.fingerprint, "profile": trial.profile.id}
    approval = approval.model_copy(update=shown)
    typer.echo(view.prompt(folder, approval, site, trial.findings, earlier))
    reading = ", ".join([approval.data or "what its code loads", *approval.paths.values()])
    _confirm(f"Let this study run on {reading}, as site {site.name!r}?", yes)
    approvals.approve(folder, approval, key, rows_moved=trial.findings.rows_moved)
    typer.echo(f"\nStudy {study.code} is approved at {endpoint}, for {reading}")


@app.command()
def revoke(
    code: Annotated[str, typer.Argument(metavar="CODE", help="The study's code.")],
    endpoint: Endpoint,
) -> None:
    """Withdraw an approval. Nothing more leaves under it, even from a task that is running."""
    from endpoint_functions.locked import approvals
    from orchestrator.endpoints import locked_folder

    folder = locked_folder(endpoint)
    known = approvals.all_approvals(folder)
    found = _with_code(known, code)
    if found is None:
        in_force = ", ".join(one.study.code for one in known if one.state == "in force") or "none"
        raise FedspanError(f"{endpoint} has approved no study {code!r}. In force: {in_force}")
    if found.state != "revoked":
        approvals.revoke(folder, found)
    typer.echo(f"Study {found.study.code} is revoked at {endpoint}")


@app.command()
def audit(
    endpoint: Endpoint,
    as_json: Annotated[bool, typer.Option("--json", help="For a program to read.")] = False,
) -> None:
    """Show who asked what, what left and what was refused. It fails if the log was changed."""
    from endpoint_functions.locked import approvals
    from endpoint_functions.locked import audit as audit_log
    from orchestrator.endpoints.locked_sites import logged_folder
    from orchestrator.views.audit import audit_text

    folder = logged_folder(endpoint)
    log = audit_log.read(folder)
    if as_json:
        typer.echo(json.dumps(log.entries, indent=1))
    else:
        typer.echo(audit_text(log, approvals.all_approvals(folder), folder))
    if log.faults:
        raise FedspanError(f"the audit log is not as it was written: {'; '.join(log.faults[:5])}")


def _confirm(question: str, yes: bool) -> None:
    if not yes and not sys.stdin.isatty():
        raise FedspanError("nothing is approved, as there is no terminal to ask at. Add --yes")
    if not yes:
        typer.confirm(f"\n{question}", abort=True)


def _with_code(known: list["Approval"], code: str) -> "Approval | None":
    digits = "".join(filter(str.isalnum, code)).lower()
    return next((one for one in known if one.study.code.replace("-", "") == digits), None)


def _latest(study: "Study", known: list["Approval"]) -> "Study | None":
    """The approved study to compare with: this researcher's last, or else anyone's."""
    approved = [approval.study for approval in known]
    approved.sort(key=lambda earlier: earlier.researcher == study.researcher)
    return approved[-1] if approved else None


def _key_in(folder: Path) -> str:
    from endpoint_functions.common.keys import read_key

    return read_key(folder / "key.pem").public if folder.is_dir() else ""


def _explanation(study: "Study", folder: Path | None) -> str:
    from endpoint_functions.locked.approvals import all_approvals
    from orchestrator.views.study import explained

    if folder is None:
        return explained(study)
    return explained(study, _latest(study, all_approvals(folder)), _key_in(folder))


def _existing(flag: str, path: Path) -> str:
    try:
        return str(path.expanduser().resolve(strict=True))
    except OSError as error:
        raise FedspanError(f"{flag} {path}: {error.strerror}. Check the path") from None


def _named_path(text: str) -> tuple[str, str]:
    from endpoint_functions.study.terms import SITE_PATHS

    option, _, path = text.partition("=")
    if option not in SITE_PATHS or not path:
        raise FedspanError(f"--path takes OPTION=PATH. {suggestion(option, SITE_PATHS)}")
    return option, _existing("--path", Path(path))
