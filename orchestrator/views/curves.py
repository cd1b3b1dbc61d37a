"""Which curves a history has, and their geometry for views that cannot wait for matplotlib."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from orchestrator.storage.history import is_not_finite
from orchestrator.support.formatting import Row, is_number, is_share, main_metric, title

COLOURS = {"train": "#e08a1e", "validation": "#3d9c6b", "test": "#2f7ed8", "local": "#8e6bbf"}
MOST_POINTS = 150
WIDTH, HEIGHT = 300, 110

Point = TypeVar("Point")


def colour(metric: str) -> str:
    return COLOURS.get(metric.partition("_")[0], COLOURS["test"])


def panels(history: Sequence[Row]) -> dict[str, list[str]]:
    """The metrics of each panel, by its title: the loss, then the objective's main metric."""
    names = ["loss"]
    if metric := main_metric(history):
        names.append(metric.partition("_")[2])
    return {title(name): [f"{kind}_{name}" for kind in COLOURS] for name in names}


def points(history: Sequence[Row], metric: str) -> list[tuple[int, float]]:
    return [(row["round"], row[metric]) for row in history if is_number(row.get(metric))]


def thinned(line: list[Point], most: int) -> list[Point]:
    """Evenly spaced points, the last among them."""
    if not line:
        return []
    stride = math.ceil(len(line) / most)
    return line[(len(line) - 1) % stride :: stride]


def ceiling(name: str, lines: Sequence[Sequence[float]]) -> float | None:
    """Where to cut off a loss that has diverged, which would flatten every round before it."""
    start = max((line[0] for line in lines if line), default=0)
    values = [value for line in lines for value in line]
    if not name.endswith(("loss", "perplexity")) or start <= 0 or max(values) / 20 < start:
        return None
    return 1.2 * max(value for value in values if value / 4 <= start)


@dataclass(frozen=True)
class Chart:
    """Positions within a box of `WIDTH` by `HEIGHT`, from its top left."""

    title: str
    lines: dict[str, list[tuple[float, float]]]
    levels: list[tuple[float, str]]
    rounds: list[tuple[float, str]]
    not_finite: list[float]
    """The rounds in which a figure was measured and has no place on the chart."""
    best: float | None


def charts(history: Sequence[Row], rounds: int, best: int | None = None) -> list[Chart]:
    found = []
    for name, metrics in panels(history).items():
        lines = {m: line for m in metrics if (line := thinned(points(history, m), MOST_POINTS))}
        if lines:
            broken = [
                row["round"] for row in history if any(is_not_finite(row, m) for m in metrics)
            ]
            # A run that may stop long before its last round would be squeezed into a corner.
            span = min(rounds, max(20, 2 * len(history)))
            found.append(_chart(name, lines, span, thinned(broken, MOST_POINTS), best))
    return found


def _chart(
    name: str,
    lines: dict[str, list[tuple[int, float]]],
    rounds: int,
    not_finite: list[int],
    best: int | None,
) -> Chart:
    values = [max(-1e300, min(y, 1e300)) for line in lines.values() for _, y in line]
    cut = ceiling(name, [[y for _, y in line] for line in lines.values()])
    low, high = min(values), min(cut or math.inf, max(values))
    step = _round_step(max(high - low, abs(high) / 50, 1e-12) / 4)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)

    def across(number: int) -> float:
        return (number - 1) / max(rounds - 1, 1) * WIDTH

    def down(value: float) -> float:
        return max(0, min(1, (last - value / step) / (last - first))) * HEIGHT

    def label(value: float) -> str:
        if cut and value == last * step:
            return f"≥ {value:.4g}"
        return f"{value * 100:.4g}%" if is_share(name) else f"{value:.4g}"

    stride = int(_round_step(max(1, rounds / 5)))
    return Chart(
        name,
        {metric: [(across(x), down(y)) for x, y in line] for metric, line in lines.items()},
        [(down(level * step), label(level * step)) for level in range(first, last + 1)],
        [
            (across(number), f"{number:,}")
            for number in sorted({1, *range(stride, rounds + 1, stride)})
        ],
        list(map(across, not_finite)),
        None if best is None else across(best),
    )


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def as_svg(line: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in line)
