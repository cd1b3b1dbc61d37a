"""A column's figures for one site or for the pool, from what the sites released and no more."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from endpoint_functions.data.sources.names import natural_order
from endpoint_functions.statistics.figures import (
    NONE,
    Bin,
    Bounds,
    ColumnFigures,
    Kind,
    SiteFigures,
)
from orchestrator.describe.distribution import Distribution, Estimate, total

SHARES = (0.05, 0.25, 0.5, 0.75, 0.95)


@dataclass(frozen=True)
class Summary:
    """One column over one or more sites. Rows, tables and warnings all read it."""

    parts: Sequence[ColumnFigures]

    @cached_property
    def kinds(self) -> set[Kind]:
        return {part.kind for part in self.parts} - {"empty", "withheld"}

    @property
    def is_numeric(self) -> bool:
        return bool(self.kinds) and self.kinds <= {"numbers", "codes"}

    @property
    def has_categories(self) -> bool:
        return "numbers" not in self.kinds and any(part.categories for part in self.parts)

    @cached_property
    def count(self) -> Bounds:
        return total(part.count for part in self.parts)

    @cached_property
    def missing(self) -> Bounds:
        return total(part.missing for part in self.parts)

    def category(self, name: str) -> Bounds:
        """Where a site does not name it, any of that site's unnamed values may be it."""
        return total(
            part.categories.get(name, Bounds(0, _unnamed(part).most)) for part in self.parts
        )

    @cached_property
    def categories(self) -> dict[str, Bounds]:
        names = {name for part in self.parts for name in part.categories}
        ordered = sorted(names, key=lambda name: (natural_order(name), name))
        return {name: self.category(name) for name in ordered} if self.has_categories else {}

    @property
    def unnamed(self) -> Bounds:
        return total(map(_unnamed, self.parts))

    @cached_property
    def distribution(self) -> Distribution:
        parts = self.parts if self.is_numeric else ()
        return Distribution(item for part in parts for item in part.bins)

    @cached_property
    def histogram(self) -> list[Bin]:
        bins = self.distribution.merged()
        return bins if any(low is not None or high is not None for low, high, _ in bins) else []

    @cached_property
    def quantiles(self) -> dict[float, Estimate | None]:
        return {share: self.distribution.quantile(share) for share in SHARES}

    @cached_property
    def _moments(self) -> list[tuple[Bounds, float, float, float]]:
        """Each site's count, mean, deviation and rounding, or nothing if one withheld them."""
        found = []
        for part in self.parts:
            if part.count != NONE:
                if part.mean is None or part.std is None or not part.count.least:
                    return []
                found.append((part.count, part.mean, part.std, part.rounding))
        return found

    @cached_property
    def mean(self) -> Estimate | None:
        if not self._moments:
            return None
        weight = self.count.middle
        value = sum(count.middle / weight * mean for count, mean, _, _ in self._moments)
        misweighed = sum(
            (count.most - count.middle) * abs(mean - value) for count, mean, _, _ in self._moments
        )
        rounding = max(rounding for *_, rounding in self._moments)
        return Estimate(value, misweighed / self.count.least + rounding)

    @cached_property
    def std(self) -> Estimate | None:
        """The sample's deviation, with n - 1."""
        if self.mean is None or self.count.least < 2:
            return None
        if len(self._moments) == 1:
            return Estimate(*self._moments[0][2:])
        least = middle = most = 0.0
        for count, mean, std, rounding in self._moments:
            gap, doubt = abs(mean - self.mean.value), rounding + self.mean.error
            least += _squares(count.least, max(0, std - rounding), max(0, gap - doubt))
            middle += _squares(count.middle, std, gap)
            most += _squares(count.most, std + rounding, gap + doubt)
        value = math.sqrt(middle / (self.count.middle - 1))
        low, high = least / (self.count.most - 1), most / (self.count.least - 1)
        return Estimate(value, max(value - math.sqrt(low), math.sqrt(high) - value))


def _squares(count: float, std: float, gap: float) -> float:
    """The sum of a site's squared distances from the pool's mean, which is `gap` from its own."""
    return (count - 1) * std * std + count * gap * gap


def _unnamed(part: ColumnFigures) -> Bounds:
    return part.unnamed if part.kind in ("codes", "categories") else part.count


@dataclass(frozen=True)
class ColumnAtSites:
    name: str
    sites: dict[str, Summary]
    pooled: Summary
    lacking: list[str]
    """The sites that have no such column. All their samples count as missing."""
    is_label: bool
    in_table: bool


def by_column(sites: Mapping[str, SiteFigures]) -> list[ColumnAtSites]:
    columns, in_table = [], all(figures.is_table for figures in sites.values())
    for name in dict.fromkeys(name for figures in sites.values() for name in figures.columns):
        parts = {
            site: figures.columns.get(name) or ColumnFigures("empty", NONE, figures.samples)
            for site, figures in sites.items()
        }
        column = ColumnAtSites(
            name,
            sites={site: Summary([part]) for site, part in parts.items()},
            pooled=Summary(list(parts.values())),
            lacking=[site for site, figures in sites.items() if name not in figures.columns],
            is_label=any(name in figures.labels for figures in sites.values()),
            in_table=in_table,
        )
        columns.append(column)
    return columns
