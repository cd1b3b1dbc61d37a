"""How a run stands right now. The loop writes it, and views and handles read it."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from endpoint_functions.wire.messages import Json

log = logging.getLogger("fedspan")

_WORK = {"survey": "loading", "evaluate": "evaluating"}


@dataclass
class SiteStatus:
    state: str = "queued"
    """queued, receiving, loading, training, evaluating, sending, done or failed."""
    device: str = ""
    note: str = ""
    """The latest trouble, if any."""

    def follow(self, state: str, retries: list[str], kind: str = "") -> None:
        """Take the state of the site's task. A transport calls any work at a site training."""
        if self.state == "failed" and kind == "evaluate":
            return  # that it can still evaluate must not hide that it failed to train
        if self.state == "queued":
            self.note = ""  # what its scheduler said
        self.state = _WORK.get(kind, state) if state == "training" else state
        self.note = retries[-1] if retries else self.note


class Best(NamedTuple):
    """The round whose model `patience` keeps, and the loss that chose it."""

    round: int
    metric: str | None


@dataclass
class Progress:
    rounds: int
    sites: dict[str, SiteStatus]
    folder: Path | None = None
    status: str = "starting"
    """starting, running, finished, stopped, interrupted or failed."""
    error: str | None = None
    error_is_below: bool = False
    """Whether the notebook shows the error under the card, which then need not repeat it."""
    history: list[Json] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    info: Json = field(default_factory=dict)
    """The run's description, which the run folder keeps current."""
    best: Best | None = None
    stopped_because: str | None = None
    """Why the run ended before its last round, as a clause."""
