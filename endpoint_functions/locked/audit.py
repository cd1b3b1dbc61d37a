"""The audit log: a line of JSON for each request, approval and revocation.

Each line holds the SHA-256 of the line before it, and a second file that of the last. So a line
that is changed, removed or added afterwards shows, unless all that follows is forged too.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

from endpoint_functions.common.atomic import replacing, sync
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.locks import locked
from endpoint_functions.locked import anchor
from endpoint_functions.locked.anchor import LOG

FORMAT = 2
"""Format 1 names no version of fedspan, and no task's settings."""
HEAD = "audit.head"
LOCKS_FIX = "Set FEDSPAN_HOME to a folder where they can, and register the endpoint again"
_NO_LINE = "0" * 64
_LONGEST_LINE = 1 << 16


@dataclass(frozen=True)
class Audit:
    """The log as it was read."""

    entries: list[dict[str, Any]]
    faults: list[str]
    """Signs that it was changed."""
    last_hash: str


def append(folder: Path, **facts: Any) -> None:
    """Return only once the line is on the disk."""
    path, head = folder / LOG, folder / HEAD
    with locked(folder / "audit.lock", 60, fix=LOCKS_FIX):
        is_new = not path.exists()
        if is_new and head.exists():
            raise FedspanError(f"the audit log {path} is gone. Restore it from a backup")
        is_restored = anchor.is_restored(folder)
        with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as log:
            last, is_whole = _last_line(log)
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            entry = {"format": FORMAT, "time": now, "fedspan": version("fedspan"), **facts}
            entry["previous"] = _hash(last)
            if _is_cut_short(folder, last):
                entry["gap"] = True  # or this line would cover the traces
            line = json.dumps(entry).encode()
            log.write(line + b"\n" if is_whole else b"\n" + line + b"\n")
            log.flush()
            os.fsync(log.fileno())
        if is_new:
            sync([path])
        with replacing(head, 0o600) as file:
            file.write(_hash(line).encode())
        if not is_restored:
            anchor.advance(folder)


def read(folder: Path) -> Audit:
    entries: list[dict[str, Any]] = []
    faults, last = [], b""
    with locked(folder / "audit.lock", 60, fix=LOCKS_FIX):
        for number, line in enumerate(_lines(folder / LOG), 1):
            entry = _parsed(line)
            if entry is None:
                faults.append(
                    f"line {number} cannot be read: it was changed, or cut off by a crash"
                )
            elif entry.get("previous") != _hash(last) or entry.get("gap"):
                faults.append(f"a line before line {number} was changed or removed")
            entries += [entry] if entry else []
            last = line
        if _is_cut_short(folder, last):
            faults.append("its last lines were changed or removed")
        elif anchor.is_restored(folder):
            faults.append(
                "the site's folder was restored from a backup, so later lines may be gone"
            )
    return Audit(entries, faults, _hash(last))


def _is_cut_short(folder: Path, last: bytes) -> bool:
    """After a crash the head may name an earlier line, but never one that the log lacks."""
    head = folder / HEAD
    if not head.exists():
        return bool(last) and (_parsed(last) or {}).get("previous") != _NO_LINE
    named = head.read_bytes().decode(errors="replace")
    return named != _hash(last) and named not in map(_hash, _lines(folder / LOG))


def _lines(path: Path) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb") as log:
            yield from (line.removesuffix(b"\n") for line in log)


def _last_line(log: BinaryIO) -> tuple[bytes, bool]:
    """And whether it has its line ending, which a crash may have cut off."""
    log.seek(max(0, log.seek(0, os.SEEK_END) - _LONGEST_LINE))
    tail = log.read()
    return tail.removesuffix(b"\n").rpartition(b"\n")[2], not tail or tail.endswith(b"\n")


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest() if line else _NO_LINE
