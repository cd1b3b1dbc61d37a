"""Only each tensor's largest changes, as their signs and one magnitude (Sattler et al., 2020).

Each kept value is one byte, for its sign and the count of values skipped before it. The byte
`_SKIP` only skips, for gaps that are longer. The patch's entropy coder then shortens the bytes.
"""

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.wire.codecs.base import Array, Take
from endpoint_functions.wire.codecs.lossy import LossyCodec
from endpoint_functions.wire.codecs.topk import largest, scattered

_LONGEST_GAP = 127
_SKIP = 2 * _LONGEST_GAP


class Ternary(LossyCodec):
    name = "ternary"

    def __init__(self, fraction: float = 1.0) -> None:
        self.fraction = fraction

    def pack(self, change: Tensor, peak: float) -> list[Array]:
        places, chosen = largest(change, self.fraction)
        values = chosen.numpy()
        skips, gaps = np.divmod(np.diff(places, prepend=-1) - 1, _LONGEST_GAP)
        ends = np.cumsum(skips + 1)
        symbols = np.full(ends[-1], _SKIP, np.uint8)
        symbols[ends - 1] = 2 * gaps + (values < 0)
        magnitude = np.abs(values).mean(dtype=np.float64)
        return [np.array([symbols.size], np.uint64), np.array([magnitude], np.float32), symbols]

    def unpack(self, take: Take, count: int, device: torch.device) -> Tensor:
        length, magnitude = int(take(np.uint64, 1)[0]), take(np.float32, 1)[0]
        if not 0 < length <= count:
            raise ValueError(f"{length} symbols stand for {count} values")
        symbols = take(np.uint8, length)
        is_value = symbols < _SKIP
        places = np.cumsum(np.where(is_value, symbols // 2 + 1, _LONGEST_GAP), dtype=np.int64) - 1
        if places[-1] >= count:
            raise ValueError("a value lies outside its tensor")
        values = np.where(symbols[is_value] % 2, -magnitude, magnitude)
        return scattered(places[is_value], torch.from_numpy(values).to(device), count)
