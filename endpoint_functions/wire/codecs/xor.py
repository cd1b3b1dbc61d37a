"""The lossless codec. Subtracting floats rounds, so it codes which bits changed."""

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.wire.codecs.base import Array, Codec, Coded, Take
from endpoint_functions.wire.tensors import raw_bytes


class Xor(Codec):
    name = "xor"
    lossy = False

    def encode(self, tensor: Tensor, base: Tensor, residual: Tensor | None) -> Coded:
        return Coded(self.name, [_words(tensor) ^ _words(base)], tensor, residual)

    def decode(self, take: Take, base: Tensor) -> Tensor:
        if not base.numel():
            return torch.empty_like(base)
        old = _words(base)
        new = take(old.dtype, old.size)
        new ^= old
        if base.dtype == torch.bool and new.max() > 1:
            raise ValueError("a truth value is neither 0 nor 1")
        return torch.from_numpy(new.view(np.uint8)).view(base.dtype).reshape(base.shape)


def _words(tensor: Tensor) -> Array:
    width = tensor.dtype.itemsize // (2 if tensor.is_complex() else 1)
    return raw_bytes(tensor).numpy().view(f"u{width}")
