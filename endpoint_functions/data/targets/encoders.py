"""Preprocessing what is predicted: one class, some numbers, or a set of tags."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Encoder, Json
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.names import (
    TRUTH,
    Categorical,
    natural_order,
    normalize_name,
    plain_form,
)
from endpoint_functions.data.survey.disclosure import CLASSES_STAY
from endpoint_functions.data.survey.summaries import scaling

MOST_CLASSES = 100_000
_NOT_AGREED = "among those agreed for the run. List every class in the sites' Data(classes=...)"


@dataclass(frozen=True)
class TargetEncoder(Encoder):
    """Its kind is the schema's "target"."""

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many numbers the model gives for a sample, a pixel or a frame."""

    def to_schema(self) -> Json:
        return {"target": self.kind, **super().to_schema(), "outputs": self.outputs}


@dataclass(frozen=True)
class NameEncoder(TargetEncoder):
    """Numbers names by their position in `classes`, whatever their letter case and spacing."""

    classes: list[str]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def numbers(self, names: Categorical) -> Rows:
        numbers = names.numbered(self._number)
        if (numbers < 0).any():
            self.refuse_unknown(names.names)
        return numbers

    def refuse_unknown(self, names: Iterable[str], where: str = _NOT_AGREED) -> None:
        if unknown := sum(self._number(name) < 0 for name in names):
            raise FedspanError(f"{unknown} of this data's classes are not {where}.")

    def knows(self, name: str) -> bool:
        return self._number(name) >= 0

    def counts(self, found: Mapping[str, int]) -> dict[str, int]:
        """One site's counts, under the names that `classes` has for them."""
        counts: Counter[str] = Counter()
        for name, count in found.items():
            counts[self.classes[self._number(name)] if self.knows(name) else name] += count
        return dict(counts)

    def _number(self, name: str) -> int:
        if name in self._exact:
            return self._exact[name]
        return self._normalized.get(_matched(name), -1)

    @cached_property
    def _exact(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    @cached_property
    def _normalized(self) -> dict[str, int]:
        """Beside the classes AA and Aa, a label aa is neither."""
        uses = Counter(map(_matched, self._exact))
        numbers = {_matched(name): number for name, number in self._exact.items()}
        return {name: number for name, number in numbers.items() if uses[name] == 1}


@dataclass(frozen=True)
class ClassEncoder(NameEncoder):
    kind = "classes"

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "ClassEncoder":
        return cls(agreed_classes(total, fewest=2))

    def encode(self, labels: Categorical) -> Tensor:
        return torch.from_numpy(self.numbers(labels))


class TagLists(NamedTuple):
    tags: Categorical  # all the samples' tags, one after another
    counts: Rows  # how many each sample has


@dataclass(frozen=True)
class TagEncoder(NameEncoder):
    """Gives a 0 or 1 for each of `classes`."""

    kind = "tags"

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "TagEncoder":
        return cls(agreed_classes(total, fewest=1))

    def encode(self, lists: TagLists) -> Tensor:
        present = np.zeros((len(lists.counts), self.outputs), np.float32)
        present[np.repeat(np.arange(len(present)), lists.counts), self.numbers(lists.tags)] = 1
        return torch.from_numpy(present)


@dataclass(frozen=True)
class ValueEncoder(TargetEncoder):
    """Scales each column of numbers, so that one learning rate fits all."""

    kind = "values"

    target_mean: list[float]
    target_std: list[float]

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "ValueEncoder":
        triples = [total["moments"][str(i)] for i in range(total["same"]["number of targets"])]
        return cls(*scaling(triples, total["same"]["normalize"]))

    @property
    def outputs(self) -> int:
        return len(self.target_mean)

    def encode(self, values: NDArray[np.float64]) -> Tensor:
        return torch.from_numpy((values - self.target_mean) / self.target_std).float()


def agreed_classes(total: Json, fewest: int) -> list[str]:
    """Those that a site listed, in its order, and then the others in the order of their names."""
    orders = sorted(total["most"].get("orders", ()))
    listed = [name for order in orders for name in json.loads(order)]
    names = set(map(plain_form, total["most"].get("names", ())))
    if "truth" in total["most"] and set(map(_matched, names)) == {"0", "1"}:
        names = {"False", "True"}
    found = sorted(names, key=lambda name: (natural_order(name), name))
    apart = {name for order in orders for name in _near_twins(json.loads(order))}
    spelled: dict[str, str] = {}
    for name in listed + found:
        # Cat and cat are one class; the letters A and a are two.
        exact = len(name) == 1 or _matched(name) in apart
        spelled.setdefault(name if exact else _matched(name), name)
    if len(spelled) > MOST_CLASSES:
        raise too_many_classes()
    if len(spelled) < fewest and CLASSES_STAY in total.get("withheld", ()):
        raise FedspanError(f"{CLASSES_STAY}.")
    if len(spelled) < fewest:
        raise FedspanError(
            "all the sites' samples have the same label, so there is nothing to learn. Keep "
            "images in a folder for each class, or name the label's column with label=."
        )
    return list(spelled.values())


def _matched(name: str) -> str:
    """The spelling under which classes match. True is 1, as it is in a DataFrame."""
    return TRUTH.get(normalized := normalize_name(plain_form(name)), normalized)


def _near_twins(names: list[str]) -> list[str]:
    """The normalized names under which one list has several classes."""
    return [name for name, uses in Counter(map(_matched, set(names))).items() if uses > 1]


def too_many_classes() -> FedspanError:
    return FedspanError(
        f"the labels have over {MOST_CLASSES:,} different values, the limit. Name the right column "
        'with Data(label=...), or use objective="regression".'
    )
