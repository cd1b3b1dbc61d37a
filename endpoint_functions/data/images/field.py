"""Reading and summarizing images, whatever holds them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.device import sent
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.arrays.field import Array, bytes_held
from endpoint_functions.data.images.augmentation import for_batches
from endpoint_functions.data.images.encoders import ImageEncoder
from endpoint_functions.data.preprocessor import Json
from endpoint_functions.data.samples import DeviceReader, Rows
from endpoint_functions.data.sources.fields import RESIDENT_BYTES, Field
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.survey.summaries import pool


class Images(Field[ImageEncoder]):
    """Images of any sizes, in files or in an array."""

    encoder_type = ImageEncoder

    def __init__(self, request: Request) -> None:
        size = request.option("size")
        self.size = [size, size] if isinstance(size, int) else size
        self.channels = request.option("channels")
        if self.channels not in (None, 1, 3):
            raise FedspanError(f"channels is 1 or 3, not {self.channels!r}.")
        self.transform = request.option("transform")
        self.normalize = request.option("normalize", True)

    @abstractmethod
    def extent(self) -> tuple[int, dict[tuple[int, int], int]]:
        """3 if any image has colour, else 1; and about how many have each (height, width)."""

    @abstractmethod
    def statistics(self, rows: Rows) -> list[list[float]]:
        """A triple of moments for each channel, in which each image weighs 1."""

    @abstractmethod
    def read(self, rows: Rows, enough: int | None = None) -> Iterable[Tensor]:
        """These images in order, as batches (n, 1 or 3, height, width) with values in [0, 1].

        Where it saves time, they may be shrunk to no less than `enough` pixels a side.
        """

    @property
    def augments(self) -> bool:
        return self.transform is not None

    def summarize(self, rows: Rows) -> Json:
        channels, sizes = self.extent()
        options = {"normalize": self.normalize, "size": self.size, "channels": self.channels}
        summary: Json = {
            "same": {name: value for name, value in options.items() if value is not None},
            "most": {"channels": channels},
            "add": {f"{height}x{width}": count for (height, width), count in sizes.items()},
        }
        if len(rows) and self.normalize:
            triples = self.statistics(rows)
            summary["moments"] = {str(i): triples[i % len(triples)] for i in range(3)}
        return summary

    def batch(self, rows: Rows, encoder: ImageEncoder) -> Tensor:
        return encoder.encode(self.read(rows, encoder.enough))

    def augmented_batch(self, rows: Rows, encoder: ImageEncoder) -> Tensor:
        return encoder.encode(self._augment(image) for batch in self.read(rows) for image in batch)

    def encode_all(self, encoder: ImageEncoder, device: torch.device) -> Tensor | None:
        limit = RESIDENT_BYTES if device.type == "cpu" else 4 * RESIDENT_BYTES
        if 4 * len(self) * math.prod(encoder.shape) > limit:
            return None
        return self.encode_in_chunks(encoder, encoder.shape, 256)

    def device_reader(self, encoder: ImageEncoder, device: torch.device) -> DeviceReader | None:
        """Images of one size stay on the device if they fit, and are augmented there."""
        augment = for_batches(self.transform) if self.augments else None
        if augment is None or (whole := self._as_one_tensor()) is None:
            return None
        whole, scale = whole.to(device), scaling_on(encoder, device)

        def read(rows: Tensor) -> Tensor:
            return scale(encoder.fit(augment(whole.index_select(0, sent(rows, device)))))

        return DeviceReader(read, max(whole[0].numel(), math.prod(encoder.shape)))

    def _as_one_tensor(self) -> Tensor | None:
        whole, filled = None, 0
        for start in range(0, len(self), 256):
            for batch in self.read(np.arange(start, min(start + 256, len(self)))):
                if whole is None and len(self) * batch[0].nbytes <= 4 * RESIDENT_BYTES:
                    whole = batch.new_empty(len(self), *batch.shape[1:])
                if whole is None or batch.shape[1:] != whole.shape[1:]:
                    return None
                whole[filled : filled + len(batch)] = batch
                filled += len(batch)
        return whole

    def _augment(self, image: Tensor) -> Tensor:
        rule = "transform must take and return a (channels, height, width) tensor in [0, 1]"
        try:
            changed = self.transform(image)
        except TypeError as error:
            raise FedspanError(f"{rule}. Leave out ToTensor and Normalize.") from error
        if not isinstance(changed, Tensor) or changed.ndim != 3:
            raise FedspanError(f"{rule}, but it returned a {type(changed).__name__}.")
        return changed[None]


def scaling_on(encoder: ImageEncoder, device: torch.device) -> Callable[[Tensor], Tensor]:
    mean, std = (
        torch.tensor(own, device=device)[:, None, None] for own in (encoder.mean, encoder.std)
    )
    return lambda images: (images - mean) / std


class ImageArray(Images):
    """Images of one size in an unsigned array, with channels first, last or absent."""

    def __init__(self, array: Array, request: Request, white: int | None = None) -> None:
        super().__init__(request)
        self.array, self.white = array, white or np.iinfo(array.dtype).max

    @staticmethod
    def fits(array: Array) -> bool:
        layout = array.ndim == 3 or (array.ndim == 4 and {array.shape[1], array.shape[3]} & {1, 3})
        return bool(layout) and array.dtype.kind == "u" and array.dtype.itemsize <= 2

    def __len__(self) -> int:
        return len(self.array)

    @property
    def nbytes(self) -> int:
        return bytes_held(self.array)

    def extent(self) -> tuple[int, dict[tuple[int, int], int]]:
        channels, height, width = self._block(np.arange(0)).shape[1:]
        return channels, {(height, width): len(self)}

    def statistics(self, rows: Rows) -> list[list[float]]:
        step = max(1, 2**19 // math.prod(self.array.shape[1:]))
        blocks = (self._block(rows[start : start + step]) for start in range(0, len(rows), step))
        return pooled(channel_moments(block.astype(np.float64), self.white) for block in blocks)

    def read(self, rows: Rows, enough: int | None = None) -> Iterable[Tensor]:
        return [torch.from_numpy(self._block(rows).astype(np.float32)).div_(self.white)]

    def _block(self, rows: Rows) -> NDArray[Any]:
        block = self.array[rows]
        if block.ndim == 3:
            return block[:, None]
        return block if block.shape[1] in (1, 3) else block.transpose(0, 3, 1, 2)


def channel_moments(batch: NDArray[np.float64], white: float = 1) -> list[list[float]]:
    triples = []
    for channel in batch.swapaxes(0, 1):
        values = channel.ravel()
        mean, square = values.mean(), np.einsum("i,i", values, values) / values.size
        triples.append(
            [len(batch), float(mean / white), max(0.0, float(square - mean**2) / white**2)]
        )
    return triples


def pooled(batches: Iterable[list[list[float]]]) -> list[list[float]]:
    """Pool batches' moments by channel; a grey batch counts in all three."""
    empty: list[list[float]] = [[0, 0.0, 0.0]] * 3
    return reduce(
        lambda total, more: [pool(total[i], more[i % len(more)]) for i in range(3)], batches, empty
    )
