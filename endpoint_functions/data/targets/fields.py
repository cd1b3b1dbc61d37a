"""Reading what is predicted: one class, some numbers, or a set of tags."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import RESIDENT_BYTES, Field
from endpoint_functions.data.sources.names import (
    MISSING,
    Categorical,
    as_written,
    class_name,
    normalize_name,
)
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.survey.disclosure import CLASSES_STAY, are_classes, is_rare
from endpoint_functions.data.survey.summaries import moments
from endpoint_functions.data.targets.encoders import (
    MOST_CLASSES,
    ClassEncoder,
    NameEncoder,
    TagEncoder,
    TagLists,
    ValueEncoder,
    too_many_classes,
)
from endpoint_functions.data.targets.soft_labels import (
    BAD_PROBABILITY,
    SoftLabels,
    bad_probabilities,
)
from endpoint_functions.data.targets.survival import BAD_EVENT, BAD_TIME, Survival, bad_times

N = TypeVar("N", bound=NameEncoder)

_MERGED = (
    "some labels differ only in letter case or leading zeros, and count as one class. To keep them "
    "apart, list the classes in Data(classes=[...])"
)


class ClassSpelling:
    """Spells one source's labels: as `classes` lists them, else as `class_name` does."""

    def __init__(self, request: Request) -> None:
        self.declared, self._request = set(request.listed("classes")), request
        self._first: dict[str, str] = {}

    def __call__(self, cell: object) -> str:
        written = as_written(cell)
        if written in self.declared:
            return written
        name = class_name(written)
        if self._first.setdefault(name, written) != written:
            self._request.warn(_MERGED)
        return name


class NamedTargets(Field[N]):
    """Targets whose names are numbered alike at every site.

    `ordered` says that the source numbers its classes itself, and that order is kept. `public`
    says that the names come from no sample: they are class numbers, or the names of columns.

    A reader sets `refusal` for a label that is missing. It stops a new run, but not one whose model
    has that word as a class already.
    """

    def __init__(
        self, names: Categorical, request: Request, ordered: bool = False, public: bool = False
    ) -> None:
        if len(names.names) > MOST_CLASSES:
            raise too_many_classes()
        as_found = request.option("classes") is True
        self.names, self.order = names, request.names("classes")
        self.refusal: str | None = None
        self.is_truth = False  # 0 and 1 stand for a DataFrame's False and True
        self.declared, self.chosen = as_found or public, "label" in request.options
        if self.order:
            where = "in Data(classes=...). Add them there"
            ClassEncoder(classes=self.order).refuse_unknown(names.names, where)
        elif ordered:
            self.order = list(names.names)
        words = {name for name in names.names if len(name) > 1 and name not in self.order}
        if len(set(map(normalize_name, words))) < len(words):
            request.warn(_MERGED)

    def summarize(self, rows: Rows) -> Json:
        if self.refusal:
            return {"refused": {self.refusal: 1}}
        if self.order:
            return {"most": {"orders": {json.dumps(self.order): 1}}}
        sizes = np.bincount(self._counted(), minlength=len(self.names.names))
        counts = dict(zip(self.names.names, sizes.tolist(), strict=True))
        if self.declared or are_classes(counts, self.chosen):
            names = {name: 1 for name in counts if not is_rare(counts[name])}
            return {"most": {"names": names, **({"truth": 1} if self.is_truth else {})}}
        return {"withheld": {CLASSES_STAY: 1}}

    def _counted(self) -> Rows:
        """Each name's code, once for every sample that has it."""
        return self.names.codes

    def encoder(self, preprocessor: Preprocessor) -> N:
        encoder = super().encoder(preprocessor)
        if self.refusal and not all(map(encoder.knows, self.names.names)):
            raise FedspanError(self.refusal)
        encoder.refuse_unknown(self.names.names)
        return encoder


class Classes(NamedTargets[ClassEncoder]):
    """One class a sample."""

    encoder_type = ClassEncoder

    def __len__(self) -> int:
        return len(self.names.codes)

    @property
    def labels(self) -> Categorical:
        return self.names

    def read(self, rows: Rows) -> Categorical:
        return self.names.take(rows)

    def encode_all(self, encoder: ClassEncoder, device: torch.device) -> Tensor:
        return encoder.encode(self.names)


class Tags(NamedTargets[TagEncoder]):
    """Sample i has the tags `tags.codes[ends[i]:ends[i + 1]]`."""

    encoder_type = TagEncoder

    def __init__(
        self, tags: Categorical, ends: Rows, request: Request, public: bool = False
    ) -> None:
        super().__init__(tags, request, public=public)
        self.ends = ends

    @classmethod
    def of_lists(cls, lists: Sequence[Sequence[str]], request: Request) -> "Tags":
        ends = np.cumsum([0, *map(len, lists)])
        return cls(Categorical.of(tag for tags in lists for tag in tags), ends, request)

    @classmethod
    def of_matrix(cls, present: NDArray[Any], names: Sequence[str], request: Request) -> "Tags":
        ends = np.concatenate([[0], np.count_nonzero(present, axis=1).cumsum()])
        return cls(Categorical(np.nonzero(present)[1], names), ends, request, public=True)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def read(self, rows: Rows) -> TagLists:
        starts = self.ends[rows]
        counts = self.ends[rows + 1] - starts
        starts_in_batch = counts.cumsum() - counts
        positions = np.arange(counts.sum()) + np.repeat(starts - starts_in_batch, counts)
        return TagLists(self.names.take(positions), counts)

    def encode_all(self, encoder: TagEncoder, device: torch.device) -> Tensor | None:
        if 4 * encoder.outputs * len(self) > RESIDENT_BYTES:
            return None
        return encoder.encode(self.read(np.arange(len(self))))


class Values(Field[ValueEncoder]):
    """Numbers to predict, a column each."""

    encoder_type = ValueEncoder

    def __init__(self, values: NDArray[Any], request: Request) -> None:
        self.values = np.asarray(values, np.float64).reshape(len(values), -1)
        self.normalize = request.option("normalize", True)

    def __len__(self) -> int:
        return len(self.values)

    def summarize(self, rows: Rows) -> Json:
        return {
            "same": {"number of targets": self.values.shape[1], "normalize": self.normalize},
            "moments": {str(i): moments(column[rows]) for i, column in enumerate(self.values.T)},
        }

    def read(self, rows: Rows) -> NDArray[np.float64]:
        return self.values[rows]

    def encode_all(self, encoder: ValueEncoder, device: torch.device) -> Tensor:
        return encoder.encode(self.values)


def tag_names(cell: object, spell: Callable[[object], str] = class_name) -> list[str]:
    """The tags in a list, or in text such as "a|b", "a; b", "a, b" or "['a', 'b']"."""
    if isinstance(cell, list | tuple):
        return list(map(spell, cell))
    text = "" if cell is None else str(cell).strip()
    if text.startswith("[") and text.endswith("]"):
        text = re.sub(r"""['"]""", "", text[1:-1])
    mark = next((mark for mark in "|;," if mark in text), "|")
    return [spell(tag) for tag in text.split(mark) if tag.strip()]


def from_cells(cells: Iterable[object], request: Request) -> Field[Any]:
    """The classes or tags that the objective wants, from one label a sample."""
    if request.target == "survival":
        raise FedspanError("survival needs a table with two columns: Data(time=..., event=...).")
    spell = ClassSpelling(request)
    if request.target == "tags":
        return Tags.of_lists([tag_names(cell, spell) for cell in cells], request)
    labels = Categorical.of(map(spell, cells))
    if request.target != "values":
        return Classes(labels, request)
    try:
        return Values(np.array(labels.names, np.float64)[labels.codes], request)
    except ValueError:
        raise FedspanError(
            f"regression needs numbers as labels, and those of {request.source} are names. "
            'Use objective="classification".'
        ) from None


def from_array(array: NDArray[Any], request: Request, where: object) -> Field[Any]:
    """The targets that the objective wants. Integers are class numbers, as they are in PyTorch."""
    if array.dtype.kind in "US":
        return _from_texts(array.astype(str).reshape(len(array)).tolist(), request)
    if array.dtype.kind not in "biuf":
        raise FedspanError(f"{where}: the labels must be all real numbers, or all text.")
    table = np.asarray(array).reshape(len(array), -1)
    _refuse_row(~np.isfinite(table), where, "is not a finite number")
    if request.target == "survival":
        return _survival(table.astype(np.float64), where)
    if request.target in (None, "classes") and request.flag("soft"):
        _refuse_row(bad_probabilities(table)[:, None], where, f"is wrong: {BAD_PROBABILITY}")
        return SoftLabels(table.astype(np.float64), list(map(str, range(table.shape[1]))), request)
    target = request.target or ("values" if table.dtype.kind == "f" else "classes")
    if target == "values":
        return Values(table, request)
    soft = "" if target == "tags" else ", or Data(soft=True) for probabilities"
    if target == "tags" or table.shape[1] > 1:
        _refuse_row(
            (table != 0) & (table != 1),
            where,
            f"is not made of 0s and 1s; use one for a class{soft}",
        )
        if target == "tags":
            return Tags.of_matrix(table, [str(i) for i in range(table.shape[1])], request)
        several = table.sum(axis=1, keepdims=True) != 1
        _refuse_row(several, where, 'does not mark one class; use objective="multilabel"')
        table = table.argmax(axis=1)[:, None]
    _refuse_row(table != np.floor(table), where, f'is a fraction; use objective="regression"{soft}')
    codes = table[:, 0].astype(np.int64)
    if codes.min() < 0 or codes.max() >= MOST_CLASSES:
        return from_cells(codes.tolist(), request)
    numbers = [str(number) for number in range(codes.max() + 1)]
    return Classes(Categorical(codes, numbers), request, public=True)


def _from_texts(cells: list[str], request: Request) -> Field[Any]:
    field, declared = from_cells(cells, request), request.listed("classes")
    gaps = [i for i, cell in enumerate(cells) if cell.strip().lower() in MISSING]
    if isinstance(field, Classes) and (gaps := [i for i in gaps if cells[i] not in declared]):
        field.refusal = (
            f"the label at index {gaps[0]} is missing. Fill it in, or remove the sample. If that "
            "word is a class, list the classes in Data(classes=[...])."
        )
    return field


def _survival(pairs: NDArray[np.float64], where: object) -> Survival:
    if pairs.shape[1] != 2:
        raise FedspanError(
            f"{where}: survival needs labels of two columns, the time and the event."
        )
    _refuse_row(bad_times(pairs[:, :1]), where, f"is wrong: {BAD_TIME}")
    _refuse_row(~np.isin(pairs[:, 1:], (0, 1)), where, f"is wrong: {BAD_EVENT}")
    return Survival(pairs)


def _refuse_row(wrong: NDArray[np.bool_], where: object, cause: str) -> None:
    if wrong.any():
        raise FedspanError(f"{where}: the label at index {wrong.any(axis=1).argmax()} {cause}.")


def refuse_missing(labels: NamedTargets[Any], whose: str, request: Request) -> None:
    """A script that sorts samples into folders makes names such as NA for those with no label."""
    undeclared = set(labels.names.names) - set(request.listed("classes"))
    if found := MISSING.intersection(name.lower() for name in undeclared):
        labels.refusal = (
            f"{whose} name is {min(found)!r}, which means that the label is missing. Label or "
            "remove those samples. If that word is a class, list the classes in "
            "Data(classes=[...])."
        )
