"""One output that updates itself, for Jupyter. It needs no widgets."""

import uuid

from orchestrator.support.formatting import printable
from orchestrator.views.figures import in_words
from orchestrator.views.kernel import publish, viewed_in_this_cell
from orchestrator.views.pages import live_card, now
from orchestrator.views.screens.base import Screen
from orchestrator.views.snapshot import ProgressSnapshot


class NotebookScreen(Screen):
    """Updates go by the output's id, so they find their cell whichever one is running."""

    def __init__(self, snapshot: ProgressSnapshot) -> None:
        super().__init__(snapshot)
        self._id = uuid.uuid4().hex
        self._folded = False
        for earlier in viewed_in_this_cell().values():
            earlier.fold()
        self._show()

    def fold(self) -> None:
        """Make way for the cell's next run, unless this one goes on or has an error to show."""
        if not self._folded and self.snapshot.progress.status in ("finished", "stopped"):
            self._folded = True
            self.draw()

    def show_here(self) -> bool:
        if self.snapshot.progress.folder not in viewed_in_this_cell():
            self._show()
        return True

    def draw(self) -> None:
        publish(self._bundle(), display_id=self._id, update=True)

    def warn(self, text: str) -> None:
        """The card lists the snapshot's warnings."""

    def close(self) -> None:
        self.draw()

    def _show(self) -> None:
        viewed_in_this_cell()[self.snapshot.progress.folder] = self
        ended = self.snapshot.ended
        publish(self._bundle(), display_id=self._id)
        if ended != self.snapshot.ended:  # the last update may have passed this output by
            self.draw()

    def _bundle(self) -> dict[str, str]:
        snapshot, summary = self.snapshot, self.snapshot.summary()
        moment = f", as of {now()}" if summary.under_way else ""
        lines = [
            f"{summary.label}: {snapshot.position}{moment}",
            *(fault.sentence for fault in summary.faults),
            *summary.outcome,
            *in_words(summary.figures),
            *summary.omissions,
            *summary.safeguards,
            *snapshot.way_on.splitlines(),
            f"run folder: {snapshot.progress.folder}",
        ]
        card = live_card(snapshot, folded=self._folded)
        return {"text/html": card, "text/plain": printable("\n".join(lines))}
