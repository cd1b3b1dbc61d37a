"""Opening one of torchvision's sets, after downloading it once if it is not there."""

import inspect
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torchvision.datasets

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.named import staging
from endpoint_functions.data.named.catalog import CATALOG
from endpoint_functions.data.named.torchvision_contents import raw_data
from endpoint_functions.data.sources.fields import TrainTest
from endpoint_functions.data.sources.request import Request, data_root

# The constructors' arguments that `Data` passes on. A set's own name for one follows the colon.
_OPTIONS = {
    "EMNIST": ["split"],
    "DTD": ["partition"],
    "FGVCAircraft": ["annotation_level"],
    "Imagenette": ["version:size"],
    "INaturalist": ["version"],
    "LFWPeople": ["image_set"],
    "Omniglot": ["background"],
    "Places365": ["small"],
    "FakeData": ["samples:size", "image_size", "num_classes"],
}
_LIBRARIES = {"PCAM": "h5py", "LSUN": "lmdb"}
_LIBRARIES |= dict.fromkeys(("SVHN", "Flowers102", "StanfordCars", "ImageNet"), "scipy")
_BY_HAND = ("ImageNet", "FER2013", "LSUN", "LFWPeople", "StanfordCars")  # torchvision has no link
_ARCHIVES = (".tar", ".gz", ".tgz", ".zip")


def read(name: str, request: Request) -> TrainTest:
    if name in _LIBRARIES:
        require(_LIBRARIES[name], "datasets")
    entry, kind = CATALOG[name], getattr(torchvision.datasets, name)
    splits = [entry.train] if entry.test is None else [entry.train, entry.test]
    arguments = dict(entry.defaults)
    for option, _, own in (spelling.partition(":") for spelling in _OPTIONS.get(name, [])):
        if (value := request.option(option)) is not None:
            arguments[own or option] = value
    for option in ("size", "transform", "channels", "classes"):
        request.option(option)
    request.refuse_unused()  # before a long download

    def build(root: Path, download: bool) -> list[Any]:
        where: dict[str, Any] = (
            {"root": str(root)} if "root" in inspect.signature(kind).parameters else {}
        )
        if where and name not in _BY_HAND:
            where["download"] = download
        try:
            return [kind(**where, **arguments, **split) for split in splits]
        except ValueError as error:
            if not str(error).startswith("Unknown value"):
                raise
            raise FedspanError(f"{name}: {error}") from error

    train, *test = (
        raw_data(name, dataset, split.get("split", ""), request)
        for dataset, split in zip(_staged(name, request.root, build), splits, strict=True)
    )
    return train, test[0] if test else None


def _staged(name: str, given: str | None, build: Callable[[Path, bool], list[Any]]) -> list[Any]:
    root = data_root(given)

    def attempt() -> list[Any] | Exception:
        # ImageNet's constructor would unpack its archives in place, and with no lock.
        packed = name == "ImageNet" and not all(
            (root / e).exists() for e in ("train", "val", "meta.bin")
        )
        if packed or staging.is_unfinished(root, name):
            return FileNotFoundError("it is not unpacked")
        try:
            return build(root, False)
        except FedspanError:
            raise
        except Exception as error:  # each set has its own way to say that files are missing
            return error

    if not isinstance(found := attempt(), Exception):
        return found
    try:
        if name in _BY_HAND and name != "ImageNet":
            raise found
        with staging.downloading(root, name):
            if isinstance(found := attempt(), Exception):
                _fetch(name, root, build)
                found = build(root, False)
    except FedspanError:
        raise
    except Exception as error:
        fix = (
            f"Download it by hand, and lay it out as torchvision.datasets.{name} describes."
            if name in _BY_HAND
            else f"Where there is a network, run `fedspan data stage {name} --root {root}`, and "
            "copy that folder to the site if the disk is not shared."
        )
        raise FedspanError(
            f"{name} is not in {root}, and could not be fetched ({error}). {fix}"
        ) from error
    return found


def _fetch(name: str, root: Path, build: Callable[[Path, bool], list[Any]]) -> None:
    """Download beside `root` and then move in, so that a killed download leaves nothing there."""
    scratch = staging.scratch(root, name)
    if not staging.is_unfinished(root, name):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        for entry in root.iterdir():  # what was copied there by hand needs no download
            unpacked = name == "ImageNet" and entry.name in ("train", "val", "meta.bin")
            if unpacked or (entry.suffix in _ARCHIVES and entry.is_file()):
                (scratch / entry.name).symlink_to(entry.absolute())
        build(scratch, True)
        (scratch / ".complete").touch()
    _move(scratch, root)
    shutil.rmtree(scratch)


def _move(source: Path, target: Path) -> None:
    for entry in list(source.iterdir()):
        if entry.is_symlink() or entry.name == ".complete":
            continue
        if entry.is_dir() and (target / entry.name).is_dir():
            _move(entry, target / entry.name)
        else:
            entry.replace(target / entry.name)
