"""The working directory, which one client's code may change and no other client may notice.

Nothing here changes it unless the user's code has.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_home: list[str] = []
"""Where the process worked before it entered a client's own directory, while it is in one."""


def _current() -> str | None:
    try:
        return os.getcwd()  # noqa: PTH109 - each turn asks twice, and a Path takes longer
    except OSError:  # it was deleted
        return None


def work_in(directory: str | None) -> None:
    """Enter a client's own directory, or with None go back to the worker's."""
    if directory is None:
        if _home:
            os.chdir(_home.pop())
        return
    if not _home and (home := _current()):
        _home.append(home)
    os.chdir(directory)


def own_directory() -> str | None:
    """The client's that has been entered, if any."""
    return _current() if _home else None


@contextmanager
def entering_any_directory() -> Iterator[None]:
    """For a data function, which starts in the worker's. Where it ends is its client's own."""
    work_in(None)
    home = _current()
    try:
        yield
    finally:
        if home and _current() != home and not _home:
            _home.append(home)


@contextmanager
def restoring_directory() -> Iterator[None]:
    found, home = _current(), list(_home)
    try:
        yield
    finally:
        if found and _current() != found:
            os.chdir(found)
            _home[:] = home
