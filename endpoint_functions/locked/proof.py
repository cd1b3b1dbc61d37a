"""The record that an endpoint's lock has passed its test, with the software that is installed.

The test runs once, as the endpoint starts, and later workers run whatever is installed by then.
"""

import json
from importlib.metadata import version
from pathlib import Path

from endpoint_functions.common.atomic import write_json

FILE = "lock_proof.json"
_TESTED = ("fedspan", "globus-compute-endpoint", "globus-compute-sdk")


def record(path: Path) -> None:
    write_json(path, _installed())


def holds(path: Path) -> bool:
    try:
        return bool(json.loads(path.read_bytes()) == _installed())
    except (OSError, ValueError):
        return False


def _installed() -> dict[str, object]:
    return {"format": 1, **{name: version(name) for name in _TESTED}}
