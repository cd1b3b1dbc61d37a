"""16-bit integers, with each tensor's change scaled by its Euclidean norm."""

import numpy as np

from endpoint_functions.wire.codecs.base import Array, Take
from endpoint_functions.wire.codecs.int8 import in_steps
from endpoint_functions.wire.codecs.lossy import LossyCodec


class Int16(LossyCodec):
    name = "int16"

    def pack(self, change: Array, peak: float) -> list[Array]:
        norm = peak * float(np.square(change / peak).sum()) ** 0.5  # plain squares could overflow
        step, steps = in_steps(change, norm / 32767, np.int16)
        # The sign moves to the lowest bit, which leaves the high byte of a small value zero.
        return [step, ((steps << 1) ^ (steps >> 15)).view(np.uint16)]

    def unpack(self, take: Take, count: int) -> Array:
        step, folded = take(np.float32, 1), take(np.uint16, count)
        change: Array = step * ((folded >> 1) ^ -(folded & 1)).view(np.int16)
        return change
