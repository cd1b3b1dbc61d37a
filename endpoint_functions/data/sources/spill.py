"""An array that grows by the chunk, and moves to disk when it outgrows memory."""

import tempfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError

SPILL_BYTES = 64 * 2**20


class Spill:
    """The file has no name, so no copy of the samples outlives the worker."""

    def __init__(self, dtype: type) -> None:
        self.dtype, self.count = np.dtype(dtype), 0
        self.shape: tuple[int, ...] = ()
        self.file = tempfile.SpooledTemporaryFile(SPILL_BYTES)  # noqa: SIM115

    def append(self, rows: NDArray[Any]) -> None:
        self.shape, self.count = rows.shape[1:], self.count + len(rows)
        try:
            self.file.write(rows.astype(self.dtype).tobytes())
            self.file.flush()
        except OSError as error:
            raise no_room(error.strerror) from error

    def finish(self) -> NDArray[Any]:
        shape = (self.count, *self.shape)
        with self.file:
            if self.file.tell() > SPILL_BYTES:
                return np.memmap(self.file, self.dtype, "r", shape=shape)
            self.file.seek(0)
            return np.frombuffer(self.file.read(), self.dtype).reshape(shape)


def no_room(cause: object) -> FedspanError:
    return FedspanError(
        f"large data is unpacked into {tempfile.gettempdir()}, which failed: {cause}. "
        "Set TMPDIR at the site to a folder with more room."
    )
