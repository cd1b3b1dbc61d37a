"""Finding images, their annotations and their split lists in the usual folder layouts."""

import os
from pathlib import Path

from PIL import ExifTags, Image

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.images.decoding import reading
from endpoint_functions.data.sources.files import child, suffix, walk
from endpoint_functions.data.sources.formats import refuse_format

Lists = tuple[Path, Path | None]


def by_stem(folder: Path, suffixes: tuple[str, ...]) -> dict[str, str]:
    """The files with these suffixes, by their lower-case path from `folder` without the suffix."""
    found: dict[str, str] = {}
    for file in walk(folder):
        if suffix(file) in suffixes:
            stem = os.path.relpath(file, folder).rpartition(".")[0].casefold()
            if found.setdefault(stem, file) != file:
                raise FedspanError(f"{found[stem]} and {file} share a name. Remove one of them.")
        elif suffix(file) in (".dcm", ".dicom", ".nii", ".heic"):
            refuse_format(file)
    return found


def voc_lists(folder: Path, task: str) -> Lists | None:
    """VOC's training and test lists: trainval and test, or else train and val."""
    lists = child(child(folder, "imagesets"), task)
    test = child(lists, "test.txt")
    train = child(lists, *(["trainval.txt"] if test else []), "train.txt")
    if train is not None:
        return train, test or child(lists, "val.txt")
    whole = child(lists, "trainval.txt")
    return None if whole is None else (whole, None)


def pairs(
    stems: list[str], images: dict[str, str], others: dict[str, str], what: str, where: Path
) -> tuple[list[str], list[str]]:
    """Each stem's image, and its annotation or mask."""
    for number, stem in enumerate(stems, 1):
        if stem not in images or stem not in others:
            lacking = "image" if stem not in images else what
            name = images.get(stem) or others.get(stem) or f"entry {number} of {where}"
            raise FedspanError(f"{name} has no {lacking} of the same name. Add it, or remove this.")
    if not stems:
        raise FedspanError(f"{where} gives no image with its {what}. Check the path.")
    return [images[stem] for stem in stems], [others[stem] for stem in stems]


def upright_size(path: str) -> tuple[int, int]:
    """Width and height as the image is shown, from its header."""
    with reading(path), Image.open(path) as image:
        tagged = image.format != "TIFF" and "exif" in image.info  # Pillow turns a TIFF itself
        turned = tagged and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size
