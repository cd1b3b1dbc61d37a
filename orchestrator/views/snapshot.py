"""What a live view shows, worked out from a run's progress."""

import re
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.storage.contents import Results
from orchestrator.support.formatting import duration, printable
from orchestrator.support.progress import Progress, SiteStatus
from orchestrator.views.names import site_names
from orchestrator.views.summary import Summary

MOST_SITES = 10
MOST_WARNINGS = 1000
_AT_REST = ("done", "failed")


@dataclass
class Notice:
    """The latest of the warnings that differ only in their numbers, and how many there were."""

    text: str
    count: int = 0


class ProgressSnapshot:
    """A run's `Progress` as a screen shows it: its position, time left, sites and warnings.

    `LiveView` owns one and keeps it current, and every screen reads it. The time left is worked
    out here and not by `rich`, so that a log and a notebook get it without loading that library.
    """

    def __init__(self, progress: Progress, *, background: bool = False) -> None:
        self.progress, self.background = progress, background
        self.rounds_before = len(progress.history)
        """The rounds that were there before this start or resume."""
        self.notices: dict[str, Notice] = {}
        self.ended: float | None = None
        self._round_ends: deque[tuple[float, int]] = deque(maxlen=50)
        """When each recent round ended, and how many were done by then."""

    def observe(self) -> None:
        """Note when rounds end. The clock also counts what their records omit, such as on_round."""
        done = len(self.progress.history)
        already_noted = self._round_ends and self._round_ends[-1][1] == done
        if self.progress.status == "running" and not already_noted:
            self._round_ends.append((time.monotonic(), done))

    def warn(self, text: str) -> bool:
        """Keep a warning. False if it repeats an earlier one with other numbers."""
        text = printable(text, 2000)
        kind = re.sub(r"(?<![\w'/.-])\d+", "", text)
        count = self.notices.pop(kind, Notice(text)).count + 1
        self.notices[kind] = Notice(text, count)
        if len(self.notices) > MOST_WARNINGS:
            del self.notices[next(iter(self.notices))]
        return count == 1

    def results(self) -> Results:
        """A copy, since a background run goes on meanwhile."""
        progress = self.progress
        keys = ("status", "rounds", "error", "stopped_because")
        info = progress.info | {key: getattr(progress, key) for key in keys}
        best = progress.best  # before the history, which then holds its round
        return Results(progress.folder or Path(), info, progress.history[:], [], best)

    def summary(self) -> Summary:
        return Summary(self.results())

    @property
    def short_names(self) -> Mapping[str, str]:
        earlier = (site["name"] for site in self.progress.info.get("sites", ()))
        return site_names([*self.progress.sites, *earlier])

    @property
    def way_on(self) -> str:
        """In the foreground, the error or the interrupt tells it."""
        return self.summary().way_on if self.background and self.ended else ""

    @property
    def done(self) -> int:
        return len(self.progress.history)

    @property
    def elapsed(self) -> float:
        return (self.ended or time.monotonic()) - self.progress.started

    @property
    def seconds_in_round(self) -> float:
        began = self._round_ends[-1][0] if self._round_ends else self.progress.started
        return time.monotonic() - began

    @property
    def seconds_left(self) -> float | None:
        ends = list(self._round_ends)
        if self.ended or len(ends) < 2:
            return None
        # The first round also pays for imports and loading, so it counts only while it is alone.
        began, before = ends[1] if len(ends) > 2 else ends[0]
        now, done = ends[-1]
        pace = (now - began) / (done - before)
        return max(0, pace * (self.progress.rounds - done) - min(self.seconds_in_round, pace))

    @property
    def position(self) -> str:
        return f"round {self.done:,} of {self.progress.rounds:,}"

    @property
    def timing(self) -> str:
        left = self.seconds_left
        ahead = f", about {duration(left)} left" if left else ""
        return duration(self.elapsed) + ahead

    def sites(self) -> tuple[dict[str, SiteStatus], str]:
        """The sites to list, and a count of the others. Troubled and busy ones are listed first."""
        progress = self.progress
        events = [event for record in progress.history[-1:] for event in record["events"]]
        if progress.error:
            events = progress.info.get("ending") or []
        absent = {event["site"] for event in events if event["kind"] == "absent"}
        sites = {
            name: self._as_shown(name, site, was_absent=name in absent)
            for name, site in self.progress.sites.items()
        }

        def troubled_first(name: str) -> tuple[bool, bool, bool]:
            site = sites[name]
            return site.state not in ("failed", "absent"), not site.note, site.state == "done"

        listed = set(sorted(sites, key=troubled_first)[:MOST_SITES])
        others = Counter(site.state for name, site in sites.items() if name not in listed)
        states = ", ".join(f"{count} {state}" for state, count in others.most_common())
        return (
            {name: site for name, site in sites.items() if name in listed},
            f"and {others.total()} more: {states}" if others else "",
        )

    def _as_shown(self, name: str, site: SiteStatus, *, was_absent: bool) -> SiteStatus:
        state = site.state
        if self.ended and state not in _AT_REST:
            state = "done" if self.progress.status == "finished" else "stopped"
        if was_absent and state in _AT_REST:
            state = "absent"  # nobody knows that it failed, or that it is done
        note = site.note.removeprefix(f"site {name!r}").lstrip(":, ")
        return replace(site, state=state, note=printable(" ".join(note[:300].split()), 200))
