"""Telling the two formats of boxes apart."""

from endpoint_functions.data.images import coco, voc
from endpoint_functions.data.sources.fields import TrainTest
from endpoint_functions.data.sources.files import suffix, walk
from endpoint_functions.data.sources.request import Request, located


def read(request: Request) -> TrainTest:
    path = located(request)
    is_voc = path.is_dir() and any(suffix(file) == ".xml" for file in walk(path))
    return voc.read(path, request) if is_voc else coco.read(path, request)
