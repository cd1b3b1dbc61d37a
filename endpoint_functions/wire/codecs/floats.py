"""16-bit floats, which keep the same relative error for small and large changes."""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.wire.codecs.base import Array, Take
from endpoint_functions.wire.codecs.lossy import LossyCodec


class _Half(LossyCodec):
    dtype: ClassVar[torch.dtype]

    def pack(self, change: Tensor, peak: float) -> list[Array]:
        # A power of two moves the peak to the top of float16's narrow range without rounding.
        unit = np.array([2.0 ** (math.frexp(peak)[1] - 15)], np.float32)
        return [unit, change.div_(unit.item()).to(self.dtype).cpu().view(torch.int16).numpy()]

    def unpack(self, take: Take, count: int, device: torch.device) -> Tensor:
        unit, halves = take(np.float32, 1), torch.from_numpy(take(np.int16, count))
        return halves.view(self.dtype).to(device).float().mul_(unit.item())


class Fp16(_Half):
    name = "fp16"
    dtype = torch.float16


class Bf16(_Half):
    name = "bf16"
    dtype = torch.bfloat16
