"""What the tables of readers, models and objectives share: lazy entries, hints, stable reprs."""

import difflib
import importlib
import re
from collections.abc import Iterable
from typing import Any


def entry(package: str, reference: str) -> Any:
    """The object that "module:name" stands for, imported only now."""
    module, name = reference.split(":")
    return getattr(importlib.import_module(f"{package}.{module}"), name)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known name is close."""
    spelled = {each.casefold(): each for each in known}
    close = difflib.get_close_matches(name.casefold(), spelled, n=1, cutoff=0.7)
    return f" Did you mean {spelled[close[0]]!r}?" if close else ""


def stable_repr(value: object) -> str:
    """A repr that is equal across processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
