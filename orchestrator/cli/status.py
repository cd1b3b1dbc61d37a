"""`fedspan status`: how a run stands, from its folder alone."""

import shlex
from pathlib import Path
from typing import Any

from orchestrator.runs.files import read_history


def figures(record: dict[str, Any]) -> str:
    """A round's losses and test metrics, in words."""
    return ", ".join(
        f"{key.replace('_', ' ')} {value:{'.1%' if key.endswith('accuracy') else '.4g'}}"
        for key, value in record.items()
        if key.startswith(("train_", "test_")) and isinstance(value, float)
    )


def resume_line(folder: Path) -> str:
    rounds = len(read_history(folder))
    saved = "1 round is" if rounds == 1 else f"{rounds} rounds are"
    return f"{saved} saved. Continue with: fedspan resume {shlex.quote(str(folder))}"
