"""How a run stands right now. The loop writes it, and views and handles read it."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

from endpoint_functions.wire.messages import Json

log = logging.getLogger("fedspan")


@dataclass
class SiteStatus:
    state: str = "queued"
    """queued, receiving, training, sending, done or failed."""
    device: str = ""
    note: str = ""
    """The latest trouble, if any."""


@dataclass
class Progress:
    rounds: int
    sites: dict[str, SiteStatus]
    folder: Path | None = None
    status: str = "starting"
    """starting, running, finished, stopped, interrupted or failed."""
    history: list[Json] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
