"""What a user's Dataset brings besides samples, found through torch's wrappers."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, StackDataset, Subset

from endpoint_functions.common.errors import FedspanError

Collate = Callable[[list[Any]], Any]


def collate_of(dataset: Any) -> Collate | None:
    """Its `collate_fn`, or that of what it wraps. Joined Datasets use the first one's."""
    own: Collate | None = getattr(dataset, "collate_fn", None)
    if own is not None:
        return own
    monai = sys.modules.get("monai.data")
    if monai and isinstance(dataset, monai.Dataset):  # a sample may be a list of crops
        as_its_loader: Collate = monai.list_data_collate
        return as_its_loader
    found = [collate_of(part) for part in _wrapped(dataset)]
    if not any(found):
        return None
    functions = {getattr(collate, "__func__", collate) for collate in found}
    if len(functions) > 1 or isinstance(dataset, StackDataset):
        raise FedspanError(
            f"the parts of a {type(dataset).__name__} have no collate_fn in common. Set one on "
            "the whole, as in dataset.collate_fn = function."
        )
    return found[0]


def random_parts(dataset: Any) -> list[Any]:
    """Its Datasets and transforms that have generators of their own, as MONAI's do."""
    seen: dict[int, Any] = {}
    waiting = [dataset]
    while waiting:
        part = waiting.pop()
        if id(part) not in seen and (part is dataset or isinstance(part, Dataset)):
            waiting += [*getattr(part, "__dict__", {}).values(), *_wrapped(part)]
        seen[id(part)] = part
    return [part for part in seen.values() if hasattr(type(part), "set_random_state")]


def reseed(parts: Iterable[Any]) -> None:
    """From torch's generator, so that they follow the client's seed and not the worker's past."""
    for part in parts:
        part.set_random_state(seed=int(torch.randint(2**31, ())))


def _wrapped(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, ConcatDataset | ChainDataset | StackDataset):
        parts: Any = dataset.datasets
        parts = parts.values() if isinstance(parts, Mapping) else parts
        return list(parts) if isinstance(parts, Collection) else []  # a generator would be used up
    return []
