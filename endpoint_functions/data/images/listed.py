"""Images that a table or a LEAF file names, wherever under their folder they lie."""

import os
from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from pathlib import Path

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.files import suffix, walk
from endpoint_functions.data.sources.formats import IMAGES, refuse_format
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import text
from endpoint_functions.data.tables.chunks import Chunk, chunks
from endpoint_functions.data.tables.labels import TableLabels
from endpoint_functions.data.tables.reader import Groups

_TRIED_NAMES = 50


def read_listed(
    rows: Iterable[Chunk], column: str, labels: TableLabels, request: Request
) -> RawData:
    groups, paths, finder = Groups(request), [], None
    for chunk in rows:
        finder = finder or Finder(chunk.file, request)
        paths += finder.find_column(chunk, column)
        labels.add(chunk)
        groups.add(chunk)
    from endpoint_functions.data.images.decoding import ImageFiles  # a site may lack Pillow

    return RawData(ImageFiles(paths, request), labels.field(), groups.columns(), paths)


def image_column(first: Chunk, request: Request, search: bool = False) -> str | None:
    """The one whose cells end as images do. With `search` or `images`, they need no suffix."""
    taken = {*map(normalize_name, request.names("ignore")), *request.grouping}
    free = {name: cells for name, cells in first.columns.items() if name not in taken}
    found = [name for name in free if suffix(text(free[name][0])) in (*IMAGES, ".dcm", ".nii")]
    if len(found) > 1:
        raise FedspanError(
            f"{first.file}: both {found[0]!r} and {found[1]!r} name images. Leave one out with "
            "Data(ignore=[...])."
        )
    if found or not (search or request.option("images")):
        return next(iter(found), None)
    finder = Finder(first.file, request)
    for name, cells in free.items():
        names = set(map(text, cells[:_TRIED_NAMES]))
        # A label or an age may be an image's name by chance, but it repeats.
        if 2 * len(names) > min(len(cells), _TRIED_NAMES) and all(map(finder.find, names)):
            return name
    return next(iter(free), None) if request.option("images") else None  # its row is then named


def image_paths(table: Path, request: Request) -> list[str]:
    """The images that a table names, in its order. It need not have labels."""
    rows = chunks(table, request)
    first = next(rows)
    if (column := image_column(first, request, search=True)) is None:
        raise FedspanError(
            f"this model reads images, so exactly one column of {table} must name image files. "
            "Add one, or name their folder with Data(images=...)."
        )
    finder = Finder(first.file, request)
    return [path for chunk in chain([first], rows) for path in finder.find_column(chunk, column)]


class Finder:
    """Looks in the folder that the option `images` names, by default the list's own."""

    def __init__(self, listing: Path, request: Request) -> None:
        self.folder = listing.parent / Path(request.option("images", ".")).expanduser()

    def find(self, written: str) -> list[str]:
        """The files that this name could mean."""
        name = written.replace("\\", "/")
        direct = os.path.join(self.folder, name)  # noqa: PTH118
        if os.path.isfile(direct):  # noqa: PTH113
            refuse_format(direct)
            return [direct]
        found = self._by_name.get(name.rpartition("/")[2].casefold(), [])
        ending = f"/{name}".casefold()
        exact = [file for file in found if file.casefold().endswith(ending)]
        return exact or [file for file in found if self._may_have_moved(file, name)]

    def find_column(self, chunk: Chunk, column: str) -> list[str]:
        paths = []
        for index, cell in enumerate(chunk.columns[column]):
            found = self.find(text(cell))
            if len(found) != 1:
                raise chunk.error(index, column, self.problem(found))
            paths += found
        return paths

    def problem(self, found: list[str]) -> str:
        count = "several images have" if found else "no image has"
        return (
            f"{count} this name under {self.folder}. Write the path from there, or name the "
            "images' folder with Data(images=...)."
        )

    def _may_have_moved(self, file: str, name: str) -> bool:
        """A list may have another machine's folders. But if the folder that it gives is here and
        lacks the image, one of that name in another folder is somebody else's.
        """
        folder = name.rpartition("/")[0].rpartition("/")[2].casefold()
        return folder not in self._folders or folder in _parents(file, self.folder)

    @cached_property
    def _folders(self) -> set[str]:
        return {folder for file in walk(self.folder) for folder in _parents(file, self.folder)}

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        other = None
        for file in walk(self.folder):
            name = file.rpartition(os.sep)[2].casefold()
            if suffix(name) in IMAGES:
                for key in (name, name.rpartition(".")[0]):
                    index.setdefault(key, []).append(file)
            elif suffix(name) in (".dcm", ".nii"):
                other = file
        if other and not index:
            refuse_format(other)
        return index


def _parents(file: str, top: Path) -> list[str]:
    return [name.casefold() for name in Path(file).relative_to(top).parts[:-1]]
