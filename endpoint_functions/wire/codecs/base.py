"""What a codec is. Each one turns a tensor into flat arrays, which the patch file compresses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from numpy.typing import DTypeLike, NDArray
from torch import Tensor

Array = NDArray[Any]
Take = Callable[[DTypeLike, int], Array]
"""Gives the next array that `encode` made, from its dtype and its length."""


class Coded(NamedTuple):
    codec: str
    arrays: list[Array]
    decoded: Tensor
    """What the other side will have."""
    residual: Tensor | None


class Codec(ABC):
    """Both methods get tensors of one shape, dtype and device, and alter none of them."""

    name: ClassVar[str]
    lossy: ClassVar[bool]

    @abstractmethod
    def encode(self, tensor: Tensor, base: Tensor, residual: Tensor | None) -> Coded:
        """Code the change from `base`. The residual is what earlier patches left unsent."""

    @abstractmethod
    def decode(self, take: Take, base: Tensor) -> Tensor:
        """Rebuild the tensor, or raise `ValueError` if the arrays cannot be right."""
