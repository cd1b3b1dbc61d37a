"""The errors that fedspan raises on purpose, on either side."""

import difflib
import importlib
import re
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import ClassVar


class FedspanError(Exception):
    """Base of every error raised on purpose. Its message names the cause and the fix."""

    # Each is called with every new error, so that it can be shown without our own frames.
    when_made: ClassVar[list[Callable[["FedspanError"], None]]] = []

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        for function in self.when_made:
            function(self)


class BadReplyError(FedspanError):
    """What a site sent is not what was asked for, so none of it counts."""


class RefusalError(FedspanError):
    """A locked site will not do what was asked. The text leaves it, so it tells nothing of data."""


class NoRowsError(FedspanError):
    """`prepare` has left nothing of a source that is one table."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        fix = f'In a clone of fedspan, run: pip install ".[{extra}]"'
        if re.search(r"/source/[0-9a-f]{32}/", __file__):  # it was sent to a site without fedspan
            fix = f"At the site, run `{sys.executable} -m pip install {module.partition('.')[0]}`"
        raise FedspanError(
            f"this needs the Python package {error.name}, which is not installed. {fix}"
        ) from error


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known name is close."""
    spelled = {each.casefold(): each for each in known}
    close = difflib.get_close_matches(typed.casefold(), spelled, n=1, cutoff=0.7)
    return f" Did you mean {spelled[close[0]]!r}?" if close else ""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or else lists them."""
    names = sorted(known)
    return did_you_mean(typed, names).lstrip() or f"Choose from: {', '.join(names)}."
