"""A table as a source: each row is a sample, or names the image that is one."""

from itertools import chain
from pathlib import Path
from typing import cast

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.images.folder import has_classes, read_classes
from endpoint_functions.data.images.listed import image_column, read_listed
from endpoint_functions.data.sources.fields import RawData, TrainTest
from endpoint_functions.data.sources.files import entries, own_splits, suffix
from endpoint_functions.data.sources.formats import TABLES, refuse_yolo
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.chunks import Table
from endpoint_functions.data.tables.columns import Columns
from endpoint_functions.data.tables.identifiers import refuse_identifiers, with_whole_patients
from endpoint_functions.data.tables.labels import TableLabels
from endpoint_functions.data.tables.reader import read_columns


def read(request: Request) -> TrainTest:
    return request.each_split(lambda path: read_table(path, request))


def read_image_folder(request: Request) -> TrainTest:
    """Its labels are a table that lies in it, or else its subfolders."""
    path = request.path
    if not path.is_dir():
        raise FedspanError(f"{path} is one image. Name the folder that has a subfolder a class.")
    tables = [entry for entry in entries(path) if suffix(entry) in TABLES]
    wants_table = request.target in ("tags", "survival") or "label" in request.options
    if not tables:
        refuse_yolo(path)
    if not tables or (not wants_table and has_classes(own_splits(path)[0])):
        return request.each_split(lambda folder: read_classes(folder, request))
    train, test = own_splits(path, tables)
    if train == path and len(tables) > 1:
        raise FedspanError(f"{path} has several tables. Name the one with the labels as the data.")
    source = read_table(tables[0] if train == path else train, request, among_images=True)
    return source, None if test is None else read_table(test, request, among_images=True)


def read_table(path: Path, request: Request, among_images: bool = False) -> RawData:
    table = Table(path, request)
    stream = with_whole_patients(table, request)
    first = next(stream)
    taken = [*first.listed("ignore", request), *request.grouping]
    images = image_column(first, request, search=among_images and request.rules > 1)
    if images is None:
        if among_images:
            request.warn(
                f"no column of {path.name} names the images beside it, so the table's own columns "
                "are learned from. If the images lie elsewhere, give Data(images=...)"
            )
        raw = read_columns(table, first, chain([first], stream), taken)
        refuse_identifiers(first, request, cast(Columns, raw.inputs).numeric)
        raw.keyed_by = list(first.columns) if request.wants_row_keys else ()
        return raw
    labels = TableLabels(first, request, [*taken, images], all_flags=True)
    return read_listed(chain([first], stream), images, labels, request)
