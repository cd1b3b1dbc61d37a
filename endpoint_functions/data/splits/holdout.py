"""Setting samples aside for testing and for validation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.fingerprint import key_of, row_keys
from endpoint_functions.data.splits.split import Fold

Mask = NDArray[np.bool_]


class Parts(NamedTuple):
    """A client's rows. `test` counts in the source's own test split, if that is used."""

    train: Rows
    validation: Rows
    test: Rows


def hold_out(
    source: RawData, among: Rows, fraction: float, group: str | None, option: str = "holdout"
) -> Mask:
    """`fraction` of the source, from `among`: whole groups, or else each class in proportion."""
    size = len(among)
    groups = None if group is None else source.column(group)
    count = min(round(len(source) * fraction), size - 1)
    held = np.zeros(len(source), bool)
    if count <= 0:
        return held
    random = np.random.RandomState(0)
    if groups is not None:
        present, codes = np.unique(groups.codes[among], return_inverse=True)
        if len(present) < 2:
            fix = "Use holdout=0, or give test=." if option == "holdout" else f"Leave out {option}."
            raise FedspanError(
                f"all samples have the same {group!r}, so no group can be held out. {fix}"
            )
        order = random.permutation(len(present))
        running = np.bincount(codes)[order].cumsum()
        held[among] = np.isin(codes, order[: np.abs(running[:-1] - count).argmin() + 1])
    else:
        order = among[random.permutation(size)]
        if source.labels is not None:
            order = order[np.argsort(source.labels.codes[order], kind="stable")]
        held[order[(2 * np.arange(count) + 1) * size // (2 * count)]] = True
    return held


def by_fold(source: RawData, fold: Fold, validation: float, group: str | None) -> tuple[Mask, Mask]:
    """The test and the validation rows, by a hash of each row or of its group.

    No row has any bearing on another, so adding rows moves none, and equal rows stay together.
    """
    if group is None:
        keys = row_keys(source)
    else:
        groups = source.column(group)
        keys = np.array([key_of(name) for name in groups.names], np.uint64)[groups.codes]
    test = _mixed(keys, key_of(["fold", fold.seed])) % np.uint64(fold.of) == fold.number
    draws = _mixed(keys, key_of(["validation", fold.seed])) / 2.0**64
    return test, ~test & (draws < validation / (1 - 1 / fold.of))


def _mixed(keys: NDArray[np.uint64], salt: int) -> NDArray[np.uint64]:
    """SplitMix64's finalizer, which makes every bit of the result depend on every bit given."""
    values = keys ^ np.uint64(salt)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(values ^ (values >> np.uint64(31)), np.uint64)
