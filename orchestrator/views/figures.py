"""A run's figures, each with the round that measured it and the sites that it leaves out."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.storage.contents import Results
from orchestrator.storage.history import FAULTS, is_measured
from orchestrator.support.formatting import Row, figure, listed, sites_named, title

NOT_FINITE = "not finite"
_COMPARED_ROUNDS = 50


@dataclass(frozen=True)
class Figure:
    metric: str
    value: float | None
    """None if it was measured and came out as NaN or infinite."""
    round: int

    @property
    def part(self) -> str:
        return self.metric.partition("_")[0]

    @property
    def text(self) -> str:
        return NOT_FINITE if self.value is None else figure(self.metric, self.value)

    def __str__(self) -> str:
        return f"{title(self.metric)} {self.text}"


def figures_of(history: Sequence[Row], metrics: Iterable[str]) -> list[Figure]:
    """The last measurement of each metric that has one."""
    found = []
    for metric in metrics:
        for row in reversed(history):
            if is_measured(row, metric):
                found.append(Figure(metric, row[metric], row["round"]))
                break
    return found


def by_round(figures: Iterable[Figure]) -> list[tuple[int, list[Figure]]]:
    """Neighbours from one round, which then name it once."""
    return [(number, list(own)) for number, own in itertools.groupby(figures, lambda f: f.round)]


def in_words(figures: Iterable[Figure]) -> list[str]:
    return [f"round {number:,}: {', '.join(map(str, own))}" for number, own in by_round(figures)]


def left_out(results: Results, part: str, number: int) -> str:
    """Which sites a round's "train", "test" or "validation" totals lack, or "" for none.

    Rows without counts tell nothing: the data is then the orchestrator's, or the sum is secure.
    """
    record = results.history[number - 1]
    key = "clients" if part == "train" else f"{part}_samples"
    counts = {row["site"]: row.get(key) for row in record["sites"] if row.get("role") != "test"}
    faulty = [event["site"] for event in record["events"] if event["kind"] in FAULTS]
    if part == "train":  # a site that the schedule did not pick is no omission
        whole = [name for name, count in counts.items() if count == 0 and name in faulty]
    elif any(counts.values()):
        whole = [name for name in _members(results, number) if not counts.get(name)]
    else:
        return ""
    earlier = results.history[max(0, number - _COMPARED_ROUNDS) : number] if faulty else []
    most: dict[str, int] = {}
    for row in (row for past in earlier for row in past["sites"]):
        most[row["site"]] = max(most.get(row["site"], 0), row.get(key) or 0)
    partly = [
        name for name, count in counts.items() if name in faulty and 0 < (count or 0) < most[name]
    ]
    phrases = [sites_named(whole)] if whole else []
    if partly:
        phrases.append(f"part of {sites_named(partly)}")
    return " and ".join(phrases)


def _members(results: Results, number: int) -> list[str]:
    """The training sites of a round. One that joined after a change counts from its first row."""
    sites = results.info.get("sites", ())
    gone = {site["name"] for site in sites if site.get("left_after", number) < number}
    names = [name for name in results.training_sites if name not in gone]
    if not any(change["round"] > number for change in results.info.get("changes", ())):
        return names
    seen = {row["site"] for record in results.history[:number] for row in record["sites"]}
    return [name for name in names if name in seen]


def omissions(results: Results, figures: Iterable[Figure]) -> list[str]:
    """A sentence for each round and group of sites that these totals leave out."""
    parts: dict[tuple[int, str], list[str]] = {}
    for part, number in dict.fromkeys((shown.part, shown.round) for shown in figures):
        if sites := left_out(results, part, number):
            parts.setdefault((number, sites), []).append(part)
    return [
        f"The {listed(names)} figures of round {number:,} leave out {sites}."
        for (number, sites), names in parts.items()
    ]


def site_figures(history: Sequence[Row], metrics: Sequence[str]) -> dict[str, dict[str, Figure]]:
    """By site, its last figures. Not every round evaluates, or reaches every site."""
    found: dict[str, dict[str, Figure]] = {}
    for record in reversed(history):
        for row in record["sites"]:
            own = found.setdefault(row["site"], {})
            for metric in metrics:
                if metric not in own and _holds(row, metric):
                    own[metric] = Figure(metric, row[metric], record["round"])
    return found


def _holds(row: Row, metric: str) -> bool:
    if metric in ("clients", "samples"):  # they are 0 in a round in which the site did not train
        return bool(row.get(metric))
    return is_measured(row, metric)
