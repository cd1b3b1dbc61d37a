"""`Data(relabel=...)` at the site."""

from collections.abc import Mapping

import torch

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Json
from endpoint_functions.data.samples import Relabelled, Samples
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.names import TRUTH, Categorical, class_name
from endpoint_functions.data.targets.fields import Classes

Renames = Mapping[int | str, int | str]

_NEEDS_CLASSES = "relabel needs data with one class a sample. Leave it out."


def rename_classes(raw: RawData, renames: Renames) -> bool:
    """Give a source's classes their new names, before anything counts them.

    False if the dict speaks of class numbers instead, which are known only once the sites agree.
    """
    targets = raw.targets
    if not isinstance(targets, Classes):
        if _has_only_numbers(renames):
            return False
        raise FedspanError("relabel can name classes only where fedspan reads them. Use numbers.")
    if (new := renamed(targets.names, renames)) is not None:
        targets.names = new
    return new is not None


def renamed(old: Categorical, renames: Renames) -> Categorical | None:
    """None if the dict speaks of class numbers. A missing label, "", stays."""
    if _has_only_numbers(renames) and not all(n.lstrip("-").isdigit() for n in old.names if n):
        return None
    new = {_matched(class_name(key)): class_name(value) for key, value in renames.items()}
    return Categorical.of(new.get(_matched(name), name) for name in old.names).take(old.codes)


def _matched(name: str) -> str:
    """True is 1, as it is in a DataFrame."""
    return TRUTH.get(name.lower(), name)


def renumbered(
    samples: Samples, relabel: int | tuple[int, ...] | Renames, schema: Json, device: torch.device
) -> Samples:
    """Samples whose class numbers are shifted, permuted or merged."""
    count = len(schema.get("classes", ()))
    if not count or schema.get("target") != "classes":
        raise FedspanError(_NEEDS_CLASSES)
    if isinstance(relabel, int):
        numbers = [(number + relabel) % count for number in range(count)]
    elif isinstance(relabel, Mapping):
        if unknown := {*relabel, *relabel.values()} - {*range(count)}:
            raise FedspanError(
                f"relabel has the class number {unknown.pop()}, but the sites' classes are "
                f"numbered from 0 to {count - 1}. Use those numbers, or the classes' names."
            )
        numbers = [int(relabel.get(number, number)) for number in range(count)]
    elif len(relabel) == count:
        numbers = list(relabel)
    else:
        raise FedspanError(
            f"relabel lists {len(relabel)} classes, but the sites have {count}. List all."
        )
    return Relabelled(samples, torch.tensor(numbers, device=device if samples.resident else "cpu"))


def _has_only_numbers(renames: Renames) -> bool:
    return all(isinstance(label, int) for label in (*renames, *renames.values()))
