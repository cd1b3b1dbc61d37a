"""Only each tensor's largest changes, as 8-bit values and the gaps between their places."""

import math

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.wire.codecs.base import Array, Take
from endpoint_functions.wire.codecs.integers import Int8
from endpoint_functions.wire.codecs.lossy import LossyCodec


class TopK(LossyCodec):
    name = "topk"

    def __init__(self, fraction: float = 1.0) -> None:
        self.fraction = fraction

    def pack(self, change: Tensor, peak: float) -> list[Array]:
        places, values = largest(change, self.fraction)
        gaps = np.diff(places, prepend=0).astype(np.min_scalar_type(len(change)))
        return [np.array([places.size], np.uint64), gaps, *Int8().pack(values, peak)]

    def unpack(self, take: Take, count: int, device: torch.device) -> Tensor:
        kept = int(take(np.uint64, 1)[0])
        if not 0 < kept <= count:
            raise ValueError(f"{kept} values are kept of {count}")
        places = np.cumsum(take(np.min_scalar_type(count), kept), dtype=np.uint64)
        return scattered(places, Int8().unpack(take, kept, device), count)


def largest(change: Tensor, fraction: float) -> tuple[Array, Tensor]:
    """The places of that fraction of values that are largest in size, in order, and the values on
    the CPU. Earlier ones win ties; zeros never do."""
    sizes, count = change.abs(), math.ceil(fraction * len(change))
    if sizes.is_cpu:  # there NumPy selects several times faster
        least = float(np.partition(sizes.numpy(), -count)[-count])
    else:
        least = float(sizes.topk(count, sorted=False).values.min())
    found = (sizes >= least if least else sizes > 0).nonzero().flatten()
    places, values = found.numpy(force=True), change[found].numpy(force=True)
    ties = np.flatnonzero(np.abs(values) == least)
    surplus = ties[len(ties) - max(0, len(places) - count) :]
    return np.delete(places, surplus), torch.from_numpy(np.delete(values, surplus))


def scattered(places: Array, values: Tensor, count: int) -> Tensor:
    """`count` values, which are zero but at these places."""
    if places.size and places.max() >= count:
        raise ValueError("a value lies outside its tensor")
    change = values.new_zeros(count)
    change[torch.from_numpy(places.astype(np.int64)).to(values.device)] = values
    return change
