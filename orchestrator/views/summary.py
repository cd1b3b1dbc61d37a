"""How a run stands, in the words that every screen uses."""

from collections.abc import Sequence
from functools import cached_property

from orchestrator.storage.contents import Results
from orchestrator.storage.liveness import UNDER_WAY
from orchestrator.support.formatting import Row, shown_metrics, title
from orchestrator.views.faults import Fault, faults_in
from orchestrator.views.figures import Figure, figures_of, omissions
from orchestrator.views.protection import safeguards


class Summary:
    """What a screen must say of a run, so that no two of them can disagree.

    The cards, the terminal, the log, `fedspan status` and the report each build one from `Results`
    and only lay it out. It is one moment's view: a live screen builds another for its next frame.
    """

    def __init__(self, results: Results) -> None:
        self.results = results
        self.status: str = results.info["status"]
        self.under_way = self.status in UNDER_WAY
        self.done = len(results.history)
        self.round = self.done if self.under_way else results.kept_round
        """The round that the figures speak of: the latest, or at the end the kept model's."""
        self.history: Sequence[Row] = results.history[: self.round]
        """Up to that round."""

    @cached_property
    def faults(self) -> list[Fault]:
        return faults_in(self.results.outline)

    @property
    def label(self) -> str:
        has_own_alarm = self.status in ("failed", "killed")
        return f"{self.status} with faults" if self.faults and not has_own_alarm else self.status

    @property
    def tone(self) -> str:
        """The status, or "warning" where its colour would look too good."""
        return self.status if self.label == self.status else "warning"

    @cached_property
    def figures(self) -> list[Figure]:
        """The losses and the main metric."""
        return figures_of(self.history, shown_metrics(self.results.history))

    @property
    def omissions(self) -> list[str]:
        return omissions(self.results, self.figures)

    @property
    def stopped_because(self) -> str | None:
        """A resumed run's folder holds the earlier reason until this launch ends."""
        return self.results.info.get("stopped_because") if self.status == "stopped" else None

    @property
    def outcome(self) -> list[str]:
        """Why the run stopped, and which model it keeps if that is a matter of choice."""
        info, best, sentences = self.results.info, self.results.best, []
        if self.stopped_because:
            sentences.append(f"It stopped because {self.stopped_because}.")
        if best is None:
            return sentences
        which = f"round {best.round:,}, which had the lowest {title(best.metric or 'loss')}"
        if self.under_way:
            return [f"The best model so far is that of {which}."]
        sentences.append(f"The kept model is that of {which}.")
        if info.get("personal") and best.round < self.done:
            sentences.append("The clients' own models are those of the last round.")
        return sentences

    @property
    def safeguards(self) -> list[str]:
        return safeguards(self.results)
