"""Making the profile of a site's data: its survey, and one coarse description."""

import json
import math
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from endpoint_functions.data import Data
from endpoint_functions.data.description import recipe_of
from endpoint_functions.data.loading import OpenedSource, opened
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.survey.disclosure import names_shared_by
from endpoint_functions.data.survey.schema import survey
from endpoint_functions.data.tables.columns import Columns
from endpoint_functions.data.tables.encoders import category_name
from endpoint_functions.data.targets.fields import Tags
from endpoint_functions.entries import SmallCells
from endpoint_functions.job.approved import ApprovedStudy, patients_in
from endpoint_functions.objectives import Objective
from endpoint_functions.site.guards.limits import HAS_WARNINGS
from endpoint_functions.site.tasks import KINDS
from endpoint_functions.statistics.figures import Bin, Bounds, ColumnFigures
from endpoint_functions.statistics.small_cells import moments_of, site_figures
from endpoint_functions.statistics.sources import gathered, scale_as_described
from endpoint_functions.study.profile import PARTS, Profile, Size
from endpoint_functions.wire.messages import Json, as_json

BINS = 6
"""Of a histogram. It is about as many as an operator can read for each column."""
_RARE = "the rare values of"


def profile_of(
    approved: ApprovedStudy, data: Data, objective: Objective
) -> tuple[Profile, list[str]]:
    """And the warnings about the data, whose text does not leave."""
    least, source, name = approved.study.min_count, opened(data, objective), secrets.token_hex(8)
    with gathered([data], objective) as store:
        figures = site_figures(store, least)
    figures = replace(figures, columns={n: _coarse(own) for n, own in figures.columns.items()})
    with names_shared_by(least):
        found = survey([data], objective)
    summary = found["summary"]
    for side in summary.values():  # no other site's naming would help, and the description shows it
        side["withheld"] = {t: 1 for t in side.get("withheld", ()) if not t.startswith(_RARE)}
    warnings = [text for text in found["guesses"] if not text.startswith(_RARE)]
    scale_as_described(summary, [data], objective, least)
    _round_moments(summary, figures.columns if figures.is_table else {})
    owners = {part: patients_in(data, objective, part) for part in (*PARTS, "all")}
    if group := recipe_of(data).group:
        _count_patients(summary, source, data, group, least)
    sizes = {p: Size(samples=len(own), patients=len(np.unique(own))) for p, own in owners.items()}
    nobody = Size(samples=0, patients=0)
    if approved.site.role == "test":  # it evaluates all its samples together
        sizes = {"train": sizes["all"], "validation": nobody, "test": nobody}
    entries: Json = {
        # By patients, so that a part of too few gets its notice.
        **{part: [sizes[part].patients] for part in PARTS},
        "summary": summary,
        "labels": [],  # less those of the description, they would give the held-out ones
    }
    notices: list[str] = []
    limit = SmallCells(least, notices.append, warnings.extend)
    entries = {n: KINDS["survey"].entries[n].limited(own, limit) for n, own in entries.items()}
    sizes = {part: sizes[part] if entries[part][0] else nobody for part in PARTS}
    entries |= {part: [size.samples] for part, size in sizes.items()}
    if not recipe_of(data).validation:
        del entries["validation"]
    most_rows = 1 << (int(np.unique(owners["all"], return_counts=True)[1].max()) - 1).bit_length()
    profile = Profile(
        id=name,
        reading=approved.reading,
        min_count=least,
        min_rows=(least - 1) * most_rows + 1,
        sizes=sizes,
        **_texts(entries["summary"]),
        answers={"survey": entries, "describe": {"columns": as_json(figures)}},
        notices=[*[HAS_WARNINGS] * bool(warnings), *notices],
    )
    return profile, warnings


def _texts(summary: Json) -> Json:
    inputs, targets = (summary.get(side, {}) for side in ("inputs", "targets"))
    table = inputs if inputs.get("same", {}).get("kind of data") == "table" else {}
    categories, named = table.get("most", {}), targets.get("most", {})
    listed = [name for order in named.get("orders", ()) for name in json.loads(order)]
    return {
        "columns": {
            name: table["same"]["column"].get(name, "blank")
            for name in [*table.get("moments", ()), *categories]
        },
        "categories": {name: list(texts) for name, texts in categories.items()},
        "classes": [*listed, *named.get("names", ())],
        "words": list(inputs.get("add", {}).get("words", ())),
    }


def _digits(deviation: float) -> int:
    """Scaling needs no more than two of the deviation's."""
    return 1 - math.floor(math.log10(deviation)) if deviation else 6


def _coarse(column: ColumnFigures) -> ColumnFigures:
    if column.kind != "numbers":
        return column
    column = replace(column, histogram=list(_joined(column.histogram)))
    if column.mean is None or column.std is None:
        return column
    digits = _digits(column.std)
    mean, std = round(column.mean, digits), round(column.std, digits)
    return replace(column, mean=mean, std=std, rounding=column.rounding + 10.0**-digits / 2)


def _joined(bins: Sequence[Bin]) -> Iterator[Bin]:
    """A large bin, as of a value that many share, stays as it is."""
    enough, start, size = sum(own.size.least for own in bins) / BINS, 0, 0
    for stop, own in enumerate(bins, 1):
        size += own.size.least
        following = bins[stop] if stop < len(bins) else None
        if following is None or max(size, following.size.least) >= enough:
            high = own.high if stop == start + 1 else following and following.low
            total = Bounds(size, sum(each.size.most for each in bins[start:stop]))
            yield Bin(bins[start].low, high, total)
            start, size = stop, 0


def _round_moments(summary: Json, columns: dict[str, ColumnFigures]) -> None:
    for side, own in summary.items():
        for name, (count, mean, variance) in own.get("moments", {}).items():
            column = columns.get(name) if side == "inputs" else None
            if count and column and column.mean is not None:
                own["moments"][name] = moments_of(column)
            else:
                digits = _digits(deviation := math.sqrt(variance))
                own["moments"][name] = [count, round(mean, digits), round(deviation, digits) ** 2]


def _count_patients(
    summary: Json, source: OpenedSource, data: Data, group: str, least: int
) -> None:
    """The survey counts rows. Leave in it only what `least` patients share."""
    raw, patients = source.train, source.train.column(group).codes
    every = np.arange(len(raw))

    def keep_shared(texts: Json, found: Categorical, whose: Rows) -> None:
        spelled = [category_name(name) for name in found.names]
        pairs = np.unique(np.column_stack([found.codes, whose]), axis=0).tolist()
        counts = Counter(name for name, _ in {(spelled[code], who) for code, who in pairs})
        for text in [text for text in texts if text and counts[category_name(text)] < least]:
            del texts[text]

    inputs, names = summary.get("inputs", {}), summary.get("targets", {}).get("most", {})
    if isinstance(raw.inputs, Columns):
        for column, found in raw.inputs.read(every).categories.items():
            keep_shared(inputs["most"][column], found, patients)
    elif "add" in inputs:  # words, and images' sizes
        rows = source.parts(data).train
        firsts = np.sort(rows[np.unique(patients[rows], return_index=True)[1]])
        inputs["add"] = raw.inputs.summarize(firsts)["add"]
    if isinstance(raw.targets, Tags):
        tags, counts = raw.targets.read(every)
        keep_shared(names.get("names", {}), tags, patients.repeat(counts))
    elif raw.labels is not None:
        keep_shared(names.get("names", {}), raw.labels, patients)
