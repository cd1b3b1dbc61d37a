"""A run's tables and predictions as CSV, in which no text can be taken for a formula."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from orchestrator.storage.contents import Results, flattened
from orchestrator.support.formatting import Row, is_number, printable

_NESTED = ("sites", "events", "collaboration")
_PREFIXES = {"probabilities": "probability", "areas": "area"}


def spreadsheets(results: Results) -> dict[str, bytes]:
    history = results.history
    return {
        "rounds.csv": _table(history, ["round"]),
        "sites.csv": _table(flattened(history, "sites"), ["round", "site"]),
        "clients.csv": _table(results.clients, ["client", "site"]),
        "events.csv": _table(results.events, ["round", "kind", "site", "message"]),
    }


def _table(rows: Sequence[Row], first: list[str]) -> bytes:
    keys = dict.fromkeys([*first, *(key for row in rows for key in row if key not in _NESTED)])
    return as_csv([keys, *(map(row.get, keys) for row in rows)])


def as_csv(lines: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    # Text is quoted, so that a spreadsheet that splits at semicolons finds no cell inside it.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, line) for line in lines)
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel guesses another encoding


def _cell(value: object) -> object:
    """A class such as -1 is a plain number to a spreadsheet, and stays as it is."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    if not isinstance(value, str) or re.fullmatch(r"-[0-9]+(\.[0-9]+)?", value):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(predictions: Iterable[Mapping[str, Any]], out: TextIO) -> None:
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for number, prediction in enumerate(predictions):
        row = _flat(prediction)
        if number == 0:
            writer.writerow(map(_cell, row))
        writer.writerow(map(_cell, row.values()))


def _flat(prediction: Mapping[str, Any]) -> dict[str, Any]:
    row, value = {"sample": prediction["sample"]}, prediction["prediction"]
    if isinstance(value, list) and "probabilities" in prediction:
        row["prediction"] = "|".join(value)
    elif isinstance(value, list) and value and all(map(is_number, value)):
        row |= {f"prediction_{number}": item for number, item in enumerate(value, 1)}
    elif isinstance(value, list) or "areas" not in prediction:  # a mask does not fit in a cell
        row["prediction"] = value
    for key, prefix in _PREFIXES.items():
        row |= {f"{prefix}_{name}": share for name, share in prediction.get(key, {}).items()}
    return row
