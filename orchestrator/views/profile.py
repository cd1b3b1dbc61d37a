"""A site's profile in words: every text and figure that may leave of its data."""

import json
import math
from collections.abc import Iterator
from typing import Any

from endpoint_functions.statistics.figures import NONE, Bin, Bounds, ColumnFigures, SiteFigures
from endpoint_functions.study.profile import Profile, Size
from endpoint_functions.wire.messages import Json, parse
from orchestrator.support.formatting import counted, listed

_PURPOSES = {"train": "for training", "validation": "for validation", "test": "held out"}
_MOST_NUMBERS = 12
_SAID_ELSEWHERE = ("kind of data", "normalize", "orders", "names", "truth", "words")


def sentences(profile: Profile, *, trains: bool) -> Iterator[str]:
    sizes = {part: size for part, size in profile.sizes.items() if size.samples}
    parts = [f"{_size(size)} {_PURPOSES[p if trains else 'test']}" for p, size in sizes.items()]
    yield f"It has {listed(parts)}." if parts else "It has too few patients to be counted."
    answers: Json = profile.answers
    columns = parse(SiteFigures, answers["describe"]["columns"]).columns
    summary = answers["survey"]["summary"]
    scaling = summary["inputs"].get("moments", {}) if profile.columns else {}
    for name in {**columns, **profile.columns}:
        told = list(_column(columns[name])) if name in columns else []
        if (
            name in scaling
            and scaling[name][0]
            and getattr(columns.get(name), "mean", None) is None
        ):
            told.append(f"scaled by {_moments(scaling[name])}")
        named = {text.casefold() for text in columns[name].categories} if name in columns else ()
        if more := [t for t in profile.categories.get(name, ()) if t and t.casefold() not in named]:
            told.append(f"the texts {', '.join(map(repr, more))}")
        yield f"{name!r}: {'; '.join(told)}"
    for title, texts in (("The classes", profile.classes), ("The words", profile.words)):
        yield f"{title}: {', '.join(map(repr, texts))}" if texts else ""
    for side, own in summary.items():
        if side != "inputs" or not profile.columns:
            yield from _beyond_columns(side, own)


def _size(size: Size) -> str:
    rows = f" in {counted(size.samples, 'sample')}" if size.samples != size.patients else ""
    return counted(size.patients, "patient") + rows


def _column(column: ColumnFigures) -> Iterator[str]:
    if column.mean is not None and column.kind == "numbers":
        yield f"mean {column.mean:g}, deviation {column.std:g}"
    cells = [f"{text!r} ({_count(size)})" for text, size in column.categories.items()]
    cells += [f"{_stretch(own)} ({_count(own.size)})" for own in column.histogram]
    if column.unnamed != NONE and column.kind != "numbers":
        cells.append(f"values that stay here ({_count(column.unnamed)})")
    cells = cells or [f"values that stay here ({_count(column.count)})"]
    yield ", ".join(cells + [f"missing ({_count(column.missing)})"] * (column.missing != NONE))


def _stretch(own: Bin) -> str:
    if own.low is None:
        return "any" if own.high is None else f"under {own.high:g}"
    return f"{own.low:g}" if own.low == own.high else f"from {own.low:g}"


def _count(size: Bounds) -> str:
    return f"{size.least:,}" if size.least == size.most else f"{size.least:,} to {size.most:,}"


def _moments(triple: list[float]) -> str:
    return f"{triple[1]:g} ± {math.sqrt(triple[2]):g}"


def _beyond_columns(side: str, summary: Json) -> Iterator[str]:
    """Such as images' sizes and channels, the longest clip, or the characters of transcripts."""
    facts: dict[str, Any] = {}
    for section in ("same", "add", "most"):
        facts |= {n: v for n, v in summary.get(section, {}).items() if n not in _SAID_ELSEWHERE}
    if facts:
        yield f"Of the {side}: {json.dumps(facts, ensure_ascii=False)}"
    if scales := [_moments(own) for own in summary.get("moments", {}).values() if own[0]]:
        more = f", and {len(scales) - _MOST_NUMBERS:,} more" * (len(scales) > _MOST_NUMBERS)
        yield f"The {side} are scaled by {', '.join(scales[:_MOST_NUMBERS])}{more}"
