"""The errors that fedspan raises on purpose, on either side."""

import importlib
from types import ModuleType


class FedspanError(Exception):
    """Base of every error raised on purpose. Its message names the cause and the fix."""


class BadReplyError(FedspanError):
    """What a site sent is not what was asked for, so none of it counts."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FedspanError(
            f"this needs the Python package {error.name}, which is not installed. "
            f'In a clone of fedspan, run: pip install ".[{extra}]"'
        ) from error
