"""A study as a file of plain JSON, which holds the exact text of its code."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from endpoint_functions.common.bounded_json import load_bounded
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.text import printable
from endpoint_functions.study.terms import Study

FORMAT = 2
"""It added analyses. A study without any is written as 1, which sites with version 0.2 read."""
MOST_BYTES = 1_000_000
_ASK_AGAIN = "Ask the researcher for the file that `fedspan study write` made"


def checked_study(fields: Any) -> Study:
    try:
        return Study.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
    where = ".".join(map(str, first["loc"]))
    reason = first["msg"].removeprefix("Value error, ")
    raise FedspanError(printable(f"{where}: {reason}" if where else reason, 500))


def study_bytes(study: Study) -> bytes:
    number = FORMAT if study.analyses else 1
    content = json.dumps({"format": number, "code": study.code, **study.model_dump()}, indent=1)
    if len(content) >= MOST_BYTES:
        raise FedspanError(
            f"the study has over {MOST_BYTES:,} bytes, which nobody can review. Install large "
            "libraries at the sites, and keep only this study's own code in it"
        )
    return f"{content}\n".encode()


def parse_study(content: bytes, name: str) -> Study:
    """There is room to spare for the line endings that mail may change."""
    try:
        fields = load_bounded(content, 2 * MOST_BYTES, name)
    except FedspanError as error:
        raise FedspanError(f"{error}. {_ASK_AGAIN}") from None
    if not isinstance(fields, dict) or type(fields.get("format")) is not int:
        raise FedspanError(f"{name} is not a study. {_ASK_AGAIN}")
    if fields.pop("format") not in (1, FORMAT):
        raise FedspanError(f"{name} was written by a newer fedspan. Upgrade fedspan")
    stated = fields.pop("code", None)
    try:
        study = checked_study(fields)
    except FedspanError as error:
        raise FedspanError(f"{name} is not a valid study ({error}). {_ASK_AGAIN}") from None
    if study.code != stated:
        raise FedspanError(f"{name} was changed after it was written. {_ASK_AGAIN}")
    return study


def read_study(path: Path) -> Study:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(2 * MOST_BYTES + 1)
    except OSError as error:
        raise FedspanError(
            f"the study {path} cannot be read ({error.strerror}). Check the path"
        ) from error
    return parse_study(content, str(path))
