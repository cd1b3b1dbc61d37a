"""Entries of named tensors that add up: plain sums, tables of counts, and an objective's counts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.entries import Entry, Peers, SmallCells
from endpoint_functions.objectives.base import Counts
from endpoint_functions.objectives.histograms import BINS, REACH, Histograms, Integers
from endpoint_functions.objectives.noised import VARIANCE
from endpoint_functions.objectives.small_cells import WITHHELD, has_small, without_small_cells
from endpoint_functions.secure.fixed_point import (
    BIN_COUNTS,
    TALLIES,
    WIDE_BYTES,
    from_wide,
    to_wide,
)
from endpoint_functions.secure.masks import under
from endpoint_functions.train.measure import add_counts, counts_to_json
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.tensors import Tensors

CELLS_WITHHELD = (
    "it withheld tables that have a count below {0}, so the metrics that need them are missing. "
    "Hold out more samples"
)
SCORES_GROUPED = "its scores leave in groups of {0}, so AUROC, AUPRC and their like are approximate"
_USUAL_CELLS, _MOST_CELLS = 2**16, 2**22
_USUAL_MASKS = 2**20
_FEWEST_BINS, _MOST_BINS = 2**8, 2**14
_MOST_DOUBT = 0.005
"""By how much a metric may be off for scores that share a bin, before finer bins are asked for."""


class Sums(Entry):
    """Sums over samples, of any size and sign. They are read as float64."""

    is_summed = is_limited_as_total = True
    most_wide: ClassVar[float] = math.inf
    """A tensor with more numbers than this is a table of tallies, for which 64 bits are plenty."""

    def write(self, value: Counts) -> Json:
        return counts_to_json(add_counts([value]))

    def read(self, sent: Any) -> Counts:
        try:
            return add_counts([sent])
        except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise BadReplyError("its counts are not numbers") from error

    def merge(self, values: Sequence[Counts]) -> Counts:
        return add_counts(values)

    def outline(self, value: Counts) -> Json:
        return {}

    def wanted(self, outlines: Mapping[str, Any]) -> Json:
        return {}

    def encode(self, value: Counts, wanted: Json | None, peers: Peers) -> dict[str, Tensor]:
        integers, sites = {}, len(peers.all)
        for name, own in add_counts([value]).items():
            what = f"its {name!r}"
            if isinstance(own, Histograms):
                rows = 2 * own.rankings
                binned = _binned(own, _starts(wanted, name, rows, _first_bins(rows, sites)))
                integers[f"scores/{name}"] = BIN_COUNTS.addend(binned, sites, what)
                continue
            # NaN has no place among integers, so the sites that have one are counted.
            is_defined = bool(own.isfinite().all())
            integers[f"undefined/{name}"] = torch.tensor([not is_defined], dtype=torch.int64)
            own = own if is_defined else torch.zeros_like(own)
            integers[f"sum/{name}"] = (
                TALLIES.addend(own, sites, what)
                if own.numel() > self.most_wide
                else to_wide(own.flatten().tolist(), what).view(*own.shape, WIDE_BYTES)
            )
        return integers

    def decode(self, totals: Tensors, wanted: Json | None) -> Counts:
        sums: Counts = {}
        for name, total in under("sum/", totals).items():
            if total.dtype == torch.uint8:
                numbers = list(map(float, from_wide(total)))
                sums[name] = torch.tensor(numbers, dtype=torch.float64).view(total.shape[:-1])
            else:
                sums[name] = TALLIES.decode(total)
            if totals[f"undefined/{name}"].any():
                sums[name].fill_(math.nan)
        for name, total in under("scores/", totals).items():
            sums[name] = _spread(total, _starts(wanted, name, *total.shape))
        return sums

    def finer(self, totals: Tensors, wanted: Json | None) -> Json | None:
        """Scores that lie close together share bins, which are then divided."""
        crowded = {}
        for name, total in under("scores/", {} if wanted else totals).items():
            auroc, auprc = _doubts(total[::2].double(), total[1::2].double())
            # The classes' errors of AUROC average out, and those of AUPRC do not.
            if max(auroc.sum() / math.sqrt(len(total) / 2), auprc.sum()) > _MOST_DOUBT:
                starts, filled = _first_starts(*total.shape), total.any(0).numpy()
                crowded[name] = _divided(starts, filled, (auroc + auprc).numpy()).tolist()
        return crowded or None


class Tables(Sums):
    """Tables of counts of samples. One with a small cell is withheld whole, also from a total."""

    def merge(self, values: Sequence[Counts]) -> Counts:
        total = add_counts(values)
        return {name: table for name, table in total.items() if WITHHELD + name not in total}

    def limited(self, value: Counts, limit: SmallCells) -> Counts:
        tables = add_counts([value])
        small = [name for name, table in tables.items() if has_small(limit.min_count, table)]
        return self.merge([tables, {WITHHELD + name: 1 for name in small}])


class Measured(Sums):
    """An objective's counts. Those that the built-in objectives name are tables, the rest sums."""

    most_wide = 64

    def read(self, sent: Any) -> Counts:
        counts = super().read(sent)
        totals = counts.get("loss", counts.get(VARIANCE)), counts.get("count")
        if counts and not all(isinstance(total, Tensor) and not total.ndim for total in totals):
            raise BadReplyError("its evaluation counts lack a 'loss' and a 'count'")
        return counts

    def limited(self, value: Counts, limit: SmallCells) -> Counts:
        counts = without_small_cells(add_counts([value]), limit.min_count)
        if any(name.startswith(WITHHELD) for name in counts):
            limit.notice(CELLS_WITHHELD.format(limit.min_count))
        if any(isinstance(own, Histograms) for own in counts.values()):
            limit.notice(SCORES_GROUPED.format(limit.min_count))
        return counts


def _first_bins(rows: int, sites: int) -> int:
    """A site masks each bin once for every peer, so many sites begin with fewer."""
    usual = min(_USUAL_CELLS, _USUAL_MASKS // sites)
    most = min(max(usual // rows, _FEWEST_BINS), _MOST_BINS, max(_MOST_CELLS // rows, 2))
    return 1 << most.bit_length() - 1


def _first_starts(rows: int, bins: int) -> Integers:
    """Where the bins of a secure sum begin among the narrow ones. Half are evenly spread, and half
    close in on a class's log-odds by chance, around which an early model's scores crowd."""
    chance = -math.log(max(rows // 2 - 1, 1))
    around = np.arcsinh(chance + np.sinh(np.linspace(-4, 4, bins // 2)) / 20)
    near = ((REACH - around) * (BINS / (2 * REACH))).astype(np.int64)
    return np.sort(np.concatenate([np.arange(0, BINS, 2 * BINS // bins), near]))


def _doubts(negatives: Tensor, positives: Tensor) -> tuple[Tensor, Tensor]:
    """For each bin, what its ties may do to the classes' mean AUROC, and do to their AUPRC."""
    shares = positives / positives.sum(1, keepdim=True).clamp(min=1)
    auroc = shares * negatives / (2 * negatives.sum(1, keepdim=True).clamp(min=1))
    true, found = positives.cumsum(1), (positives + negatives).cumsum(1)
    # Precision is taken at a bin's end, and a positive lies on average in its middle.
    later = (positives - 1).clamp(min=0) / 2
    within = (true - later) / (found - later - negatives / 2).clamp(min=1)
    return auroc.mean(0), (shares * (within - true / found.clamp(min=1))).mean(0).abs()


def _divided(starts: Integers, filled: NDArray[np.bool_], ties: NDArray[np.float64]) -> Integers:
    """The filled bins, in four times as many. Parts by the root of the ties leave the fewest."""
    widths, shares = np.diff(starts, append=BINS), np.sqrt(ties) / np.sqrt(ties).sum()
    parts = (filled + (4 * len(ties) * shares).astype(np.int64)).clip(max=widths)
    bins = zip(starts, widths, parts, strict=True)
    return np.concatenate([at + np.arange(n + 1) * width // n for at, width, n in bins if n])


def _starts(wanted: Json | None, name: str, rows: int, bins: int) -> Integers:
    if wanted and name in wanted:
        return np.union1d([0], np.array(wanted[name], np.int64) % BINS)
    return _first_starts(rows, bins)


def _binned(histograms: Histograms, starts: Integers) -> Tensor:
    """Which bins are filled would show each site's scores, so all are sent, and they are wider."""
    rows, (cells, counts) = 2 * histograms.rankings, histograms.filled()
    places = cells // BINS * len(starts) + starts.searchsorted(cells % BINS, side="right") - 1
    return torch.from_numpy(np.bincount(places, counts, rows * len(starts))).view(rows, -1)


def _spread(total: Tensor, starts: Integers) -> Histograms:
    """Each wide bin's count goes to the narrow bin at its middle."""
    counts = total.numpy()
    middles = starts + np.diff(starts, append=BINS) // 2
    rows, bins = counts.nonzero()
    gaps = np.diff(rows * BINS + middles[bins], prepend=0)
    sent = {"rankings": len(total) // 2, "gaps": gaps, "counts": counts[rows, bins]}
    return Histograms.from_json(sent)
