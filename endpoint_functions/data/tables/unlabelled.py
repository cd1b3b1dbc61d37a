"""A table to predict for. The model says which columns are read, and as what."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Preprocessor
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.request import Request, located
from endpoint_functions.data.tables.chunks import Table
from endpoint_functions.data.tables.encoders import TableEncoder
from endpoint_functions.data.tables.frames import is_frame, with_frames
from endpoint_functions.data.tables.inputs import InputsBuilder
from endpoint_functions.data.tables.numbers import Kind

# The same `Data` may have served for training.
_FOR_TRAINING = (
    "label",
    "classes",
    "soft",
    "uncertain",
    "time",
    "event",
    "ignore",
    "categorical",
    "missing",
    "scale",
)


def read(request: Request, preprocessor: Preprocessor) -> RawData:
    """Every row in order, without targets. Gaps are filled, and other columns are passed over.

    The source is a path, a DataFrame, a function that returns one, or a list of records.
    """
    encoder = preprocessor.encoder(TableEncoder)
    request.asked.update(_FOR_TRAINING)
    if not isinstance(request.source, str):
        request = _in_memory(request)
    path = next(iter(request.frames)) if request.frames else located(request)
    kinds: dict[str, Kind] = dict.fromkeys(encoder.columns, "numbers")
    kinds |= {name: "text" for name, known in encoder.categories.items() if known}
    stream = iter(Table(path, request, expected=kinds))
    first = next(stream)
    for name in kinds:
        first.column(name)
    inputs = InputsBuilder(kinds, request, model=encoder)
    for chunk in chain([first], stream):
        inputs.add(chunk)
    return RawData(inputs.field(path))


def _in_memory(request: Request) -> Request:
    value = request.source() if callable(request.source) else request.source
    if isinstance(value, list) and all(isinstance(record, Mapping) for record in value):
        return replace(request, frames={Path("the list"): value})
    if not is_frame(value):
        raise FedspanError(
            "this model was trained on a table, so it needs a table's path, a DataFrame or a list "
            f"of dicts, not this {type(value).__name__}."
        )
    return with_frames(request, value)
