"""Dividing a source's rows between clients.

Every draw comes from `RandomState`, whose streams NumPy keeps the same in all its versions.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.splits.by_owner import parts_by_owner
from endpoint_functions.data.splits.split import Split


def divide(
    split: Split, sources: tuple[RawData, RawData], rows: tuple[Rows, Rows], root: str | None
) -> Callable[[int], tuple[Rows, Rows]]:
    """A quick function from a part's number to its training and test rows."""
    random = RandomState(split.seed)
    train, test = rows
    if split.scheme == "draw":
        drawn = _draw(train, split, random)
        tests = _by_owner(test, _iid(np.zeros_like(test), split, random), split.n)
        return lambda index: (drawn(index), tests(index))
    if split.scheme in ("column", "mapping"):
        owners, test_owners = parts_by_owner(split, sources, rows, root)
    else:
        labels, test_labels = _labels(split, sources, rows)
        owners = _SCHEMES[split.scheme](labels, split, random)
        test_owners = _follow(owners, labels, test_labels, random)
    trains, tests = _by_owner(train, owners, split.n), _by_owner(test, test_owners, split.n)
    return lambda index: (trains(index), tests(index))


def _labels(
    split: Split, sources: tuple[RawData, RawData], rows: tuple[Rows, Rows]
) -> tuple[Rows, Rows]:
    """Class numbers that mean the same in both splits; all zero where there are no classes."""
    by_class = split.scheme in ("dirichlet", "classes", "shards")
    train, test = (source.all_labels() if by_class else source.labels for source in sources)
    if train is None and by_class:
        raise FedspanError(
            f"{split.scheme} splits by class, and these samples do not have one class each. "
            "Split by iid, quantity:A or column:NAME."
        )
    if train is None:
        return np.zeros_like(rows[0]), np.zeros_like(rows[1])
    if test is None:
        return train.codes[rows[0]], np.full_like(rows[1], -1)
    number = {name: code for code, name in enumerate(train.names)}
    renumbered = np.array([number.get(name, -1) for name in test.names], np.int64)
    return train.codes[rows[0]], renumbered[test.codes[rows[1]]]


def _by_owner(rows: Rows, owners: Rows, n: int) -> Callable[[int], Rows]:
    ordered = rows[np.argsort(owners, kind="stable")]
    ends = [0, *np.bincount(owners, minlength=n).cumsum().tolist()]
    return lambda index: ordered[ends[index] : ends[index + 1]]


def _classes(labels: Rows, random: RandomState) -> dict[int, Rows]:
    """The shuffled positions of each class."""
    order = random.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    found, starts = np.unique(labels[order], return_index=True)
    return dict(zip(found.tolist(), np.split(order, starts[1:]), strict=False))


def _follow(owners: Rows, labels: Rows, test_labels: Rows, random: RandomState) -> Rows:
    """Deal each class's test samples in the proportions in which its training samples went."""
    test_owners = np.zeros_like(test_labels)
    trained = _classes(labels, random)
    for label, positions in _classes(test_labels, random).items():
        among = np.sort(owners[trained[label]] if label in trained else owners)
        if len(among):
            steps = np.arange(len(positions)) * len(among) + random.randint(len(among))
            test_owners[positions] = among[steps // len(positions)]
    return test_owners


def _in_proportion(count: int, proportions: NDArray[np.float64]) -> Rows:
    ends = np.rint(proportions.cumsum() / proportions.sum() * count)
    return np.searchsorted(ends, np.arange(count), side="right").clip(max=len(proportions) - 1)


def _proportions(split: Split, random: RandomState) -> NDArray[np.float64]:
    """A Dirichlet draw, made in logarithms because a small concentration underflows."""
    logs = np.log(random.gamma(split.argument + 1, size=split.n))
    logs += np.log1p(-random.random_sample(split.n)) / split.argument
    proportions: NDArray[np.float64] = np.exp(logs - logs.max())
    return proportions


def _iid(labels: Rows, split: Split, random: RandomState) -> Rows:
    return random.permutation(len(labels)) % split.n


def _quantity(labels: Rows, split: Split, random: RandomState) -> Rows:
    return random.permutation(_in_proportion(len(labels), _proportions(split, random)))


def _dirichlet(labels: Rows, split: Split, random: RandomState) -> Rows:
    owners = np.zeros_like(labels)
    for positions in _classes(labels, random).values():
        owners[positions] = _in_proportion(len(positions), _proportions(split, random))
    return owners


def _few_classes(labels: Rows, split: Split, random: RandomState) -> Rows:
    classes, per_client = list(_classes(labels, random).values()), split.argument
    if not per_client <= len(classes) <= per_client * split.n:
        raise FedspanError(
            f"classes:{per_client} cannot share {len(classes)} classes between {split.n} clients. "
            f"Choose from {-(-len(classes) // split.n)} to {len(classes)} classes a client."
        )
    holders: list[list[int]] = [[] for _ in classes]
    held = np.zeros(len(classes))
    for client in range(split.n):  # the least held classes first, so that every class has a holder
        for chosen in np.argsort(held + random.random_sample(len(held)), kind="stable")[
            :per_client
        ]:
            holders[chosen].append(client)
            held[chosen] += 1
    owners = np.zeros_like(labels)
    for positions, clients in zip(classes, holders, strict=True):
        owners[positions] = np.resize(clients, len(positions))
    return owners


def _shards(labels: Rows, split: Split, random: RandomState) -> Rows:
    count = split.n * split.argument
    if count > len(labels):
        raise FedspanError(f"{len(labels)} samples cannot be cut into {count} shards. Use fewer.")
    order = np.concatenate(list(_classes(labels, random).values()))
    owners = np.zeros_like(labels)
    owners[order] = (random.permutation(count) % split.n)[
        np.arange(len(order)) * count // len(order)
    ]
    return owners


def _draw(rows: Rows, split: Split, random: RandomState) -> Callable[[int], Rows]:
    """Each client strides through one shuffle, so it costs two numbers until it is picked."""
    if split.argument > len(rows):
        raise FedspanError(f"a client cannot draw {split.argument} of {len(rows)} samples.")
    shuffled, steps = random.permutation(rows), np.arange(split.argument)
    starts = random.randint(len(rows), size=split.n)
    strides = 1 + random.randint(len(rows) // split.argument, size=split.n)
    return lambda index: shuffled.take(starts[index] + strides[index] * steps, mode="wrap")


_SCHEMES = {
    "iid": _iid,
    "quantity": _quantity,
    "dirichlet": _dirichlet,
    "classes": _few_classes,
    "shards": _shards,
}
