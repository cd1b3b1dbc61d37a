"""Setting samples aside for testing and for validation.

Each sample has a place from 0 to 1 that follows from a hash of it, or of its group. The holdout, a
fold and the validation part are stretches of those places, so added samples move no others.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.description import Recipe
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.fingerprint import key_of
from endpoint_functions.data.splits.keys import Keys, first_keys, mixed, name_keys

Mask = NDArray[np.bool_]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # steps of this length fill a circle most evenly


class Parts(NamedTuple):
    """A client's rows. `test` counts in the source's own test split, if that is used."""

    train: Rows
    validation: Rows
    test: Rows


def set_aside(
    source: RawData, recipe: Recipe, holdout: float, keys: Callable[[], Keys], is_fixed: bool
) -> tuple[Mask, Mask]:
    """The test rows, which are the fold or else the share `holdout`, and the validation rows.

    A source that `is_fixed` never grows, so its holdout can be exact in its size and its classes.
    """
    fold, group = recipe.fold, recipe.group
    if not (fold or holdout or recipe.validation):
        return np.zeros(len(source), bool), np.zeros(len(source), bool)
    if group and not fold and len(source) > 1 and len(source.column(group).names) < 2:
        fix = "Use holdout=0, or give test=." if holdout else "Leave out validation."
        raise FedspanError(
            f"all samples have the same {group!r}, so no group can be held out. {fix}"
        )
    if not fold and (is_fixed or recipe.rules == 1):
        test = _exact_share(source, np.arange(len(source)), holdout, group)
        return test, _exact_share(source, np.flatnonzero(~test), recipe.validation, group)
    if fold and recipe.rules == 1:
        own = name_keys(source.column(group)) if group else first_keys(source)
        test = mixed(own, key_of(["fold", fold.seed])) % np.uint64(fold.of) == fold.number
        draws = mixed(own, key_of(["validation", fold.seed])) / 2.0**64
        return test, ~test & (draws < recipe.validation / (1 - 1 / fold.of))
    salt = key_of(["fold", fold.seed] if fold else "holdout")
    hashes = mixed(name_keys(source.column(group)), salt) if group else _spread(mixed(keys(), salt))
    places = (hashes >> np.uint64(12)) / 2.0**52
    start, stop = (fold.number / fold.of, (fold.number + 1) / fold.of) if fold else (0, holdout)
    test = (start <= places) & (places < stop)
    return test, ~test & ((places - stop) % 1 < recipe.validation)


def _spread(hashes: Keys) -> Keys:
    """Equal rows are different people, so each lies one step further than the last like it."""
    ordered = np.sort(hashes)
    repeats = ordered[1:] == ordered[:-1]
    if not repeats.any():
        return hashes
    positions = np.arange(len(hashes), dtype=np.uint64)
    firsts = np.maximum.accumulate(positions * np.concatenate([[True], ~repeats]))
    hashes[np.argsort(hashes, kind="stable")] += (positions - firsts) * _GOLDEN
    return hashes


def _exact_share(source: RawData, among: Rows, fraction: float, group: str | None) -> Mask:
    """`fraction` of the source, from `among`: whole groups, or else each class in proportion."""
    size = len(among)
    count = min(round(len(source) * fraction), size - 1)
    held = np.zeros(len(source), bool)
    if count <= 0:
        return held
    random = np.random.RandomState(0)
    if group is not None:
        present, codes = np.unique(source.column(group).codes[among], return_inverse=True)
        if len(present) > 1:
            order = random.permutation(len(present))
            running = np.bincount(codes)[order].cumsum()
            held[among] = np.isin(codes, order[: np.abs(running[:-1] - count).argmin() + 1])
    else:
        order = among[random.permutation(size)]
        if source.labels is not None:
            order = order[np.argsort(source.labels.codes[order], kind="stable")]
        held[order[(2 * np.arange(count) + 1) * size // (2 * count)]] = True
    return held
