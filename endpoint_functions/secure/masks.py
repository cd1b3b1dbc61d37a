"""Masking one site's integers, and adding up all sites' so that the masks cancel."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from endpoint_functions.common.keys import KeyPair
from endpoint_functions.secure.fixed_point import WIDE_BYTES, add_into
from endpoint_functions.wire.tensors import Spec, Tensors, bytes_of

CHECK, CHECK_SPEC = "check", Spec((4,), torch.int64)
"""A tensor of zeros. Its total is zero only if the masks cancelled."""
_PIECE_BYTES = 1 << 17  # it stays in the cache while every peer's mask is added
_ZEROS = memoryview(bytes(_PIECE_BYTES))


class Masks:
    """One site's masks in one context: a stream of AES-256-CTR for each of its peers.

    Of each pair, the site with the lesser key adds the stream and the other takes it away. All
    sites must cover the same tensors in the same order.
    """

    def __init__(self, key: KeyPair, sites: Sequence[str], context: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        self._streams, counter = [], modes.CTR(bytes(16))
        for peer in sites:
            if peer != key.public:
                # The key is this context's alone, so its counter may start at zero.
                secret = key.agree(peer, b"secure sum" + context)
                stream = Cipher(algorithms.AES256(secret), counter).encryptor()
                self._streams.append((stream, 1 if key.public < peer else -1))

    def cover(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those of one type are covered together, as each pass calls on every peer's stream."""
        covered = list(tensors)
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = {n: tensor for n, tensor in enumerate(tensors) if tensor.dtype == dtype}
            flat = torch.cat([tensor.reshape(-1) for tensor in alike.values()])
            for piece in flat.split(_PIECE_BYTES // dtype.itemsize):
                add_into(piece, self._next(piece.nbytes))
            parts = flat.split([tensor.numel() for tensor in alike.values()])
            for (n, tensor), part in zip(alike.items(), parts, strict=True):
                covered[n] = part.view(tensor.shape)
        return covered

    def _next(self, size: int) -> Iterator[tuple[memoryview, int]]:
        """Each peer's next bytes and their sign. One buffer serves all, and stays in the cache."""
        zeros, room = _ZEROS[:size], memoryview(bytearray(size + 16))  # as the cipher asks
        drawn = room[:size]
        for stream, sign in self._streams:
            stream.update_into(zeros, room)
            yield drawn, sign


def can_be_masked(spec: Spec) -> bool:
    is_wide = spec.dtype == torch.uint8 and spec.shape[-1:] == (WIDE_BYTES,)
    return is_wide or spec.dtype in (torch.int32, torch.int64)


class Unmasked(Mapping[str, Tensor]):
    """The sums of several sites' masked tensors. Each is added up when it is looked up."""

    def __init__(self, parts: Sequence[Tensors]) -> None:
        self._parts = parts

    @property
    def masks_cancel(self) -> bool:
        return not self[CHECK].any()

    def __getitem__(self, name: str) -> Tensor:
        first, *others = self._parts
        total = first[name].clone()
        add_into(total, ((bytes_of(part, name), 1) for part in others))
        return total

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts[0])

    def __len__(self) -> int:
        return len(self._parts[0])


def under(prefix: str, totals: Tensors) -> dict[str, Tensor]:
    """The tensors whose names begin so, by the rest of their names."""
    return {name.removeprefix(prefix): totals[name] for name in totals if name.startswith(prefix)}
