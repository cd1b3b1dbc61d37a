"""What a site's summary tells about its data, in plain sentences."""

import json
from collections.abc import Collection, Iterator

from endpoint_functions.common.text import printable
from endpoint_functions.data.preprocessor import Json

_MOST_SHOWN = 30
_NO_FURTHER_FACTS = ("kind of data", "normalize", "options", "orders", "names", "truth", "words")


def what_leaves(summary: Json, *, counts_classes: bool = True, summed: bool = False) -> list[str]:
    """The names and statistics in one site's summary, and then what stayed and why.

    `summed` says that its means, variances and counts of words were kept for a secure sum.
    """
    sentences: list[str] = []
    for side, part in summary.items():
        kind = part.get("same", {}).get("kind of data")
        sentences += _table(part) if kind == "table" else _other(part, side, counts_classes, summed)
    if summed:
        sentences.append("Means, variances and counts of words leave only in the secure sum.")
    for part in summary.values():
        sentences += [f"{notice[:1].upper()}{notice[1:]}." for notice in part.get("withheld", ())]
    return [printable(sentence) for sentence in sentences]


def _table(part: Json) -> Iterator[str]:
    categories, moments = part.get("most", {}), part.get("moments", {})
    yield f"The names of the input columns leave: {_listed([*moments, *categories])}."
    for column, values in categories.items():
        if named := list(filter(None, values)):
            yield f"The categories of {column!r} leave: {_listed(named)}."
    if measured := [column for column, (count, _, _) in moments.items() if count]:
        yield f"A count, a mean and a variance leave for each of {_listed(measured)}."


def _other(part: Json, side: str, counts_classes: bool, summed: bool) -> Iterator[str]:
    noun, most = "targets" if side == "targets" else "inputs", part.get("most", {})
    listed = [name for order in most.get("orders", ()) for name in json.loads(order)]
    if names := dict.fromkeys([*listed, *most.get("names", ())]):
        counts = ", with each client's counts" if counts_classes else ""
        yield f"The names of the classes leave{counts}: {_listed(names)}."
    if words := part.get("add", {}).get("words"):
        counts = "" if summed else ", with how many texts have each"
        yield f"These words leave{counts}: {_listed(words)}."
    if part.get("same", {}).get("kind of data") == "transcripts":
        yield f"These characters of the transcripts leave: {_listed(most)}."
        return
    if any(count for count, _, _ in part.get("moments", {}).values()):
        yield f"Means and variances of the {noun} leave."
    told = [key for section in ("same", "add", "most") for key in part.get(section, ())]
    if rest := [key for key in told if key not in _NO_FURTHER_FACTS]:
        yield f"These facts about the {noun} leave: {', '.join(rest)}."


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, list(names)[:_MOST_SHOWN]))
    more = len(names) - _MOST_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown
