"""A folder of images, with a subfolder for each class."""

from pathlib import Path

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.files import entries, suffix
from endpoint_functions.data.sources.folders import folder_labels, samples_under
from endpoint_functions.data.sources.formats import IMAGES
from endpoint_functions.data.sources.request import Request


def has_classes(folder: Path) -> bool:
    """Whether the subfolders are classes, rather than images/ or images_001/, images_002/..."""
    names = [entry.name.casefold() for entry in entries(folder) if entry.is_dir()]
    return len(names) > 1 and not any(name.startswith(("image", "img")) for name in names)


def read_classes(folder: Path, request: Request) -> RawData:
    paths: list[str] = []
    labels: list[str] = []
    for entry in entries(folder):
        if entry.is_dir():
            images = samples_under(entry, IMAGES, "images")
            paths += images
            labels += [entry.name] * len(images)
        elif suffix(entry) in IMAGES:
            raise FedspanError(
                f"{entry} is in no class's folder. Move it into one, or list the images and their "
                "labels in a CSV file and name that as the data."
            )
    if not paths:
        raise FedspanError(f"{folder} has no images. It needs a subfolder of them for each class.")
    from endpoint_functions.data.images.decoding import ImageFiles  # a site may lack Pillow

    return RawData(ImageFiles(paths, request), folder_labels(labels, folder, request), paths=paths)
