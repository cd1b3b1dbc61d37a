"""Images with boxes, as torchvision's detectors take them: (images, targets), both lists."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.images.decoding import ImageFiles
from endpoint_functions.data.images.encoders import BoxEncoder, DetectionImageEncoder, ImageBoxes
from endpoint_functions.data.images.layouts import upright_size
from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Batch, OnDemand, Rows, Sampler
from endpoint_functions.data.sources.fields import Field, RawData
from endpoint_functions.data.sources.names import Categorical, CategoricalBuilder, class_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.targets.fields import ClassSpelling, NamedTargets, refuse_missing

MOST_BOXES = 10_000  # in one image
PLAIN, DIFFICULT, CROWD = range(3)

Box = tuple[object, list[float], int]  # its class, (left, top, right, bottom), and its sort


class BoxCollector:
    """Give it every image with `add`, then take its `source`."""

    def __init__(self, request: Request) -> None:
        self.request, self._spelling = request, ClassSpelling(request)
        self.paths: list[str] = []
        self.sizes: list[tuple[float, float]] = []
        self.names, self.ends, self.rows = CategoricalBuilder(), array("q", [0]), array("f")

    def add(self, path: str, size: tuple[float, float], boxes: Iterable[Box], where: str) -> None:
        """`size` is the width and height that the annotation states, or zeros."""
        width, height = size = size if all(size) else upright_size(path)
        for number, (name, (left, top, right, bottom), sort) in enumerate(boxes, 1):
            if number > MOST_BOXES:
                raise FedspanError(
                    f"{where} has over {MOST_BOXES:,} boxes, the limit for an image."
                )
            across = left <= right and left < width and 0 <= right < 2 * width
            if not (across and top <= bottom and top < height and 0 <= bottom < 2 * height):
                raise FedspanError(
                    f"{where}, box {number}: its corners are swapped, or it lies outside the "
                    "image. Correct it, or remove it."
                )
            if name is None or not class_name(name):
                raise FedspanError(f"{where}, box {number}: its class has no name. Name it.")
            left, top = max(left, 0), max(top, 0)
            # COCO has a few boxes with no width or height, which torchvision refuses.
            right, bottom = max(min(right, width), left + 0.5), max(min(bottom, height), top + 0.5)
            self.names.extend([self._spelling(name)])
            self.rows.extend((left, top, right, bottom, sort))
        self.paths.append(path)
        self.sizes.append(size)
        self.ends.append(len(self.rows) // 5)

    def source(self, columns: Mapping[str, Categorical], where: object) -> RawData:
        table = np.array(self.rows, np.float32).reshape(-1, 5)
        if not self.paths:
            raise FedspanError(f"{where} lists no images. Check the path.")
        if len(table) and table[:, :4].max() <= 1.5:
            raise FedspanError(
                f"the boxes of {where} are shares of the image. Write them in pixels."
            )
        boxes = Boxes(self.names.build(), np.array(self.ends), table, self.request)
        refuse_missing(boxes, "a box's", self.request)
        images = DetectionImages(ImageFiles(self.paths, self.request), self.sizes)
        return _ImagesWithBoxes(images, boxes, columns, self.paths)


class DetectionImages(Field[DetectionImageEncoder]):
    """`sizes` are the widths and heights that the annotations state."""

    encoder_type = DetectionImageEncoder

    def __init__(self, files: ImageFiles, sizes: list[tuple[float, float]]) -> None:
        if files.channels == 1:
            raise FedspanError("a detector gets three channels. Leave out Data(channels=1).")
        self.files, self.sizes = files, sizes

    def __len__(self) -> int:
        return len(self.files)

    @property
    def augments(self) -> bool:
        return self.files.augments

    def summarize(self, rows: Rows) -> Json:
        for path, stated in zip(self.files.paths, self.sizes, strict=True):
            if (found := upright_size(path)) != stated:
                raise FedspanError(
                    f"{path} is {found[0]} x {found[1]} pixels, but its annotation says "
                    f"{stated[0]:g} x {stated[1]:g}, so its boxes would be misplaced. Annotate the "
                    "image as it is now."
                )
        sides = {"short": max(map(min, self.sizes)), "long": max(map(max, self.sizes))}
        return {"same": {"size": self.files.size} if self.files.size else {}, "most": sides}

    def read(self, rows: Rows) -> Iterator[Tensor]:
        return (batch[0] for batch in self.files.read(rows))


class Boxes(NamedTargets[BoxEncoder]):
    """Image i has the rows `ends[i]:ends[i + 1]` of `table`: four corners, and the box's sort."""

    encoder_type = BoxEncoder

    def __init__(self, names: Categorical, ends: Rows, table: Any, request: Request) -> None:
        super().__init__(names, request)
        self.ends, self.table = ends, torch.from_numpy(table)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def _counted(self) -> Rows:
        """A name counts once an image, or one person's many boxes would pass for a class."""
        images = np.repeat(np.arange(len(self)), np.diff(self.ends))
        codes: Rows = np.unique(np.stack([images, self.names.codes]), axis=1)[1]
        return codes

    def read(self, rows: Rows) -> Iterator[ImageBoxes]:
        for row in rows.tolist():
            own = slice(self.ends[row], self.ends[row + 1])
            corners, sorts = self.table[own, :4], self.table[own, 4]
            yield ImageBoxes(corners, self.names.take(own), sorts == DIFFICULT, sorts == CROWD)


class _ImagesWithBoxes(RawData):
    """A transform moves an image and its boxes together."""

    inputs: DetectionImages

    def sampler(
        self, preprocessor: Preprocessor, device: torch.device, training: bool
    ) -> tuple[Sampler, int]:
        plain, _ = super().sampler(preprocessor, device, training=False)
        transform = self.inputs.files.transform
        if not training or transform is None:
            return plain, 0
        everything = plain(torch.arange(len(self)))

        def read_batch(rows: Tensor) -> Batch:
            moved = [_moved(transform, *pair) for pair in zip(*everything.take(rows), strict=True)]
            return [image for image, _ in moved], [target for _, target in moved]

        return lambda rows: OnDemand(rows, [read_batch]), 0


def transformed(transform: Callable[..., Any], image: Tensor, target: Any) -> tuple[Tensor, Any]:
    from torchvision import tv_tensors

    try:
        image, target = transform(tv_tensors.Image(image), target)
    except (TypeError, ValueError) as error:
        raise FedspanError(
            "here transform must take an image and its target, and return both, as those of "
            "torchvision.transforms.v2 do."
        ) from error
    return image.as_subclass(Tensor), target


def _moved(transform: Callable[..., Any], image: Tensor, target: dict[str, Tensor]) -> Batch:
    from torchvision import tv_tensors

    kept = ~target["iscrowd"]
    boxes = tv_tensors.BoundingBoxes(
        target["boxes"][kept], format="XYXY", canvas_size=image.shape[1:]
    )
    image, target = transformed(
        transform, image, {"boxes": boxes, "labels": target["labels"][kept]}
    )
    boxes = target["boxes"].as_subclass(Tensor)
    visible = (boxes[:, 2:] > boxes[:, :2]).all(1)  # a crop can leave nothing of a box
    return image, {"boxes": boxes[visible], "labels": target["labels"][visible]}
