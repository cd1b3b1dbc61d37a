"""The arrays of an HDF5 file, which stay on disk and are read by the batch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.samples import Rows

MOST_ENTRIES = 1000
_CHUNK_CACHE_BYTES = 64 * 2**20  # a compressed chunk is unpacked once for all its rows in a batch


@dataclass(frozen=True)
class Hdf5Array:
    """One dataset of a file, indexed by row numbers as an array is.

    It opens the file for each read. A handle that was open at a fork would be shared with the
    loaders, which HDF5 does not allow, and would lock the file while the worker lives.
    """

    file: Path
    name: str
    stored_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    columns: int | None = None  # of a 2-D dataset: only this many, from the left

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape if self.columns is None else (len(self), self.columns)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.stored_shape[0]

    def __getitem__(self, rows: Rows) -> NDArray[Any]:
        wanted, places = np.unique(rows, return_inverse=True)
        if not len(wanted):
            return np.empty((0, *self.shape[1:]), self.dtype)
        # h5py reads a slice much faster than a list of rows, so one takes in a few small others.
        row_bytes = math.prod(self.stored_shape[1:]) * self.dtype.itemsize
        reach = 1 + min(4, 2**15 // max(row_bytes, 1))
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > reach) + 1)
        with self._dataset() as dataset:
            parts = [dataset[run[0] : run[-1] + 1][run - run[0]] for run in runs]
        block = np.concatenate(parts)[places]
        return block if self.columns is None else block[:, : self.columns]

    def whole(self, encoding: str) -> NDArray[Any]:
        """All of it in memory, for labels and groups."""
        with self._dataset() as dataset:
            if require("h5py", "hdf5").check_string_dtype(self.dtype) is None:
                return np.asarray(dataset[()])
            try:
                return np.array(dataset.asstr(encoding)[()], str)
            except UnicodeError:
                raise FedspanError(
                    f"the text in {self.file} is not {encoding.upper()}. Name its encoding with "
                    "Data(encoding=...)."
                ) from None

    def split_last_column(self) -> tuple["Hdf5Array", NDArray[Any]]:
        with self._dataset() as dataset:
            return replace(self, columns=self.shape[1] - 1), dataset[:, -1]

    @contextmanager
    def _dataset(self) -> Iterator[Any]:
        with _opened(self.file) as content:
            dataset = content.get(self.name)
            if getattr(dataset, "shape", None) != self.stored_shape:
                raise FedspanError(f"{self.file} changed while it was in use. Put it back.")
            yield dataset


def arrays_in(file: Path) -> dict[str, Hdf5Array]:
    """Its datasets by path, such as "train/x". A single value describes the data, and is left."""
    h5py = require("h5py", "hdf5")
    found: dict[str, Hdf5Array] = {}

    def note(name: str, entry: Any) -> None:
        if isinstance(entry, h5py.Dataset) and entry.shape:
            found[name] = Hdf5Array(file, name, entry.shape, entry.dtype)
        if len(found) > MOST_ENTRIES:
            raise FedspanError(
                f"{file} has over {MOST_ENTRIES:,} arrays, the limit. Stack the samples in arrays "
                "called x and y, or give a function that returns a Dataset."
            )

    with _opened(file) as content:
        content.visititems(note)
    return found


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    h5py = require("h5py", "hdf5")
    try:
        with h5py.File(file, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES) as content:
            yield content
    except (OSError, KeyError, RuntimeError) as error:
        raise FedspanError(
            f"cannot read {file}: it is damaged, is not HDF5, is open for writing, or needs a "
            "compression plugin that the site lacks. Close it, or copy it again."
        ) from error
