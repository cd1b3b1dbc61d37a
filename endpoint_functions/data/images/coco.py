"""COCO's boxes: one JSON file for each split."""

from pathlib import Path
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.images.boxes import CROWD, PLAIN, Box, BoxCollector
from endpoint_functions.data.images.listed import Finder
from endpoint_functions.data.sources.fields import RawData, TrainTest
from endpoint_functions.data.sources.files import child, entries, own_splits, suffix
from endpoint_functions.data.sources.names import Categorical, class_name, normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.chunks import read_json


def read(path: Path, request: Request) -> TrainTest:
    if path.is_file():
        return _source(path, request), None
    if not _annotations(path):
        train, test = own_splits(path)
        return _source(_one(train), request), _source(_one(test), request) if test else None
    if len(files := _annotations(path)) == 1:
        return _source(files[0], request), None
    tested = next((word for word in ("test", "val") if _named(files, word)), None)
    source = _source(_one(path, "train"), request, "train")
    return source, _source(_one(path, tested), request, tested) if tested else None


def _annotations(folder: Path) -> list[Path]:
    found = entries(child(folder, "annotations") or folder) if folder.is_dir() else []
    files = [entry for entry in found if suffix(entry) == ".json"]
    return _named(files, "instances") or files  # not its captions or keypoints


def _named(files: list[Path], word: str) -> list[Path]:
    return [file for file in files if word in file.name.casefold()]


def _one(folder: Path, word: str = "") -> Path:
    files = _named(_annotations(folder), word)
    if len(files) != 1:
        raise FedspanError(
            f"cannot tell which file in {folder} has the boxes. Detection reads Pascal VOC (XML) "
            "and COCO (JSON); name the JSON files with Data(FILE, test=FILE)."
        )
    return files[0]


def image_paths(file: Path, request: Request) -> list[str]:
    """Those of a file that need not have annotations, in its order."""
    content, finder = read_json(file, request.encoding), _finder(file, request)
    try:
        return [
            _image_path(image["file_name"], finder, "", f"{file}, image {number}")
            for number, image in enumerate(content["images"], 1)
        ]
    except (AttributeError, KeyError, TypeError):
        raise FedspanError(f"{file} needs COCO's list of images, each with a file_name.") from None


def _finder(file: Path, request: Request) -> Finder:
    return Finder(file.parent if file.parent.name.casefold() == "annotations" else file, request)


def _image_path(name: str, finder: Finder, split: str, where: str) -> str:
    found = finder.find(name)
    found = [path for path in found if split in Path(path).parent.name.casefold()] or found
    if len(found) != 1:
        raise FedspanError(f"{where}: {finder.problem(found)}")
    return found[0]


def _source(file: Path, request: Request, split: str = "") -> RawData:
    content, collector = read_json(file, request.encoding), BoxCollector(request)
    finder = _finder(file, request)
    owners: dict[str, list[str]] = {name: [] for name in request.grouping if name != "folder"}
    place = "the file"
    try:
        names = {category["id"]: category["name"] for category in content["categories"]}
        boxes: dict[Any, list[Box]] = {image["id"]: [] for image in content["images"]}
        if len(boxes) < len(content["images"]):
            raise FedspanError(f"{file}: two images have the same id. Give each its own.")
        if any(names[category["id"]] != category["name"] for category in content["categories"]):
            raise FedspanError(f"{file}: two categories have the same id. Give each its own.")
        for number, annotation in enumerate(content["annotations"], 1):
            place = f"annotation {number}"
            left, top, width, height = map(float, annotation["bbox"])
            sort = CROWD if int(annotation.get("iscrowd") or 0) else PLAIN
            corners = [left, top, left + width, top + height]
            boxes[annotation["image_id"]].append((names[annotation["category_id"]], corners, sort))
        used = {annotation["category_id"] for annotation in content["annotations"]}
        if len({names[number] for number in used}) < len(used):
            request.warn(
                "categories with different ids have the same name, and count as one class. To "
                "keep them apart, rename them in the COCO file"
            )
        for number, image in enumerate(content["images"], 1):
            place = f"image {number}"
            path = _image_path(image["file_name"], finder, split, f"{file}, {place}")
            size = float(image.get("width") or 0), float(image.get("height") or 0)
            collector.add(path, size, boxes[image["id"]], f"{file}, {place}")
            for name, values in owners.items():
                keys = {
                    normalize_name(key): value for key, value in image.items() if value is not None
                }
                if name not in keys:
                    raise FedspanError(f"{file}, {place}: it has no {name!r} to group it by.")
                values.append(class_name(keys[name]))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise FedspanError(
            f"{file}: {place} is not as COCO has it. It needs categories (id, name), images (id, "
            "file_name) and annotations (a listed image_id and category_id, and a bbox of four "
            "numbers)."
        ) from None
    return collector.source({n: Categorical.of(values) for n, values in owners.items()}, file)
