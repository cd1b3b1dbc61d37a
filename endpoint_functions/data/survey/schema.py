"""Before round 1: each site describes its data, and the orchestrator agrees a schema."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from endpoint_functions.common.errors import BadReplyError, FedspanError, NoRowsError
from endpoint_functions.common.text import printable
from endpoint_functions.data.description import Data, recipe_of
from endpoint_functions.data.loading import OpenedSource, opened, source_key
from endpoint_functions.data.preprocessor import Json, encoder_type
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.survey.disclosure import withhold_small_moments
from endpoint_functions.data.survey.summaries import UNFILLED, DisagreementError, merge
from endpoint_functions.objectives import Objective

MOST_CLIENTS_LISTED = 1000
MOST_GUESSES = 20
UNSCALED = (
    "under privacy, scaling comes from held-out samples, and this site has none to give. Give it a "
    "holdout, or a table's known means and deviations with scale=, or say normalize=False"
)
_MALFORMED = (
    AttributeError,
    IndexError,
    KeyError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)


def survey(clients: Sequence[Data], objective: Objective, *, private: bool = False) -> Json:
    """Count every client's samples, and summarize the site's data as a whole.

    A `private` site counts no classes, and takes means and variances from held-out samples alone.
    """
    by_source: dict[tuple[str, tuple[str, ...]], list[int]] = {}
    for position, data in enumerate(clients):
        by_source.setdefault(source_key(data), []).append(position)
    train, test = [0] * len(clients), [0] * len(clients)
    labels: list[dict[str, int]] = [{} for _ in clients[:MOST_CLIENTS_LISTED]]
    summary: Json = {}
    guesses: dict[str, None] = {}
    for positions in by_source.values():
        source = opened(clients[positions[0]], objective)
        guesses |= dict.fromkeys(source.guesses)
        used = np.zeros(len(source.train), bool)
        for position in positions:
            rows, test_rows = source.rows(clients[position])
            train[position], test[position] = len(rows), len(test_rows)
            used[rows] = True
        own = _summarize(source.train, np.flatnonzero(used))
        if private:
            _use_held_out_moments(own, source, [clients[position] for position in positions])
        names_leave = not any(own.get("targets", {}).get(key) for key in ("withheld", "refused"))
        if len(clients) <= MOST_CLIENTS_LISTED and names_leave and not private:
            for position in positions:
                labels[position] = _class_counts(source.train, source.rows(clients[position])[0])
        try:
            _add(summary, own)
            if source.test is not source.train:
                _add(summary, _summarize_test(source.test))
        except DisagreementError as error:
            raise FedspanError(
                f"{clients[positions[0]]!r} does not match its test data or the site's other "
                f"clients in {error}. Make the files or the Data options alike."
            ) from error
    for side in summary.values():
        withhold_small_moments(side)
        guesses = dict.fromkeys(side.get("withheld", ())) | guesses
    listed, told = labels if any(labels) else [], list(guesses)[:MOST_GUESSES]
    return {"train": train, "test": test, "summary": summary, "labels": listed, "guesses": told}


def has_rows(data: Data, objective: Objective) -> bool:
    """False if `prepare` leaves none, which only an evaluation allows."""
    try:
        opened(data, objective)
    except NoRowsError:
        if recipe_of(data).test is not None:  # the other file may have some
            raise
        return False
    return True


def agree_schema(summaries: Mapping[str, Json], objective: Objective, needs: Json) -> Json:
    """The schema by which every site encodes its samples, and a named model is built.

    `summaries` has each site's, by its name. `needs` is what the model asks of the data.
    """
    total: Json = {}
    earlier: list[str] = []
    for site in sorted(summaries):
        try:
            _add(total, summaries[site])
        except DisagreementError as error:
            raise FedspanError(
                f"the data at {', '.join(earlier[:5])} and at {site} differ in {error}. "
                "Make the files or the Data options alike."
            ) from error
        except _MALFORMED as error:
            raise BadReplyError(f"{site} sent a malformed summary of its data.") from error
        for part in total.values():
            for reason in part.get("refused", ()):
                raise FedspanError(f"the data at {site}, {printable(reason, 500)}")
        earlier.append(site)
    wanted = {**needs, "target": objective.target}
    schema: Json = dict(wanted.get("schema", {}))
    # A Dataset is used as given, so what it says counts only where nothing else speaks.
    sides: list[str] = [side for side in ("inputs", "targets") if side in total] or list(total)
    try:
        for side in sides:
            merged = {"add": {}, "most": {}, "moments": {}} | total[side]
            encoder = encoder_type(merged["same"]["kind of data"]).agree(merged, wanted)
            schema |= encoder.to_schema()
        json.dumps(schema, allow_nan=False)
    except _MALFORMED as error:
        raise BadReplyError(
            f"one of {', '.join(earlier)} sent a malformed summary of its data."
        ) from error
    return schema


def _summarize(source: RawData, rows: Rows) -> Json:
    summaries = {}
    for side, field in source.fields.items():
        summary, kind = field.summarize(rows), field.encoder_type.kind
        summary["same"] = {"kind of data": kind, **summary.get("same", {})}
        summaries["given" if kind == "given" else side] = summary
    return summaries


def _use_held_out_moments(summaries: Json, source: OpenedSource, clients: Sequence[Data]) -> None:
    rows = np.unique(np.concatenate([source.rows(data)[1] for data in clients]))
    held_out = _summarize(source.test, rows)
    for side, summary in summaries.items():
        if not summary.get("moments"):
            continue
        same = summary["same"]
        scales = same.get("normalize", True) and summary["moments"].keys() - same.get("scale", ())
        found = held_out.get(side, {}).get("moments", {})
        summary["moments"] = {name: found.get(name, [0, 0.0, 0.0]) for name in summary["moments"]}
        if scales and not len(rows):
            summary.setdefault("withheld", {})[UNSCALED] = 1
        fills = side == "inputs" and recipe_of(clients[0]).options.get("missing")
        unknown = {name for name, (count, *_) in summary["moments"].items() if not count}
        if fills and unknown - {*same.get("scale", ())}:
            summary.setdefault("withheld", {})[UNFILLED] = 1


def _summarize_test(source: RawData) -> Json:
    """Without notices: what is rare in a test split has usually left with the training split."""
    summaries = _summarize(source, np.empty(0, np.int64))
    for summary in summaries.values():
        summary.pop("withheld", None)
    return summaries


def _add(total: Json, summaries: Json) -> None:
    for side, summary in summaries.items():
        if side not in ("inputs", "targets", "given"):
            raise KeyError(side)
        merge(total.setdefault(side, {}), summary)


def _class_counts(source: RawData, rows: Rows) -> dict[str, int]:
    labels = source.labels
    if labels is None:
        return {}
    counts: Counter[str] = Counter()
    for code, count in zip(*np.unique(labels.codes[rows], return_counts=True), strict=True):
        counts[labels.names[code]] += int(count)
    return dict(counts)
