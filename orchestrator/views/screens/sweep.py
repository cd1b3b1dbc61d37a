"""One view for all the runs of a sweep: a line that updates itself, or a log's line for each."""

import logging
import sys
import time
import uuid
from pathlib import Path
from typing import Self

from orchestrator.support.formatting import duration, printable
from orchestrator.support.progress import log
from orchestrator.views.kernel import kernel_shell, publish
from orchestrator.views.screens.base import Screen
from orchestrator.views.snapshot import ProgressSnapshot


class SweepView:
    def __init__(self, runs: int, folder: Path) -> None:
        self._runs, self._folder, self._started = runs, folder, time.monotonic()
        self._begun, self._name = 0, ""
        self._said: dict[str, None] = {}
        self._id = uuid.uuid4().hex if kernel_shell() else None
        self._is_shown = log.level <= logging.INFO and not (sys.stderr is None or sys.stderr.closed)
        self._redraws = self._is_shown and (bool(self._id) or sys.stderr.isatty())

    def __enter__(self) -> Self:
        if self._id and self._is_shown:
            publish({"text/plain": ""}, display_id=self._id)
        self.say(f"sweep folder: {self._folder}")
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        took = duration(time.monotonic() - self._started)
        if error is None:
            self.say(f"{self._runs} runs in {took}")
        else:
            farewell = f"To go on, call sweep again with out={str(self._folder)!r}."
            self.say(farewell)
            if isinstance(error, KeyboardInterrupt):
                error.args = (farewell,)

    def begin(self, name: str) -> None:
        self._begun, self._name = self._begun + 1, f"run {self._begun + 1} of {self._runs}: {name}"
        if not self._redraws:
            self.say(self._name)

    def fail(self, cause: str) -> None:
        self.say(f"{self._name} failed: {cause}")

    def screen(self, snapshot: ProgressSnapshot) -> Screen:
        return _RunScreen(snapshot, self)

    def say(self, line: str) -> None:
        """A line that stays. Each is said once, however many runs have the same warning."""
        if line not in self._said:
            self._said[line] = None
            self._write(line, stays=True)

    def show(self, position: str) -> None:
        if self._redraws:
            self._write(f"{self._name}, {position}", stays=False)

    def _write(self, line: str, *, stays: bool) -> None:
        if not self._is_shown:
            return
        if self._id:
            text = "\n".join([*self._said, *([] if stays else [line])])
            publish({"text/plain": printable(text)}, display_id=self._id, update=True)
        else:  # a terminal's last line is cleared, and one that will be again does not wrap
            start, end = ("\r\x1b[K\x1b[?7l", "\x1b[?7h") if not stays else ("\r\x1b[K", "\n")
            print(start * self._redraws + printable(line), end=end, file=sys.stderr, flush=True)


class _RunScreen(Screen):
    def __init__(self, snapshot: ProgressSnapshot, view: SweepView) -> None:
        super().__init__(snapshot)
        self._view = view

    def draw(self) -> None:
        self._view.show(self.snapshot.position)

    def say(self, line: str) -> None:
        self._view.say(line)
