"""Data sets by name: the shipped digits, and torchvision's image-classification sets."""

from pathlib import Path

import numpy as np

from endpoint_functions.common.errors import FedspanError, did_you_mean
from endpoint_functions.common.names import import_by_name
from endpoint_functions.data.images.field import ImageArray
from endpoint_functions.data.named import idx
from endpoint_functions.data.named.catalog import CATALOG
from endpoint_functions.data.sources.fields import RawData, TrainTest
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.request import Request, data_root
from endpoint_functions.data.targets.fields import Classes

# "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI
# Machine Learning Repository: the 1,797 samples that scikit-learn ships, in its file, unchanged.
DIGITS = Path(__file__).with_name("digits.csv.gz")


def names() -> list[str]:
    return ["digits", *CATALOG]


def _spelled(name: str) -> str | None:
    key = name.casefold().replace("-", "").replace("_", "")
    return next((known for known in names() if known.casefold() == key), None)


def knows(name: str) -> bool:
    return _spelled(name) is not None


def read(request: Request) -> TrainTest:
    name = _spelled(request.source)
    assert name is not None
    if request.target not in (None, CATALOG[name].target if name in CATALOG else "classes"):
        raise FedspanError(f"{name} has no {request.target} to predict. Choose another objective.")
    if name == "digits":
        table = np.loadtxt(DIGITS, np.uint8, delimiter=",")
        classes = Classes(Categorical(table[:, 64].astype(np.int64), list("0123456789")), request)
        return RawData(ImageArray(table[:, :64].reshape(-1, 8, 8), request, 16), classes), None
    # Importing torchvision would double a worker's start-up.
    splits: TrainTest | None = idx.read(name, request)
    return splits or import_by_name(__package__, "torchvision_sets:read")(name, request)


def stage(name: str, root: str | None = None) -> Path:
    """Download a data set unless it is there, check that it opens, and return its root."""
    if not knows(name):
        raise FedspanError(
            f"there is no data set named {name!r}.{did_you_mean(name, names())} "
            f"The names are: {', '.join(names())}."
        )
    read(Request(name, root))
    return DIGITS.parent if _spelled(name) == "digits" else data_root(root)
