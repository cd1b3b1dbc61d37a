"""Whether a process is writing to a run folder, told without torch.

On the run's own host its lock tells. Many cluster file systems keep locks within one node, so for
other hosts the writer also touches run.json as a pulse.
"""

import contextlib
import os
import platform
import threading
import time
from pathlib import Path
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.locks import LockBusyError, NoLocksError, locked
from orchestrator.storage.files import LOCK, RUN, read_info

UNDER_WAY = ("starting", "running")
PULSE_SECONDS = 10.0
SILENCE_SECONDS = 90.0
"""NFS may show a file's old time for a minute."""


def folder_lock(folder: Path, timeout: float) -> contextlib.AbstractContextManager[object]:
    """Held by whichever process writes to the run."""
    return locked(folder / LOCK, timeout, fix="Keep the run where they can, as on scratch")


class Pulse:
    def __init__(self, folder: Path) -> None:
        self._stopped = threading.Event()
        threading.Thread(
            target=self._beat, args=[folder], name="fedspan-pulse", daemon=True
        ).start()

    def _beat(self, folder: Path) -> None:
        while not self._stopped.wait(PULSE_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(folder / RUN)

    def stop(self) -> None:
        self._stopped.set()


def silence(folder: Path) -> float:
    """Seconds since the last sign of life."""
    return max(0.0, time.time() - (folder / RUN).stat().st_mtime)


def is_live(folder: Path) -> bool:
    info = read_info(folder)
    if info.get("status") not in UNDER_WAY:
        return False
    try:
        with folder_lock(folder, timeout=0):
            if info.get("host", platform.node()) == platform.node():
                return False
    except LockBusyError:
        return True
    except (OSError, NoLocksError):  # as in someone else's folder: the lock cannot be tried
        pass
    return silence(folder) < SILENCE_SECONDS


def refuse_live(folder: Path) -> None:
    if not is_live(folder):
        return
    info = read_info(folder)
    process = f", as process {info['pid']} on {info['host']}" if "pid" in info else ""
    elsewhere = info.get("host", platform.node()) != platform.node()
    wait = f", or if it was just killed there, wait {SILENCE_SECONDS:g} s" if elsewhere else ""
    raise FedspanError(f"the run in {folder} is still going{process}. Stop it first{wait}")


def read_current_info(folder: Path) -> dict[str, Any]:
    """The run's description, in which one that is under way with no process is "killed"."""
    live = is_live(folder)  # first, so that a run that ends just now is not taken for killed
    info = read_info(folder)
    return info | {"status": "killed"} if info.get("status") in UNDER_WAY and not live else info
