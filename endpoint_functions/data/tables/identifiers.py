"""Columns that identify patients: those that repeat without a group, and those that are inputs."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain

import numpy as np

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.names import MISSING, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import Cells, is_missing, text
from endpoint_functions.data.tables.chunks import Chunk
from endpoint_functions.data.tables.labels import TAG_COLUMNS

_PERSON = "(patient|patienten|paciente|paziente|participant)"
_NUMBER = "(id|uid|uuid|identifier|number|nummer|numero|num|nbr|nr|no|code|key|name|hash)"
_OF_PATIENTS = re.compile(
    rf"(id)?{_PERSON}{_NUMBER}?|(pat|pt|u?subj|subject|person){_NUMBER}"
    r"|mrn|medicalrecord(number|no)|nhs(number|no)|ssn"
)
_OF_ANYTHING = re.compile(r"[epr]?id|subject|person|(record|study|case)id")
"""These count only if they hold many codes, and each file may number its own rows by them."""
_FEWEST_PATIENTS, _FEWEST_CODES = 5, 11  # a "patient" with fewer values is a flag or a kind
_CODE = re.compile(r"\S*\d\S*")
_BLANKS = [hash(cell) for cell in ("None", "NaN", *MISSING, *map(str.upper, MISSING))]


def with_one_row_each(chunks: Iterable[Chunk], request: Request) -> Iterator[Chunk]:
    """The same chunks. A column's name tells whether it identifies patients, and no cell leaves."""
    stream = iter(chunks)
    if (first := next(stream, None)) is None:
        return
    fewest = dict(_identifiers(first, request)) if request.needs_one_row_each else {}
    hashes: dict[str, list[Rows]] = {name: [] for name in fewest}
    for chunk in chain([first], stream):
        for name, own in hashes.items():
            file = hash(chunk.file) if fewest[name] == _FEWEST_CODES else 0
            own.append(_hashes(chunk.columns[name]) ^ file)
        yield chunk
    for name, own in hashes.items():
        ordered = np.sort(np.concatenate(own))
        if fewest[name] <= 1 + np.count_nonzero(np.diff(ordered)) < len(ordered):
            raise RefusalError(
                f"its column {name!r} has the same identifier in several rows, so one patient "
                "would be both trained and tested on, and counted as several. Give "
                f'Data(group={name!r}), or group = "{name}" in an experiment file. If the column '
                "names no patients, rename it or list it in categorical"
            )


def warn_of_identifiers(first: Chunk, request: Request, inputs: Collection[str]) -> None:
    """`inputs` are the columns that are learned from as numbers."""
    for name, fewest in _identifiers(first, request):
        if name in inputs and len(np.unique(_hashes(first.columns[name]))) >= fewest:
            request.warn(
                f"the column {name!r} looks like an identifier, and is learned from. If the rows "
                "were numbered by outcome, site or date, that flatters the test figures. Leave it "
                f"out with Data(ignore=[{name!r}])"
            )


def _identifiers(first: Chunk, request: Request) -> Iterator[tuple[str, int]]:
    """Each with the fewest different values that it takes for one."""
    labels = [*request.listed("label"), *request.listed("time")]
    by_default = not labels and first.columns.keys().isdisjoint(TAG_COLUMNS)
    if by_default and request.target in ("classes", "tags"):
        ignored = set(map(normalize_name, request.listed("ignore")))
        labels = [name for name in first.columns if name not in ignored][-1:]
    declared = map(normalize_name, [*labels, *request.listed("categorical"), *request.grouping])
    for name in sorted(first.columns.keys() - declared):
        letters, cells = re.sub(r"[\W_]", "", name), first.columns[name]
        if _OF_PATIENTS.fullmatch(letters):
            yield name, _FEWEST_PATIENTS
        elif _OF_ANYTHING.fullmatch(letters) and all(
            is_missing(cell) or _CODE.fullmatch(text(cell)) for cell in cells[:100]
        ):
            yield name, _FEWEST_CODES


def _hashes(cells: Cells) -> Rows:
    """Of those that are not missing."""
    codes, distinct = cells.distinct
    hashes = np.fromiter(map(hash, map(str, distinct)), np.int64, len(distinct))[codes]
    return hashes[~np.isin(hashes, _BLANKS)]
