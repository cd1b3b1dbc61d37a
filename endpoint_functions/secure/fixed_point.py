"""Numbers as integers, whose sums are exact in any order. Out of range is an error, never a clip.

A tensor of int32 or int64 holds one number in each element. A *wide* tensor holds one in each row
of 64 bytes, for the few figures whose size cannot be known beforehand, such as a sum of squares.
"""

from collections.abc import Iterable
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.common.errors import RefusalError

WIDE_BYTES = 64
_WIDE_UNITS = 2**256
_WIDE_LIMIT = 2**230  # which leaves room for millions of sites


class OutOfRangeError(RefusalError):
    """Its text quotes no value, so it may leave a locked site."""

    def __init__(self, what: str, limit: float, fix: str) -> None:
        super().__init__(f"{what} is beyond {limit:,.6g}, the range of the secure sum. {fix}")


class Format(NamedTuple):
    dtype: torch.dtype
    units: int
    """How many steps make 1."""
    limit: float
    """Of a total. It lies a little below what the type holds, as each site rounds."""

    def encode(self, values: Tensor, weight: float = 1.0) -> Tensor:
        """The caller has asked `holds`."""
        return (values * (weight * self.units)).round_().to(self.dtype)

    def addend(self, values: Tensor, sites: int, what: str) -> Tensor:
        """One of that many sites' part of a sum."""
        if not self.holds(values, sites):
            raise OutOfRangeError(what, self.limit / sites, "Use less data")
        return self.encode(values).contiguous()

    def decode(self, total: Tensor) -> Tensor:
        return total.double().div_(self.units)

    def holds(self, values: Tensor, sites: int = 1) -> bool:
        """Whether that many such tensors can be added up. NaN cannot."""
        if not values.numel():
            return True
        low, high = torch.aminmax(values)
        return -self.limit <= float(low) * sites and float(high) * sites <= self.limit


CHANGES = Format(torch.int32, 2**26, 30)
LONG = Format(torch.int64, 2**32, 2e9)
TALLIES = Format(torch.int64, 2**16, 1e14)
BIN_COUNTS = Format(torch.int32, 1, 2e9)


def to_wide(numbers: Iterable[float | Fraction], what: str) -> Tensor:
    exact = [Fraction(number) for number in numbers]
    if any(abs(number) > _WIDE_LIMIT for number in exact):
        raise OutOfRangeError(what, _WIDE_LIMIT, "Give the data smaller units")
    content = b"".join(
        round(number * _WIDE_UNITS).to_bytes(WIDE_BYTES, "little", signed=True) for number in exact
    )
    return torch.from_numpy(np.frombuffer(content, np.uint8).reshape(-1, WIDE_BYTES).copy())


def from_wide(total: Tensor) -> list[Fraction]:
    rows = total.reshape(-1, WIDE_BYTES).numpy()
    return [Fraction(int.from_bytes(row.data, "little", signed=True), _WIDE_UNITS) for row in rows]


def add_into(total: Tensor, addends: Iterable[tuple[bytes | memoryview, int]]) -> None:
    """Add the numbers in these bytes, or with a sign of -1 take them away. They wrap around."""
    is_wide = total.dtype == torch.uint8
    words = total.view(-1).numpy().view("<u4" if is_wide else f"<u{total.dtype.itemsize}")
    # A wide number's words are summed in twice their bits, and carried once at the end.
    sums = words.astype(np.int64) if is_wide else words
    for content, sign in addends:
        (np.add if sign > 0 else np.subtract)(sums, np.frombuffer(content, words.dtype), out=sums)
    if is_wide:
        for lower, higher in pairwise(sums.reshape(-1, WIDE_BYTES // 4).T):
            higher += lower >> 32
        words[:] = sums


def powers(count: float, mean: float, variance: float) -> list[Fraction]:
    """Moments as exact sums, so that a mean far from zero costs no digits."""
    weight, centre = Fraction(count), Fraction(mean)
    return [weight, weight * centre, weight * (Fraction(variance) + centre * centre)]


def from_powers(weight: Fraction, total: Fraction, squares: Fraction) -> list[float]:
    if weight <= 0:
        return [0, 0.0, 0.0]
    mean = total / weight
    variance = squares / weight - mean * mean
    # Each site rounded its sums, which must not pass for the spread of a constant.
    return [float(weight), float(mean), float(variance) if variance * _WIDE_LIMIT > 1 else 0.0]
