"""What is measured of a sample that is not a table's row. Each measure becomes a column."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import singledispatch
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.arrays.field import Arrays
from endpoint_functions.data.audio.sound_files import SoundFiles, wave_length
from endpoint_functions.data.audio.spectrograms import RATE
from endpoint_functions.data.audio.speech import Transcripts
from endpoint_functions.data.custom.dataset import UserDataset
from endpoint_functions.data.images.field import Images
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import Field, RawData
from endpoint_functions.data.targets.fields import NamedTargets, Tags, Values
from endpoint_functions.data.text.dialogues import Dialogues
from endpoint_functions.data.text.passages import Texts
from endpoint_functions.data.text.token_files import Tokens
from endpoint_functions.objectives.batches import inputs_and_targets
from endpoint_functions.statistics.columns import Block, ColumnStore

LABEL = "label"
MOST_FEATURES = 100
"""A vector up to this long is described feature by feature, and anything else as a whole."""
_BLOCK = 256

Measures = Mapping[str, Block]


def add_samples(store: ColumnStore, raw: RawData, rows: Rows, owners: Rows | None) -> None:
    store.labels.add(LABEL)
    targets = raw.targets
    named = isinstance(targets, NamedTargets) and "most" in targets.summarize(
        rows
    )  # as in a survey
    blocks = [rows[start : start + _BLOCK] for start in range(0, len(rows), _BLOCK)]
    for block, columns in zip(blocks, _of_inputs(raw.inputs, blocks), strict=True):
        if targets is not None:
            columns = {**columns, **_measure(targets, block)}
        whose = None if owners is None else owners[block]
        store.add(len(block), columns, [LABEL] if named else [], whose)
        if isinstance(targets, _LISTS):
            starts, stops = targets.ends[block], targets.ends[block + 1]
            codes = (targets.names.codes[place] for place in chain(*map(range, starts, stops)))
            texts = [targets.names.names[code] for code in codes]
            store.add_lists(LABEL, texts, stops - starts, named)


def _of_inputs(inputs: Field[Any], blocks: list[Rows]) -> Iterator[Measures]:
    if not (isinstance(inputs, UserDataset) and inputs.streams):
        yield from (_measure(inputs, block) for block in blocks)
        return
    stream = enumerate(inputs.dataset)
    for block in blocks:
        wanted = set(block.tolist())
        yield _of_samples(islice((sample for row, sample in stream if row in wanted), len(block)))


@singledispatch
def _measure(field: Field[Any], rows: Rows) -> Measures:
    """Its class, if it has one. Masks and episodes have no measure."""
    labels = field.labels
    if labels is None:
        return {}
    return {LABEL: [labels.names[code] for code in labels.codes[rows].tolist()]}


@_measure.register
def _(field: Images, rows: Rows) -> Measures:
    images = (image for batch in field.read(rows) for image in batch)
    return _columns(
        {
            "height": image.shape[1],
            "width": image.shape[2],
            "brightness": float(image.double().mean()),
        }
        | {"colour": float((image != image[0]).any())}
        for image in images
    )


@_measure.register(Texts)
@_measure.register(Transcripts)
def _(field: Texts[Any] | Transcripts, rows: Rows) -> Measures:
    return _columns(map(_lengths, field.read(rows)))


@_measure.register
def _(field: Dialogues, rows: Rows) -> Measures:
    return _columns(
        {"turns": len(turns), **_lengths(" ".join(turn["content"] for turn in turns))}
        for turns in field.read(rows)
    )


@_measure.register
def _(field: Tokens, rows: Rows) -> Measures:
    return _columns({"tokens": len(window)} for window in field.read(rows))


@_measure.register(SoundFiles)
def _(field: SoundFiles[Any], rows: Rows) -> Measures:
    return _columns({"seconds": wave_length(field.paths[row]) / RATE} for row in rows.tolist())


@_measure.register
def _(field: Arrays, rows: Rows) -> Measures:
    step = max(1, 2**20 // math.prod(field.array.shape[1:]))
    parts = (field.array[rows[start : start + step]] for start in range(0, len(rows), step))
    return _columns(_of_numbers("input", sample) for part in parts for sample in part)


@_measure.register
def _(field: UserDataset, rows: Rows) -> Measures:
    return _of_samples(field.dataset[row] for row in rows.tolist())


@_measure.register
def _(field: Values, rows: Rows) -> Measures:
    return _columns(_of_numbers(LABEL, values) for values in field.read(rows))


@_measure.register(Tags)
def _counts(field: "Tags | Boxes", rows: Rows) -> Measures:
    return {"tags" if isinstance(field, Tags) else "boxes": field.ends[rows + 1] - field.ends[rows]}


_LISTS: "tuple[type[Tags | Boxes], ...]" = (Tags,)
with suppress(ModuleNotFoundError):  # boxes need Pillow, which a site of tables may lack
    from endpoint_functions.data.images.boxes import Boxes, DetectionImages

    _LISTS = Tags, Boxes
    _measure.register(Boxes, _counts)
    _measure.register(DetectionImages, lambda field, rows: _measure(field.files, rows))


def _of_samples(samples: Iterable[Any]) -> Measures:
    return _columns(map(_of_sample, samples))


def _of_sample(sample: Any) -> dict[str, float]:
    """Of a Dataset's sample, the parts that are numbers, and the lengths of its texts."""
    try:
        inputs, target = inputs_and_targets(sample)
    except FedspanError:
        inputs, target = sample, None
    if isinstance(inputs, list | tuple):
        inputs = {f"input {place}": part for place, part in enumerate(inputs[:MOST_FEATURES])}
    parts = {**(inputs if isinstance(inputs, Mapping) else {"input": inputs}), LABEL: target}
    found: dict[str, float] = {}
    for name, part in parts.items():
        if isinstance(part, Tensor) and not part.is_complex():
            part = part.detach().cpu().to_dense().double().numpy()
        if isinstance(part, str):
            found[f"{name} characters"] = len(part)
        elif isinstance(part, np.ndarray | np.generic | int | float):
            found |= _of_numbers(str(name), np.asarray(part))
    return found


def _of_numbers(name: str, values: NDArray[Any]) -> dict[str, float]:
    if values.dtype.kind not in "biuf" or not values.size:
        return {}
    if values.size == 1:
        return {name: float(values.item())}
    if values.ndim == 1 and values.size <= MOST_FEATURES:
        return {f"{name}[{place}]": value for place, value in enumerate(values.tolist())}
    moments = {f"{name} mean": float(values.mean()), f"{name} deviation": float(values.std())}
    return {f"{name} size": values.size, **moments}


def _lengths(text: str) -> dict[str, float]:
    return {"characters": len(text), "words": len(text.split())}


def _columns(samples: Iterable[Mapping[str, float]]) -> Measures:
    listed = list(samples)
    names = dict.fromkeys(name for sample in listed for name in sample)
    return {name: np.array([sample.get(name, np.nan) for sample in listed]) for name in names}
