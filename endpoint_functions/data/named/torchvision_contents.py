"""Taking the images and labels out of torchvision's classes, each of which keeps them its own way.

Later releases may change private attributes, so public ones and published file layouts are used.
Images in files are not decoded just to learn their labels.
"""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision.datasets.folder import make_dataset

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.images.decoding import ImageFiles
from endpoint_functions.data.images.field import ImageArray, Images
from endpoint_functions.data.named import idx
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.files import open_text
from endpoint_functions.data.sources.names import Categorical, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.targets.fields import Classes, Tags

# The images (an array, paths, or None to ask the data set), their labels, and the classes' names.
Contents = tuple[Any, Any, Sequence[Any] | None]


def _arrays(dataset: Any) -> Contents:
    labels = np.asarray(dataset.targets if hasattr(dataset, "targets") else dataset.labels)
    # QMNIST has more about each digit after its class.
    return np.asarray(dataset.data), labels.reshape(len(dataset), -1)[:, 0], _names(dataset)


def _pairs(pairs: Iterable[tuple[Any, int]], names: Sequence[Any] | None) -> Contents:
    """Sorted, because some sets list their files in the order of the file system."""
    ordered = sorted((str(path), label) for path, label in pairs)
    return [path for path, _ in ordered], [label for _, label in ordered], names


def _loaded(dataset: Any) -> Contents:
    """One pass over a set that reads files, with a loader that gives the path for the image."""
    if not hasattr(dataset, "loader"):
        return _pairs(_pairs_in_0_21(dataset), _names(dataset))
    dataset.loader = str
    return _pairs((dataset[row] for row in range(len(dataset))), _names(dataset))


def _pairs_in_0_21(dataset: Any) -> Any:
    """Most sets have no `loader` in torchvision 0.21, whose private lists can no longer change."""
    if hasattr(dataset, "_labels"):
        return zip(dataset._image_files, dataset._labels, strict=True)
    if hasattr(dataset, "_samples"):
        return dataset._samples
    folders = [Path(dataset.target_folder, name) for name in dataset._characters]  # Omniglot
    return [(folders[label] / file, label) for file, label in dataset._flat_character_images]


def _names(dataset: Any) -> Sequence[Any] | None:
    return getattr(dataset, "classes", None)


def _caltech(dataset: Any, folder: str, file: str) -> Contents:
    paths = [
        Path(dataset.root, folder, dataset.categories[y], file.format(y + 1, number))
        for y, number in zip(dataset.y, dataset.index, strict=True)
    ]
    return _pairs(zip(paths, dataset.y, strict=True), dataset.categories)


def _omniglot(dataset: Any) -> Contents:
    """Its own class numbers follow the order of the file system."""
    paths, _, _ = _loaded(dataset)
    characters = [str(Path(path).parent.relative_to(dataset.target_folder)) for path in paths]
    number = {name: code for code, name in enumerate(sorted(set(characters)))}
    return paths, [number[name] for name in characters], list(number)


def _inaturalist(dataset: Any) -> Contents:
    names = dataset.all_categories
    return _pairs(((Path(dataset.root, names[y], file), y) for y, file in dataset.index), names)


def _fer2013(dataset: Any) -> Contents:
    images, labels = zip(*(dataset[row] for row in range(len(dataset))), strict=True)
    if None in labels:
        raise FedspanError("FER2013's test.csv has no labels. Put fer2013.csv in its folder.")
    names = ["angry", "disgust", "fear", "happy", "sad", "surprise", "neutral"]
    return np.stack(images), labels, names


def _gtsrb(dataset: Any, split: str) -> Contents:
    folder = Path(dataset.root, "gtsrb")
    if split == "train":
        return _pairs(make_dataset(folder / "GTSRB/Training", extensions=(".ppm",)), None)
    images = folder / "GTSRB/Final_Test/Images"
    with open_text(folder / "GT-final_test.csv") as table:
        rows = csv.DictReader(table, delimiter=";", skipinitialspace=True)
        return _pairs(((images / row["Filename"], int(row["ClassId"])) for row in rows), None)


def _pets(dataset: Any, split: str) -> Contents:
    folder = Path(dataset.root, "oxford-iiit-pet")
    with open_text(folder / "annotations" / f"{split}.txt") as listing:
        rows = [line.split() for line in listing]
    pairs = ((folder / "images" / f"{row[0]}.jpg", int(row[1]) - 1) for row in rows)
    return _pairs(pairs, dataset.classes)


def _pcam(dataset: Any, split: str) -> Contents:
    labels = Path(dataset.root, "pcam", f"camelyonpatch_level_2_split_{split}_y.h5")
    with dataset.h5py.File(labels) as file:
        return None, file["y"][:, 0, 0, 0], ["normal", "tumour"]


def _lsun(dataset: Any) -> Contents:
    labels = np.repeat(np.arange(len(dataset.dbs)), [len(database) for database in dataset.dbs])
    return None, labels, [name.rpartition("_")[0] for name in dataset.classes]


_CONTENTS: dict[str, Callable[[Any], Contents]] = {
    "Caltech101": lambda dataset: _caltech(dataset, "101_ObjectCategories", "image_{1:04d}.jpg"),
    "Caltech256": lambda dataset: _caltech(dataset, "256_ObjectCategories", "{:03d}_{:04d}.jpg"),
    "FakeData": lambda dataset: (None, [dataset[i][1] for i in range(len(dataset))], None),
    "FER2013": _fer2013,
    "INaturalist": _inaturalist,
    "LFWPeople": lambda it: _pairs(zip(it.data, it.targets, strict=True), list(it.class_to_idx)),
    "LSUN": _lsun,
    "Omniglot": _omniglot,
}
# These do not tell where their samples lie, so their published lists are read, by split.
_FROM_LISTS = {"GTSRB": _gtsrb, "OxfordIIITPet": _pets, "PCAM": _pcam}


def _contents(name: str, dataset: Any, split: str) -> Contents:
    if name in _FROM_LISTS:
        return _FROM_LISTS[name](dataset, split)
    if name in _CONTENTS:
        return _CONTENTS[name](dataset)
    if hasattr(dataset, "imgs"):
        return _pairs(dataset.imgs, _names(dataset))
    return _arrays(dataset) if hasattr(dataset, "data") else _loaded(dataset)


class _Indexed(ImageFiles):
    """Images inside a database, which only their data set can open."""

    def __init__(self, dataset: Any, request: Request) -> None:
        super().__init__([f"in {type(dataset).__name__}"] * len(dataset), request)
        self.dataset = dataset

    def open(self, row: int) -> Image.Image:
        image: Image.Image = self.dataset[row][0]
        return image


def raw_data(name: str, dataset: Any, split: str, request: Request) -> RawData:
    if name == "CelebA":
        return _celeba(dataset, request)
    images, labels, names = _contents(name, dataset, split)
    codes = np.asarray(labels, np.int64)
    names = idx.CLASSES.get(name.removeprefix("Q"), names)
    known = _distinct(names) if names else [str(n) for n in range(codes.max(initial=0) + 1)]
    field: Images
    if isinstance(images, np.ndarray):
        field = ImageArray(images, request)
    else:
        field = _Indexed(dataset, request) if images is None else ImageFiles(images, request)
    classes = Classes(Categorical(codes, known), request, ordered=bool(names), public=True)
    return RawData(field, classes, paths=images if isinstance(images, list) else None)


def _celeba(dataset: Any, request: Request) -> RawData:
    folder = Path(dataset.root, dataset.base_folder, "img_align_celeba")
    paths = [str(folder / file) for file in dataset.filename]
    tags = Tags.of_matrix(dataset.attr.numpy(), list(filter(None, dataset.attr_names)), request)
    people = Categorical.of(map(str, dataset.identity[:, 0].tolist()))
    return RawData(ImageFiles(paths, request), tags, {"identity": people}, paths)


def _distinct(names: Sequence[Any]) -> list[str]:
    """ImageNet lists synonyms for each class, and calls two of them crane."""
    firsts = [name[0] if isinstance(name, tuple) else str(name) for name in names]
    uses = Counter(normalize_name(name) for name in firsts if len(name) > 1)
    return [
        f"{name} ({n})" if uses[normalize_name(name)] > 1 else name for n, name in enumerate(firsts)
    ]
