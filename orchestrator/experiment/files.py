"""An experiment on disk: the user's TOML file, and the copy that a run folder keeps."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from endpoint_functions.common.bounded_json import MOST_DEPTH
from endpoint_functions.common.errors import FedspanError
from orchestrator.storage.files import EXPERIMENT, read_info, read_json

SAVED_FORMAT = 1
MOST_BYTES = 4 << 20
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MOST_DEPTH}}}"""
)


def read_experiment(path: Path) -> dict[str, Any]:
    try:
        return _read(path)
    except FedspanError as error:
        if path.suffix == ".toml":
            raise
        raise FedspanError(
            f"{error}. If it is no experiment: data goes after --data, and each endpoint after an "
            "--endpoint of its own"
        ) from error


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise FedspanError(
                f"{path} is over {MOST_BYTES >> 20} MB, too large for an experiment file"
            )
        text = content.decode("utf-8-sig")
        # The parser takes memory by the square of a key's length.
        if _LONG_KEY.search(text) or _is_deeper(table := tomllib.loads(text), MOST_DEPTH):
            raise FedspanError(f"{path} is nested more than {MOST_DEPTH} deep. Flatten its keys")
        return table
    except OSError as error:
        raise FedspanError(
            f"the experiment file {path} cannot be read ({error.strerror}). Check the path"
        ) from error
    except UnicodeDecodeError as error:
        raise FedspanError(f"{path} is not UTF-8 text. Save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise FedspanError(
            f"{path} is not valid TOML: {error}. Each line is a [table] or one key = value, "
            'with plain spaces, text in "straight quotes", and true and false in lower case'
        ) from error


def _is_deeper(value: object, most: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inside = value.values() if isinstance(value, dict) else value
    return most == 0 or any(_is_deeper(item, most - 1) for item in inside)


def saved_form(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    plain = json.loads(json.dumps(table, default=str))  # TOML has dates, and JSON has none
    return {"format": SAVED_FORMAT, "directory": str(directory), "experiment": plain}


def read_saved(run: Path) -> tuple[dict[str, Any], Path]:
    """The experiment that a run began with, flags included, and the folder that it ran in."""
    read_info(run)
    path = run / EXPERIMENT
    if not path.exists():
        raise FedspanError(
            f"{run} was started from Python, so only that code knows its model and data. "
            f"Call train again with out={str(run)!r}, resume=True"
        )
    match read_json(path):
        case {"format": int(version)} if version > SAVED_FORMAT:
            raise FedspanError(f"{path} was written by a newer fedspan. Upgrade fedspan")
        case {"experiment": dict(table), "directory": str(directory)}:
            if not Path(directory).is_dir():
                raise FedspanError(
                    f"the run's paths are relative to {directory}, which is gone. "
                    f'Put its new place under "directory" in {path}'
                )
            return table, Path(directory)
    raise FedspanError(f"{path} is damaged. Restore it from a copy")
