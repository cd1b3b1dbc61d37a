"""Withholding small cells, so that no total gives them away.

Small cells lose their names and join one remainder. Its size would follow from the total, so one
large cell is withheld with it. That one is chosen by its place and never by being the least or the
largest, which would bound it by the cells that are shown.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from endpoint_functions.data.survey.disclosure import FEWEST_SAMPLES
from endpoint_functions.statistics.figures import NONE, Bin, Bounds


class Released(NamedTuple):
    categories: dict[str, Bounds]
    unnamed: Bounds


def is_small(count: int, min_count: int) -> bool:
    return 0 < count < min_count


def small(min_count: int) -> Bounds:
    return Bounds(0, min_count - 1)


def release_categories(
    named: Mapping[str, int], unnamed: Sequence[int], missing: int, min_count: int, least_named: int
) -> Released:
    """`named` has the cells whose names may leave, in order, and `unnamed` all others.

    A name shows that its cell is large: `least_named` is the most that it can promise.
    """
    shown = {name: Bounds.exactly(count) for name, count in named.items()}
    few_missing = missing if is_small(missing, min_count) else 0
    if not few_missing and not any(is_small(count, min_count) for count in unnamed):
        return Released(shown, Bounds.exactly(sum(unnamed)))
    remainder = sum(unnamed) + few_missing
    for name, count in named.items():
        together = remainder + count
        if _covers(count, remainder, min_count, least_named):
            rest = small(min_count)
            if remainder >= min_count:
                rest = Bounds(min_count, together - min_count)
            shown[name] = rest.taken_from(together)
            return Released(shown, Bounds(0, rest.most) if few_missing else rest)
        del shown[name]
        remainder = together
    least = remainder - min_count + 1 if few_missing else remainder
    return Released({}, Bounds(least, remainder) if remainder else NONE)


def hide_missing(bins: Sequence[Bin], missing: int, min_count: int) -> list[Bin]:
    """The bins would add up to the count, and so tell how few values are missing."""
    count = 0
    for place, (_, high, size) in enumerate(bins):
        count += size.least
        if _covers(count, missing, min_count, max(min_count, FEWEST_SAMPLES)):
            low = bins[0].low if place == 0 else None
            high = bins[place + 1].low if place and place + 1 < len(bins) else high
            hidden = small(min_count).taken_from(count + missing)
            return [Bin(low, high, hidden), *bins[place + 1 :]]
    return []


def _covers(count: int, remainder: int, min_count: int, least: int) -> bool:
    """Whether their sum would be the same for any small remainder and a cell of `least` or more."""
    return count > least and count + remainder >= least + min_count
