"""What the lossy codecs share: the change as float32, error feedback, and a lossless way out."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.wire.codecs.base import Array, Codec, Coded, Take
from endpoint_functions.wire.codecs.xor import Xor

_ARITHMETIC = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}
# Between these peaks no scale overflows or becomes subnormal in float32.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**100


class LossyCodec(Codec):
    """A subclass rounds a flat float32 change. What cannot be rounded safely goes losslessly."""

    lossy = True

    @abstractmethod
    def pack(self, change: Array, peak: float) -> list[Array]:
        """`peak` is the largest magnitude in `change`, and is neither tiny nor huge."""

    @abstractmethod
    def unpack(self, take: Take, count: int) -> Array:
        """Use only single IEEE operations, so that every machine gets the same bits."""

    def encode(self, tensor: Tensor, base: Tensor, residual: Tensor | None) -> Coded:
        if tensor.dtype in _ARITHMETIC and tensor.numel():
            old = _flat(base)
            with np.errstate(all="ignore"):
                change = _flat(tensor) - old
                if residual is not None:
                    change += _flat(residual)
                peak = _peak(change)
                if _SMALLEST <= peak <= _LARGEST:
                    arrays = self.pack(change.astype(np.float32, copy=False), peak)
                    unread = iter(arrays)
                    change -= _flat(self.decode(lambda *_: next(unread), base)) - old
                    if np.isfinite(_peak(change)):  # rounding up can overflow the tensor's dtype
                        left = torch.from_numpy(change).reshape(tensor.shape)
                        return Coded(self.name, arrays, left)
        return Xor().encode(tensor, base, residual)

    def decode(self, take: Take, base: Tensor) -> Tensor:
        if base.dtype not in _ARITHMETIC:
            raise ValueError(f"{self.name} cannot code {base.dtype}")
        with np.errstate(all="ignore"):
            new = _flat(base) + self.unpack(take, base.numel())
        return torch.from_numpy(new).to(base.dtype).reshape(base.shape)


def _flat(tensor: Tensor) -> Array:
    return tensor.to(_ARITHMETIC[tensor.dtype]).reshape(-1).numpy(force=True)


def _peak(values: Array) -> float:
    return float(np.maximum(values.max(), -values.min()))
