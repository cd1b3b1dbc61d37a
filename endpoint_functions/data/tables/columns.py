"""A table's columns as inputs."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.checks import plain_value
from endpoint_functions.common.errors import FedspanError, suggestion
from endpoint_functions.data.arrays.field import column_moments, encode_if_small, row_chunks
from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import Field
from endpoint_functions.data.sources.names import Categorical, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.survey.disclosure import is_rare, shared_categories
from endpoint_functions.data.tables.cells import is_missing
from endpoint_functions.data.tables.encoders import (
    TableEncoder,
    TableRows,
    category_name,
    column_order,
    has_near_twins,
)

UNKNOWN = "\0unknown"  # stands for texts that are not remembered; no cell is spelled so
_INPUTS = "the columns beside the label (by default the last; see Data(label=...))"
_WHOLE = (
    "the text of {} stays at the site and is not learned from, because few rows share each value, "
    "as with names, dates and notes. Leave it out with Data(ignore=[...]), or let its values leave "
    "as categories with Data(categorical=[...])"
)
_PARTLY = (
    "the rare values of {} stay at the site, and count only if another site names them. To let "
    "them leave, give Data(categorical=[...])"
)
_SCALE_FORM = "scale gives each column its mean and deviation, as in scale={'age': [55, 10]}"


@dataclass
class Categories:
    """The texts of one column at one site, and how many rows have each."""

    declared: bool  # by Data(categorical=...)
    blank: bool  # no cell says whether it is a column of text or of numbers
    counts: Counter[str] = field(default_factory=Counter)
    _codes: dict[str, int] = field(default_factory=dict)

    def add(self, spelling: str, rows: int) -> int:
        """Count it, and return its position in `counts`."""
        self.counts[spelling] += rows
        return self._codes.setdefault(spelling, len(self._codes))

    @property
    def has_near_twins(self) -> bool:
        return has_near_twins(self.counts)

    def named(self) -> Counter[str]:
        """The rows of each category, without the missing ones."""
        named: Counter[str] = Counter()
        for spelling, rows in self.counts.items():
            if not is_missing(spelling):
                named[spelling if self.declared else category_name(spelling)] += rows
        return named

    def shared(self, is_test: bool = False) -> list[str]:
        """The categories that may leave the site."""
        named = self.named()
        # A test split of three rows is no table of three rows.
        rows = math.inf if is_test else self.counts.total()
        shared = named if self.declared else shared_categories(named, rows)
        return [name for name in shared if not is_rare(named[name])]


class Columns(Field[TableEncoder]):
    encoder_type = TableEncoder

    def __init__(
        self,
        matrix: NDArray[np.float64],  # NaN where missing; a category is its position in the list
        names: Sequence[str],
        categories: Mapping[str, Categories],
        request: Request,
        where: Path,
        fills: bool,  # a missing number is allowed
    ) -> None:
        self.matrix, self.categories, self.where = matrix, categories, where
        self.fills, self.blank = fills, {name for name in categories if categories[name].blank}
        self._spellings = {name: list(found.counts) for name, found in categories.items()}
        self.position = {name: position for position, name in enumerate(names)}
        self.numeric = sorted((name for name in names if name not in categories), key=column_order)
        self._numeric_positions = np.array([self.position[name] for name in self.numeric], np.int64)
        self.normalize = request.option("normalize", True)
        self._scale = _declared_scale(request, self.numeric)

    def __len__(self) -> int:
        return len(self.matrix)

    @property
    def nbytes(self) -> int:
        return 0 if isinstance(self.matrix, np.memmap) else self.matrix.nbytes

    def summarize(self, rows: Rows) -> Json:
        totals: dict[str, list[float]] = {name: [0, 0.0, 0.0] for name in self.numeric}
        blocks = (self.matrix[chunk] for chunk in row_chunks(rows, len(self.position)))
        found = column_moments(blocks, len(self.position))
        totals |= {name: found[self.position[name]] for name in totals if name not in self._scale}
        kinds = dict.fromkeys(self.numeric, "numbers")
        kinds |= {name: "text" for name in self.categories if name not in self.blank}
        same: Json = {_INPUTS: sorted(self.position), "column": kinds, "normalize": self.normalize}
        if self._scale:
            same["scale"] = dict(self._scale)
        return {
            "same": same,
            "moments": totals,
            **self._summarize_categories(is_test=not len(rows)),
        }

    def _summarize_categories(self, is_test: bool) -> Json:
        leaving, exact = {}, {}
        whole: list[str] = []
        partly: list[str] = []
        for name, categories in self.categories.items():
            shared = categories.shared(is_test)
            stays = len(shared) < len(categories.named())
            if stays:
                withheld = partly if shared else whole
                withheld.append(name)
            if any(map(is_missing, categories.counts)) and (shared or not stays):
                shared.append("")
            leaving[name] = dict.fromkeys(sorted(shared), 1)
            if categories.declared and categories.has_near_twins:
                exact[name] = 1
        notices = [_notice(_WHOLE, whole), _notice(_PARTLY, partly)]
        summary = {"most": leaving, "add": {"exact spellings": exact}}
        return summary | {"withheld": dict.fromkeys(filter(None, notices), 1)}

    def read(self, rows: Rows) -> TableRows:
        values = self.matrix[rows]
        categories = {
            name: Categorical(values[:, self.position[name]].astype(np.int64), spellings)
            for name, spellings in self._spellings.items()
        }
        return TableRows(self.numeric, values[:, self._numeric_positions], categories, self.blank)

    def encoder(self, preprocessor: Preprocessor) -> TableEncoder:
        encoder = super().encoder(preprocessor)
        encoder.refuse_other_columns(self.numeric, self.categories, self.where, self.blank)
        if not self.fills and (gaps := self.blank.intersection(encoder.columns)):
            raise FedspanError(
                f"{self.where}, column {min(gaps)!r}: every number is missing. Use "
                'Data(missing="mean"), or leave it out with Data(ignore=[...]).'
            )
        return encoder

    def encode_all(self, encoder: TableEncoder, device: torch.device) -> Tensor | None:
        return encode_if_small(self, encoder, encoder.shape)


def _notice(template: str, columns: list[str]) -> str:
    return template.format(listing(columns)) if columns else ""


def listing(columns: list[str]) -> str:
    more = f" and {len(columns) - 10:,} more" if len(columns) > 10 else ""
    return ", ".join(map(repr, columns[:10])) + more


def _declared_scale(request: Request, numeric: Collection[str]) -> dict[str, list[float]]:
    """`Data(scale=...)`: means and deviations that are known, and so not measured."""
    given = request.option("scale", {})
    if not isinstance(given, Mapping):
        raise FedspanError(f"{_SCALE_FORM}, not {given!r}.")
    scale = {}
    for written, pair in given.items():
        name = normalize_name(str(written))
        if name not in numeric:
            raise FedspanError(
                f"scale names {written!r}, which is no input column of numbers. "
                + suggestion(name, numeric)
            )
        match plain_value(pair):
            case [int() | float() as mean, int() | float() as deviation] if (
                math.isfinite(mean) and 0 < deviation < math.inf
            ):
                scale[name] = [float(mean), float(deviation)]
            case _:
                raise FedspanError(
                    f"{_SCALE_FORM}, with a deviation above 0. {written!r} has {pair!r}."
                )
    return scale
