"""A run folder's figures, for plots and pages. Reading them needs no torch and no lock."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.storage.files import read_checkpoint, read_clients
from orchestrator.storage.history import Outline, read_history, skim_history
from orchestrator.storage.liveness import read_current_info
from orchestrator.support.formatting import Row
from orchestrator.support.progress import Best


def flattened(history: Sequence[Row], key: str) -> list[dict[str, Any]]:
    """The rows that each round holds under `key`, each with its round."""
    return [{"round": record["round"], **row} for record in history for row in record[key]]


def ending_of(info: Row) -> list[Row]:
    """The events of the failure that ended the run, if one did."""
    if info.get("status") != "failed" or not info.get("error"):
        return []
    whole = {"kind": "failure", "site": None, "message": info["error"]}
    return info.get("ending") or [whole]  # format 1 has only the message


def read_best(folder: Path) -> Best | None:
    """Read it before the history, which then holds its round even while the run goes on."""
    checkpoint = read_checkpoint(folder)
    if not checkpoint.get("best"):
        return None
    return Best(checkpoint["best_round"], checkpoint.get("best_metric"))


@dataclass(frozen=True)
class Results:
    """A run as every view reads it, whether from its folder or from its live progress."""

    folder: Path
    info: Row
    history: Sequence[Row]
    clients: Sequence[Row]
    best: Best | None = None
    skimmed: Outline | None = None

    @staticmethod
    def read(folder: Path) -> "Results":
        info, best = read_current_info(folder), read_best(folder)
        return Results(folder, info, read_history(folder), read_clients(folder), best)

    @staticmethod
    def skim(folder: Path) -> "Results":
        """Without the clients, and with rounds that are read only when they are asked for."""
        info, best = read_current_info(folder), read_best(folder)
        history, outline = skim_history(folder)
        return Results(folder, info, history, [], best, outline)

    @property
    def outline(self) -> Outline:
        return self.skimmed or Outline().add(self.history)

    @property
    def kept_round(self) -> int:
        """The round whose model the run keeps, which under `patience` need not be the last."""
        return self.best.round if self.best else len(self.history)

    @property
    def events(self) -> list[dict[str, Any]]:
        """Those of each round, and of each failure or kill, in the round that it cut short."""
        unsaved = {"round": len(self.history) + 1, "events": ending_of(self.info)}
        records = [*self.info.get("resumed_after", ()), *self.history, unsaved]
        return sorted(flattened(records, "events"), key=lambda event: event["round"])

    @property
    def is_pooled(self) -> bool:
        return any(site.get("role") == "pool" for site in self.info.get("sites", ()))

    @property
    def is_alone(self) -> bool:
        return bool(self.info.get("settings", {}).get("algorithm") == "Alone")

    @property
    def training_sites(self) -> list[str]:
        """Those whose data trains. The site that `Pooled` adds only holds the others' again."""
        sites = self.info.get("sites", ())
        return [site["name"] for site in sites if site.get("role") not in ("test", "pool")]

    @property
    def test_sites(self) -> list[str]:
        return [site["name"] for site in self.info.get("sites", ()) if site.get("role") == "test"]

    @property
    def training_clients(self) -> list[Row]:
        sites = set(self.training_sites)
        return [client for client in self.clients if client["site"] in sites]

    @property
    def site_names(self) -> list[str]:
        return [site["name"] for site in self.info.get("sites", ())]

    def total(self, key: str) -> float:
        return float(sum(record[key] for record in self.history))

    def by_site(self) -> dict[str, list[Row]]:
        """Each site's rows, in the order of the federation. A site that never answered has none."""
        rows: dict[str, list[Row]] = {name: [] for name in self.site_names}
        for row in flattened(self.history, "sites"):
            rows.setdefault(row["site"], []).append(row)
        return rows
