"""Decoding JPEG files on a GPU, which is quicker than a loader on every core."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from endpoint_functions.common.device import raise_if_task_is_over, sent
from endpoint_functions.data.samples import Rows

MOST_PIXELS = 2_000_000
"""Pillow shrinks a larger photograph as it decodes it, and a batch of them would fill the GPU."""
TRIED = 16
MOST_DIFFERENCE = 2 / 255
"""From Pillow's pixels, on average. Decoders round, and smooth colours, in their own ways."""


class JpegDecoder:
    """Gives images on the device. Any file that is not a plain colour JPEG is left to `on_cpu`."""

    def __init__(
        self, paths: Sequence[str], on_cpu: Callable[[int], Tensor], device: torch.device
    ) -> None:
        self._paths, self._on_cpu, self._device = paths, on_cpu, device
        self._decode = _decoder(device)

    def suits(self) -> bool:
        """Whether it decodes most of a few files, and to the pixels that Pillow gives."""
        rows = np.unique(np.linspace(0, len(self._paths) - 1, TRIED).astype(np.int64))
        decoded = self._decoded(rows)
        pairs = ((image.cpu() / 255, self._on_cpu(row)) for row, image in decoded.items())
        return len(decoded) >= 0.75 * len(rows) and all(
            own.shape == due.shape and (own - due).abs().mean() <= MOST_DIFFERENCE
            for own, due in pairs
        )

    def read(self, rows: Rows) -> Iterator[Tensor]:
        """Each as (1 or 3, height, width), with values in [0, 1]."""
        decoded = self._decoded(rows)
        for row in rows.tolist():
            if row in decoded:
                yield decoded[row] / 255
            else:
                yield sent(self._on_cpu(row), self._device)

    def _decoded(self, rows: Rows) -> dict[int, Tensor]:
        try:
            contents = {row: Path(self._paths[row]).read_bytes() for row in rows.tolist()}
            plain = {row: content for row, content in contents.items() if _is_plain(content)}
            files = [torch.frombuffer(bytearray(own), dtype=torch.uint8) for own in plain.values()]
            return dict(zip(plain, self._decode(files) if files else (), strict=True))
        except Exception as error:  # Pillow then reads them, or names the one that is damaged
            raise_if_task_is_over(error, self._device)
            return {}


def _is_plain(content: bytes) -> bool:
    """A file that was cut short lacks the last marker."""
    if not (content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")):
        return False
    with Image.open(io.BytesIO(content)) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        is_usual = (image.format, image.mode) == ("JPEG", "RGB") and not image.info.get(
            "progressive"
        )
        return is_usual and is_upright and image.width * image.height <= MOST_PIXELS


def _decoder(device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
    cuda: Any = torch.cuda
    own_stream = cuda.Stream(device) if device.type == "cuda" else None

    def decode(files: list[Tensor]) -> list[Tensor]:
        from torchvision.io import ImageReadMode, decode_jpeg

        # The decoder writes from a stream of its own. So the images' memory must not be any that
        # the training's queued kernels are still using, nor be used again before those are done.
        with cuda.stream(own_stream), warnings.catch_warnings(action="ignore"):
            images: list[Tensor] = decode_jpeg(files, ImageReadMode.RGB, device)
        if own_stream is not None:
            current = cuda.current_stream(device)
            current.wait_stream(own_stream)
            for image in images:
                image.record_stream(current)
        return images

    return decode
