"""Figures and names as people read them, the same in every view."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

from endpoint_functions.common.text import printable as printable

Row = Mapping[str, Any]

# Where an objective reports one of these, it says more than the others.
_PREFERRED = ("perplexity", "mean_iou", "f1")


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(texts: Iterable[str], most: int, separator: str = ", ") -> str:
    """A list, as "a, b and 3 more" if it has more than `most` entries."""
    listed = list(texts)
    shown = separator.join(listed[:most])
    if len(listed) <= most:
        return shown
    return f"{shown}{' ' if separator == ', ' else separator}and {len(listed) - most:,} more"


def listed(texts: Sequence[str]) -> str:
    """As "a, b and c"."""
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def sites_named(names: Sequence[str], most: int = 3) -> str:
    """As "site 'a'", "sites 'a' and 'b'" or "sites 'a', 'b', 'c' and 4 more"."""
    quoted = [repr(name) for name in names]
    shown = listed(quoted) if len(quoted) <= most else first_few(quoted, most)
    return f"{'site' if len(quoted) == 1 else 'sites'} {shown}"


def saved(rounds: int) -> str:
    return f"{counted(rounds, 'round')} {'is' if rounds == 1 else 'are'} saved"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def byte_unit(count: float) -> tuple[str, int]:
    units = ("B", "kB", "MB", "GB", "TB")
    power = 0
    while power < len(units) - 1 and count >= 1000 ** (power + 1):
        power += 1
    return units[power], 1000**power


def size(count: float) -> str:
    unit, scale = byte_unit(count)
    return f"{count / scale:.{0 if scale == 1 else 1}f} {unit}"


def is_share(metric: str) -> bool:
    return metric.endswith(("accuracy", "exact_match"))


def title(metric: str) -> str:
    return printable(metric.replace("_", " "), 40)


def figure(metric: str, value: object) -> str:
    if not is_number(value):
        return ""
    if is_share(metric):
        return f"{value:.1%}"
    return f"{value:,.0f}" if isinstance(value, int) or 1000 <= value < 1e7 else f"{value:#.4g}"


def with_interval(value: float, low: float, high: float) -> str:
    """As "1.52 (1.10 to 2.11)", with enough decimals to tell the three apart."""
    finest = min(high - low, abs(value) if 0 < low < 0.01 else math.inf)
    decimals = max(
        2 if min(abs(low), abs(high), finest) < 100 else 0, -math.floor(math.log10(finest / 2 or 1))
    )
    form = f"z,.{decimals}f" if decimals < 7 and max(high, -low) < 1e9 else ".3g"
    return f"{value:{form}} ({low:{form}} to {high:{form}})"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.{3 if p < 0.1 else 2}f}"


def metrics_in(rows: Iterable[Row]) -> list[str]:
    """The keys that hold a number in some row."""
    return list({key: None for row in rows for key, value in row.items() if is_number(value)})


def main_metric(rows: Sequence[Row]) -> str | None:
    """What to show beside the loss: the objective's first other metric."""
    for part in ("test", "validation"):
        # A round whose figures were all NaN does not tell which there are.
        for row in (row for row in reversed(rows) if row.get(f"{part}_samples")):
            keys = [key for key in metrics_in([row]) if key.startswith(part + "_")]
            names = [key.partition("_")[2] for key in keys]
            others = [name for name in names if name not in ("loss", "samples")]
            preferred = [name for name in _PREFERRED if name in others]
            if others:
                return f"{part}_{(preferred or others)[0]}"
    return None


def shown_metrics(history: Sequence[Row]) -> list[str]:
    validated = any("validation_loss" in row for row in history)
    losses = ["train_loss", *(["validation_loss"] if validated else []), "test_loss"]
    metric = main_metric(history)
    return [*losses, metric] if metric else losses
