"""Images with a mask that gives each pixel's class, by number or by colour."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.images.boxes import transformed
from endpoint_functions.data.images.decoding import MOST_PIXELS, ImageFiles, reading
from endpoint_functions.data.images.encoders import (
    COLOUR,
    IGNORED,
    MOST_MASK_VALUES,
    Mask,
    MaskEncoder,
)
from endpoint_functions.data.images.layouts import by_stem, pairs, upright_size, voc_lists
from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Batch, OnDemand, Rows, Sampler
from endpoint_functions.data.sources.fields import Field, RawData, TrainTest
from endpoint_functions.data.sources.files import child, listed_names, own_splits
from endpoint_functions.data.sources.formats import IMAGES
from endpoint_functions.data.sources.request import Request, bounded, located

_MANY_GREYS = 32
_IMAGES = ("jpegimages", "images", "image", "imgs", "img")
_MASKS = ("segmentationclass", "masks", "mask", "labels", "annotations")


def read(request: Request) -> TrainTest:
    path = located(request)
    if child(path, *_IMAGES) is None:
        train, test = own_splits(path)
        source = _source(*_folders(train), request)
        return source, _source(*_folders(test), request) if test else None
    images, masks = _folders(path)
    if lists := voc_lists(path, "segmentation"):
        source = _source(images, masks, request, lists[0])
        return source, _source(images, masks, request, lists[1]) if lists[1] else None
    (images, test_images), (masks, test_masks) = own_splits(images), own_splits(masks)
    source = _source(images, masks, request)
    return source, _source(test_images, test_masks or masks, request) if test_images else None


def _folders(path: Path) -> tuple[Path, Path]:
    images, masks = child(path, *_IMAGES), child(path, *_MASKS)
    if images is None or masks is None:
        raise FedspanError(
            f"{path} needs the folders images and masks, or VOC's JPEGImages and "
            "SegmentationClass, with a mask named like each image."
        )
    return images, masks


def _source(folder: Path, masks: Path, request: Request, listing: Path | None = None) -> RawData:
    images = by_stem(folder, IMAGES)
    found: dict[str, str] = {}
    for stem, file in by_stem(masks, IMAGES).items():
        image = stem if stem in images else re.sub(r"[_-](mask|seg|label|gt)$", "", stem)
        if found.setdefault(image, file) != file:
            raise FedspanError(f"{found[image]} and {file} are masks of one image. Keep one.")
    # Most of VOC's images were never segmented.
    some = masks.name.casefold() == "segmentationclass"
    stems = (
        listed_names(listing, request.encoding)
        if listing
        else sorted({*found, *(() if some else images)})
    )
    paths, files = pairs(stems, images, found, "mask", listing or folder)
    return _ImagesWithMasks(ImageFiles(paths, request), Masks(files, paths, request), paths=paths)


def _pixels(path: str) -> tuple[NDArray[np.int32], str]:
    """Each pixel's value, and whether the file has a palette, greys or colours."""
    with reading(path), Image.open(path) as opened:
        if opened.format in ("JPEG", "MPO") or opened.mode == "F":
            raise FedspanError(f"{path} does not hold exact class numbers. Export masks as PNG.")
        if opened.width * opened.height > MOST_PIXELS:
            raise FedspanError(f"{path} has over {MOST_PIXELS:,} pixels, the limit. Cut it up.")
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I") or image.mode == "L":
            return np.asarray(image).astype(np.int32), "greys"
        # Compressors turn a grey image into one with a palette of greys, in any order.
        if image.mode == "P" and np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), 1).any():
            return np.asarray(image).astype(np.int32), "palette"
        *colours, alpha = np.asarray(image.convert("RGBA")).astype(np.int32).transpose(2, 0, 1)
    red, green, blue = (np.where(alpha == 0, 0, channel) for channel in colours)
    grey = (red == green) & (green == blue)
    values = np.where(grey, red, COLOUR + (red << 16) + (green << 8) + blue)
    return values, "greys" if grey.all() else "colours"


class Masks(Field[MaskEncoder]):
    encoder_type = MaskEncoder

    def __init__(self, files: list[str], images: list[str], request: Request) -> None:
        self.files, self.images, self.names = files, images, request.names("classes")
        self.ignore = (
            bounded(request, "ignore", 255, -1, 2**16) if "ignore" in request.options else None
        )

    def __len__(self) -> int:
        return len(self.files)

    def summarize(self, rows: Rows) -> Json:
        values: set[int] = set()
        styles, white, between = {}, 0, 0
        for file, image in zip(self.files, self.images, strict=True):
            pixels, style = _pixels(file)
            if pixels.shape[::-1] != upright_size(image):
                raise FedspanError(f"{file} and {image} differ in size. Export the mask again.")
            flat = pixels.ravel()  # its runs are far fewer than its pixels
            own = {int(flat[0]), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()}
            white += int(np.count_nonzero(pixels == 255))
            between += int(np.count_nonzero((pixels > 0) & (pixels < 255)))
            values |= own
            styles["white" if style == "greys" and own - {0} == {255} else style] = 1
            if len(values) > MOST_MASK_VALUES:
                raise FedspanError(
                    f"with {file}, the masks have over {MOST_MASK_VALUES:,} values, the limit. "
                    "Export them without smoothing."
                )
        if len(values) > _MANY_GREYS and white > between and self.ignore is None:
            raise FedspanError(
                f"masks such as {self.files[0]} look black and white with smoothed edges. Export "
                "them without smoothing, or give Data(ignore=255) if 255 marks unlabelled pixels."
            )
        return {
            "same": {"ignore": self.ignore, "classes": self.names},
            "most": {"values": dict.fromkeys(map(str, values), 1), "styles": styles},
        }

    def read(self, rows: Rows) -> Iterator[Mask]:
        return (Mask(_pixels(self.files[row])[0], self.files[row]) for row in rows.tolist())


class _ImagesWithMasks(RawData):
    """An image and its mask go through the same transform."""

    inputs: ImageFiles
    targets: Masks

    def sampler(
        self, preprocessor: Preprocessor, device: torch.device, training: bool
    ) -> tuple[Sampler, int]:
        images, masks = self.inputs, self.targets
        if not (training and images.augments):
            return super().sampler(preprocessor, device, training)
        from torchvision import tv_tensors

        image_encoder, mask_encoder = images.encoder(preprocessor), masks.encoder(preprocessor)

        def read_batch(rows: Tensor) -> Batch:
            inputs, targets = [], []
            for image, raw in zip(images.read(rows.numpy()), masks.read(rows.numpy()), strict=True):
                # Shifted by one, so that the zeros that a transform pads with are ignored.
                mask = tv_tensors.Mask((mask_encoder.numbers(raw) + 1).clamp(min=0))
                image, mask = transformed(images.transform, image[0], mask)
                inputs.append(image_encoder.encode([image]))
                mask = mask_encoder.resized(mask.as_subclass(Tensor)) - 1
                targets.append(mask.masked_fill(mask < 0, IGNORED))
            return torch.cat(inputs), torch.stack(targets)

        return lambda rows: OnDemand(rows, [read_batch]), 0
