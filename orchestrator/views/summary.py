"""How a run stands, in the words that every screen uses."""

import re
import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from orchestrator.storage.contents import Results
from orchestrator.storage.files import EXPERIMENT
from orchestrator.storage.liveness import UNDER_WAY
from orchestrator.support.formatting import Row, printable, saved, shown_metrics, title
from orchestrator.views.faults import Fault, faults_in, rounds_named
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

    @property
    def name(self) -> str:
        """What tells it from the runs beside it, as "logistic, FedAvg, fold 2"."""
        info = self.results.info
        if not (settings := info.get("settings")):
            return ""
        fold = re.search(r"\)\.fold\((\d+)", " ".join(data_settings(info)[:1]))
        seed = settings["seed"] != "0" and f"seed {settings['seed']}"
        parts = model_name(info), algorithm_name(info), fold and f"fold {fold[1]}", seed
        return ", ".join(filter(None, parts))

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
    def resumes(self) -> list[str]:
        """The failures that it was resumed after. They cost time, and leave the model as it is."""
        rounds: dict[str, set[int]] = {}
        for ending in self.results.info.get("resumed_after", ()):
            rounds.setdefault(ending["status"], set()).add(ending["round"])
        return [
            f"It {'was killed' if status == 'killed' else status} in {rounds_named(own)}, and was "
            "resumed."
            for status, own in rounds.items()
        ]

    @property
    def way_on(self) -> str:
        """How to resume, unless the run came to an end that its settings asked for."""
        meant = self.stopped_because and "stop()" not in self.stopped_because
        if self.under_way or self.status == "finished" or meant:
            return ""
        return resume_advice(self.results.folder, self.status, self.done)

    @property
    def outcome(self) -> list[str]:
        """How it came to its end, and which model it keeps if that is a matter of choice."""
        info, best, sentences = self.results.info, self.results.best, self.resumes
        if self.stopped_because:
            sentences.append(f"It stopped because {self.stopped_because}.")
        if best is None:
            return sentences
        which = f"round {best.round:,}, which had the lowest {title(best.metric or 'loss')}"
        if self.under_way:
            return [*sentences, f"The best model so far is that of {which}."]
        sentences.append(f"The kept model is that of {which}.")
        if info.get("personal") and best.round < self.done:
            sentences.append("The clients' own models are those of the last round.")
        return sentences

    @property
    def safeguards(self) -> list[str]:
        return safeguards(self.results)


def model_name(info: Row) -> str:
    named = info.get("model")
    return printable(named["name"], 80) if named else _own_name(info["settings"].get("model", ""))


def algorithm_name(info: Row) -> str:
    return _own_name(info["settings"].get("algorithm", ""))


def _own_name(setting: str) -> str:
    """The class or function in a stored setting such as "partial(Net#1321844e, [], {})"."""
    found = re.match(r"(?:partial\()?([\w.<>]+)", setting)
    return printable(found[1].rpartition(".")[2], 60) if found else "unnamed"


def data_settings(info: Row) -> list[str]:
    """Each site's `Data`, as it was written."""
    settings = info["settings"].items()
    return [text for key, text in settings if re.fullmatch("site .*: data", key, re.DOTALL)]


def resume_advice(folder: Path, status: str, rounds: int) -> str:
    """The command comes last, where it is easy to copy."""
    how, accept = f"fedspan resume {shlex.quote(str(folder))}", "--accept-changes"
    if not (folder / EXPERIMENT).exists():
        how, accept = f"train(..., out={str(folder)!r}, resume=True)", "accept_changes=True"
    if status != "failed":
        return f"{saved(rounds)}. Continue with: {how}"
    if not rounds:
        return "Nothing was trained. Mend the cause, and run again"
    return (
        f"A run goes on under changed settings, code or data only with {accept}.\n"
        f"{saved(rounds)}. If the fix changes no setting, continue with: {how}"
    )
