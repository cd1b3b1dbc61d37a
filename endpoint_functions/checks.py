"""Checking the numbers among a user's settings."""

import math

import numpy as np

from endpoint_functions.errors import FedspanError


def use_plain_numbers(settings: object) -> None:
    """A sweep over a NumPy array gives its own kind of number, which JSON does not take."""
    given = vars(settings)
    given |= {name: each.item() for name, each in given.items() if isinstance(each, np.generic)}


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise FedspanError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_number(name: str, value: object, *, positive: bool = False) -> None:
    valid = isinstance(value, int | float) and not isinstance(value, bool)
    if not (valid and 0 <= value < math.inf and (value or not positive)):  # type: ignore[operator]
        bound = "above 0" if positive else "of at least 0"
        raise FedspanError(f"{name} must be a finite number {bound}, not {value!r}")
