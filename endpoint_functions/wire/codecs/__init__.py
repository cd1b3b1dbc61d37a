"""The codecs, by the names that `compression=` and patch files use."""

import contextlib
from collections.abc import Callable

from endpoint_functions.common.errors import FedspanError, did_you_mean
from endpoint_functions.wire.codecs.base import Codec
from endpoint_functions.wire.codecs.floats import Bf16, Fp16
from endpoint_functions.wire.codecs.integers import Int4, Int8, Int16
from endpoint_functions.wire.codecs.ternary import Ternary
from endpoint_functions.wire.codecs.topk import TopK
from endpoint_functions.wire.codecs.xor import Xor

__all__ = ["DECODERS", "Codec", "codecs_for"]

_DENSE: dict[str, Codec] = {
    codec.name: codec for codec in (Fp16(), Bf16(), Int16(), Int8(), Int4())
}
# These take the fraction of values to send. Each gives the codecs down and up.
_SPARSE: dict[str, Callable[[float], tuple[Codec, Codec]]] = {
    TopK.name: lambda fraction: (Int8(), TopK(fraction)),
    Ternary.name: lambda fraction: (Ternary(fraction), Ternary(fraction)),
}
DECODERS: dict[str, Codec] = {
    Xor.name: Xor(),
    **_DENSE,
    **{codec.name: codec for pair in _SPARSE.values() for codec in pair(1.0)},
}


def codecs_for(compression: str | None) -> tuple[Codec, Codec]:
    """The codec toward the sites, and the one back."""
    if compression is None:
        return Xor(), Xor()
    name, _, fraction = str(compression).partition(":")
    if isinstance(compression, str) and compression in _DENSE:
        return _DENSE[name], _DENSE[name]
    if name in _SPARSE:
        with contextlib.suppress(ValueError):
            if 0 < float(fraction) <= 1:
                return _SPARSE[name](float(fraction))
        raise FedspanError(
            f"compression={compression!r} needs the fraction of values to send, above 0 and at "
            f"most 1, as in '{name}:0.01'."
        )
    choices = [*_DENSE, *(f"{sparse}:0.01" for sparse in _SPARSE)]
    raise FedspanError(
        f"there is no compression {compression!r}.{did_you_mean(str(compression), choices)} "
        f"Choose {', '.join(choices)}, or leave it out for lossless transfers."
    )
