"""Each change as a whole number of even steps, whose size is the tensor's own."""

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.wire.codecs.base import Array, Take
from endpoint_functions.wire.codecs.lossy import LossyCodec


class Int8(LossyCodec):
    """255 levels between a tensor's largest change and its negative."""

    name = "int8"

    def pack(self, change: Tensor, peak: float) -> list[Array]:
        step, steps = _in_steps(change, peak / 127, torch.int8)
        return [step, steps.numpy(force=True)]

    def unpack(self, take: Take, count: int, device: torch.device) -> Tensor:
        step, steps = take(np.float32, 1), take(np.int8, count)
        return _from_steps(step, torch.from_numpy(steps).to(device))


class Int4(LossyCodec):
    """15 such levels, two values to a byte."""

    name = "int4"

    def pack(self, change: Tensor, peak: float) -> list[Array]:
        step, steps = _in_steps(change, peak / 7, torch.int8)
        half = (len(steps) + 1) // 2
        pairs = steps[:half] & 15
        pairs[: len(steps) - half] |= steps[half:] * 16
        return [step, pairs.numpy(force=True)]

    def unpack(self, take: Take, count: int, device: torch.device) -> Tensor:
        step = take(np.float32, 1)
        pairs = torch.from_numpy(take(np.int8, (count + 1) // 2)).to(device)
        # Multiplying by 16 moves the low half up, so that the shift extends its sign.
        return _from_steps(step, torch.cat([pairs * 16, pairs]).bitwise_right_shift_(4)[:count])


class Int16(LossyCodec):
    """16 bits, with the change scaled by its Euclidean norm."""

    name = "int16"

    def pack(self, change: Tensor, peak: float) -> list[Array]:
        # Plain squares could overflow, and NumPy's sum is the same with any number of threads.
        squares = (change / peak).square_()
        norm = peak * float((squares.numpy() if squares.is_cpu else squares).sum()) ** 0.5
        step, steps = _in_steps(change, norm / 32767, torch.int16)
        # The sign moves to the lowest bit, which leaves the high byte of a small value zero.
        return [step, ((steps << 1) ^ (steps >> 15)).numpy(force=True)]

    def unpack(self, take: Take, count: int, device: torch.device) -> Tensor:
        step, folded = take(np.float32, 1), torch.from_numpy(take(np.int16, count)).to(device)
        return _from_steps(step, ((folded >> 1) & 32767) ^ -(folded & 1))


def _in_steps(change: Tensor, size: float, dtype: torch.dtype) -> tuple[Array, Tensor]:
    """The step, and the nearest whole number of steps for each value."""
    step = np.array([size], np.float32)
    return step, change.div_(step.item()).round_().to(dtype)


def _from_steps(step: Array, steps: Tensor) -> Tensor:
    return steps.float().mul_(step.item())
