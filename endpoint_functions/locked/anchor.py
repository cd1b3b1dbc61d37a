"""What a locked site keeps outside its folder, so that it notices when that is restored.

The anchor holds the log's length with a hash of its end, a copy of each ledger, and the record of
used masks. None of these may ever go back in time, so it is left out of backups.
"""

import hashlib
import os
from pathlib import Path

from endpoint_functions.common.atomic import replacing, sync

FORMAT = 1
LOG, LEDGERS = "audit.jsonl", "ledgers"
_MARK, _HAS_ANCHOR = "log", "anchored"
_END_BYTES = 4096


def anchor_of(folder: Path) -> Path:
    return folder.parent.with_name("anchors") / folder.name


def is_lost(folder: Path) -> bool:
    """As when the site's folder was restored on a new machine."""
    return (folder / _HAS_ANCHOR).exists() and not (anchor_of(folder) / _MARK).exists()


def is_restored(folder: Path) -> bool:
    """The anchor is read first and the records only grow, so this needs no lock."""
    try:
        mark = (anchor_of(folder) / _MARK).read_bytes()
        size = int(mark.split()[1])
    except FileNotFoundError:
        return is_lost(folder)
    except (IndexError, ValueError):
        return True
    return mark != _mark(folder, size) or any(
        ledger.exists() and _is_behind(ledger, copy) for ledger, copy in _copies(folder)
    )


def advance(folder: Path) -> None:
    """Take the records as they are now to be the latest."""
    anchor = anchor_of(folder)
    for each in (anchor.parent, anchor, anchor / LEDGERS):
        each.mkdir(mode=0o700, exist_ok=True)
    for ledger in (folder / LEDGERS).glob("*.jsonl"):
        if _is_behind(anchor / LEDGERS / ledger.name, ledger):
            _copy(ledger, anchor / LEDGERS / ledger.name)
    with replacing(anchor / _MARK, 0o600) as file:
        file.write(_mark(folder, (folder / LOG).stat().st_size))
    if not (folder / _HAS_ANCHOR).exists():
        sync([anchor / _MARK], folders=[anchor, anchor.parent])
        (folder / _HAS_ANCHOR).touch(0o600)


def mend_ledgers(folder: Path) -> None:
    """Put back each ledger that is lost, or older than its copy."""
    for ledger, copy in _copies(folder):
        if _is_behind(ledger, copy):
            ledger.parent.mkdir(mode=0o700, exist_ok=True)
            _copy(copy, ledger)


def take_in_masks(folder: Path) -> None:
    """Version 0.2 kept their record in the site's folder."""
    masks = anchor_of(folder) / "masks"
    for record in (folder / "masks").glob("*"):
        masks.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (masks / record.name).exists():
            _copy(record, masks / record.name)
        record.unlink()


def _mark(folder: Path, size: int) -> bytes:
    end = b""
    if (folder / LOG).exists():
        with (folder / LOG).open("rb") as log:
            end = os.pread(log.fileno(), min(size, _END_BYTES), max(0, size - _END_BYTES))
    return f"{FORMAT} {size} {hashlib.sha256(end).hexdigest()}".encode()


def _copies(folder: Path) -> list[tuple[Path, Path]]:
    copies = (anchor_of(folder) / LEDGERS).glob("*.jsonl")
    return [(folder / LEDGERS / copy.name, copy) for copy in copies]


def _is_behind(ledger: Path, other: Path) -> bool:
    """By their whole entries, as a kill may have left a part of one."""
    if not ledger.exists():
        return True
    if other.stat().st_size == ledger.stat().st_size:
        return False
    return other.read_bytes().count(b"}") > ledger.read_bytes().count(b"}")


def _copy(source: Path, target: Path) -> None:
    with replacing(target, 0o600) as file:
        file.write(source.read_bytes())
    sync([target])
