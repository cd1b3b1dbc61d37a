"""Showing a run's progress while it trains."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from orchestrator.support.progress import Progress, log
from orchestrator.views.kernel import kernel_shell
from orchestrator.views.screens.base import Screen
from orchestrator.views.screens.plain import PlainScreen
from orchestrator.views.snapshot import ProgressSnapshot

DRAWING_SHARE = 1 / 150
"""The part of a run's time that drawing may take. A slower frame is drawn less often."""

ScreenMaker = Callable[[ProgressSnapshot], Screen]
_chosen: ContextVar[ScreenMaker | None] = ContextVar("screen", default=None)


@contextmanager
def shown_on(screen: ScreenMaker) -> Iterator[None]:
    """For the runs that begin within it."""
    token = _chosen.set(screen)
    try:
        yield
    finally:
        _chosen.reset(token)


class LiveView:
    """Shows one run in a notebook, a terminal or a log, and takes over the run's warnings.

    It owns the snapshot and the screen. The thread that trains calls `refresh` several times a
    second, so that must be cheap.
    """

    def __init__(self, progress: Progress, *, background: bool = False) -> None:
        self._snapshot = ProgressSnapshot(progress, background=background)
        self._screen = Screen(self._snapshot)
        self._thread: int | None = None
        self._next_draw = 0.0
        with self._dropping_a_broken_screen():
            self._screen = (_chosen.get() or _screen_class(background))(self._snapshot)
        log.addFilter(self._take_warning)

    def refresh(self) -> None:
        self._thread = threading.get_ident()
        self._snapshot.observe()
        if time.monotonic() < self._next_draw:
            return
        began = time.thread_time()
        with self._dropping_a_broken_screen():
            self._screen.draw()
        pause = max(self._screen.pause, (time.thread_time() - began) / DRAWING_SHARE)
        self._next_draw = time.monotonic() + pause

    def redraw(self) -> None:
        """Draw now, even if the run has ended."""
        with self._dropping_a_broken_screen():
            self._screen.draw()

    def close(self) -> None:
        log.removeFilter(self._take_warning)
        self._snapshot.ended = time.monotonic()
        with self._dropping_a_broken_screen():
            self._screen.close()

    def show_here(self) -> bool:
        """Put the view in the notebook cell that is running. False if it is not in a notebook."""
        return self._screen.show_here()

    def _take_warning(self, record: logging.LogRecord) -> bool:
        """Show this run's warnings. Handlers that the user has set up still get every one."""
        if threading.get_ident() != self._thread or record.levelno < logging.WARNING:
            return True
        text = record.getMessage()
        is_new = self._snapshot.warn(text)
        if log.hasHandlers():
            return True
        if is_new:
            with self._dropping_a_broken_screen():
                self._screen.warn(text)
        return False

    @contextmanager
    def _dropping_a_broken_screen(self) -> Iterator[None]:
        """A closed pipe or a terminal that has hung up ends the view, not the run."""
        try:
            yield
        except OSError:
            broken, self._screen = self._screen, Screen(self._snapshot)
            with suppress(OSError):
                broken.close()  # so that a terminal screen restores stdout and stderr


def _screen_class(background: bool) -> type[Screen]:
    if log.level > logging.INFO or sys.stderr is None or sys.stderr.closed:
        return Screen
    if kernel_shell():
        from orchestrator.views.screens.notebook import NotebookScreen

        return NotebookScreen
    # A view that redraws itself needs the terminal to itself, with no prompt and no second run.
    alone = not background and threading.current_thread() is threading.main_thread()
    if alone and sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        from orchestrator.views.screens.terminal import TerminalScreen

        return TerminalScreen
    return PlainScreen
