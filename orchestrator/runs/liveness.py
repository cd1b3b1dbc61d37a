"""Whether a process is writing to a run folder, told without torch."""

import platform
from pathlib import Path

import filelock

from endpoint_functions.errors import FedspanError
from orchestrator.runs.files import LOCK, read_info


def is_live(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / LOCK, timeout=0):
            return False
    except filelock.Timeout:
        return True


def refuse_live(folder: Path) -> None:
    if is_live(folder):
        info = read_info(folder)
        raise FedspanError(
            f"the run in {folder} is still going, as process {info.get('pid')} on "
            f"{info.get('host', platform.node())}. Stop it first"
        )
