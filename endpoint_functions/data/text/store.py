"""A site's texts, in memory while they are few and in a mapped scratch file after that."""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from endpoint_functions.data.sources.spill import Spill


class TextStore:
    def __init__(self, texts: Iterable[str]) -> None:
        self._ends, spill, waiting = array("q", [0]), Spill(np.uint8), bytearray()
        for text in texts:
            # JSON can spell half of a surrogate pair, as in a message cut inside an emoji.
            waiting += text.encode(errors="replace")
            self._ends.append(spill.count + len(waiting))
            if len(waiting) > 2**20:
                spill.append(np.array(waiting, np.uint8))
                waiting.clear()
        spill.append(np.array(waiting, np.uint8))
        self._bytes = spill.finish()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> str:
        return self._bytes[self._ends[row] : self._ends[row + 1]].tobytes().decode()

    def __iter__(self) -> Iterator[str]:
        return (self[row] for row in range(len(self)))

    @property
    def nbytes(self) -> int:
        return 8 * len(self) + (0 if isinstance(self._bytes, np.memmap) else self._bytes.nbytes)

    @property
    def size(self) -> int:
        return self._ends[-1]
