"""Inputs that are already numbers, in memory or in a file."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.arrays.hdf5 import Hdf5Array
from endpoint_functions.data.preprocessor import Encoder, Json, Preprocessor
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import RESIDENT_BYTES, Field
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.survey.disclosure import FEWEST_SAMPLES, STATISTICS_STAY
from endpoint_functions.data.survey.summaries import scaling

MOST_SCALED = 100_000  # vectors longer than this are scaled as a whole, to keep summaries small
_CHUNK_VALUES = 2**19

Array = NDArray[Any] | Hdf5Array  # both give a block of samples for row numbers


@dataclass(frozen=True)
class ArrayEncoder(Encoder):
    """Vectors are scaled by feature, (channels, height, width) by channel, the rest as a whole."""

    kind = "arrays"

    shape: list[int]
    mean: list[float]
    std: list[float]

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "ArrayEncoder":
        triples = [total["moments"][str(i)] for i in range(len(total["moments"]))]
        mean, std = scaling(triples, total["same"]["normalize"])
        return cls([int(side) for side in total["same"]["shape"]], mean, std)

    def encode(self, values: NDArray[Any]) -> Tensor:
        """From an array with one sample along its first axis."""
        self.refuse_other_shape(values.shape[1:], "this data")
        mean, std = self._scaling
        return torch.from_numpy((values - mean) / std).float()

    def refuse_other_shape(self, shape: tuple[int, ...], where: object) -> None:
        if list(shape) != self.shape:
            raise FedspanError(f"{where} has inputs of shape {list(shape)}, not {self.shape}.")

    @cached_property
    def _scaling(self) -> tuple[NDArray[Any], NDArray[Any]]:
        along_first_axis = (-1, *[1] * (len(self.shape) - 1))
        return np.reshape(self.mean, along_first_axis), np.reshape(self.std, along_first_axis)


class Arrays(Field[ArrayEncoder]):
    """With `channels_last`, a sample is (height, width, channels). PyTorch has them first."""

    encoder_type = ArrayEncoder

    def __init__(
        self, array: Array, request: Request, where: object, channels_last: bool = False
    ) -> None:
        self.array, self.channels_last = array, channels_last
        self.normalize, self.where = request.option("normalize", True), where
        self.shape = shape = self._block(np.arange(0)).shape[1:]
        self.groups = 1 if len(shape) == 2 or shape[0] > MOST_SCALED else shape[0]

    def __len__(self) -> int:
        return len(self.array)

    @property
    def nbytes(self) -> int:
        return bytes_held(self.array)

    def summarize(self, rows: Rows) -> Json:
        blocks = map(self.read, row_chunks(rows, math.prod(self.shape)))
        totals = column_moments(
            (np.moveaxis(block, 1, -1).reshape(-1, self.groups) for block in blocks), self.groups
        )
        summary: Json = {"same": {"shape": list(self.shape), "normalize": self.normalize}}
        # The survey withholds by weight, and here a weight counts each sample's many values.
        too_few = self.normalize and 0 < len(rows) < FEWEST_SAMPLES and totals[0][0] > len(rows)
        if too_few:
            summary["withheld"] = {STATISTICS_STAY: 1}
        if too_few or not self.normalize:
            totals = [[0, 0.0, 0.0]] * self.groups
        return summary | {"moments": {str(i): triple for i, triple in enumerate(totals)}}

    def encoder(self, preprocessor: Preprocessor) -> ArrayEncoder:
        encoder = super().encoder(preprocessor)
        encoder.refuse_other_shape(self.shape, self.where)
        return encoder

    def encode_all(self, encoder: ArrayEncoder, device: torch.device) -> Tensor | None:
        return encode_if_small(self, encoder, encoder.shape)

    def read(self, rows: Rows) -> NDArray[np.float64]:
        values = np.asarray(self._block(rows), np.float64)
        finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        if not finite.all():
            raise FedspanError(
                f"{self.where}: the input at index {rows[finite.argmin()]} holds NaN or infinity. "
                "Fill it in, or remove the sample."
            )
        return values

    def _block(self, rows: Rows) -> NDArray[Any]:
        block = self.array[rows]
        if self.channels_last:
            return block.transpose(0, 3, 1, 2)
        return block[:, None] if block.ndim == 1 else block


def bytes_held(array: Array) -> int:
    return 0 if isinstance(array, np.memmap | Hdf5Array) else array.nbytes


def row_chunks(rows: Rows, width: int) -> Iterator[Rows]:
    """Runs of rows small enough that working on one takes little memory."""
    step = max(1, _CHUNK_VALUES // max(width, 1))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def column_moments(blocks: Iterable[NDArray[np.float64]], width: int) -> list[list[float]]:
    """Each column's count, mean and variance over all the blocks, without its NaN."""
    count, mean, variance = np.zeros((3, width))
    for block in blocks:
        gaps = np.isnan(block)
        added = len(block) - gaps.sum(0) if gaps.any() else np.full(width, len(block))
        centred = np.where(gaps, 0, block)
        own = centred.sum(0) / np.maximum(added, 1)
        centred -= own
        centred[gaps] = 0
        spread = np.einsum("ij,ij->j", centred, centred) / np.maximum(added, 1)
        count += added
        share, step = added / np.maximum(count, 1), own - mean
        mean += share * step
        variance = (1 - share) * (variance + share * step * step) + share * spread
    return list(map(list, zip(map(int, count), mean.tolist(), variance.tolist(), strict=True)))


def encode_if_small(field: Field[Any], encoder: Encoder, shape: list[int]) -> Tensor | None:
    width = math.prod(shape)
    if 4 * len(field) * width > RESIDENT_BYTES:
        return None
    return field.encode_in_chunks(encoder, shape, max(1, _CHUNK_VALUES // max(width, 1)))
