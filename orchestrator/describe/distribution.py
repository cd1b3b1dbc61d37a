"""What released bins and codes say of where a column's values lie, at one site or several."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.statistics.figures import Bin, Bounds

_SHARPNESS = 1e-9


class Estimate(NamedTuple):
    value: float
    error: float = 0.0
    """The true figure is at most this far away."""
    within: tuple[float, float] | None = None
    """Where the true figure lies, if more is known of that than `error` says."""


def total(counts: Iterable[Bounds]) -> Bounds:
    listed = list(counts)
    return Bounds(sum(count.least for count in listed), sum(count.most for count in listed))


class Distribution:
    """Bins that may overlap. Estimates spread each evenly, and their errors hold for any spread."""

    def __init__(self, bins: Iterable[Bin]) -> None:
        self.bins = list(bins)
        self._lows = np.array([-math.inf if b.low is None else b.low for b in self.bins])
        self._highs = np.array([math.inf if b.high is None else b.high for b in self.bins])
        self._least = np.array([b.size.least for b in self.bins], np.float64)
        self._most = np.array([b.size.most for b in self.bins], np.float64)
        ends = np.concatenate([self._lows, self._highs])
        self.edges = np.unique(ends[np.isfinite(ends)])

    def quantile(self, share: float) -> Estimate | None:
        """As `numpy.quantile` defines it. None where an open bin may hold it."""
        if not self._least.sum():
            return None
        low = _reached(self._lows, self._most, share * (self._least.sum() - 1))
        high = _reached(self._highs, self._least, share * (self._most.sum() - 1))
        if not (math.isfinite(low) and math.isfinite(high)):
            return None
        if low == high:
            return Estimate(low)
        points = np.linspace(low, high, 101)
        value = float(
            np.interp(share, self.share_up_to(points) + _SHARPNESS * points.argsort(), points)
        )
        return Estimate(value, max(value - low, high - value), (low, high))

    def closed(self) -> "Distribution":
        """Without the open bins, whose values could be anywhere beyond their edge."""
        return Distribution(item for item in self.bins if None not in item[:2])

    def share_up_to(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """An open bin counts at its one edge, and a bin with no edge is left out."""
        lows = np.where(np.isfinite(self._lows), self._lows, self._highs)
        highs = np.where(np.isfinite(self._highs), self._highs, self._lows)
        placed = np.isfinite(lows)
        lows, widths = lows[placed], highs[placed] - lows[placed]
        sizes = (self._least + self._most)[placed]
        into = points[:, None] - lows
        passed = np.where(widths > 0, into / np.where(widths > 0, widths, 1), into >= 0)
        shares: NDArray[np.float64] = passed.clip(0, 1) @ sizes / max(sizes.sum(), 1)
        return shares

    def merged(self) -> list[Bin]:
        """One histogram, cut only where no bin lies across, so that its counts simply add up."""
        groups: list[list[int]] = []
        reach, is_value = -math.inf, False
        for place in np.lexsort((self._highs, self._lows)).tolist():
            low, high = self._lows[place], self._highs[place]
            if not groups or low > reach or (low == reach and not is_value):
                groups.append([])
            groups[-1].append(place)
            if high >= reach:
                reach, is_value = high, low == high
        return [self._joined(group) for group in groups]

    def _joined(self, places: list[int]) -> Bin:
        last = max(places, key=lambda place: self._highs[place])
        low, high = self.bins[places[0]].low, self.bins[last].high
        return Bin(low, high, total(self.bins[place].size for place in places))


def _reached(edges: NDArray[np.float64], sizes: NDArray[np.float64], rank: float) -> float:
    """The value of that rank, were each bin's values at its edge. Between two ranks, in between."""
    order = edges.argsort()
    places = sizes[order].cumsum().searchsorted([math.floor(rank), math.ceil(rank)], "right")
    below, above = np.append(edges[order], math.inf)[places].tolist()
    return float(below if below == above else below + (above - below) * float(rank % 1))
