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
    r"|mrn|medicalrecord(number|no)|nhs(number|no)|seqn|ssn"
)
_OF_ANYTHING = re.compile(r"[epr]?id|subject|person|(record|study|case)id")
"""These count only if they hold many codes, and each file may number its own rows by them."""
_FEWEST_PATIENTS, _FEWEST_CODES = 5, 11  # a "patient" with fewer values is a flag or a kind
_CODE = re.compile(r"\S*\d\S*")
_BLANKS = [hash(cell) for cell in ("None", "NaN", *MISSING, *map(str.upper, MISSING))]


def with_whole_patients(chunks: Iterable[Chunk], request: Request) -> Iterator[Chunk]:
    """The same chunks. A column's name tells whether it identifies patients, and no cell leaves."""
    stream = iter(chunks)
    if (first := next(stream, None)) is None:
        return
    group = request.kept_whole_by
    fewest = {} if group is None else dict(_identifiers(first, request))
    if group:  # such as a visit. Whoever names the patients' own column has said who is who
        is_other = group in first.columns and not _OF_PATIENTS.fullmatch(_letters(group))
        fewest = {n: least for n, least in fewest.items() if is_other and least < _FEWEST_CODES}
    hashes: dict[str, list[Rows]] = {name: [] for name in fewest}
    for chunk in chain([first], stream):
        for name, own in hashes.items():
            file = hash(chunk.file) if fewest[name] == _FEWEST_CODES else 0
            patients = _hashes(chunk.columns[name])
            groups = _hashes(chunk.columns[group]) if group else patients
            own.append(np.stack([patients ^ file, groups])[:, ~np.isin(patients, _BLANKS)])
        yield chunk
    for name, own in hashes.items():
        patients, groups = np.concatenate(own, axis=1)
        units = _count(3 * patients + groups) if group else len(patients)
        if fewest[name] <= _count(patients) < units:
            raise RefusalError(
                f"its column {name!r} has the same identifier in several "
                f"{'groups' if group else 'rows'}, so one patient would be both trained and tested "
                f'on, and counted as several. Give Data(group={name!r}), or group = "{name}" in an '
                "experiment file. If the column names no patients, rename it or list it in "
                "categorical"
            )


def refuse_identifiers(first: Chunk, request: Request, inputs: Collection[str]) -> None:
    """`inputs` are the columns that are learned from as numbers. Stored runs go on."""
    for name, fewest in _identifiers(first, request) if request.rules > 1 else ():
        if name in inputs and _count(_hashes(first.columns[name])) >= fewest:
            raise RefusalError(
                f"its column {name!r} looks like an identifier. A model would learn from it how "
                "the rows were numbered, which flatters the test figures. Leave it out with "
                f"Data(ignore=[{name!r}]). If it is a measurement, rename it"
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
        letters, cells = _letters(name), first.columns[name]
        if _OF_PATIENTS.fullmatch(letters):
            yield name, _FEWEST_PATIENTS
        elif _OF_ANYTHING.fullmatch(letters) and all(
            is_missing(cell) or _CODE.fullmatch(text(cell)) for cell in cells[:100]
        ):
            yield name, _FEWEST_CODES


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


def _hashes(cells: Cells) -> Rows:
    codes, distinct = cells.distinct
    hashes: Rows = np.fromiter(map(hash, map(str, distinct)), np.int64, len(distinct))[codes]
    return hashes


def _count(hashes: Rows) -> int:
    """Of those that differ."""
    return min(len(hashes), 1) + int(np.count_nonzero(np.diff(np.sort(hashes))))
