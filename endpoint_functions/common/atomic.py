"""Writing files so that each appears whole or not at all."""

import json
import os
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """The file has `mode`, less the umask, from its first byte."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(files: Iterable[Path], folders: Iterable[Path] = ()) -> None:
    """Make files outlast a power cut, with their names. `folders` are others that are new."""
    holders = {folder.parent for folder in folders}
    for path in files:
        _sync(path)
        holders.add(path.parent)
    for folder in holders:
        with suppress(OSError):  # some network file systems cannot sync a folder
            _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Freeing a large file's blocks takes long, and falls to whoever closes it last: a thread."""
    with suppress(FileNotFoundError):
        held = path.open("rb") if path.stat().st_size > 1 << 26 else None
        try:
            path.unlink()
        finally:
            if held:
                threading.Thread(target=held.close, daemon=True).start()


def remove_drafts(folder: Path) -> None:
    """What `replacing` left behind when it was killed."""
    for draft in folder.glob(f"*.{'[0-9a-f]' * 8}.draft"):
        draft.unlink()


def write_json(path: Path, value: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value).encode())


def link(source: Path, target: Path) -> None:
    """Give an immutable file a second name, copying it only across file systems."""
    try:
        os.link(source, target)
    except FileExistsError:
        return
    except OSError:
        with source.open("rb") as original, replacing(target) as copy:
            shutil.copyfileobj(original, copy, 1 << 22)
