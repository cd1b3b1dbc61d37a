"""What a site says of a column. The site builds these, and the orchestrator checks them."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from endpoint_functions.wire.replies import Samples, Text

Number = Annotated[float, Field(ge=-1e151, le=1e151)]
Spread = Annotated[float, Field(ge=0, le=1e151)]
Kind = Literal["numbers", "codes", "categories", "text", "empty", "withheld"]
"""Codes are numbers with few values. Text has no categories that may leave."""


class Bounds(NamedTuple):
    """A count as far as it is told. It is withheld unless both ends are the same."""

    least: Samples
    most: Samples

    @staticmethod
    def exactly(count: int) -> "Bounds":
        return Bounds(count, count)

    @property
    def exact(self) -> int | None:
        return self.least if self.least == self.most else None

    @property
    def middle(self) -> float:
        return (self.least + self.most) / 2

    def taken_from(self, total: int) -> "Bounds":
        return Bounds(max(0, total - self.most), max(0, total - self.least))


NONE = Bounds(0, 0)


class Bin(NamedTuple):
    """The values from `low` to just below `high`, or one value if they are equal. None is open."""

    low: Number | None
    high: Number | None
    size: Bounds


@dataclass(frozen=True)
class ColumnFigures:
    kind: Kind
    count: Bounds
    missing: Bounds
    mean: Number | None = None
    std: Spread | None = None
    rounding: Spread = 0.0
    """By how much the mean and the deviation may be off."""
    histogram: list[Bin] = field(default_factory=list)
    categories: dict[Text, Bounds] = field(default_factory=dict)
    unnamed: Bounds = NONE
    """How many values are in none of `categories`."""

    @property
    def bins(self) -> list[Bin]:
        """All its numbers. Those that were not placed are in a bin that is open at both ends."""
        if self.kind == "codes":
            codes = [Bin(float(name), float(name), size) for name, size in self.categories.items()]
            bins = [*codes, Bin(None, None, self.unnamed)]
        else:
            bins = self.histogram or [Bin(None, None, self.count)]
        return [item for item in bins if item.size != NONE]


@dataclass(frozen=True)
class SiteFigures:
    samples: Bounds
    columns: dict[Text, ColumnFigures]
    labels: list[Text]
    """The columns that are known to be labels."""
    is_table: bool
    """Otherwise the columns are measures of its samples, such as their sizes."""
    min_count: Samples
    """The smallest count that may be in it."""
