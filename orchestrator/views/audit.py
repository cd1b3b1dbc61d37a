"""A locked site's audit log, for a person to read."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.text import printable
from endpoint_functions.locked.anchor import LOG
from endpoint_functions.locked.approvals import Approval
from endpoint_functions.locked.audit import Audit
from endpoint_functions.privacy.ledger import HELD_OUT, spent
from orchestrator.support.formatting import counted, size

_ASKED = {
    "hello": ("greeting", "versions, devices and free space"),
    "survey": ("survey", "a summary of the data"),
    "train": ("train", "the update"),
    "ask": ("ask", "a further update"),
    "personalize": ("personalize", "this site's own model"),
    "evaluate": ("evaluate", "metrics"),
    "check": ("check", "the time and memory of a step"),
    "describe": ("describe", "statistics of the data"),
    "ledger": ("ledger", "the privacy spent"),
    "call": ("call", "what the function returned"),
    "carry": ("file transfer", "a receipt, or the rest of a large answer"),
    "clear": ("clean-up", "the space freed"),
}
"""What a request is called, and what its answer holds."""
_MASKED_TABLES = (
    "Under a secure sum, metrics and statistics fill masked tables whose size does not depend on "
    "the number of samples. They can be larger than the data."
)


def audit_text(log: Audit, approvals: Sequence[Approval], folder: Path) -> str:
    lines = ["time (UTC)           who               study      what", *map(_line, log.entries), ""]
    lines += [sentence for approval in approvals for sentence in _standing(approval, folder)]
    if any(approval.study.secure_sum for approval in approvals):
        lines.append(_MASKED_TABLES)
    refused = sum(bool(entry.get("refused")) for entry in log.entries)
    lines.append(f"{counted(len(log.entries), 'line')} in {folder / LOG}, {refused:,} refused.")
    if not log.faults:
        lines.append(f"The chain is whole. Its last hash is {log.last_hash}")
    return "\n".join(printable(line).replace("\n", " ") for line in lines)


def _line(entry: dict[str, Any]) -> str:
    time = str(entry.get("time"))[:19].replace("T", " ")
    who, study = (str(entry.get(name) or "-") for name in ("who", "study"))
    asked = str(entry.get("asked") or "request")
    what, told = _ASKED.get(asked, (asked, "an answer"))
    if entry.get("round"):
        what += f", round {entry['round']}"
    if entry.get("refused"):
        reason = str(entry["refused"]).partition(". ")[0]  # the rest is advice to its sender
        what += f": REFUSED: {reason.replace('your key', 'this key')}"
    elif entry.get("failed"):
        what += f": failed with {entry['failed']}"
    elif "left" in entry:
        what += f": sent {size(max(entry['bytes'], entry['files']))}, {told}"
        what += _settings(entry.get("settings", {}))
    elif entry.get("data"):
        what += f", for {entry['data']}"
    return f"{time}  {who[:16]:16}  {study[:9]:9}  {what}"


def _settings(settings: dict[str, Any]) -> str:
    """Those that would show a run made to single patients out."""
    named = (name for name in ("batch_size", "epochs", "steps") if name in settings)
    told = [f"{name} {settings[name]:g}" for name in named]
    told += [f"weights {settings['weights'][:8]}"] if "weights" in settings else []
    return f" ({', '.join(told)})" if told else ""


def _standing(approval: Approval, folder: Path) -> Iterator[str]:
    study, tally = approval.study, approval.evaluation_tally(folder)
    yield f"Study {study.code} is {approval.state}, for {approval.data or 'what its code loads'}."
    if study.privacy:
        ledger = approval.ledger(folder)
        lost = [] if ledger.exists() else [f"Its ledger {ledger} is missing. Approve it again."]
        yield from (f"  {sentence}" for sentence in lost or spending(ledger))
    elif approval.evaluations is not None:
        given = min(tally.stat().st_size if tally.exists() else 0, approval.evaluations)
        yield f"  It has had {given:,} of its {approval.evaluations:,} evaluations."


def spending(ledger: Path) -> list[str]:
    try:
        accounts = spent(ledger) if ledger.exists() else []
    except FedspanError as error:
        return [f"Warning: {error}."]
    return [
        f"{'Evaluation' if account['account'] == HELD_OUT else 'Training'} has spent epsilon "
        f"{account['epsilon']:.3g} of these patients' budget, at delta {account['delta']:g}."
        for account in accounts
    ]
