"""Finding a data set's files among what else people keep in a folder, and opening them."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from endpoint_functions.common.errors import FedspanError

_STRAY = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r"}
_STRAY |= {"$recycle.bin", "system volume information", "lost+found"}
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation", "dev")  # the first one found is used


class OptionNeededError(FedspanError):
    """A file can be read only with this option of `Data`."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


def is_stray(name: str) -> bool:
    """Whether an operating system or an editor left this entry behind."""
    return name.startswith((".", "~$")) or name.endswith("~") or name.casefold() in _STRAY


def entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if not is_stray(name)]  # noqa: PTH208


def walk(path: Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Every file at or under `path`, in the same order on every machine."""
    if not path.is_dir():
        yield str(path)
        return
    real = os.path.realpath(path)
    if real in above:
        raise FedspanError(f"{path} is a link to a folder that contains it. Remove the link.")
    with os.scandir(path) as listing:
        found = sorted(
            (entry.name, entry.is_dir()) for entry in listing if not is_stray(entry.name)
        )
    for name, is_folder in found:
        if is_folder:
            yield from walk(path / name, (*above, real))
        else:
            yield f"{path}{os.sep}{name}"


def suffix(file: str | Path) -> str:
    """The lower-case suffix that gives the format: ".csv" for "A.CSV" and for "a.csv.gz"."""
    return os.path.splitext(str(file).lower().removesuffix(".gz"))[1]  # noqa: PTH122


@contextmanager
def open_text(
    file: str | Path, newline: str | None = None, encoding: str = "utf-8"
) -> Iterator[TextIO]:
    """A text file, gzipped if its suffix says so. Readers pass `Request.encoding`."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    opener = gzip.open if str(file).lower().endswith(".gz") else open
    try:
        with opener(file, "rt", encoding=codec, newline=newline) as text:
            yield text
    except UnicodeError:
        raise not_text(file, encoding) from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise FedspanError(f"{file} is cut short or is not a gzip file. Copy it again.") from None


def not_text(file: str | Path, encoding: str = "utf-8") -> FedspanError:
    return OptionNeededError(
        f"{file} is not {encoding.upper()} text. Name its encoding, as in "
        'Data(encoding="cp1252") for Excel on Windows or "utf-16", or save it again as UTF-8.',
        "encoding",
    )


def own_splits(path: Path, among: list[Path] | None = None) -> tuple[Path, Path | None]:
    """The training and test entries of a folder, be they files or folders."""
    if not path.is_dir():
        return path, None
    found = among or entries(path)

    def named(names: tuple[str, ...]) -> Path | None:
        for name in names:
            matches = [entry for entry in found if entry.name.casefold().split(".")[0] == name]
            matches = [entry for entry in matches if entry.is_dir()] or matches
            if len(matches) > 1:
                raise FedspanError(f"both {matches[0]} and {matches[1]} exist. Name one of them.")
            if matches:
                return matches[0]
        return None

    train, test = named(_TRAIN), named(_TEST)
    if train is None:
        if test is not None and test.is_file():
            raise FedspanError(
                f"{path} has {test.name} but no train file. Name both: Data(FILE, test=FILE)."
            )
        return path, None
    # Among cat/ and dog/, a folder of pictures of trains is a class.
    lone = test is None and train.is_dir() and not any(entry.is_dir() for entry in entries(train))
    if lone and sum(entry.is_dir() for entry in found) > 1:
        return path, None
    return train, test


def text_blocks(file: str | Path, encoding: str = "utf-8") -> Iterator[str]:
    """A file's text, a bounded block at a time."""
    with open_text(file, encoding=encoding) as stream:
        while block := stream.read(2**20):
            if "\0" in block:  # a binary file would be learned from as if it were prose
                raise not_text(file, encoding)
            yield block


def listed_names(file: Path, encoding: str = "utf-8") -> list[str]:
    lines = "".join(text_blocks(file, encoding)).replace("\\", "/").splitlines()
    return [line.strip().casefold() for line in lines if line.strip()]


def child(folder: Path | None, *names: str) -> Path | None:
    """The entry with the first of these names, in any letter case."""
    inside = entries(folder) if folder and folder.is_dir() else []
    found = {entry.name.casefold(): entry for entry in inside}
    return next((found[name] for name in names if name in found), None)
