"""Plain text files, as running text."""

import gzip
import os
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from endpoint_functions.data.files import suffix, walk
from endpoint_functions.data.passages import Passages, cut
from endpoint_functions.data.readers import TABLES, refuse_format
from endpoint_functions.data.source import Coded, Request, Source, Splits
from endpoint_functions.data.text_store import TextStore
from endpoint_functions.errors import FedspanError

_ABOUT_THE_DATA = ("readme", "license", "licence")


def read(request: Request) -> Splits:
    return request.each_split(lambda path: _running_text(path, request))


def pieces(file: str | Path) -> Iterator[str]:
    """A file's text, a bounded piece at a time."""
    opener = gzip.open if str(file).lower().endswith(".gz") else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as stream:
            while piece := stream.read(2**20):
                if "\0" in piece:
                    raise UnicodeError
                yield piece
    except UnicodeError:
        raise FedspanError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise FedspanError(f"{file} is cut short or is not a gzip file. Copy it again.") from None


def _running_text(path: Path, request: Request) -> Source:
    files, owners = list(walk(path)), array("q")
    if path.is_dir():
        files = [file for file in files if not _is_note(file)]

    def passages() -> Iterator[str]:
        for number, file in enumerate(files):
            refuse_format(file)
            for passage in cut(pieces(file), request):
                owners.append(number)
                yield passage

    texts = TextStore(passages())
    if not len(texts):
        raise FedspanError(f"{path} holds no text. Check the path.")
    column = Coded(np.array(owners), [os.path.relpath(file, path) for file in files])
    return Source(Passages(texts, request), None, {"file": column}, [files[n] for n in owners])


def _is_note(file: str) -> bool:
    return suffix(file) in (*TABLES, ".json") or Path(file).stem.casefold() in _ABOUT_THE_DATA
