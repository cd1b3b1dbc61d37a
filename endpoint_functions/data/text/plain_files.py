"""Plain text files, as running text."""

import os
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.fields import RawData, TrainTest
from endpoint_functions.data.sources.files import suffix, text_blocks, walk
from endpoint_functions.data.sources.formats import TABLES, refuse_format
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.text.passages import Passages, cut
from endpoint_functions.data.text.store import TextStore

_ABOUT_THE_DATA = ("readme", "license", "licence")


def read(request: Request) -> TrainTest:
    return request.each_split(lambda path: _running_text(path, request))


def _running_text(path: Path, request: Request) -> RawData:
    files, owners = list(walk(path)), array("q")
    if path.is_dir():
        if any(suffix(file) in (".jsonl", ".ndjson", ".parquet", ".pq") for file in files):
            request.warn(
                "the tables among the text files are not used. To learn from them, keep them in "
                "a folder of their own, and name that as the data"
            )
        files = [file for file in files if not _is_note(file)]

    def passages() -> Iterator[str]:
        for number, file in enumerate(files):
            refuse_format(file)
            for passage in cut(text_blocks(file, request.encoding), request):
                owners.append(number)
                yield passage

    texts = TextStore(passages())
    if not len(texts):
        raise FedspanError(f"{path} holds no text. Check the path.")
    column = Categorical(np.array(owners), [os.path.relpath(file, path) for file in files])
    return RawData(Passages(texts, request), None, {"file": column}, [files[n] for n in owners])


def _is_note(file: str) -> bool:
    return suffix(file) in (*TABLES, ".json") or Path(file).stem.casefold() in _ABOUT_THE_DATA
