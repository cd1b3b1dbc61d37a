"""What a reader is asked to open."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from endpoint_functions.common.errors import FedspanError, did_you_mean
from endpoint_functions.data.sources.files import entries, own_splits, suffix

T = TypeVar("T")

RULES = 2
"""The number of the rules by which tables are read and rows are held out. A run keeps its own.

Under 1, of the releases up to 0.2, the rows' order decides the holdout and equal rows share a fold.
True and False in a file are categories, 1.234 in a TSV has a decimal point, and the names of a
table's folders are no columns.
"""


@dataclass
class Request:
    """One source to open, with the options of its `Data`.

    `loading` makes one and hands it to a reader. It notes which options the reader asks for, so
    that the others can be refused.
    """

    source: Any
    root: str | None = None
    target: str | None = None  # the objective's `target`
    options: Mapping[str, Any] = field(default_factory=dict)
    grouping: tuple[str, ...] = ()  # normalized names for `RawData.columns`; never inputs
    asked: set[str] = field(default_factory=set)
    guesses: list[str] = field(default_factory=list)  # what a reader chose that the user must know
    wants_row_keys: bool = False  # for `RawData.row_keys`
    kept_whole_by: str | None = None  # the group that no patient may straddle; "" is the row
    rules: int = RULES
    remembered: Mapping[str, Any] = field(default_factory=dict)  # a trained run's own options
    # What a data function returned, the training split first, under names that stand for paths.
    frames: Mapping[Path, Any] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        """The source as a path: under `root`, else where the worker runs, else in FEDSPAN_DATA."""
        path = Path(self.source).expanduser()
        if self.root is None and path.exists():
            return path
        return data_root(self.root) / path

    @property
    def places(self) -> str:
        """Where `path` looks, for a message."""
        here = [Path(self.source).expanduser().absolute()] if self.root is None else []
        return " or ".join(map(str, dict.fromkeys([*here, self.path])))

    @property
    def encoding(self) -> str:
        """Of the source's text files."""
        name: str = self.option("encoding", "utf-8")
        try:
            "text".encode(name)
        except (LookupError, TypeError, ValueError):
            raise FedspanError(
                f'encoding names a text encoding, such as "utf-8" or "cp1252", not {name!r}.'
            ) from None
        return name

    def option(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return self.options.get(name, default)

    def names(self, option: str) -> list[str]:
        """An option that is one name or several."""
        self.asked.add(option)
        return self.listed(option)

    def listed(self, option: str) -> list[str]:
        """As `names`, for one who only looks: the option may still be refused as unused."""
        value = self.options.get(option, [])
        if option == "classes" and value is True:
            return []
        return [str(name) for name in (value if isinstance(value, list | tuple) else [value])]

    def flag(self, name: str, default: bool | None = False) -> bool | None:
        value = self.option(name, default)
        if not isinstance(value, bool | None):
            raise FedspanError(f"{name} is True or False, not {value!r}.")
        return value

    def warn(self, notice: str) -> None:
        """Tell the user once. The notice leaves the site, so it quotes no cell."""
        if notice not in self.guesses:
            self.guesses.append(notice)

    def each_split(self, read: Callable[[Path], T]) -> tuple[T, T | None]:
        """Read the `train` and `test` entries of a folder that has them, else the whole path."""
        if self.frames:
            first, *others = map(read, self.frames)
            return first, next(iter(others), None)
        train, test = own_splits(self.path)
        beside = [] if train == self.path else set(entries(self.path)) - {train, test}
        if any(e.is_dir() == train.is_dir() and suffix(e) == suffix(train) for e in beside):
            used = " and ".join(entry.name for entry in (train, test) if entry)
            self.warn(f"of the folder's entries, only {used} are read. Name another with test=")
        return read(train), None if test is None else read(test)

    def refuse_unused(self) -> None:
        for name in sorted(self.options.keys() - self.asked - {"normalize"}):
            raise FedspanError(
                f"Data(..., {name}=...) does not apply to this data."
                f"{did_you_mean(name, self.asked)} "
                f"Its own options are: {', '.join(sorted(self.asked)) or 'none'}."
            )


def bounded(request: Request, name: str, default: float, least: float, most: float) -> Any:
    """An option that is a number in this range, and a whole one if its default is."""
    value, whole = request.option(name, default), isinstance(default, int)
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and least <= value <= most):
        noun = "whole number" if whole else "number"
        raise FedspanError(
            f"Data(..., {name}=...) is a {noun} from {least:,} to {most:,}, not {value!r}."
        )
    return value


def data_root(root: str | None) -> Path:
    return Path(root or os.environ.get("FEDSPAN_DATA") or "~/.cache/fedspan").expanduser()


def located(request: Request) -> Path:
    """The source's path, or the one data set inside it, as in VOCdevkit/VOC2012."""
    path = request.path
    if not path.exists():
        raise FedspanError(
            f"there is no file or folder at {request.places}. A path is read at the site, so give "
            "it as the site sees it."
        )
    while path.is_dir() and len(inside := entries(path)) == 1:
        if not (inside[0].is_dir() and inside[0].name.casefold().startswith("voc")):
            break
        path = inside[0]
    return path
