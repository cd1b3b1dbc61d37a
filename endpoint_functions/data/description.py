"""`Data`: what a site should open. Building one touches no file."""

import operator
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, Dataset

from endpoint_functions.common.checks import plain_value
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.hashing import derive_seed
from endpoint_functions.common.names import stable_repr
from endpoint_functions.data.sources.request import RULES
from endpoint_functions.data.splits.split import Fold, Split

DEFAULT_HOLDOUT = 0.1


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to open one source. All the parts of a split share it."""

    source: Any
    root: str | None
    test: Any
    holdout: float
    group: str | None
    options: Mapping[str, Any]
    token: str = field(compare=False)  # tells apart functions and objects whose reprs are alike
    validation: float = 0.0
    fold: Fold | None = None
    renames: Mapping[int | str, int | str] | None = None  # `relabel`, where that is a dict
    seed: int = 0  # for the random numbers that the user's functions draw while it is opened
    rules: int = RULES

    @cached_property
    def arguments(self) -> str:
        named = {"root": self.root, "test": self.test, "group": self.group, **self.options}
        if self.holdout != DEFAULT_HOLDOUT:
            named["holdout"] = self.holdout
        named |= {"validation": self.validation or None, "relabel": self.renames}
        shown = [
            f"{name}={_show(named[name])}" for name in sorted(named) if named[name] is not None
        ]
        return ", ".join([_show(self.source), *shown])

    @cached_property
    def key(self) -> str:
        return f"{self.arguments}{self.token}{self.fold or ''}{'*' * (RULES - self.rules)}"

    @property
    def calls_code(self) -> bool:
        """Whether opening it calls a function of the user's."""
        functions = self.source, self.test, self.options.get("prepare")
        return any(callable(value) and not is_dataset(value) for value in functions)


@dataclass(frozen=True, init=False, repr=False, eq=False, slots=True)
class Data:
    """A description of one client's data, which only its site opens.

    `source` is a data set's name, a path at the site, a `Dataset`, or a function of no arguments
    that returns a `Dataset` or `(train, test)`. A source's own test split is used, or `test`;
    otherwise `holdout` is set aside, with each `group` on one side. A `Dataset` is used whole.
    `validation` sets a further share aside, which `patience` watches. `transform` augments each
    training image. `relabel` shifts the class numbers by an integer, permutes them by a list, or
    renames and merges classes by a dict. Other options go to the reader of the source's format.
    """

    _recipe: Recipe
    _parts: tuple[tuple[Split, int], ...]
    _relabel: int | tuple[int, ...]

    def __init__(
        self,
        source: Any,
        *,
        root: str | os.PathLike[str] | None = None,
        test: Any = None,
        holdout: float = DEFAULT_HOLDOUT,
        validation: float = 0.0,
        group: str | None = None,
        label: str | Sequence[str] | None = None,
        size: int | Sequence[int] | None = None,
        transform: Callable[[Any], Any] | None = None,
        normalize: bool = True,
        relabel: int | Sequence[int] | Mapping[Any, Any] = 0,
        **options: Any,
    ) -> None:
        holdout, size, relabel = plain_value(holdout), plain_value(size), plain_value(relabel)
        validation = plain_value(validation)
        for name, share in {"holdout": holdout, "validation": validation}.items():
            if not isinstance(share, int | float) or not 0 <= share < 1:
                raise FedspanError(f"{name} is a share, at least 0 and below 1, not {share!r}.")
        if test is None and holdout + validation >= 1:
            raise FedspanError("holdout and validation leave nothing to train on. Lower them.")
        if not isinstance(normalize, bool):
            raise FedspanError(f"normalize is True or False, not {normalize!r}.")
        if relabel and options.get("soft"):
            raise FedspanError("relabel needs one class a sample, not soft labels. Leave it out.")
        if transform is not None and not callable(transform):
            raise FedspanError("transform must be a function from an image tensor to another.")
        options |= {"label": label, "size": _size(size), "transform": transform}
        options["normalize"] = None if normalize else False
        options = {name: _plain(value) for name, value in options.items() if value is not None}
        source, test = _source(source), None if test is None else _source(test)
        by_value = all(isinstance(item, str | None) for item in (source, test)) and not any(
            map(callable, options.values())
        )
        token = "" if by_value else uuid.uuid4().hex
        recipe = Recipe(source, _plain(root), test, holdout, group, options, token, validation)
        if isinstance(relabel, Mapping):
            recipe, relabel = replace(recipe, renames=_renames(relabel)), 0
        self._fill(recipe, (), checked_relabelling(relabel))

    def _fill(
        self, recipe: Recipe, parts: tuple[tuple[Split, int], ...], relabel: int | tuple[int, ...]
    ) -> "Data":
        object.__setattr__(self, "_recipe", recipe)
        object.__setattr__(self, "_parts", parts)
        object.__setattr__(self, "_relabel", relabel)
        return self

    def split(self, n: int, by: str = "iid", seed: int = 0) -> list["Data"]:
        """Share the samples between `n` clients, in the same way on every machine.

        `by` is iid, dirichlet:A, classes:K, shards:K, quantity:A, column:NAME, mapping:FILE, or
        draw:K, whose parts overlap. Each part also gets its share of the test samples.
        """
        split = Split.parse(n, by, seed)
        return [
            assembled(self._recipe, (*self._parts, (split, index)), self._relabel)
            for index in range(split.n)
        ]

    def fold(self, i: int, *, of: int = 5, seed: int = 0) -> "Data":
        """The same data with fold `i`, counted from 0, as its held-out part.

        A row's fold follows from a hash of that row, or of its `group`, so adding rows moves none.
        Equal rows are spread over the folds.
        """
        recipe = self._recipe
        if recipe.test is not None or recipe.holdout not in (0, DEFAULT_HOLDOUT) or recipe.fold:
            raise FedspanError(
                "a fold is the held-out part. Leave out test, holdout and other folds."
            )
        fold = Fold.parse(i, of, seed)
        if recipe.validation + 1 / of >= 1:
            raise FedspanError(
                "the fold and validation leave nothing to train on. Lower validation."
            )
        return assembled(replace(recipe, fold=fold), self._parts, self._relabel)

    def __reduce__(self) -> tuple[Any, ...]:
        return assembled, (self._recipe, self._parts, self._relabel)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return self._recipe.key, self._parts, self._relabel

    def __repr__(self) -> str:
        relabel = f", relabel={self._relabel}" if self._relabel else ""
        parts = "".join(f".{split}[{index}]" for split, index in self._parts)
        fold = f".{self._recipe.fold}" if self._recipe.fold else ""
        return f"Data({self._recipe.arguments}{relabel}){fold}{parts}"


def recipe_of(data: Data) -> Recipe:
    return data._recipe


def parts_of(data: Data) -> tuple[tuple[Split, int], ...]:
    """The splits that led to this data, outermost first, each with the part that was taken."""
    return data._parts


def relabelling_of(data: Data) -> int | tuple[int, ...]:
    return data._relabel


def holds_samples(data: Data) -> bool:
    """Whether samples are inside this object, so that sending it would send them."""
    return _in_memory(data._recipe.source) or _in_memory(data._recipe.test)


def with_seeds(sites: Sequence[tuple[int, Sequence[Data]]]) -> list[list[Data]]:
    """Seed each source that calls the user's code, by the number of its first client.

    Each site is its own first client's number, and its data.
    """
    seeded: dict[str, Recipe] = {}

    def with_seed(data: Data, client: int) -> Data:
        recipe = data._recipe
        if recipe.key not in seeded:
            seed = derive_seed("data", client)
            seeded[recipe.key] = replace(recipe, seed=seed) if recipe.calls_code else recipe
        known = seeded[recipe.key]
        return data if known is recipe else assembled(known, data._parts, data._relabel)

    return [[with_seed(data, n) for n, data in enumerate(own, first)] for first, own in sites]


def with_rules(clients: Sequence[Data], rules: int) -> list[Data]:
    """The same data, read and held out by the rules of a stored run. `RULES` explains them."""
    recipes = {data._recipe: data._recipe for data in clients}
    recipes |= {own: replace(own, rules=rules) for own in recipes if own.rules != rules}
    return [assembled(recipes[data._recipe], data._parts, data._relabel) for data in clients]


def as_data(value: object) -> Data:
    return value if isinstance(value, Data) else Data(value)


def is_dataset(value: object) -> bool:
    """PyTorch's protocol, which classes from other libraries follow without inheriting."""
    if isinstance(value, str | bytes | tuple | Mapping | type):
        return False
    indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return isinstance(value, Dataset) or (indexable and not hasattr(value, "__array__"))


def assembled(
    recipe: Recipe, parts: tuple[tuple[Split, int], ...], relabel: int | tuple[int, ...]
) -> Data:
    return object.__new__(Data)._fill(recipe, parts, relabel)


def _in_memory(source: object) -> bool:
    return isinstance(source, tuple) or is_dataset(source)


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else plain_value(value)


def _source(value: object) -> object:
    if isinstance(value, os.PathLike):  # Path("digits") is a folder, not the data set
        return os.path.join(os.curdir, value)  # noqa: PTH118
    pair = isinstance(value, tuple) and len(value) == 2 and all(map(is_dataset, value))
    if (isinstance(value, str) and value.strip()) or pair or is_dataset(value) or callable(value):
        return value
    hint = ""
    if isinstance(value, DataLoader):
        hint = " Return it from a function, or pass the loader's .dataset."
    if any(hasattr(item, "shape") for item in (value if isinstance(value, tuple) else [value])):
        hint = " Wrap tensors in a TensorDataset(inputs, labels)."
    raise FedspanError(
        "data must be a data set's name, a path, a Data, a Dataset, a (train, test) pair of them "
        f"or a function that returns one, not this {type(value).__name__}.{hint}"
    )


def _show(value: object) -> str:
    if isinstance(value, tuple) and any(map(is_dataset, value)):
        return f"({', '.join(map(_show, value))})"
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return repr(value)
    if is_dataset(value):
        return f"<{type(value).__name__}>"
    if hasattr(value, "func"):  # a partial's repr would quote the samples among its arguments
        return f"partial({_show(value.func)})"
    return getattr(value, "__qualname__", None) or stable_repr(value)


def _size(size: int | Sequence[int] | None) -> int | list[int] | None:
    if size is None or (isinstance(size, int) and size > 0):
        return size
    pair = isinstance(size, Sequence) and len(size) == 2
    if not isinstance(size, int) and pair and all(isinstance(n, int) and n > 0 for n in size):
        return list(size)
    raise FedspanError(f"size is a positive integer or (height, width), not {size!r}.")


def _renames(relabel: Mapping[Any, Any]) -> dict[int | str, int | str]:
    renames = {plain_value(old): plain_value(new) for old, new in relabel.items()}
    if not all(isinstance(label, int | str) for label in (*renames, *renames.values())):
        raise FedspanError(f"relabel's dict holds classes, as integers or text, not {relabel!r}.")
    return renames


def checked_relabelling(relabel: int | Sequence[int]) -> int | tuple[int, ...]:
    if isinstance(relabel, int):
        return relabel
    try:
        order = tuple(map(operator.index, relabel))
    except TypeError:
        order = (-1,)
    if sorted(order) != list(range(len(order))):
        raise FedspanError(
            "relabel is an integer to add to every class number, a list that holds each of "
            f"0, 1, 2... once, or a dict from old classes to new ones, not {relabel!r}."
        )
    return order
