"""Batches and noise that nobody can foresee or repeat, least of all the orchestrator."""

import math
from os import urandom
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.capabilities import capabilities

CELLS = 64
"""A noised value is rounded to this part of the deviation. The last bits of a floating-point sum
would otherwise tell what the noise was added to (Mironov, 2012)."""
_BLOCK_WORDS = 1 << 15
"""So few that the work on them stays in the processor's cache."""
_DEVICE_WORDS = 1 << 22
_ZEROS = memoryview(bytes(8 * _BLOCK_WORDS))


class SecretRandom:
    """AES-256 in counter mode, under a fresh key from the operating system.

    Each fit makes its own, so work that is done again shares no randomness with the first try.
    """

    def __init__(self) -> None:
        # Here, because a site that trains without privacy need not have the library.
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        self._stream = Cipher(algorithms.AES(urandom(32)), modes.CTR(bytes(16))).encryptor()
        # Fresh memory for each block would cost as much as the arithmetic.
        self._block = np.empty(_BLOCK_WORDS + 2, np.int64)  # the cipher wants 16 bytes to spare
        self._bits = np.empty(_BLOCK_WORDS, np.int64)
        self._radii = np.empty(_BLOCK_WORDS, np.float32)
        self._pairs = np.empty(2 * _BLOCK_WORDS, np.float32)

    def seed(self) -> int:
        return int.from_bytes(self._stream.update(_ZEROS[:7]))

    def poisson(self, count: int, rate: float) -> Tensor:
        """Numbers below `count`, each chosen with the chance `rate`, whatever the others were."""
        if rate >= 1:
            return torch.arange(count)
        # The gaps between chosen numbers are geometric, so the work does not grow with `count`.
        parts, last = [], -1
        while last < count:
            uniform = self._uniform(min(int(1.2 * count * rate) + 16, _BLOCK_WORDS))
            gaps = (np.log(uniform) / math.log1p(-rate)).astype(np.int64) + 1
            parts.append(last + gaps.cumsum())
            last = int(parts[-1][-1])
        chosen = np.concatenate(parts)
        return torch.from_numpy(chosen[chosen < count])

    def laplace(self, count: int, scale: float) -> Tensor:
        """Whole numbers, with chances in proportion to exp(-|n| / scale)."""
        up, down = ((-scale * np.log(self._uniform(count))).astype(np.int64) for _ in range(2))
        return torch.from_numpy(up - down)

    def add_noise(self, values: Tensor, deviation: float, scale: float = 1.0) -> None:
        """Add Gaussian noise to a flat tensor, and then multiply it by `scale`, in place."""
        cell = deviation / CELLS
        is_on_gpu = capabilities(values.device).graphs
        for block in values.split(2 * (_DEVICE_WORDS if is_on_gpu else _BLOCK_WORDS)):
            pairs = (len(block) + 1) // 2
            both = self._on_device(pairs, values.device) if is_on_gpu else self._on_cpu(pairs)
            noise = both.view(-1)[: len(block)].to(block)
            torch.mul(noise.add_(block, alpha=1 / cell).round_(), cell * scale, out=block)

    def _on_cpu(self, pairs: int) -> Tensor:
        """NumPy takes half of torch's time for these functions, which are much of a small step."""
        both = self._pairs[: 2 * pairs].reshape(2, pairs)
        _box_muller(np, self._words(pairs), self._bits[:pairs], self._radii[:pairs], both)
        return torch.from_numpy(both)

    def _on_device(self, pairs: int, device: torch.device) -> Tensor:
        """Only the cipher runs on the CPU."""
        pins = capabilities(device).pinned_memory
        words = torch.empty(pairs + 2, dtype=torch.int64, pin_memory=pins)
        memory = words.numpy().data.cast("B")
        for start in range(0, 8 * pairs, len(_ZEROS)):
            self._stream.update_into(_ZEROS[: 8 * pairs - start], memory[start:])
        words = words.to(device, non_blocking=pins)[:pairs]
        both = words.new_empty((2, pairs), dtype=torch.float32)
        _box_muller(torch, words, torch.empty_like(words), torch.empty_like(both[0]), both)
        return both

    def _uniform(self, count: int) -> NDArray[np.float64]:
        """Above 0, and up to 1."""
        return np.asarray(((self._words(count).view(np.uint64) >> 11) + 1) / 2.0**53)

    def _words(self, count: int) -> NDArray[np.int64]:
        """They last until the next call."""
        self._stream.update_into(_ZEROS[: 8 * count], self._block.data.cast("B"))
        return self._block[:count]


def _box_muller(library: Any, words: Any, bits: Any, radius: Any, both: Any) -> None:
    """Fill `both` with normal values in cells, by NumPy or torch. The other arrays are used up.

    A word gives 40 bits to a radius and 24 to an angle.
    """
    radius[:] = library.bitwise_and(words, 2**40 - 1, out=bits)
    radius += 0.5
    radius *= 2.0**-40
    library.log(radius, out=radius)
    radius *= -2 * CELLS**2
    library.sqrt(radius, out=radius)
    words >>= 40
    angle = both[1]
    angle[:] = words
    angle *= 2 * math.pi / 2**24
    library.cos(angle, out=both[0])
    library.sin(angle, out=angle)
    both *= radius
