"""Creating, changing and removing named endpoints."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.locks import LockBusyError, locked
from orchestrator.endpoints import daemon, lock_files, locked_sites
from orchestrator.endpoints.addresses import Address, as_address
from orchestrator.endpoints.options import Options
from orchestrator.endpoints.records import RECORDS, Record, pinned
from orchestrator.endpoints.template import TEMPLATE, configuration
from orchestrator.service.identities import credentials_for

HOME_LOCKS_FIX = "Set FEDSPAN_HOME to a folder where they can"
_SUBMIT_COMMANDS = {"slurm": "sbatch", "pbs": "qsub"}


@contextmanager
def exclusively(name: str) -> Iterator[None]:
    """Keep two commands from starting or changing one endpoint at once."""
    try:
        RECORDS.path(name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(RECORDS.path(name).with_suffix(".lock"), 300, fix=HOME_LOCKS_FIX):
            yield
    except LockBusyError:
        raise FedspanError(
            f"another fedspan command is still working on endpoint {name!r}. Let it finish"
        ) from None
    except OSError as error:
        raise FedspanError(f"{error}. Check that this path is yours and has space") from error


def existing(name: str) -> Record | None:
    return RECORDS.read(name) if RECORDS.path(name).exists() else None


def name_endpoint(name: str, endpoint: str) -> Record:
    """Give a name to an endpoint that someone else runs."""
    given = _parse_id(endpoint)
    record = existing(name) or Record(name, given.id)
    if record.id != given.id:
        raise FedspanError(
            f"{name!r} already names another endpoint ({record.id}). "
            f"Choose another name, or first run: fedspan endpoint remove {name}"
        )
    address = pinned(given)
    if record.options is None:
        record = replace(record, public_key=address.public_key)
    record.save()
    return record


def _parse_id(text: str) -> Address:
    given = as_address(text)
    if given is None:
        raise FedspanError(
            f"--id {text!r} is not a UUID or an address. Copy it from the site's operator"
        )
    return given


def lock_account(name: str, endpoint: str, workspace: str) -> Record:
    """Give this account a key on a multi-user endpoint that its administrators have locked."""
    given, before = _parse_id(endpoint), existing(name)
    is_anothers = before and not before.holds_key and (before.public_key or before.options)
    if given.public_key or is_anothers:
        raise FedspanError(
            "--id with --locked makes a new key, for an account on a facility's locked endpoint, "
            "and needs a bare id and a new name. To name a site's address, leave out --locked"
        )
    public_key = locked_sites.prepare(before or Record(name), workspace)
    record = replace(name_endpoint(name, endpoint), public_key=public_key, holds_key=True)
    Path(workspace).mkdir(mode=0o700, parents=True, exist_ok=True)
    locked_sites.describe(locked_sites.folder_for(name), record.id, name, workspace)
    record.save()
    return record


def configure(name: str, options: Options) -> Record:
    """Write the endpoint's files. A running endpoint is stopped only if they must change."""
    options.check()
    if options.locked:
        options = replace(options, private_errors=True)
    scripts = daemon.program().parent
    credentials = credentials_for(options.identity)
    owner = credentials.client_id if credentials else None
    record = existing(name) or Record(name, folder=str(_new_folder(name)))
    folder = daemon.folder_of(record)
    daemon.running_here(record)
    files = configuration(name, options, folder, scripts)
    public_key = locked_sites.prepare(record, options.workspace) if options.locked else None
    unchanged = record.options == options and record.scripts == str(scripts)
    if unchanged and record.id and all((folder / file).exists() for file in _needed(files)):
        return record  # which also keeps edits made by hand
    if record.id and record.owner != owner:
        raise FedspanError(
            f"endpoint {name!r} belongs to {record.owner or 'your own Globus login'}, and an "
            "owner cannot change. Use that identity, or register under another name"
        )
    Path(options.workspace).mkdir(mode=0o700, parents=True, exist_ok=True)
    daemon.stop(record)
    if record.holds_key and not options.locked:
        for file in lock_files.FILES:
            (folder / file).unlink(missing_ok=True)
    record = replace(record, options=options, scripts=str(scripts), owner=owner)
    record = replace(record, public_key=public_key, holds_key=options.locked)
    record.save()
    daemon.describe_to_gate(record)
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    for file, text in files.items():
        # config.yaml holds none of the options, and is where operators add their own policies.
        if file != "config.yaml" or not (folder / file).exists():
            (folder / file).write_text(text)
    return record


def _needed(files: dict[str, str]) -> set[str]:
    """An operator may do without the others."""
    return files.keys() & {TEMPLATE, *lock_files.FILES}


def register(name: str, options: Options) -> Record:
    options.check()
    if os.getuid() == 0:
        raise FedspanError(
            "an endpoint started by root would run the orchestrator's code as root. "
            "Run this as an ordinary user"
        )
    submit = _SUBMIT_COMMANDS.get(options.scheduler)
    if submit and shutil.which(submit) is None:
        raise FedspanError(
            f"--scheduler {options.scheduler} needs `{submit}`, which is not on PATH. "
            "Run this on the cluster's login node"
        )
    return daemon.start(configure(name, options))


def remove(record: Record) -> list[str]:
    """Stop, deregister and forget an endpoint, and give the studies that this has revoked."""
    if record.folder:
        daemon.stop(record)
        if record.id:
            daemon.run_program(record, "delete", record.id, "--yes", "--force")
        shutil.rmtree(record.folder, ignore_errors=True)
    revoked = locked_sites.retire(record) if locked_sites.folder_for(record.name).is_dir() else []
    RECORDS.path(record.name).unlink()
    return revoked


def _new_folder(name: str) -> Path:
    base = Path(os.environ.get("GLOBUS_COMPUTE_USER_DIR") or "~/.globus_compute")
    folder = base.expanduser().absolute() / name
    if folder.exists():
        raise FedspanError(
            f"{folder} holds an endpoint that fedspan did not make, and is left as it is. "
            f"Choose another name, or use that one with: fedspan endpoint register {name} --id UUID"
        )
    if not all(character.isalnum() or character in "/._-+@=,:" for character in str(folder)):
        raise FedspanError(
            f"Parsl cannot run jobs from {folder}, because it does not quote paths. "
            "Set GLOBUS_COMPUTE_USER_DIR to a folder with no spaces or shell characters"
        )
    return folder
