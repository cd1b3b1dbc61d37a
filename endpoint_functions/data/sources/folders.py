"""Files in folders: finding the samples among them, and their classes in the folders' names."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Json
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import Field
from endpoint_functions.data.sources.files import entries, suffix, walk
from endpoint_functions.data.sources.formats import TABLES, refuse_format
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.survey.disclosure import CLASSES_STAY, FEW_CLASSES
from endpoint_functions.data.targets.fields import Classes, NamedTargets, from_cells, refuse_missing

# What people keep beside their samples. Any other file may be a sample, so it is not passed over.
_NOTES = {*TABLES, ".txt", ".md", ".rst", ".pdf", ".doc", ".docx", ".html", ".log", ".json", ".xml"}
_NOTES |= {".yaml", ".yml", ".toml", ".ini", ".db", ".xmp", ".aae", ".lnk", ".url", ".identifier"}
_NOTES |= {".py", ".ipynb", ".sh", ".md5", ".sha256", ".bak", ".tmp"}
_NOTES |= {"readme", "license", "licence"}


def split_files(folder: Path, suffixes: Sequence[str]) -> tuple[list[str], list[str]]:
    """The samples at or under `folder`, and the other files there that are not notes."""
    samples, others = [], []
    for file in walk(folder):
        if suffix(file) in suffixes:
            samples.append(file)
        elif (suffix(file) or Path(file).name.lower()) not in _NOTES:
            refuse_format(file)
            others.append(file)
    return samples, others


def samples_under(folder: Path, suffixes: Sequence[str], what: str) -> list[str]:
    samples, others = split_files(folder, suffixes)
    if others:
        raise FedspanError(
            f"{others[0]} lies among the {what}, but its suffix is not one of "
            f"{' '.join(suffixes)}. Rename it, or move it out."
        )
    return samples


def folder_labels(names: Iterable[str], folder: Path, request: Request) -> Field[Any]:
    """The targets, from the name of each sample's subfolder of `folder`."""
    labels = from_cells(names, request)
    if isinstance(labels, NamedTargets):
        refuse_missing(labels, "a subfolder's", request)
    has_table = any(suffix(entry) in TABLES for entry in entries(folder))
    if has_table and isinstance(labels, Classes) and "classes" not in request.options:
        request.warn(
            "the classes are the subfolders' names, and the table beside them is not used. If it "
            "has the labels, name it as the data; if not, confirm with Data(classes=True)"
        )
        if len(labels.names.names) > FEW_CLASSES:
            return _PerhapsPeople(labels.names, request)
    return labels


class _PerhapsPeople(Classes):
    """Many folders beside a table are as likely to be a folder for each person."""

    def summarize(self, rows: Rows) -> Json:
        return {"withheld": {CLASSES_STAY: 1}}
