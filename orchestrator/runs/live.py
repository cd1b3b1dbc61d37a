"""Showing a run's progress while it trains."""

import sys

from orchestrator.runs.progress import Progress


class LiveView:
    """`refresh` is called several times a second by the thread that trains, and must be cheap."""

    def __init__(self, progress: Progress, *, background: bool = False) -> None:
        self._progress = progress
        self._shown = len(progress.history)
        print(f"run folder: {progress.folder}", file=sys.stderr)

    def refresh(self) -> None:
        for record in self._progress.history[self._shown :]:
            figures = [f"{k} {v:.4g}" for k, v in record.items() if isinstance(v, float)]
            print(f"round {record['round']}: {', '.join(figures)}", file=sys.stderr)
        self._shown = len(self._progress.history)

    def close(self) -> None:
        self.refresh()
