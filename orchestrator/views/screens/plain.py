"""Plain lines, for a log."""

import time

from orchestrator.support.formatting import Row, duration, shown_metrics
from orchestrator.support.privacy_text import rounded_up
from orchestrator.views.figures import figures_of, in_words, omissions
from orchestrator.views.screens.base import Screen
from orchestrator.views.snapshot import ProgressSnapshot

FIRST_ROUNDS = 20
"""Each of these gets a line. Later ones get at most one every `LINE_SECONDS`."""
LINE_SECONDS = 2.0
FIRST_SILENCE, LONGEST_SILENCE = 30.0, 3600.0


class PlainScreen(Screen):
    """A line for each round, and one now and then while a round takes long."""

    pause = 0.0

    def __init__(self, snapshot: ProgressSnapshot) -> None:
        super().__init__(snapshot)
        self._rounds_printed = snapshot.rounds_before
        self._last_printed, self._silence = time.monotonic(), FIRST_SILENCE
        self.say(f"run folder: {snapshot.progress.folder}")

    def draw(self) -> None:
        snapshot, quiet = self.snapshot, time.monotonic() - self._last_printed
        if self._rounds_printed < snapshot.done:
            self._print_rounds(with_last=quiet >= LINE_SECONDS)
        elif quiet >= self._silence:
            self._print_wait()

    def close(self) -> None:
        snapshot = self.snapshot
        self._print_rounds(with_last=True)
        super().close()
        summary = snapshot.summary()
        self.say(f"{summary.label} after {snapshot.position}, in {duration(snapshot.elapsed)}")
        lines = [*(fault.sentence for fault in summary.faults), *summary.outcome]
        if any(shown.round != summary.done for shown in summary.figures):  # else they stand above
            lines += [*in_words(summary.figures), *summary.omissions]
        for line in [*lines, *summary.safeguards, *snapshot.way_on.splitlines()]:
            self.say(f"  {line}")

    def _print_rounds(self, *, with_last: bool) -> None:
        history = self.snapshot.progress.history
        records = history[self._rounds_printed : self.snapshot.rounds_before + FIRST_ROUNDS]
        if with_last and self._rounds_printed + len(records) < len(history):
            records.append(history[-1])
        for record in records:
            self.say(self._line(record))
            self._rounds_printed = record["round"]
            self._last_printed, self._silence = time.monotonic(), FIRST_SILENCE

    def _line(self, record: Row) -> str:
        results = self.snapshot.results()
        # The round's own figures may all be NaN, and then do not tell which is the main one.
        figures = figures_of([record], shown_metrics([results.history[0], record]))
        parts = list(map(str, figures))
        if record.get("epsilon") is not None:
            parts.append(f"epsilon {rounded_up(record['epsilon'])}")
        parts.append(duration(record["seconds"]))
        if left := self.snapshot.seconds_left:
            parts.append(f"about {duration(left)} left")
        line = f"round {record['round']}/{self.snapshot.progress.rounds}: {', '.join(parts)}"
        gaps = " ".join(omissions(results, figures))
        return f"{line}. {gaps}" if gaps else line

    def _print_wait(self) -> None:
        """Tell a long round from a hung one, ever less often."""
        snapshot = self.snapshot
        sites, others = snapshot.sites()
        states = [
            f"{name} {site.state} ({site.note})" if site.note else f"{name} {site.state}"
            for name, site in sites.items()
        ]
        stage = (
            "starting"
            if snapshot.progress.status == "starting"
            else f"in round {snapshot.done + 1}"
        )
        listed = ", ".join(filter(None, [*states, others]))
        self.say(f"{stage} for {duration(snapshot.seconds_in_round)}: {listed}")
        self._last_printed, self._silence = (
            time.monotonic(),
            min(2 * self._silence, LONGEST_SILENCE),
        )
