"""A table's label columns, gathered chunk by chunk into the targets that the objective wants."""

import re
from array import array
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.fields import Field
from endpoint_functions.data.sources.names import (
    FLAGS,
    MISSING,
    MISSING_NUMBER,
    Categorical,
    CategoricalBuilder,
    class_name,
)
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import Cells, holds_numbers, lacks_number, text
from endpoint_functions.data.tables.chunks import Chunk, label_column
from endpoint_functions.data.tables.numbers import Numbers
from endpoint_functions.data.targets.encoders import MOST_CLASSES, too_many_classes
from endpoint_functions.data.targets.fields import Classes, ClassSpelling, Tags, Values, tag_names
from endpoint_functions.data.targets.soft_labels import (
    BAD_PROBABILITY,
    SoftLabels,
    bad_probabilities,
)
from endpoint_functions.data.targets.survival import BAD_EVENT, BAD_TIME, Survival, bad_times

TAG_COLUMNS = ("label", "labels", "target", "tags", "findings", "finding_labels")
_PROBABILITY = re.compile(r"[01]|0?[.,][0-9]+")
_UNLABELLED = "the label is missing. Fill it in, or remove the row."


class TableLabels:
    """Give it every chunk with `add`, then take its `field`."""

    def __init__(
        self, first: Chunk, request: Request, taken: Iterable[str] = (), all_flags: bool = False
    ) -> None:
        """With `all_flags`, tags that no option names are all the columns of 0s and 1s."""
        self.request, self.file, taken = request, first.where, list(taken)
        named = _survival_columns(first, request) or first.listed("label", request)
        if len(set(named)) < len(named):
            raise FedspanError(f"one column is named twice among {named}. Name each once.")
        tagged = [
            name for name in TAG_COLUMNS if name in first.columns and request.target == "tags"
        ]
        self.columns = named or tagged[:1] or [label_column(first, request, taken)]
        cells = first.column(self.columns[0])
        if request.target in (None, "classes") and request.flag("soft"):
            self.target = "probabilities"
        else:
            self.target = request.target or ("values" if _has_fractions(cells) else "classes")
        self.flags = self.target == "tags" and (len(named) > 1 or _are_flags(cells))
        if self.flags and not named:
            if not all_flags:
                raise FedspanError(
                    f"which columns of {first.file} are tags? List them: Data(label=[...])."
                )
            free = [name for name in first.columns if name not in taken]
            blank = {name for name in free if not any(map(text, first.columns[name].distinct[1]))}
            self.columns = [n for n in free if n in blank or _are_flags(first.columns[n])]
        if self.target == "classes" and len(self.columns) > 1:
            raise FedspanError(
                'several label columns need objective="multilabel" or "regression", '
                "or Data(soft=True)."
            )
        self.uncertain = request.option("uncertain") if self.flags else None
        if self.uncertain not in (None, 0, 1):
            raise FedspanError(f"uncertain is 0 or 1, not {self.uncertain!r}.")
        self._spelling, self._is_truth = ClassSpelling(request), self.columns[0] in first.flags
        self._numbers: Numbers | None = None
        self._gaps: dict[str, int] = {}  # the first row of each label that may mean "missing"
        self.names, self.counts, self.values = CategoricalBuilder(), array("q", [0]), array("d")
        if self.flags:
            self.names.seen = {name: code for code, name in enumerate(self.columns)}

    @property
    def numeric_columns(self) -> list[str]:
        if self.target == "survival":
            return self.columns[:1]
        return self.columns if self.target in ("values", "probabilities") else []

    def add(self, chunk: Chunk, numbers: Numbers | None = None) -> None:
        if self.numeric_columns:
            self._numbers = numbers or self._numbers or Numbers(self.numeric_columns, self.request)
            self._add_numbers(chunk, self._numbers)
        elif self.flags:
            present = self._flagged(chunk)
            self.counts.frombytes(present.sum(axis=1, dtype=np.int64).tobytes())
            self.names.add(Categorical(np.nonzero(present)[1], self.columns))
        elif self.target == "tags":
            lists = self._listed(chunk)
            self.counts.extend(map(len, lists))
            self.names.extend(tag for tags in lists for tag in tags)
        else:
            self._add_classes(chunk)
        if len(self.names.seen) > MOST_CLASSES:
            raise too_many_classes()

    def field(self) -> Field[Any]:
        if self.numeric_columns:
            values = np.frombuffer(self.values).reshape(-1, len(self.columns))
            if self.target == "survival":
                return Survival(values)
            if self.target == "probabilities":
                return SoftLabels(values, self.columns, self.request)
            return Values(values, self.request)
        if self.target == "tags":
            tags = Tags(self.names.build(), np.cumsum(self.counts), self.request, public=self.flags)
            tags.refusal = self._first_gap(MISSING)
            return tags
        seen = list(self.names.seen)
        if len(seen) > max(50, len(self.names.codes) // 2) and holds_numbers(seen):
            self._refuse_measurements()
        if all(_PROBABILITY.fullmatch(name) for name in seen) and _has_fractions(Cells(seen)):
            self._warn_of_probabilities()
        classes = Classes(self.names.build(), self.request)
        classes.is_truth = self._is_truth
        are_numbers = all(holds_numbers([name]) for name in seen) and not all(
            map(lacks_number, seen)
        )
        classes.refusal = self._first_gap(MISSING_NUMBER if are_numbers else MISSING)
        return classes

    def _first_gap(self, spellings: Collection[str]) -> str | None:
        rows = [row for name, row in self._gaps.items() if name.lower() in spellings]
        if not rows:
            return None
        return (
            f"row {min(rows)}, column {self.columns[0]!r}: {_UNLABELLED} If that word is a class, "
            "list the classes in Data(classes=[...])."
        )

    def _add_numbers(self, chunk: Chunk, numbers: Numbers) -> None:
        columns = [numbers.read(chunk, name) for name in self.numeric_columns]
        for name, column in zip(self.columns, columns, strict=False):
            chunk.refuse(np.isnan(column), name, _UNLABELLED)
        if self.target == "survival":
            time, event = self.columns
            chunk.refuse(bad_times(columns[0]), time, f"{BAD_TIME}. Correct it.")
            columns.append(_flags(chunk.column(event), FLAGS).astype(np.float64))
            cause = f"{BAD_EVENT}. Turn other codes into these with Data(prepare=...)."
            chunk.refuse(columns[1] < 0, event, cause)
        values = np.stack(columns, axis=1)
        if self.target == "probabilities":
            chunk.refuse(bad_probabilities(values), self.columns[0], f"{BAD_PROBABILITY}.")
        self.values.frombytes(values.tobytes())

    def _add_classes(self, chunk: Chunk) -> None:
        [name] = self.columns
        cells = chunk.column(name)
        labels = cells.named(lambda cell: self._spelling(text(cell)))
        for code, label in enumerate(labels.names):
            if not label:
                chunk.refuse(labels.codes == code, name, _UNLABELLED)
            if lacks_number(label) and label not in self._spelling.declared:
                self._gaps.setdefault(label, int(chunk.rows[int((labels.codes == code).argmax())]))
        cause = 'this is a list of labels. Use objective="multilabel".'
        chunk.refuse(cells.apply(lambda cell: isinstance(cell, list), bool), name, cause)
        if len(labels.names) > 20 and _has_fractions(cells):
            self._refuse_measurements()
        self.names.add(labels)

    def _warn_of_probabilities(self) -> None:
        if not self.request.option("classes"):
            self.request.warn(
                f"each fraction in the column {self.columns[0]!r} counts as a class. If they are "
                "probabilities, give Data(soft=True); if not, list them in Data(classes=[...])"
            )

    def _refuse_measurements(self) -> None:
        if not self.request.option("classes"):
            raise FedspanError(
                f"{self.file}, column {self.columns[0]!r}: the labels look like measurements. Use "
                'objective="regression", or name another column with Data(label=...). If they '
                "are classes, list them in Data(classes=[...]); if probabilities, give soft=True."
            )

    def _listed(self, chunk: Chunk) -> list[list[str]]:
        codes, cells = chunk.column(self.columns[0]).distinct
        lists = [tag_names(cell, self._spelling) for cell in cells]
        for code, tags in enumerate(lists):
            for tag in {*tags} - self._spelling.declared - self._gaps.keys():
                if tag.lower() in MISSING:
                    self._gaps[tag] = int(chunk.rows[int((codes == code).argmax())])
        return list(map(lists.__getitem__, codes.tolist()))

    def _flagged(self, chunk: Chunk) -> NDArray[np.int8]:
        meanings = FLAGS if self.uncertain is None else FLAGS | _uncertain(self.uncertain)
        columns = [_flags(chunk.column(name), meanings) for name in self.columns]
        for name, flags in zip(self.columns, columns, strict=True):
            chunk.refuse(
                flags < 0,
                name,
                "a tag's column holds 0 or 1. With Data(uncertain=0 or 1), -1 counts as that, and "
                "an empty cell as 0.",
            )
        return np.stack(columns, axis=1)


def _survival_columns(first: Chunk, request: Request) -> list[str]:
    if request.target != "survival":
        return []
    time, event = (first.listed(option, request) for option in ("time", "event"))
    if len(time) != 1 or len(event) != 1:
        raise FedspanError("survival needs two columns. Name them: Data(time=..., event=...).")
    return time + event


def _uncertain(flag: int) -> dict[str, int]:
    return dict.fromkeys(MISSING, 0) | {"-1": flag}


def _flags(cells: Cells, meanings: Mapping[str, int]) -> NDArray[np.int8]:
    """-1 for a cell that has none of the meanings."""
    return cells.apply(lambda cell: meanings.get(class_name(text(cell)).lower(), -1), np.int8)


def _has_fractions(cells: Cells) -> bool:
    names = (class_name(cell) for cell in cells.distinct[1] if not lacks_number(cell))
    return holds_numbers(cells) and any("." in name or "," in name for name in names)


def _are_flags(cells: Cells) -> bool:
    found = {class_name(text(cell)).lower() for cell in cells.distinct[1]}
    return not found <= MISSING and found <= {*FLAGS, *MISSING, "-1"}
