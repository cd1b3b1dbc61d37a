"""Telling the two formats of boxes apart."""

from endpoint_functions.data.images import coco, voc
from endpoint_functions.data.sources.fields import TrainTest
from endpoint_functions.data.sources.files import suffix, walk
from endpoint_functions.data.sources.formats import refuse_yolo
from endpoint_functions.data.sources.request import Request, located


def read(request: Request) -> TrainTest:
    path = located(request)
    found = set(map(suffix, walk(path))) if path.is_dir() else set()
    if not found & {".xml", ".json"}:
        refuse_yolo(path)
    return voc.read(path, request) if ".xml" in found else coco.read(path, request)
