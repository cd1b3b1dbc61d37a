"""Describing everything that a site's clients hold, each sample once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, cast

import numpy as np

from endpoint_functions.common.errors import FedspanError, RefusalError, require
from endpoint_functions.common.seeding import seeded_everywhere
from endpoint_functions.data import readers
from endpoint_functions.data.arrays.field import Arrays, row_chunks
from endpoint_functions.data.description import Data, parts_of, recipe_of
from endpoint_functions.data.loading import grouping_of, opened, source_key
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import Field, RawData
from endpoint_functions.data.sources.names import Categorical, class_name, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import Cells, is_missing, text
from endpoint_functions.data.tables.chunks import Chunk, label_column
from endpoint_functions.data.tables.columns import Columns
from endpoint_functions.data.tables.frames import as_frame
from endpoint_functions.data.tables.identifiers import with_whole_patients
from endpoint_functions.data.tables.inputs import as_typed, blocks
from endpoint_functions.data.targets.fields import Values
from endpoint_functions.data.targets.relabel import renamed
from endpoint_functions.objectives import Objective
from endpoint_functions.statistics.columns import Column, ColumnStore, Floats
from endpoint_functions.statistics.measures import add_samples
from endpoint_functions.statistics.small_cells import figures_of, moments_of, tally_of
from endpoint_functions.statistics.variables import named_by


@contextmanager
def gathered(
    clients: Sequence[Data], objective: Objective, most_samples: int | None = None, also: str = ""
) -> Iterator[ColumnStore]:
    """The clients' columns.

    `most_samples` of each source that is not a table are looked at, evenly spread. `also` is a
    column that is read as text, even if the data ignores it.
    """
    with closing(ColumnStore()) as store:
        for parts in _by_source(clients):
            # A check has opened the source already, and need not call a data function again.
            known_other = most_samples and not _opens_as_table(parts[0], objective)
            if known_other or not _add_table(store, parts, objective, also):
                _add_other(store, parts, objective, most_samples)
                store.is_table = False
        yield store


def _by_source(clients: Sequence[Data]) -> list[list[Data]]:
    by_source: dict[object, list[Data]] = {}
    for data in clients:
        by_source.setdefault(source_key(data), []).append(data)
    return list(by_source.values())


def scale_as_described(
    summary: dict[str, Any], parts: Sequence[Data], objective: Objective, min_count: int
) -> None:
    """Leave in a survey's summary of one source no more of each column than its description shows.

    Both are of the same rows, as two answers that differ by a few would give those away.
    """
    source, group = opened(parts[0], objective), recipe_of(parts[0]).group
    held = list(zip((source.train, source.test), _held(parts, objective), strict=False))
    owners = np.concatenate([_owners(raw, group)[rows] for raw, rows in held]) if group else None

    def shown(side: str, name: str) -> list[float]:
        values = np.concatenate([_numbers(raw.fields[side], name, rows) for raw, rows in held])
        known = ~np.isnan(values)
        whose = None if owners is None else owners[known]
        with_gaps = None if owners is None else len(np.unique(owners[~known]))
        column = Column(values[known], int((~known).sum()), owners=whose, with_gaps=with_gaps)
        return moments_of(figures_of(tally_of(column), min_count))

    for side, field in source.train.fields.items():
        own = summary.get(side, {})
        scaled = own.get("moments", {}).keys() - own.get("same", {}).get("scale", {}).keys()
        for name in scaled.intersection(_number_columns(field)):
            own["moments"][name] = shown(side, name)


def _number_columns(field: Field[Any]) -> Sequence[str]:
    """Those with one number for each sample, by their names in a summary."""
    if isinstance(field, Columns):
        return field.numeric
    shape = field.read(np.arange(1)).shape[1:] if isinstance(field, Arrays | Values) else ()
    is_by_place = len(shape) == 1 and getattr(field, "groups", shape[0]) == shape[0]
    return list(map(str, range(shape[0]))) if is_by_place else []


def _numbers(field: Any, name: str, rows: Rows) -> Floats:
    if isinstance(field, Columns):
        if name not in field.numeric:  # it may be blank in a test split
            return np.full(len(rows), np.nan)
        return as_typed(field.matrix[rows, field.position[name]])
    chunks = row_chunks(rows, field.read(rows[:1]).size or 1)
    return np.concatenate([np.empty(0), *(field.read(own)[:, int(name)].copy() for own in chunks)])


def _owners(raw: RawData, group: str) -> Rows:
    return _hashed(raw.column(group))


def _opens_as_table(data: Data, objective: Objective) -> bool:
    return isinstance(opened(data, objective).train.inputs, Columns)


def _add_other(
    store: ColumnStore, parts: Sequence[Data], objective: Objective, most: int | None
) -> None:
    source, group = opened(parts[0], objective), recipe_of(parts[0]).group
    for raw, rows in zip((source.train, source.test), _held(parts, objective), strict=False):
        if most and len(rows) > most:
            rows = rows[np.linspace(0, len(rows) - 1, most).astype(np.int64)]
        add_samples(store, raw, rows, _owners(raw, group) if group else None)


def _held(parts: Sequence[Data], objective: Objective) -> list[Rows]:
    """The rows that some client has: of the source, and of its test split if that is another."""
    source = opened(parts[0], objective)
    train, test = map(np.concatenate, zip(*map(source.all_rows, parts), strict=True))
    if source.test is source.train:
        return [np.union1d(train, test)]
    return [np.unique(train), np.unique(test)]


def _streams(data: Data, objective: Objective) -> tuple[Request, list[Iterator[Chunk]]]:
    """A table is streamed and not opened for training, so it needs no label and may have gaps."""
    recipe = recipe_of(data)
    request = Request(
        recipe.source, recipe.root, objective.target, recipe.options, rules=recipe.rules
    )
    with seeded_everywhere(recipe.seed) if recipe.calls_code else nullcontext():
        streams = [readers.table_chunks(request)]
        if streams[0] and recipe.test is not None:
            streams.append(readers.table_chunks(replace(request, source=recipe.test)))
    return request, list(filter(None, streams))


def _relabelled(stream: Iterator[Chunk], data: Data, store: ColumnStore) -> Iterator[Chunk]:
    """With the label's classes as a run would name them."""
    recipe = recipe_of(data)
    if not recipe.renames:
        yield from stream
        return
    request = Request("", options=recipe.options)
    taken, named = {*named_by(recipe, "ignore"), *grouping_of(data)}, named_by(recipe, "label")
    has_words = any(not class_name(own).lstrip("-").isdigit() for own in recipe.renames.values())
    for chunk in stream:
        label = named[0] if named else label_column(chunk, request, taken)
        old = chunk.column(label).named(
            lambda own: "" if is_missing(own) else class_name(text(own))
        )
        new = renamed(old, recipe.renames)
        store.lacks_relabelling |= new is None
        cells = Cells(np.array((new or old).names, object)[(new or old).codes].tolist())
        categorical = {*chunk.categorical, *[label] * has_words}
        yield replace(chunk, columns=chunk.columns | {label: cells}, categorical=categorical)


def _add_table(store: ColumnStore, parts: Sequence[Data], objective: Objective, also: str) -> bool:
    recipe, (request, streams) = recipe_of(parts[0]), _streams(parts[0], objective)
    group, identifiers = normalize_name(recipe.group or ""), grouping_of(parts[0])
    labels = set(map(normalize_name, request.listed("label") or ["label", "target"]))
    declared = set(map(normalize_name, request.listed("categorical")))
    if recipe.options.get("classes"):
        declared |= labels
    store.labels |= labels if streams else set()
    request.grouping, request.kept_whole_by = identifiers, normalize_name(group or "")
    streams = [with_whole_patients(stream, request) for stream in streams]
    is_whole = not streams or _is_whole(parts)
    rows, start = None if is_whole else _held_in_sequence(parts, objective), 0
    for stream in streams:
        for size, block in blocks(
            _relabelled(stream, parts[0], store), request, {*identifiers, also}
        ):
            wanted = np.arange(size)
            if rows is not None:
                wanted = rows[slice(*np.searchsorted(rows, [start, start + size]))] - start
            start += size
            taken = {n: cells if rows is None else cells.take(wanted) for n, cells in block.items()}
            if group and group not in taken:
                raise FedspanError(f"the table has no column {recipe.group!r}, which group= names.")
            owners = _hashed(cast(Categorical, taken[group])) if group else None
            described = {name: taken[name] for name in taken if name not in identifiers}
            store.add(len(wanted), described, declared, owners)
    return bool(streams)


def frame_of(clients: Sequence[Data], objective: Objective) -> Any:
    """The clients' rows as one DataFrame, without the columns that they ignore."""
    frames = []
    for parts in _by_source(clients):
        request, streams = _streams(parts[0], objective)
        if not streams:
            raise RefusalError("data=True gives a function a table, and its data is none")
        pandas, ignored = require("pandas", "tables"), map(normalize_name, request.listed("ignore"))
        whole = pandas.concat(as_frame(list(own).__iter__, request) for own in streams)
        kept = ~whole.columns.map(normalize_name).isin(list(ignored))
        rows = slice(None) if _is_whole(parts) else _held_in_sequence(parts, objective)
        frames.append(whole.iloc[rows, kept])
    return pandas.concat(frames, ignore_index=True)


def whole_column(data: Data, objective: Objective, name: str) -> Column:
    """As text, for all rows of a source and then of its test split, even if it is ignored."""
    request, streams = _streams(data, objective)
    with closing(ColumnStore()) as store:
        for stream in streams:
            for size, block in blocks(_relabelled(stream, data, store), request, {name}):
                store.add(size, {name: block[name]}, named_by(recipe_of(data), "categorical"))
        return store.aligned(name)


def _held_in_sequence(parts: Sequence[Data], objective: Objective) -> Rows:
    """As a stream numbers them, which goes on from the training split to the test split."""
    rows, *test = _held(parts, objective)
    before_test = len(opened(parts[0], objective).train)
    return np.concatenate([rows, *(own + before_test for own in test)])


def _is_whole(parts: Sequence[Data]) -> bool:
    """Whether the clients have every part of one split between them, or there is no split."""
    paths = set(map(parts_of, parts))
    found = Counter(path[0][0] for path in paths if len(path) == 1)
    covering = (split for split in found if split.scheme in ("iid", "dirichlet", "quantity"))
    return () in paths or any(found[split] == split.n for split in covering)


def _hashed(owners: Categorical) -> Rows:
    """One number for each person, whichever file they are in."""
    return owners.numbered(lambda name: hash(class_name(name)))
