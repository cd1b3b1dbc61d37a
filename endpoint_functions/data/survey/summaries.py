"""Merging what sources say about themselves: first within a site, then across sites.

A summary is JSON with up to six sections, each a dict whose values may be further dicts:

    same      values that must be equal wherever they are given
    add       numbers that add up
    most      numbers of which the largest is kept
    moments   [weight, mean, variance] triples, pooled
    withheld  notices of what stayed at the site, as keys with the value 1
    refused   likewise, reasons for which no new run may begin on this data

Keys that only one side has are kept, so a dict under `add` or `most` is also a union of names.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError

UNFILLED = (
    "under privacy, a missing number is filled with the mean of the held-out samples, and this "
    "site has none to give for some column"
)


class DisagreementError(FedspanError):
    """Two summaries differ in something that must be the same."""


def moments(values: NDArray[Any]) -> list[float]:
    """The triple of the values that are not NaN."""
    known = values[~np.isnan(values)].astype(np.float64)
    return [known.size, float(known.mean()), float(known.var())] if known.size else [0, 0.0, 0.0]


def pool(first: Sequence[float], second: Sequence[float]) -> list[float]:
    (a, mean_a, variance_a), (b, mean_b, variance_b) = first, second
    if not a or not b:
        return list(first if a else second)
    fraction, gap = b / (a + b), mean_b - mean_a
    variance = (
        (1 - fraction) * variance_a + fraction * variance_b + fraction * (1 - fraction) * gap * gap
    )
    return [a + b, mean_a + fraction * gap, variance]


def scaling(triples: Sequence[Sequence[float]], normalize: bool) -> tuple[list[float], list[float]]:
    """Means and standard deviations, rounded so that the order of pooling leaves no trace."""
    means, deviations = [], []
    for weight, mean, variance in triples:
        if not (normalize and weight):
            mean, variance = 0.0, 1.0
        deviation = math.sqrt(variance) if variance > (1e-14 * mean) ** 2 else 1.0
        digits = 6 - math.floor(math.log10(deviation))
        means.append(round(mean, digits))
        deviations.append(round(deviation, digits))
    return means, deviations


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_triple(value: object) -> bool:
    numbers = isinstance(value, list) and len(value) == 3 and all(map(_is_number, value))
    return isinstance(value, list) and numbers and value[0] >= 0 and value[2] >= 0


_SECTIONS: dict[str, tuple[Callable[[Any], bool], Callable[[Any, Any], Any] | None]] = {
    "same": (lambda value: True, None),
    "add": (_is_number, lambda first, second: first + second),
    "most": (_is_number, max),
    "moments": (_is_triple, pool),
    "withheld": (_is_number, max),
    "refused": (_is_number, max),
}


def merge(total: dict[str, Any], summary: dict[str, Any]) -> None:
    """Merge `summary` into `total`. One that breaks the rules raises KeyError or TypeError."""
    for section, values in summary.items():
        _merge(total.setdefault(section, {}), values, section, "")


def _merge(total: dict[str, Any], values: dict[str, Any], section: str, path: str) -> None:
    valid, combine = _SECTIONS[section]
    for name, value in values.items():
        if isinstance(value, dict):
            _merge(total.setdefault(name, {}), value, section, f"{path}{name} ")
        elif not valid(value):
            raise TypeError(f"{path}{name} is not valid under {section}")
        elif name not in total:
            total[name] = value
        elif combine is not None:
            total[name] = combine(total[name], value)
        elif total[name] != value:
            raise DisagreementError(f"{path}{name}: {_difference(total[name], value)}")


def _difference(first: Any, second: Any) -> str:
    lists = isinstance(first, list) and isinstance(second, list)
    if lists and all(isinstance(value, str) for value in first + second):
        alone = sorted(set(first) ^ set(second))
        if alone:
            return f"only one has {', '.join(map(repr, alone[:10]))}"
    return f"{first!r:.200} against {second!r:.200}"
