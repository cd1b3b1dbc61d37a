"""torchvision's common augmentations for a whole batch at once, with a draw for each image.

torchvision's own classes draw once for all that they are given, and calling them for each small
image takes longer than a GPU's step. These draw from the same distributions, on the batch's device.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Augment = Callable[[Tensor], Tensor]

_NOT_RANDOM = ("Resize", "CenterCrop", "Pad", "Grayscale", "Normalize", "Identity")
_ATTEMPTS = 10


def stock_parts(transform: Any) -> list[Any] | None:
    """The steps of a transform, if all are torchvision's own and hold none of the user's code."""
    home, name = type(transform).__module__, type(transform).__name__
    if transform is None:
        return []
    if not home.startswith("torchvision.transforms") or name == "Lambda":
        return None
    inner = [stock_parts(part) for part in getattr(transform, "transforms", ())]
    if None in inner:
        return None
    return [part for own in inner for part in own or ()] if name == "Compose" else [transform]


def for_batches(transform: Any) -> Augment | None:
    """None unless every step has a form for batches."""
    parts = stock_parts(transform)
    steps = [step for step in map(_for_batches, parts or ()) if step]
    if parts is None or len(steps) < len(parts):
        return None
    return lambda images: reduce(lambda batch, step: step(batch), steps, images)


def _for_batches(part: Any) -> Augment | None:
    name = type(part).__name__
    mode = getattr(part, "interpolation", None)
    mode = getattr(mode, "value", mode)  # text in some versions
    if name in _NOT_RANDOM:
        return part  # type: ignore[no-any-return]
    if name in ("RandomHorizontalFlip", "RandomVerticalFlip"):
        return partial(_flip, part.p, -1 if "Horizontal" in name else -2)
    if name == "RandomCrop" and isinstance(part.fill, int | float) and not part.pad_if_needed:
        return partial(_crop, part)
    if name == "RandomResizedCrop" and mode == "bilinear":
        return partial(_resized_crop, part)
    if name == "RandomRotation" and mode in ("nearest", "bilinear"):
        is_plain = not part.expand and part.center is None and part.fill == 0
        return partial(_rotate, part.degrees, mode) if is_plain else None
    return partial(_jitter, part) if name == "ColorJitter" and part.hue is None else None


def _uniform(images: Tensor, low: float, high: float, *more: int) -> Tensor:
    return images.new_empty(len(images), *more).uniform_(low, high)


def _flip(chance: float, dim: int, images: Tensor) -> Tensor:
    return torch.where(_uniform(images, 0, 1, 1, 1, 1) < chance, images.flip(dim), images)


def _crop(part: Any, images: Tensor) -> Tensor:
    from torchvision.transforms.functional import pad

    if padding := part.padding:
        if ".v2." in type(part).__module__:  # it holds left, right, top and bottom
            padding = [padding[side] for side in (0, 2, 1, 3)]
        images = pad(images, padding, part.fill, part.padding_mode)
    for dim, size in zip((2, 3), part.size, strict=True):
        if size > images.shape[dim]:
            return part(images)  # type: ignore[no-any-return]  # torchvision says what is wrong
        first = torch.randint(images.shape[dim] - size + 1, (len(images), 1), device=images.device)
        places = (first + torch.arange(size, device=images.device))[:, None].unsqueeze(5 - dim)
        images = images.take_along_dim(places, dim)
    return images


def _resized_crop(part: Any, images: Tensor) -> Tensor:
    """The first of some boxes that fits, or else the middle of the image."""
    height, width = images.shape[2:]
    area = height * width * _uniform(images, part.scale[0], part.scale[1], _ATTEMPTS + 1)
    low, high = map(math.log, part.ratio)
    ratio = _uniform(images, low, high, _ATTEMPTS + 1).exp()
    rows, columns = (area / ratio).sqrt().round(), (area * ratio).sqrt().round()
    rows[:, -1].fill_(min(height, round(width / min(part.ratio))))
    columns[:, -1].fill_(min(width, round(height * max(part.ratio))))
    fits = (rows > 0) & (rows <= height) & (columns > 0) & (columns <= width)
    attempt = fits.int().argmax(1, keepdim=True)
    weights = []
    for sides, whole, size in zip((rows, columns), (height, width), part.size, strict=True):
        side = sides.gather(1, attempt)
        anywhere = (_uniform(images, 0, 1, 1) * (whole - side + 1)).minimum(whole - side)
        first = torch.where(attempt < _ATTEMPTS, anywhere, (whole - side) / 2).floor()
        weights.append(resampling(first, side, whole, size, antialias=bool(part.antialias)))
    return weights[0][:, None] @ images @ weights[1][:, None].mT


def resampling(first: Tensor, side: Tensor, whole: int, size: int, *, antialias: bool) -> Tensor:
    """For each image, the matrix that resizes `side` of `whole` lines, from `first`, to `size`."""
    scale = (side / size)[:, None]
    centres = (torch.arange(size, device=side.device)[:, None] + 0.5) * scale
    places = (torch.arange(whole, device=side.device) + 0.5 - first)[:, None]
    reach = scale.clamp(min=1) if antialias else 1
    weights = (1 - (places - centres).abs() / reach).relu() * (
        (places > 0) & (places < side[:, None])
    )
    return weights / weights.sum(2, keepdim=True)


def _rotate(degrees: list[float], mode: str, images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    angle = _uniform(images, degrees[0], degrees[1]).deg2rad()
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    turn = torch.stack([cos, -sin * height / width, zero, sin * width / height, cos, zero], 1)
    grid = functional.affine_grid(turn.view(-1, 2, 3), list(images.shape), align_corners=False)
    turned = functional.grid_sample(images, grid, mode, align_corners=False)
    if mode == "nearest":
        return turned
    # torchvision fades the edge into its fill once more.
    return turned * functional.grid_sample(
        torch.ones_like(images[:, :1]), grid, mode, align_corners=False
    )


def _jitter(part: Any, images: Tensor) -> Tensor:
    """Brightness, contrast and saturation blend an image with black, its mean or its grey."""
    from torchvision.transforms.functional import rgb_to_grayscale

    ranges = [own or (1, 1) for own in (part.brightness, part.contrast, part.saturation)]
    factors = torch.stack([_uniform(images, low, high) for low, high in ranges], 1)
    for kind in _uniform(images, 0, 1, 3).argsort(1).split(1, dim=1):  # each in an order of its own
        grey = rgb_to_grayscale(images)
        factor, which = factors.gather(1, kind).view(-1, 1, 1, 1), kind.reshape(-1, 1, 1, 1)
        other = (which == 1) * grey.mean((1, 2, 3), keepdim=True) + (which == 2) * grey
        images = (factor * images + (1 - factor) * other).clamp(0, 1)
    return images
