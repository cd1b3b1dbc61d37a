"""Opening a client's data, and keeping it open while the worker lives."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch

from endpoint_functions.common.cache import LRUCache
from endpoint_functions.common.directory import own_directory, work_in
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.seeding import seeded_everywhere
from endpoint_functions.data import readers
from endpoint_functions.data.description import (
    DEFAULT_HOLDOUT,
    Data,
    Recipe,
    parts_of,
    recipe_of,
    relabelling_of,
)
from endpoint_functions.data.named import lookup as named
from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Rows, Sampler, Samples
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.fingerprint import fingerprint, with_holdout
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.splits.holdout import Mask, Parts, set_aside
from endpoint_functions.data.splits.keys import Keys, sample_keys
from endpoint_functions.data.splits.schemes import divide
from endpoint_functions.data.splits.split import Split
from endpoint_functions.data.targets.relabel import rename_classes, renumbered
from endpoint_functions.objectives import Objective

CACHE_BYTES = 2 * 2**30


class OpenedSource:
    """One source at a site, which all the clients that have a part of it share.

    The survey and `load` get it from `opened`, which keeps it for the worker's next task. It owns
    the raw data, each part's rows, and the samples as encoded for the latest schema and device.
    Without test samples of its own, `test` is `train`, and some rows are held out.
    """

    def __init__(self, data: Data, objective: Objective) -> None:
        self._key = _cache_key(data, objective)
        self._recipe = recipe = recipe_of(data)
        work_in(None)
        self.train, own_test, self.guesses = _read(data, objective)
        self.directory = own_directory()
        """Where its data function went, which its Dataset's relative paths then start from."""
        self.guesses += _unheeded(recipe, self.train, own_test)
        self.test = self.train if own_test is None or recipe.fold else own_test
        path = Request(recipe.source, recipe.root).path if isinstance(recipe.source, str) else None
        keys = cache(lambda: sample_keys(self.train, path))
        if recipe.renames and _wants_keys(recipe):
            keys()  # by the labels as they are stored, so that `relabel` moves no row
        self.renumbering = recipe.renames
        """What `relabel` leaves to be done to class numbers."""
        if recipe.renames and all([rename_classes(raw, recipe.renames) for raw in self._raws]):  # noqa: C419
            self.renumbering = None
        self._set_aside(keys)
        self._divided: dict[tuple[object, ...], Callable[[int], tuple[Rows, Rows]]] = {}
        self._encoded_for: tuple[Json, torch.device] | None = None
        self._samplers: tuple[Sampler, Sampler, Sampler] | None = None
        fields = [field for raw in self._raws for field in raw.fields.values()]
        self.nbytes = self._raw_bytes = 2**16 + sum(field.nbytes for field in fields)

    @property
    def _raws(self) -> list[RawData]:
        return [self.train] if self.test is self.train else [self.train, self.test]

    @cached_property
    def fingerprint(self) -> str:
        by = [""] if self._recipe.group else self.train.keyed_by  # a group's own name is no matter
        return with_holdout(fingerprint(self._raws), by, self._held)

    def _set_aside(self, keys: Callable[[], Keys]) -> None:
        """Folds and validation are taken after any split, so they change no client's samples."""
        recipe, raw = self._recipe, self.train
        holdout = recipe.holdout if self.test is raw and not (raw.whole or recipe.fold) else 0
        is_named = isinstance(recipe.source, str) and named.knows(recipe.source)
        held, self._in_validation = set_aside(raw, recipe, holdout, keys, is_fixed=is_named)
        self._held = held if held.any() else self._in_validation
        self._in_fold = held if recipe.fold else None
        every_row = np.arange(len(raw))
        if recipe.fold:
            self._whole = every_row, every_row[:0]
        elif self.test is raw:
            self._whole = every_row[~held], every_row[held]
        else:
            self._whole = every_row, np.arange(len(self.test))
        units = f"values of {recipe.group!r}" if recipe.group else "samples"
        if holdout and len(raw) and (held | self._in_validation).all():
            raise FedspanError(
                f"it has so few {units} that all are held out. Use holdout=0, or give test=."
            )
        if round(holdout * len(raw)) and not held.any():
            self.guesses.append(
                f"it has so few {units} that none is held out. Raise holdout=, or give test="
            )

    def parts(self, data: Data) -> Parts:
        """One client's rows."""
        rows = self._whole
        for depth, (split, index) in enumerate(parts_of(data)):
            rows = self._division(parts_of(data)[:depth], split, rows)(index)
        train, test = rows
        validation = train[:0]
        if self._in_fold is not None:
            train, test = train[~self._in_fold[train]], train[self._in_fold[train]]
        if self._recipe.validation:
            aside = self._in_validation[train]
            train, validation = train[~aside], train[aside]
        return Parts(train, validation, test)

    def rows(self, data: Data) -> tuple[Rows, Rows]:
        """One client's training and test rows."""
        train, _, test = self.parts(data)
        return train, test

    def all_rows(self, data: Data) -> tuple[Rows, Rows]:
        """One client's rows of `train`, with those for validation, and its rows of `test`."""
        train, validation, test = self.parts(data)
        return np.sort(np.concatenate([train, validation])), test

    def _division(
        self, above: object, split: Split, rows: tuple[Rows, Rows]
    ) -> Callable[[int], tuple[Rows, Rows]]:
        if (above, split) not in self._divided:
            sources = self.train, self.test
            self._divided[above, split] = divide(split, sources, rows, self._recipe.root)
        return self._divided[above, split]

    def samplers(self, schema: Json, device: torch.device) -> tuple[Sampler, Sampler, Sampler]:
        """For training, for measuring on those same rows, and for the test rows."""
        with _lock:
            if self._samplers is None or self._encoded_for != (schema, device):
                self._samplers = None  # free the old tensors before making new ones
                self._samplers = self._encode(Preprocessor(schema), device)
            self._encoded_for = schema, device  # this very object compares quickly next time
            return self._samplers

    def _encode(
        self, preprocessor: Preprocessor, device: torch.device
    ) -> tuple[Sampler, Sampler, Sampler]:
        self.nbytes = self._raw_bytes

        def encoded(raw: RawData, training: bool) -> Sampler:
            sampler, held = raw.sampler(preprocessor, device, training=training)
            with _lock:
                self.nbytes += held
                _cache.measure(self._key)
            return sampler

        train = plain = encoded(self.train, training=True)
        if any(field.augments for field in self.train.fields.values()):
            unaugmented = cache(lambda: encoded(self.train, training=False))  # often not needed

            def plain(rows: torch.Tensor) -> Samples:
                return unaugmented()(rows)

        test = plain if self.test is self.train else encoded(self.test, training=False)
        return train, plain, test


def _read(data: Data, objective: Objective) -> tuple[RawData, RawData | None, list[str]]:
    recipe = recipe_of(data)
    grouping = grouping_of(data)
    request = Request(recipe.source, recipe.root, objective.target, recipe.options, grouping)
    request.rules, request.wants_row_keys = recipe.rules, _wants_keys(recipe)
    if recipe.rules > 1:  # stored runs go on
        request.kept_whole_by = normalize_name(recipe.group or "")
    # Each worker calls the user's functions for itself, and all must get the same samples.
    with seeded_everywhere(recipe.seed) if recipe.calls_code else nullcontext():
        train, test = readers.read(request)
        if recipe.test is not None:
            whole, own_test = readers.read(replace(request, source=recipe.test))
            test = whole if own_test is None else own_test
    request.refuse_unused()
    return train, test, request.guesses


def _wants_keys(recipe: Recipe) -> bool:
    has_share = recipe.validation or (recipe.holdout and recipe.test is None)
    return bool(not recipe.group and (recipe.fold or (has_share and recipe.rules > 1)))


def _unheeded(recipe: Recipe, train: RawData, test: RawData | None) -> list[str]:
    """Notices of ways to hold data out that this source leaves without effect."""
    if recipe.fold:
        unused = "the folds are taken from its training samples, and its own test split is unused"
        return [] if test is None else [unused]
    notices = []
    if recipe.holdout not in (0, DEFAULT_HOLDOUT) and test is not None:
        notices.append("holdout= has no effect, as it has test samples of its own. Leave it out")
    elif recipe.holdout not in (0, DEFAULT_HOLDOUT) and train.whole:
        notices.append("holdout= has no effect on a Dataset. Give (train, test), or use .fold(0)")
    if recipe.group and test is not None:
        shared = {*train.column(recipe.group).names} & {*test.column(recipe.group).names}
        if shared:
            notices.append(
                f"{len(shared):,} values of {recipe.group!r} are in both its training and its test "
                "samples, which group= cannot part. Divide the files by that column"
            )
    return notices


def source_key(data: Data) -> tuple[str, tuple[str, ...]]:
    """Equal for clients that can share one `OpenedSource`."""
    return recipe_of(data).key, _split_columns(data)


def _cache_key(data: Data, objective: Objective) -> Hashable:
    return source_key(data), recipe_of(data).seed, objective.target


def grouping_of(data: Data) -> tuple[str, ...]:
    """The columns that say whose a row is."""
    group = recipe_of(data).group
    return _split_columns(data) + ((normalize_name(group),) if group else ())


def _split_columns(data: Data) -> tuple[str, ...]:
    splits = [split for split, _ in parts_of(data) if split.scheme == "column"]
    return tuple(normalize_name(split.argument) for split in splits)


_cache = LRUCache[OpenedSource](most_bytes=CACHE_BYTES, size_of=lambda source: source.nbytes)
_lock = threading.RLock()  # sites on an executor's threads share this module


def opened(data: Data, objective: Objective) -> OpenedSource:
    key = _cache_key(data, objective)
    with _lock:
        if key in _cache:
            work_in(_cache[key].directory)
            return _cache[key]
    # Not under the lock: a user's function may be slow, and must not stall other sites.
    fresh = OpenedSource(data, objective)
    with _lock:
        _cache[key] = fresh
    return fresh


def forget() -> None:
    """Close every source, so that edited files and functions take effect."""
    with _lock:
        _cache.clear()


def load(
    data: Data, schema: Json, objective: Objective, device: torch.device
) -> tuple[Samples, Samples]:
    """A client's training and test samples."""
    source = opened(data, objective)
    train, _, test = source.samplers(schema, device)
    rows, test_rows = source.rows(data)
    return (
        _samples(data, source, train, rows, schema, device),
        _samples(data, source, test, test_rows, schema, device),
    )


def groups_of(data: Data, objective: Objective) -> tuple[str, torch.Tensor]:
    """The column that `group` names, and a number for each training sample's value in it."""
    column, source = group_column(data), opened(data, objective)
    codes = source.train.column(column).codes[source.rows(data)[0]]
    return column, torch.from_numpy(codes.astype(np.int64))


def group_column(data: Data) -> str:
    if not (group := recipe_of(data).group):
        raise FedspanError(
            "privacy by group needs to know whose each row is. Name that column, as in "
            "Data(..., group='patient')"
        )
    return normalize_name(group)


def rows_in(data: Data, objective: Objective, part: str) -> list[tuple[RawData, Rows]]:
    """A client's "train", "validation" or "test" rows, or "all" that it has, by their source."""
    source = opened(data, objective)
    if part != "all":
        return [
            (source.test if part == "test" else source.train, getattr(source.parts(data), part))
        ]
    if source.test is source.train:
        return [(source.train, np.sort(np.concatenate(source.parts(data))))]
    return list(zip((source.train, source.test), source.all_rows(data), strict=True))


def load_to_measure(
    data: Data,
    schema: Json,
    objective: Objective,
    device: torch.device,
    part: str,
    chosen: Sequence[Mask] = (),
) -> list[Samples]:
    """The samples of `rows_in`, or those `chosen` of them, without augmentation."""
    source, found = opened(data, objective), []
    _, plain, test = source.samplers(schema, device)
    for number, (raw, rows) in enumerate(rows_in(data, objective, part)):
        sampler, own = (
            plain if raw is source.train else test,
            rows[chosen[number]] if chosen else rows,
        )
        found.append(_samples(data, source, sampler, own, schema, device))
    return found


def load_test(data: Data, schema: Json, objective: Objective, device: torch.device) -> Samples:
    """Data that is only evaluated on: its own test split or its fold if it has one, else all."""
    source = opened(data, objective)
    part = "all" if source.test is source.train and not recipe_of(data).fold else "test"
    return load_to_measure(data, schema, objective, device, part)[0]


def _samples(
    data: Data,
    source: OpenedSource,
    sampler: Sampler,
    rows: Rows,
    schema: Json,
    device: torch.device,
) -> Samples:
    samples = sampler(torch.from_numpy(rows))
    relabel = source.renumbering or relabelling_of(data)
    return renumbered(samples, relabel, schema, device) if relabel else samples
