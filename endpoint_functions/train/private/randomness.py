"""Batches and noise that nobody can foresee or repeat, least of all the orchestrator."""

import math
from os import urandom

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CELLS = 64
"""A noised value is rounded to this part of the deviation. The last bits of a floating-point sum
would otherwise tell what the noise was added to (Mironov, 2012)."""
_BLOCK_WORDS = 1 << 15
"""So few that the work on them stays in the processor's cache."""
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
        for block in values.split(2 * _BLOCK_WORDS):
            noise = self._in_cells(len(block)).to(block)
            torch.mul(noise.add_(block, alpha=1 / cell).round_(), cell * scale, out=block)

    def _in_cells(self, count: int) -> Tensor:
        """Box and Muller's method. A word gives 40 bits to a radius and 24 to an angle.

        NumPy takes half of torch's time for these functions, and they are much of a small step.
        """
        pairs = (count + 1) // 2
        words = self._words(pairs)
        radius, both = self._radii[:pairs], self._pairs[: 2 * pairs].reshape(2, pairs)
        radius[:] = np.bitwise_and(words, 2**40 - 1, out=self._bits[:pairs])
        radius += 0.5
        radius *= 2.0**-40
        np.log(radius, out=radius)
        radius *= -2 * CELLS**2
        np.sqrt(radius, out=radius)
        angle = both[1]
        angle[:] = np.right_shift(words, 40, out=words)
        angle *= 2 * math.pi / 2**24
        np.cos(angle, out=both[0])
        np.sin(angle, out=angle)
        both *= radius
        return torch.from_numpy(self._pairs[:count])

    def _uniform(self, count: int) -> NDArray[np.float64]:
        """Above 0, and up to 1."""
        return np.asarray(((self._words(count).view(np.uint64) >> 11) + 1) / 2.0**53)

    def _words(self, count: int) -> NDArray[np.int64]:
        """They last until the next call."""
        self._stream.update_into(_ZEROS[: 8 * count], self._block.data.cast("B"))
        return self._block[:count]
