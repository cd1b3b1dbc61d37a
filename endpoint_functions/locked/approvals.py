"""The studies that a site has approved, each bound to the data as its operator was shown it."""

import getpass
import json
import os
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from endpoint_functions.common.atomic import replacing, sync
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.locked import anchor, audit, budgets
from endpoint_functions.study.profile import Profile
from endpoint_functions.study.terms import Closed, Study, has_passed, sha256_of

PATIENTS = r"^[a-z0-9_-]{0,64}$"
_LOST_KEY = "key-without-masks"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


class Approval(Closed, frozen=True):
    """It stays after it is revoked, so that the next study can be compared with it."""

    format: Literal[1, 2] = 2
    """One of format 1 covers only a path, and waits until its operator has seen the data."""
    study: Study
    data: str | None
    """An absolute path. A study whose own code loads the data may do without."""
    paths: dict[str, str]
    patients: Annotated[str, Field(pattern=PATIENTS)] = ""
    """The operator's name for other patients than the site's usual ones."""
    rules: int | None = None
    """Those by which 0.2 read the data and held rows out, if this study began then."""
    fingerprint: str = ""
    profile: str = ""
    evaluations: int | None = None
    """How many it allows, where no budget limits them."""
    approved: str = Field(default_factory=now)
    revoked: str | None = None
    successor: str | None = None
    """The study whose approval suspended this one."""

    @property
    def binding(self) -> str:
        """The same for a study that is only renewed, whose runs can therefore go on."""
        terms = self.study.model_dump(exclude={"expires"})
        return sha256_of([terms, self.data, self.paths])[:32]

    @property
    def last_day(self) -> str:
        a_year_on = datetime.fromisoformat(self.approved) + timedelta(days=365)
        return self.study.expires or a_year_on.date().isoformat()

    @property
    def state(self) -> str:
        if self.revoked:
            return "suspended" if self.successor else "revoked"
        if not self.profile:
            return "waiting for confirmation"
        return "expired" if has_passed(self.last_day) else "in force"

    def ledger(self, folder: Path) -> Path:
        """One for the site's patients, whichever study reads them and from whichever file."""
        if not self.profile:
            return budgets.ledger_of_path(folder, self.data)
        return budgets.ledger_of(folder, self.patients)

    def evaluation_tally(self, folder: Path) -> Path:
        """A file with a byte for each evaluation."""
        return folder / "approvals" / f"{self.study.code}.evaluations"


def all_approvals(folder: Path) -> list[Approval]:
    """The latest comes last."""
    found = []
    for path in (folder / "approvals").glob("*.json"):
        try:
            approval = _parsed(path.read_bytes())
        except ValidationError:
            approval = None
        if approval is None or approval.study.code != path.stem:
            raise FedspanError(
                f"the approval {path} is damaged, or from a newer fedspan. Delete it, and approve "
                "its study again"
            )
        found.append(approval)
    return sorted(found, key=lambda approval: approval.approved)


def profile_path(folder: Path, profile: str) -> Path:
    return folder / "profiles" / f"{profile}.json"


def read_profile(folder: Path, profile: str) -> Profile:
    path = profile_path(folder, profile)
    try:
        return _profile_at(path, path.stat().st_mtime_ns)
    except (OSError, ValidationError):
        raise FedspanError(f"{path} is lost or damaged. Approve its study again") from None


def displaced_by(approval: Approval, earlier: list[Approval]) -> list[Approval]:
    """A budget is the total for its patients only while no other study runs on them."""
    return [
        other
        for other in earlier
        if other.state == "in force"
        and other.study.code != approval.study.code
        and other.patients == approval.patients
        and (approval.study.is_private or other.study.is_private)
    ]


def refuse_used_masks(folder: Path, study: Study, key: str) -> None:
    """Masks that cover two values give both away, and only the anchor knew which were used."""
    lost = anchor.anchor_of(folder) / _LOST_KEY
    is_unknown = anchor.is_lost(folder) or (lost.exists() and lost.read_text() == key)
    has_masked = any(
        one.study.secure_sum and one.study.site_with(key) for one in all_approvals(folder)
    )
    if study.secure_sum and is_unknown and has_masked:
        raise FedspanError(
            "nothing is approved, as this site no longer knows which masks its key has used in a "
            f"secure sum. Get a new key with `fedspan endpoint remove {folder.name}` and "
            "`fedspan endpoint register`, and ask for a study with the new address"
        )


def approve(folder: Path, approval: Approval, key: str, *, rows_moved: bool) -> None:
    """Its profile is stored. `rows_moved` says that a patient may be held out who was not."""
    if anchor.is_restored(folder):
        _recover(folder, key)
    anchor.mend_ledgers(folder)
    anchor.take_in_masks(folder)
    earlier, ledger = all_approvals(folder), approval.ledger(folder)
    if not ledger.exists():
        _begin_ledger(folder, approval, earlier)
    if rows_moved:
        budgets.join_accounts(ledger)
    for other in displaced_by(approval, earlier):
        ended = other.model_copy(update={"revoked": now(), "successor": approval.study.code})
        _record(folder, ended, "suspend")
    _record(folder, approval, "approve")
    approval.evaluation_tally(folder).unlink(missing_ok=True)


def revoke(folder: Path, approval: Approval) -> None:
    _record(folder, approval.model_copy(update={"revoked": now(), "successor": None}), "revoke")


def revoke_all(folder: Path) -> list[str]:
    standing = [approval for approval in all_approvals(folder) if not approval.revoked]
    for approval in standing:
        revoke(folder, approval)
    return [approval.study.code for approval in standing]


def _begin_ledger(folder: Path, approval: Approval, earlier: list[Approval]) -> None:
    """It starts from what version 0.2 kept by path. A lost ledger counts as wholly spent."""
    own = [one for one in earlier if one.profile and one.patients == approval.patients]
    by_path = [one for one in earlier if not one.profile]
    if approval.patients:
        inherited = [budgets.ledger_of_path(folder, approval.data)]
    else:
        others = {budgets.ledger_of_path(folder, one.data) for one in earlier if one.patients}
        inherited = sorted(
            {*budgets.ledgers_of_paths(folder), *(a.ledger(folder) for a in by_path)} - others
        )
    own += [one for one in by_path if one.ledger(folder) in inherited]
    lost = [one.study for one in own if not one.ledger(folder).exists()]
    budgets.begin(approval.ledger(folder), [path for path in inherited if path.exists()])
    budgets.forfeit(approval.ledger(folder), lost)


def _recover(folder: Path, key: str) -> None:
    """After a restore, any study may have been revoked since, and any budget spent."""
    revoke_all(folder)
    if anchor.is_lost(folder):
        approvals = all_approvals(folder)
        for ledger in {approval.ledger(folder) for approval in approvals}:
            studies = [one.study for one in approvals if one.ledger(folder) == ledger]
            budgets.begin(ledger, [])
            budgets.forfeit(ledger, studies)
        anchor.anchor_of(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        (anchor.anchor_of(folder) / _LOST_KEY).write_text(key)
    anchor.mend_ledgers(folder)
    audit.append(folder, who=_operator(), asked="restore", study=None)
    anchor.advance(folder)


def _record(folder: Path, approval: Approval, action: str) -> None:
    """Whichever step fails, no study is in force that the log does not show."""
    study = approval.study
    facts: dict[str, Any] = {"who": _operator(), "asked": action, "study": study.code}
    facts |= approval.model_dump(include={"data", "patients", "fingerprint", "profile"})
    if not approval.revoked:
        audit.append(folder, **facts, without_privacy=not study.is_private)
    store(folder / "approvals" / f"{study.code}.json", approval)
    if approval.revoked:
        audit.append(folder, **facts)


def store(path: Path, record: Approval | Profile) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with replacing(path, 0o600) as file:
        file.write(json.dumps(record.model_dump(), indent=1).encode())
    sync([path], folders=[path.parent])


def _operator() -> str:
    """Under sudo, the person and not the endpoint's account."""
    return os.environ.get("SUDO_USER") or getpass.getuser()


@lru_cache(maxsize=64)
def _parsed(content: bytes) -> Approval:
    return Approval.model_validate_json(content)


@lru_cache(maxsize=8)
def _profile_at(path: Path, changed: int) -> Profile:
    return Profile.model_validate_json(path.read_bytes())
