"""15 even levels between a tensor's largest change and its negative, two values to a byte."""

import numpy as np

from endpoint_functions.wire.codecs.base import Array, Take
from endpoint_functions.wire.codecs.int8 import in_steps
from endpoint_functions.wire.codecs.lossy import LossyCodec


class Int4(LossyCodec):
    name = "int4"

    def pack(self, change: Array, peak: float) -> list[Array]:
        step, steps = in_steps(change, peak / 7, np.int8)
        half = (steps.size + 1) // 2
        pairs = steps[:half] & 15
        pairs[: steps.size - half] |= steps[half:] << 4
        return [step, pairs]

    def unpack(self, take: Take, count: int) -> Array:
        step, pairs = take(np.float32, 1), take(np.int8, (count + 1) // 2)
        change: Array = step * np.concatenate([pairs << 4 >> 4, pairs >> 4])[:count]
        return change
