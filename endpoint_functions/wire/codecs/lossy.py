"""What the lossy codecs share: the change as float32, error feedback, and a lossless way out."""

import math
from abc import abstractmethod
from collections.abc import Container

import torch
from torch import Tensor

from endpoint_functions.wire.codecs.base import Array, Codec, Coded, Take
from endpoint_functions.wire.codecs.xor import Xor
from endpoint_functions.wire.tensors import Layout, Spec

_ARITHMETIC = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}
# Between these peaks no scale overflows or becomes subnormal in float32.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**100


class LossyCodec(Codec):
    """A subclass rounds a flat float32 change on its device, so that only the rounded values leave
    a GPU. What cannot be rounded safely goes losslessly."""

    lossy = True

    @abstractmethod
    def pack(self, change: Tensor, peak: float) -> list[Array]:
        """`peak` is the largest magnitude in `change`, and is neither tiny nor huge.

        It may overwrite `change`: fresh memory costs more than the arithmetic.
        """

    @abstractmethod
    def unpack(self, take: Take, count: int, device: torch.device) -> Tensor:
        """A new tensor. Use only single IEEE operations, so that all devices get the same bits."""

    def encode(self, tensor: Tensor, base: Tensor, residual: Tensor | None) -> Coded:
        if tensor.dtype in _ARITHMETIC and tensor.numel():
            change = _difference(tensor, base, residual)
            peak = _peak(change)
            if _SMALLEST <= peak <= _LARGEST:
                arrays = self.pack(change.float(), peak)
                unread = iter(arrays)
                new = self.decode(lambda *_: next(unread), base)
                _difference(tensor, new, residual, out=change)
                # Rounding up can overflow half precision.
                if tensor.dtype.itemsize > 2 or math.isfinite(_peak(change)):
                    return Coded(self.name, arrays, new, change.reshape(tensor.shape))
        return Xor().encode(tensor, base, residual)

    def decode(self, take: Take, base: Tensor) -> Tensor:
        if base.dtype not in _ARITHMETIC:
            raise ValueError(f"{self.name} cannot code {base.dtype}")
        change = self.unpack(take, base.numel(), base.device).to(_ARITHMETIC[base.dtype])
        return change.add_(_flat(base)).to(base.dtype).reshape(base.shape)


def residual_layout(layout: Layout, exact: Container[str]) -> Layout:
    """Of what a lossy codec leaves unsent of such tensors."""
    return {
        name: Spec(spec.shape, _ARITHMETIC[spec.dtype])
        for name, spec in layout.items()
        if spec.dtype in _ARITHMETIC and name not in exact
    }


def _flat(tensor: Tensor) -> Tensor:
    return tensor.to(_ARITHMETIC[tensor.dtype]).reshape(-1)


def _difference(
    tensor: Tensor, base: Tensor, residual: Tensor | None, out: Tensor | None = None
) -> Tensor:
    change = torch.sub(_flat(tensor), _flat(base), out=out)
    return change if residual is None else change.add_(_flat(residual))


def _peak(values: Tensor) -> float:
    least, most = values.aminmax()
    return float(torch.maximum(most, -least))
