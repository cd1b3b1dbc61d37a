"""An array that grows by the chunk, and moves to disk when it outgrows memory."""

import math
import tempfile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError

SPILL_BYTES = 64 * 2**20


class Spill:
    """The file has no name, so no copy of the samples outlives the worker."""

    def __init__(self, dtype: type) -> None:
        self.dtype, self.count = np.dtype(dtype), 0
        self.shape: tuple[int, ...] = ()
        self._held: list[NDArray[Any]] = []
        self._file: IO[bytes] | None = None

    def append(self, rows: NDArray[Any]) -> None:
        """It keeps `rows`, which must not change afterwards."""
        self.shape, self.count = rows.shape[1:], self.count + len(rows)
        self._held.append(np.asarray(rows, self.dtype))
        if self.count * math.prod(self.shape) * self.dtype.itemsize > SPILL_BYTES:
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                for held in self._held:
                    self._file.write(np.ascontiguousarray(held).data)
                self._file.flush()
            except OSError as error:
                raise no_room(error.strerror) from error
            self._held.clear()

    def finish(self) -> NDArray[Any]:
        shape = (self.count, *self.shape)
        if self._file is None:
            whole, held, self._held = np.empty(shape, self.dtype), self._held, []
            return np.concatenate(held, out=whole) if held else whole
        with self._file:
            return np.memmap(self._file, self.dtype, "r", shape=shape)


def no_room(cause: object) -> FedspanError:
    return FedspanError(
        f"large data is unpacked into {tempfile.gettempdir()}, which failed: {cause}. "
        "Set TMPDIR at the site to a folder with more room."
    )
