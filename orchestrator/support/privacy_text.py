"""A run's differential privacy in words, from its run.json, for every place that shows it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.support.formatting import figure, title


def rounded_up(epsilon: float) -> str:
    """Never less than it is."""
    return f"{math.ceil(round(epsilon * 100, 9)) / 100:,.2f}"


def spent_line(info: Mapping[str, Any]) -> str | None:
    """The most that any client has spent. None for a run without privacy."""
    settings = info.get("privacy_settings")
    if not settings:
        return None
    most = max((row["epsilon"] for row in info.get("privacy", ())), default=0.0)
    budget = f" of {settings['epsilon']:g}" if settings["epsilon"] else ""
    unit, delta = settings["unit"], settings["delta"]
    return f"epsilon {rounded_up(most)}{budget} for each {unit}, at delta {delta:g}"


def noise_line(history: Sequence[Mapping[str, Any]]) -> str | None:
    """How far the last round's evaluation can be trusted, if it has noise."""
    record = history[-1] if history and history[-1].get("test_noised") else {}
    ranges = [
        f"{title(name)} {figure(name, ends[0])} to {figure(name, ends[1])}"
        for name in ("test_loss", "test_accuracy", "test_auroc")
        if (ends := record.get(f"{name}_interval"))
    ]
    return (
        f"The evaluation has noise. With 95% confidence: {', '.join(ranges)}." if ranges else None
    )


def not_covered(info: Mapping[str, Any]) -> list[str]:
    return list(info.get("privacy_not_covered", ()))


def privacy_rows(info: Mapping[str, Any]) -> list[dict[str, Any]]:
    """`Run.privacy`."""
    return [row | {"not_covered": not_covered(info)} for row in info.get("privacy", ())]
