"""Which of a site's texts and statistics may leave it. docs/trust.md states the same rules.

Text leaves when the user declared it, or when it has few values that many samples share. A field
that keeps something back puts a notice under "withheld" in its summary, with the option that
changes it. These rules prevent accidents: ten people with a hundred rows each look like ten wards.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from statistics import median_high
from typing import Any

FEWEST_SAMPLES = 5  # behind a mean, a variance or a category
MANY_SAMPLES = 20
FEW_CLASSES = 10
FEW_CATEGORIES = 100

CLASSES_STAY = (
    "the labels' names stay at the site, because few samples share each, as with people's names. "
    "Check what the label is. If they are classes, list them in Data(classes=[...]), or let them "
    "leave with Data(classes=True)"
)
STATISTICS_STAY = (
    f"means and variances of fewer than {FEWEST_SAMPLES} values stay at the site, so those "
    "values take no part in the scaling"
)


_min_count: ContextVar[int] = ContextVar("min_count", default=1)


@contextmanager
def names_shared_by(min_count: int) -> Iterator[None]:
    """A locked site's limit, which also holds for names that were declared."""
    token = _min_count.set(min_count)
    try:
        yield
    finally:
        _min_count.reset(token)


def is_rare(count: int) -> bool:
    return 0 < count < _min_count.get()


def shared_categories(counts: Mapping[str, int], samples: float) -> list[str]:
    """The values of an undeclared column that may leave, from how many samples have each.

    `counts` leaves out missing cells, and `samples` includes them.
    """
    if len(counts) > FEW_CATEGORIES:
        return []
    least = min(max(len(counts), FEWEST_SAMPLES), MANY_SAMPLES, samples / 3)
    common = [value for value, count in counts.items() if count >= least]
    # Among names, a few people have many visits.
    is_typical = 2 * sum(counts[value] for value in common) >= sum(counts.values())
    return common if is_typical else []


def are_classes(counts: Mapping[str, int], chosen: bool = False) -> bool:
    """Whether undeclared labels may leave, all of them, from how many samples have each.

    `chosen` says that the user named the labels' column.
    """
    sizes = [count for count in counts.values() if count]
    if len(counts) <= 3 or all(re.fullmatch(r"-?[0-9]{1,3}", name) for name in counts):
        return True
    if chosen:
        return len(counts) <= FEW_CLASSES or 2 * sizes.count(1) < sum(sizes)
    least = 2 if len(counts) <= FEW_CLASSES else min(len(counts), MANY_SAMPLES)
    return bool(sizes) and median_high(sizes) >= least


def withhold_small_moments(summary: dict[str, Any]) -> None:
    """Blank each mean and variance of too few values, in a site's summary of one side."""
    triples = summary.get("moments", {})
    for name, (weight, _, _) in triples.items():
        if 0 < weight < FEWEST_SAMPLES:
            triples[name] = [0, 0.0, 0.0]
            summary.setdefault("withheld", {})[STATISTICS_STAY] = 1
