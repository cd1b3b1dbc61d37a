"""Images that are decoded one at a time, in whatever mode and size they were saved."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from endpoint_functions.common.device import raise_if_task_is_over
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.seeding import seeded
from endpoint_functions.data.images.augmentation import stock_parts
from endpoint_functions.data.images.encoders import ImageEncoder
from endpoint_functions.data.images.field import Images, channel_moments, pooled, scaling_on
from endpoint_functions.data.images.jpeg import JpegDecoder
from endpoint_functions.data.samples import DeviceReader, Rows
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.survey.disclosure import FEWEST_SAMPLES

MOST_PIXELS = 80_000_000
SURVEYED = 512  # images read to learn a source's sizes, colours and brightness

T = TypeVar("T")


class _Look(NamedTuple):
    size: tuple[int, int]
    coloured: bool
    moments: list[list[float]]


class ImageFiles(Images):
    def __init__(self, paths: Sequence[str], request: Request) -> None:
        super().__init__(request)
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def open(self, row: int) -> Image.Image:
        return Image.open(self.paths[row])

    def extent(self) -> tuple[int, dict[tuple[int, int], int]]:
        looks = self._looks.values()
        sizes = Counter(look.size for look in looks)
        channels = 3 if any(look.coloured for look in looks) else 1
        return channels, {size: count * self._stride for size, count in sizes.items()}

    def statistics(self, rows: Rows) -> list[list[float]]:
        # The same images are looked at however the source is split, so the sites' sum is too.
        seen = rows[rows % self._stride == 0].tolist()
        triples = pooled(self._looks[row].moments for row in seen)
        # A few images keep their true weight, by which the survey withholds them.
        stride = self._stride if len(seen) >= FEWEST_SAMPLES else 1
        return [[weight * stride, mean, variance] for weight, mean, variance in triples]

    def read(self, rows: Rows, enough: int | None = None) -> Iterable[Tensor]:
        def decoded(row: int) -> Tensor:
            with reading(self.paths[row]), self.open(row) as image:
                return torch.from_numpy(decode(image, self.paths[row], enough))[None]

        return _in_threads(decoded, rows.tolist())

    def device_reader(self, encoder: ImageEncoder, device: torch.device) -> DeviceReader | None:
        """Photographs are decoded there, and each goes through torchvision's transform there."""
        if resident := super().device_reader(encoder, device):
            return resident
        are_files = len(self) and type(self).open is ImageFiles.open
        if not are_files or stock_parts(self.transform) is None:
            return None
        decoder = JpegDecoder(
            self.paths, lambda row: next(iter(self.read(np.array([row]))))[0], device
        )
        scale = scaling_on(encoder, device)

        def read(rows: Tensor) -> Tensor:
            images = decoder.read(rows.numpy())
            changed = (self._augment(own) if self.augments else own[None] for own in images)
            return scale(torch.cat([encoder.fit(own) for own in changed]))

        if not decoder.suits():
            return None
        try:
            with seeded(0):
                read(torch.arange(1))
        except Exception as error:  # a few transforms, such as JPEG, run only on a CPU
            raise_if_task_is_over(error, device)
            return None
        return DeviceReader(read, math.prod(encoder.shape))

    @property
    def _stride(self) -> int:
        return max(1, math.ceil(len(self) / SURVEYED))

    @cached_property
    def _looks(self) -> dict[int, _Look]:
        def look(row: int) -> _Look:
            with reading(self.paths[row]), self.open(row) as image:
                full = max(image.size)
                pixels = decode(image, self.paths[row], 256)
            height, width = (
                round(side * full / max(pixels.shape[1:])) for side in pixels.shape[1:]
            )
            step = max(1, min(pixels.shape[1:]) // 256)
            pixels = pixels[:, ::step, ::step]
            return _Look(
                (height, width),
                bool((pixels != pixels[0]).any()),
                channel_moments(pixels[None].astype(np.float64)),
            )

        rows = list(range(0, len(self), self._stride))
        return dict(zip(rows, _in_threads(look, rows), strict=True))


def _in_threads(function: Callable[[int], T], rows: list[int]) -> Iterator[T]:
    """In order, on the worker's cores, with few results waiting at once."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield from map(function, rows)
        return
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(rows), 4 * threads):
            yield from pool.map(function, rows[start : start + 4 * threads])


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turn whatever Pillow raises for a broken file into a message that names it."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise _too_large(path) from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or is not an image"
        raise FedspanError(
            f"cannot read the image {path}: {cause}. Replace or remove it."
        ) from error


def decode(image: Image.Image, path: str | Path, enough: int | None = None) -> NDArray[np.float32]:
    """Upright pixels (1 or 3, height, width) in [0, 1]; a JPEG may shrink to `enough` a side."""
    if image.width * image.height > MOST_PIXELS:
        raise _too_large(path)
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise FedspanError(f"{path} holds several frames. Save each as an image of its own.")
    if enough is not None:
        image.draft(None, (enough, enough))
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        return _deep(np.asarray(image), 1 if image.mode == "F" else 65535, path)
    grey = Image.getmodebase(image.mode) == "L"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB")))
    return pixels.transpose(2, 0, 1).astype(np.float32, order="C") / np.float32(255)


def _deep(pixels: NDArray[Any], white: int, path: str | Path) -> NDArray[np.float32]:
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise FedspanError(
            f"{path} has pixels outside 0 to {white}, so its scale is unknown. Save it as a "
            "16-bit PNG, or keep such images in a .npy file."
        )
    return pixels[None].astype(np.float32) / np.float32(white)


def _too_large(path: str | Path) -> FedspanError:
    return FedspanError(f"{path} has over {MOST_PIXELS:,} pixels, the limit. Cut it into tiles.")
