"""Histograms of scores, which add up across sites where lists of scores could not.

The bins are so narrow that almost no two scores share one, so only the filled bins are kept. Where
those are too many to send, neighbouring scores are counted at one of their number, drawn at
random. That leaves every cumulative count right on average, so the errors of many classes cancel.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BINS = 2**20
REACH = 8.0  # asinh of the largest logit that is told apart: about 1,490
MOST_SENT = (2**18, 2**17)  # filled bins of the negatives, and of the positives
_MOST_RANKINGS = 10**7
_MOST_PENDING = 2**21
_FINER_IN_MEMORY = 4

Integers = NDArray[np.int64]
_Part = tuple[Any, Any]
"""Cells and their counts, as tensors on any device or as arrays. No counts means one each."""


class Histograms:
    """For each of several rankings, such as classes, its negatives and positives by score.

    An objective's `measure` makes one for a batch, and `add_counts` adds them as it does tensors.
    A cell is the number (2 * ranking + positive) * BINS + bin, and the highest scores come first.
    Adding only gathers the parts. They are sorted when they are read, or grow large.
    """

    def __init__(self, rankings: int, parts: Sequence[_Part], pending: int = 0) -> None:
        self.rankings, self._parts, self._pending = rankings, list(parts), pending
        self._sorted = False

    @classmethod
    def of(
        cls,
        rankings: int,
        ranking: Tensor,
        logits: Tensor,
        positive: Tensor,
        counted: Tensor | None = None,
    ) -> "Histograms":
        """Count each logit in its ranking. The tensors broadcast, and no value is read here."""
        # Bins are narrowest near 0, where an early model's scores crowd.
        places = (REACH - logits.float().nan_to_num().asinh()) * (BINS / (2 * REACH))
        cells = (2 * ranking + positive) * BINS + places.long().clamp(0, BINS - 1)
        if counted is not None:
            cells = cells.where(counted, -1)
        return cls(rankings, [(cells.flatten(), None)], cells.numel())

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Histograms":
        if value.keys() != {"rankings", "gaps", "counts"}:
            raise ValueError("these are not histograms")
        rankings = int(value["rankings"])
        gaps, counts = (np.array(value[name], np.int64) for name in ("gaps", "counts"))
        if gaps.ndim != 1 or gaps.shape != counts.shape or not 0 < rankings <= _MOST_RANKINGS:
            raise ValueError("the histograms have the wrong shape")
        cells = gaps.cumsum()
        if ((cells < 0) | (cells >= 2 * rankings * BINS) | (counts < 1) | (counts > 10**12)).any():
            raise ValueError("the histograms are out of range")
        return cls(rankings, [(cells, counts)], len(cells))

    def to_json(self) -> dict[str, Any]:
        cells, counts = _thinned(*self.filled(), self.rankings, 1)
        gaps = np.diff(cells, prepend=0)
        return {"rankings": self.rankings, "gaps": gaps.tolist(), "counts": counts.tolist()}

    def __add__(self, other: "Histograms") -> "Histograms":
        if not isinstance(other, Histograms) or other.rankings != self.rankings:
            raise ValueError("the histograms are of different classes")
        parts, pending = self._parts + other._parts, self._pending + other._pending
        total = Histograms(self.rankings, parts, pending)
        if pending <= _MOST_PENDING:
            return total
        thinned = _thinned(*total.filled(), self.rankings, _FINER_IN_MEMORY)
        return Histograms(self.rankings, [thinned])

    def filled(self) -> tuple[Integers, Integers]:
        """The cells that are not empty, in order, and their counts."""
        if not self._sorted:
            parts = [part for part in self._parts if part[1] is not None]
            if single := [cells for cells, counts in self._parts if counts is None]:
                cells = torch.cat(single).cpu().numpy()
                parts.append(np.unique(cells[cells >= 0], return_counts=True))
            cells, counts = map(np.concatenate, zip(*parts, strict=True))
            order = cells.argsort(kind="stable")  # quick on runs that are in order already
            self._parts, self._sorted = [_merged(cells[order], counts[order])], True
        return self._parts[0]


def _merged(cells: Integers, counts: Integers) -> tuple[Integers, Integers]:
    """One count for each run of equal cells."""
    first = np.ones(len(cells), bool)
    first[1:] = cells[1:] != cells[:-1]
    starts = first.nonzero()[0]
    return cells[starts], np.add.reduceat(counts, starts)


def _thinned(
    cells: Integers, counts: Integers, rankings: int, finer: int
) -> tuple[Integers, Integers]:
    """The same totals in few enough cells. A histogram that has few already stays as it is."""
    rows = cells // BINS
    sizes = np.bincount(rows, minlength=2 * rankings)
    most = finer * max(256, 1024 // rankings)
    by_side = [_level(sizes[side::2], most, finer * MOST_SENT[side]) for side in (0, 1)]
    allowed = np.tile(by_side, rankings)
    crowded = (sizes > allowed).nonzero()[0]
    if not len(crowded):
        return cells, counts
    running = np.concatenate([[0], counts.cumsum()])
    ends = sizes.cumsum()[crowded]
    before = running[ends - sizes[crowded]]
    totals, groups = running[ends] - before, allowed[crowded]

    # Groups of neighbouring ranks are smallest at the top, where precision is decided.
    owner = np.repeat(np.arange(len(crowded)), groups)
    number = np.arange(len(owner)) - (groups.cumsum() - groups)[owner]
    spare = (totals - groups)[owner]
    low, high = (
        edge + (spare * (edge / groups[owner]) ** 3).astype(np.int64)
        for edge in (number, number + 1)
    )
    # Seeded by the scores, so that a run repeats and different sites draw differently.
    drawn = np.random.default_rng(int(cells.sum()) % 2**63).integers(low, high)
    chosen = running.searchsorted(before[owner] + drawn, side="right") - 1
    kept = np.where((sizes > allowed)[rows], 0, counts)
    np.add.at(kept, chosen, high - low)
    return cells[kept > 0], kept[kept > 0]


def _level(sizes: Integers, most: int, budget: int) -> int:
    """The most cells that any one histogram may keep, so that together they fit the budget."""
    while most > 1 and np.minimum(sizes, most).sum() > budget:
        most = most * 7 // 8
    return most
