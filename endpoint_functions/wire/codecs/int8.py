"""255 even levels between a tensor's largest change and its negative."""

import numpy as np
from numpy.typing import DTypeLike

from endpoint_functions.wire.codecs.base import Array, Take
from endpoint_functions.wire.codecs.lossy import LossyCodec


def in_steps(change: Array, size: float, dtype: DTypeLike) -> list[Array]:
    """The step, and the nearest whole number of steps for each value."""
    step = np.array([size], np.float32)
    steps = change / step
    return [step, np.rint(steps, out=steps).astype(dtype)]


class Int8(LossyCodec):
    name = "int8"

    def pack(self, change: Array, peak: float) -> list[Array]:
        return in_steps(change, peak / 127, np.int8)

    def unpack(self, take: Take, count: int) -> Array:
        change: Array = take(np.float32, 1) * take(np.int8, count)
        return change
