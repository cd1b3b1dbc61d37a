"""An evaluation's counts without any small cell, and the metrics that those still give.

A table with one small cell is withheld whole, since its other cells would give that one away. The
tables by class then leave only their totals. Scores leave in groups, each counted at its mean.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.objectives.base import Counts
from endpoint_functions.objectives.class_metrics import CALIBRATION_BINS
from endpoint_functions.objectives.histograms import BINS, Histograms

WITHHELD, _TOTAL = "withheld ", "total "
_BY_CLASS = ("actual", "guessed", "right")
_BY_EVENTS = ("weighted_loss", "loss_weight")
_NEEDED_BY = {
    "actual": ("macro_f1", "class_recall"),
    "calibration": ("calibration",),
    "confusion": (),
    "pairs": ("c_index",),
    "scores": (),
    "tags": ("precision", "recall", "f1"),
}
"""The counts that an objective can do without, and the metrics that would then be wrong."""


def has_small(min_count: int, *tables: Tensor) -> bool:
    return any(bool(((table > 0) & (table < min_count)).any()) for table in tables)


def without_small_cells(counts: Counts, min_count: int) -> Counts:
    limited = dict(counts)

    def withhold(name: str) -> None:
        limited.pop(name, None)
        limited[WITHHELD + name] = torch.ones((), dtype=torch.float64)

    # Only classes and tags have scores. The same tables of a segmentation count pixels.
    if "scores" in counts and all(name in counts for name in _BY_CLASS):
        actual, guessed, right = (counts[name] for name in _BY_CLASS)
        neither = counts["count"] - actual - guessed + right
        cells = right, actual - right, guessed - right, neither
        if has_small(min_count, *cells):
            totals = {_TOTAL + name: limited.pop(name).sum() for name in _BY_CLASS}
            withhold("actual")
            # The totals of classes only say how many were right. Those of tags are a table again.
            are_tags = not counts.keys() & {"confusion", "top5"}
            if are_tags and has_small(min_count, *(cell.sum() for cell in cells)):
                withhold("tags")
            else:
                limited |= totals
    if "pairs" in counts and "loss_weight" in counts:  # a survival loss weighs by its events
        events = counts["loss_weight"]
        if has_small(min_count, events, counts["count"] - events):
            limited = {name: value for name, value in limited.items() if name not in _BY_EVENTS}
            withhold("pairs")
    if "confusion" in counts and has_small(min_count, counts["confusion"]):
        withhold("confusion")
    if "calibration" in counts:
        predictions, _, came_true = counts["calibration"].unbind(1)
        if has_small(min_count, came_true, predictions - came_true):
            withhold("calibration")
    if "boxes" in counts and has_small(min_count, counts["boxes"]):
        withhold("boxes")
    for name, value in counts.items():
        if isinstance(value, Histograms):
            if grouped := _in_groups(value, min_count):
                limited[name] = grouped
            else:
                withhold(name)
    return limited


def _in_groups(histograms: Histograms, min_count: int) -> Histograms | None:
    """None if the positives or the negatives of some ranking are too few for one group."""
    cells, counts = histograms.filled()
    rows = cells // BINS
    groups: list[list[int]] = []  # each its row, its count, and the sum of its cells
    for row, cell, count in zip(rows.tolist(), cells.tolist(), counts.tolist(), strict=True):
        if not groups or groups[-1][0] != row or groups[-1][1] >= min_count:
            groups.append([row, 0, 0])
        groups[-1][1] += count
        groups[-1][2] += cell * count
    whole: list[list[int]] = []
    for row, count, total in groups:
        if count >= min_count:
            whole.append([row, count, total])
        elif whole and whole[-1][0] == row:
            whole[-1] = [row, whole[-1][1] + count, whole[-1][2] + total]
        else:
            return None
    means = np.array([total // count for _, count, total in whole], np.int64)
    sizes = np.array([count for _, count, _ in whole], np.int64)
    return Histograms(histograms.rankings, [(means, sizes)])


def usable(counts: Mapping[str, Any]) -> tuple[Counts | None, set[str]]:
    """From counts that may be pooled over sites: what an objective can use, and the metrics to
    leave out of its result. None where it can give no more than the loss."""
    withheld = {name.removeprefix(WITHHELD) for name in counts if name.startswith(WITHHELD)}
    if not withheld <= _NEEDED_BY.keys():
        return None, set()
    rest = {name: value for name, value in counts.items() if name not in withheld}
    if "actual" in withheld:
        for name in _BY_CLASS:
            parts = (counts[key].sum() for key in (name, _TOTAL + name) if key in counts)
            rest[name] = sum(parts, torch.zeros(1, dtype=torch.float64))
    if "pairs" in withheld:  # the pool's loss then weighs each site by its samples
        rest = {name: value for name, value in rest.items() if name not in _BY_EVENTS}
        rest["pairs"] = torch.zeros(2)
    if "calibration" in withheld:
        rest["calibration"] = torch.zeros(CALIBRATION_BINS, 3)
    return rest, {metric for name in withheld for metric in _NEEDED_BY[name]}
