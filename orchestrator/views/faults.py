"""What went wrong in a run that went on, in a few sentences."""

from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.storage.history import HELD_OUT, Outline
from orchestrator.support.formatting import counted, listed, printable, sites_named, title

MOST_SPANS = 4
MOST_SENTENCES = 4


@dataclass(frozen=True)
class Fault:
    sentence: str
    cause: str = ""
    """The first line of the last message about it."""


def faults_in(outline: Outline) -> list[Fault]:
    """Losses that were not finite, then the sites, of which the latest to fail come first."""
    faults = []
    for metric in (f"{part}_loss" for part in HELD_OUT):
        if rounds := outline.not_finite.get(metric):
            faults.append(
                Fault(f"The {title(metric)} was NaN or infinite in {rounds_named(rounds)}.")
            )
    groups = _by_what_happened(outline)
    order = sorted(groups, key=lambda key: -key[1][-1])
    for what, when in order[:MOST_SENTENCES]:
        causes = groups[what, when]
        who = sites_named(list(causes))
        cause = printable(next(iter(causes.values())).partition("\n")[0], 300)
        faults.append(Fault(f"S{who[1:]} {what} in {rounds_named(when)}.", cause))
    if others := {site for key in order[MOST_SENTENCES:] for site in groups[key]}:
        faults.append(Fault(f"The events list more faults, at {counted(len(others), 'site')}."))
    return faults


def _by_what_happened(outline: Outline) -> dict[tuple[str, tuple[int, ...]], dict[str, str]]:
    """For a phrase and its rounds, the sites that it is true of, each with its last message."""
    groups: dict[tuple[str, tuple[int, ...]], dict[str, str]] = {}
    for faults in outline.faults.values():
        if faults.kind == "absent":
            what = "missed the deadline"
        else:
            what = "failed" if faults.lost_whole else "failed in part"
        groups.setdefault((what, tuple(faults.rounds)), {})[faults.site] = faults.message
    return groups


def rounds_named(numbers: Iterable[int]) -> str:
    """As "round 3", "rounds 1 and 3 to 6", or by their count if they are scattered."""
    rounds = sorted(numbers)
    spans: list[list[int]] = []
    for number in rounds:
        if spans and spans[-1][-1] == number - 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    if len(spans) > MOST_SPANS:
        return f"{len(rounds):,} of the rounds from {rounds[0]:,} to {rounds[-1]:,}"
    words = []
    for span in spans:
        words += [f"{span[0]:,} to {span[-1]:,}"] if len(span) > 2 else [f"{n:,}" for n in span]
    return f"{'round' if len(rounds) == 1 else 'rounds'} {listed(words)}"
