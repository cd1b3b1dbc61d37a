"""A locked endpoint's own folder: its key, and what must outlast its workspace.

No command deletes the folder. Only removing the endpoint retires its key.
"""

import json
import time
from pathlib import Path

from endpoint_functions.common.atomic import replacing
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.keys import read_key, read_or_make_key
from orchestrator.endpoints.addresses import as_address
from orchestrator.endpoints.records import RECORDS, Record, find, readable_records
from orchestrator.support.home import home

KEY = "key.pem"
DESCRIPTION = "site.json"


def folder_for(name: str) -> Path:
    return home() / "locked" / RECORDS.path(name).stem


def locked_folder(name: str) -> Path:
    """The folder of an endpoint that was locked from this account."""
    record = find(name)
    if record.holds_key:
        return folder_for(record.name)
    if record.options is None:
        raise FedspanError(
            f"{record.name!r} only names an endpoint that someone else runs. "
            "Its operator must run this command, at that site"
        )
    raise FedspanError(
        f"endpoint {record.name!r} is not locked, so it runs whatever it is sent. "
        f"Lock it with: fedspan endpoint register {record.name} --locked"
    )


def logged_folder(name: str) -> Path:
    """As `locked_folder`, or that of an endpoint which was removed and has left its log."""
    if name not in RECORDS.names() and not as_address(name) and folder_for(name).is_dir():
        return folder_for(name)
    return locked_folder(name)


def prepare(record: Record, workspace: str) -> str:
    """Make the folder and the key unless they are there, and return the public key."""
    folder = folder_for(record.name)
    if folder.resolve().is_relative_to(Path(workspace).resolve()):
        raise FedspanError(
            f"the key and the approvals would lie in {folder}, inside the workspace, which tasks "
            "write to and which may be purged. Choose another --workspace"
        )
    return check_key(record) if record.holds_key else make_key(folder)


def make_key(folder: Path) -> str:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.chmod(0o700)
    return read_or_make_key(folder / KEY).public


def check_key(record: Record) -> str:
    """Researchers and other sites hold the address, so a lost key is never made anew."""
    path = folder_for(record.name) / KEY
    if not path.exists():
        raise FedspanError(
            f"the key {path} is gone. Restore it from a backup, or get a new key and address with "
            f"`fedspan endpoint remove {record.name}` and `fedspan endpoint register`"
        )
    public = read_key(path).public
    if public != record.public_key:
        raise FedspanError(
            f"{path} is not the key in the address of endpoint {record.name!r}. "
            "Restore it from a backup"
        )
    path.chmod(0o600)  # a restore may have opened it to others
    return public


def retire(record: Record) -> list[str]:
    """Revoke every study, and set the key aside. The log and the budgets stay."""
    from endpoint_functions.locked.approvals import revoke_all

    folder = folder_for(record.name)
    revoked = revoke_all(folder)
    if (folder / KEY).exists():
        (folder / KEY).rename(folder / f"retired-{time.time_ns()}.pem")
    return revoked


def describe(
    folder: Path, endpoint: str | None, name: str, workspace: str, proof: Path | None = None
) -> None:
    """Tell the gate which endpoint it serves. A new endpoint has no id until it has started.

    `proof` is where the endpoint records a passed test of its lock. Format 1 names none.
    """
    site = {"format": 2, "endpoint": endpoint, "name": name, "workspace": workspace}
    site["proof"] = str(proof) if proof else None
    with replacing(folder / DESCRIPTION, 0o600) as file:
        file.write(json.dumps(site, indent=2).encode())


def warnings(record: Record) -> list[str]:
    """An open endpoint runs any code as this account, and that code can read every key here."""
    if record.holds_key:
        others = [other for other in readable_records() if other.options and not other.holds_key]
    else:
        others = [record] if any((home() / "locked").glob(f"*/{KEY}")) else []
    return [
        f"Endpoint {other.name!r} is not locked. Whoever may submit to it can read and change this "
        f"account's data, and the keys and approvals in {home() / 'locked'}"
        for other in others
    ]
