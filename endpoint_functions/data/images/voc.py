"""Pascal VOC's boxes: an XML file for each image, in VOC's folders or beside the images."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.images.boxes import DIFFICULT, PLAIN, Box, BoxCollector
from endpoint_functions.data.images.layouts import by_stem, pairs, voc_lists
from endpoint_functions.data.sources.fields import RawData, TrainTest
from endpoint_functions.data.sources.files import child, listed_names, own_splits, text_blocks
from endpoint_functions.data.sources.formats import IMAGES
from endpoint_functions.data.sources.request import Request

LARGEST_XML = 2**24


def read(folder: Path, request: Request) -> TrainTest:
    if lists := voc_lists(folder, "main"):
        source = _source(folder, lists[0], request)
        return source, _source(folder, lists[1], request) if lists[1] else None
    train, test = own_splits(folder)
    return _source(train, None, request), _source(test, None, request) if test else None


def _source(folder: Path, listing: Path | None, request: Request) -> RawData:
    images = by_stem(child(folder, "jpegimages", "images") or folder, IMAGES)
    notes = by_stem(child(folder, "annotations", "labels") or folder, (".xml",))
    stems = (
        listed_names(listing, request.encoding) if listing else sorted(images.keys() | notes.keys())
    )
    collector = BoxCollector(request)
    for image, file in zip(
        *pairs(stems, images, notes, "XML file", listing or folder), strict=True
    ):
        root = _parsed(file, request)
        width, height = (_number(root, f"size/{side}", file, 0) for side in ("width", "height"))
        collector.add(image, (width, height), _boxes(root, file), file)
    return collector.source({}, folder)


def _parsed(file: str, request: Request) -> ElementTree.Element:
    if Path(file).stat().st_size > LARGEST_XML:
        raise FedspanError(f"{file} is over {LARGEST_XML // 2**20} MiB, the limit for an XML file.")
    try:
        if "encoding" in request.options:
            root = ElementTree.fromstring("".join(text_blocks(file, request.encoding)))
        else:  # XML states its own
            root = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise FedspanError(
            f"{file} is not valid XML ({error}). Repair it, or name its encoding with "
            "Data(encoding=...)."
        ) from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise FedspanError(f"{file} is not a Pascal VOC file, whose root is <annotation>.")
    return root


def _boxes(root: ElementTree.Element, file: str) -> Iterator[Box]:
    for number, box in enumerate(root.findall("object"), 1):
        where = f"{file}, box {number}"
        left, top, right, bottom = (
            _number(box, f"bndbox/{side}", where) for side in ("xmin", "ymin", "xmax", "ymax")
        )
        difficult = box.findtext("difficult", "").strip().lower() in ("1", "true")
        # VOC numbers pixels from 1, and a box includes its last one.
        corners = [left - 1, top - 1, right, bottom]
        yield box.findtext("name"), corners, DIFFICULT if difficult else PLAIN


def _number(
    parent: ElementTree.Element, path: str, where: str, absent: float | None = None
) -> float:
    text = parent.findtext(path, "").strip()
    if not text and absent is not None:
        return absent
    try:
        return float(text)
    except ValueError:
        raise FedspanError(
            f"{where}: <{path.rpartition('/')[2]}> must hold a number, with a point as its "
            "decimal mark. Correct it."
        ) from None
