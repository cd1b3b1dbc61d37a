"""Preprocessing images, and the boxes and masks that go with them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Encoder, Json
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.survey.summaries import scaling
from endpoint_functions.data.targets.encoders import NameEncoder, TargetEncoder, agreed_classes

DEFAULT_SIDE = 224
LARGEST_SIDE = 8192
BACKGROUND = "__background__"
MOST_MASK_VALUES = 1000
IGNORED = -100
COLOUR = 2**24  # added to a colour's code, which no grey value or palette index reaches
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class ImageEncoder(Encoder):
    """Brings images to one size, one set of channels and one scale.

    A pretrained model adds `crop`, the central fraction that is kept, and `resample`.
    """

    kind = "images"

    shape: list[int]
    mean: list[float]
    std: list[float]
    crop: float | None = None
    resample: str | None = None

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "ImageEncoder":
        most, same = total["most"], total["same"]
        size = same.get("size") or needs.get("size") or _usual_size(total["add"])
        height, width = needs.get("exact") or [max(n, needs.get("smallest", 1)) for n in size]
        if not 1 <= min(height, width) <= max(height, width) <= LARGEST_SIDE:
            raise FedspanError(f"an image's size is at most {LARGEST_SIDE} pixels a side.")
        _refuse_overruled(same, needs, coloured=most["channels"] == 3)
        grey = same.get("channels", most["channels"]) == 1
        channels = needs.get("channels") or (1 if grey else 3)
        triples = [total["moments"].get(str(i), [0, 0, 1]) for i in range(channels)]
        mean, std = scaling(triples, same["normalize"])
        encoder = cls([channels, int(height), int(width)], mean, std)
        return replace(encoder, **needs.get("preprocessing", {}))

    @classmethod
    def from_schema(cls, schema: Json) -> "ImageEncoder":
        encoder = super().from_schema(schema)
        # A mask covers its whole image.
        return replace(encoder, crop=None) if schema.get("target") == "masks" else encoder

    @property
    def enough(self) -> int:
        """The side, in pixels, to which a decoder may shrink an image to save time."""
        return 2 * max(self.shape[1:])

    def encode(self, images: Iterable[Tensor]) -> Tensor:
        """From images (1 or 3, height, width) with values in [0, 1], or batches of such."""
        mean, std = self._scaling
        batches = [self.fit(image if image.ndim == 4 else image[None]) for image in images]
        counts = [len(batch) for batch in batches]
        inputs = torch.empty(sum(counts), *self.shape)
        for batch, out in zip(batches, inputs.split(counts), strict=True):
            torch.sub(batch, mean, out=out)
        return inputs.div_(std)

    def fit(self, batch: Tensor) -> Tensor:
        """In its size and channels, but not yet scaled."""
        channels, *size = self.shape
        if batch.shape[1] > channels:
            batch = (batch * batch.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        if self.crop is not None:
            height, width = batch.shape[2:]
            scale = self.crop * min(height / size[0], width / size[1])
            rows, columns = (max(1, round(scale * side)) for side in size)
            top, left = (height - rows) // 2, (width - columns) // 2
            batch = batch[:, :, top : top + rows, left : left + columns]
        if list(batch.shape[2:]) != size:
            mode = self.resample or "bilinear"
            batch = functional.interpolate(batch, size, mode=mode, antialias=True).clamp_(0, 1)
        if batch.shape[1] < channels:
            batch = batch.expand(-1, channels, -1, -1)
        return batch

    @cached_property
    def _scaling(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.mean).view(-1, 1, 1), torch.tensor(self.std).view(-1, 1, 1)


def _refuse_overruled(options: Json, needs: Json, coloured: bool) -> None:
    """An option of the data that the model would set aside."""
    exact = list(needs.get("exact") or ())
    if exact and list(options.get("size", exact)) != exact:
        raise FedspanError(
            f"the model takes only images of {exact[0]} x {exact[1]}. Leave out Data(size=...)."
        )
    if coloured and options.get("channels") == 1 and needs.get("channels") == 3:
        raise FedspanError(
            "the model takes three channels, so colour would be kept. Leave out Data(channels=1), "
            "or save the images in grey."
        )
    if not options["normalize"] and "mean" in needs.get("preprocessing", ()):
        raise FedspanError(
            "pretrained weights need the scaling that they were trained with. Leave out "
            "Data(normalize=False)."
        )


def _usual_size(counts: dict[str, float]) -> list[int]:
    """The size of most images, else one that holds them all; but large images are shrunk."""
    sizes = [name for name in counts if 2 * counts[name] > sum(counts.values())] or list(counts)
    found = [max(int(name.split("x")[side]) for name in sizes) for side in (0, 1)]
    return found if max(found) <= DEFAULT_SIDE else [DEFAULT_SIDE] * 2


@dataclass(frozen=True)
class DetectionImageEncoder(Encoder):
    """Leaves images in [0, 1] and at their own size: a detector scales and normalizes them.

    `shape` is (3, the short side, the long side), from which a named detector is sized.
    """

    kind = "scenes"

    shape: list[int]

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "DetectionImageEncoder":
        found = min(total["most"]["short"], 800), min(total["most"]["long"], 1333)
        short, long = sorted(map(int, total["same"].get("size") or needs.get("size") or found))
        if not 1 <= short <= long <= LARGEST_SIDE:
            raise FedspanError(f"an image's size is at most {LARGEST_SIDE} pixels a side.")
        return cls([3, max(short, 32), max(long, 32)])

    def encode(self, images: Iterable[Tensor]) -> list[Tensor]:
        """From images (1 or 3, height, width)."""
        return [image.expand(3, -1, -1) for image in images]


class ImageBoxes(NamedTuple):
    corners: Tensor  # (boxes, 4): left, top, right and bottom, in pixels
    names: Categorical
    difficult: Tensor
    crowd: Tensor


@dataclass(frozen=True)
class BoxEncoder(NameEncoder):
    """Gives a dict for each image, as torchvision's detectors take it. Class 0 is background."""

    kind = "boxes"

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "BoxEncoder":
        if not any(total["most"].values()) and not total.get("withheld"):
            raise FedspanError("no site's images have a box, so there is nothing to learn.")
        return cls([BACKGROUND, *agreed_classes(total, fewest=1)])

    def encode(self, images: Iterable[ImageBoxes]) -> list[dict[str, Tensor]]:
        return [
            {
                "boxes": boxes.corners.clone(),
                "labels": torch.from_numpy(self.numbers(boxes.names)),
                "difficult": boxes.difficult,
                "iscrowd": boxes.crowd,
            }
            for boxes in images
        ]


class Mask(NamedTuple):
    pixels: NDArray[np.int32]  # grey values, palette indices, or `COLOUR` plus a colour's code
    name: str  # for messages


@dataclass(frozen=True)
class MaskEncoder(TargetEncoder):
    """Gives each pixel the position of its value in `mask_values`, at the images' size."""

    kind = "masks"

    classes: list[str]
    mask_values: list[int]
    mask_ignore: int | None
    shape: list[int] | None = None  # the images' encoder puts it in the schema

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "MaskEncoder":
        found, styles = set(map(int, total["most"]["values"])), total["most"]["styles"].keys()
        ignore, names = total["same"]["ignore"], list(map(str, total["same"]["classes"]))
        binary = found <= {0, 255}
        if {"colours", "palette"} <= styles:
            raise FedspanError("some masks have a palette and others colours. Save them alike.")
        if ignore is None and not (binary or "colours" in styles):
            if "white" in styles:
                raise FedspanError(
                    "some masks have only the values 0 and 255, and others have class numbers. "
                    "Save them alike, or give Data(ignore=255) if 255 marks unlabelled pixels."
                )
            ignore = 255
        values = sorted(found - {ignore})
        if names and not binary and "colours" not in styles:
            values = sorted({*values, *range(len(names))})
        if names and len(names) != len(values):
            raise FedspanError(
                f"the masks have {len(values)} values, but Data(classes=...) names {len(names)}. "
                "Name each value, in order."
            )
        if not 2 <= len(values) <= MOST_MASK_VALUES:
            raise FedspanError(
                f"the masks have {len(values)} classes, not 2 to {MOST_MASK_VALUES:,}."
            )
        names = names or [str(v) if v < COLOUR else f"#{v - COLOUR:06x}" for v in values]
        return cls(names, values, ignore)

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def encode(self, masks: Iterable[Mask]) -> Tensor:
        return torch.stack([self.resized(self.numbers(mask)) for mask in masks])

    def numbers(self, mask: Mask) -> Tensor:
        """Each pixel's class, or `IGNORED`, at the mask's own size."""
        values = np.array(self.mask_values)
        numbers = np.searchsorted(values, mask.pixels).clip(max=len(values) - 1)
        other = values[numbers] != mask.pixels
        if (mask.pixels[other] != self.mask_ignore).any():
            raise FedspanError(
                f"{mask.name} has a value that none of the run's masks had. List every "
                "class in the sites' Data(classes=...)."
            )
        return torch.from_numpy(np.where(other, IGNORED, numbers))

    def resized(self, numbers: Tensor) -> Tensor:
        if self.shape is None:
            return numbers
        batch = numbers[None, None].float()
        return functional.interpolate(batch, self.shape[1:], mode="nearest-exact")[0, 0].long()
