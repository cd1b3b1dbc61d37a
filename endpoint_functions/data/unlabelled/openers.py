"""Opening samples that have no labels, for a trained model to predict."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.names import import_by_name
from endpoint_functions.data.description import Data, parts_of, recipe_of
from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Batch, Rows
from endpoint_functions.data.sources.fields import RawData
from endpoint_functions.data.sources.files import OptionNeededError, suffix
from endpoint_functions.data.sources.formats import TABLES
from endpoint_functions.data.sources.request import Request

# By the kind of the model's inputs: a function (request, preprocessor) -> RawData with no targets.
OPENERS = {
    "table": "tables.unlabelled:read",
    "arrays": "unlabelled.media:read_arrays",
    "images": "unlabelled.media:read_images",
    "scenes": "unlabelled.media:read_scenes",
    "documents": "unlabelled.media:read_documents",
    "clips": "unlabelled.media:read_clips",
    "utterances": "unlabelled.media:read_utterances",
}
# So that the `Data` that a run trained on can be given as it is.
_FOR_TRAINING = ("label", "classes", "uncertain", "augment", "transform", "ignore")
_REMEMBERED = {"decimal", "encoding", "header", "quoted", "sheet"}


class Unlabelled:
    """All the samples of one source, in its own order, encoded as the model's were in training.

    `open_unlabelled` makes it for whoever predicts. It owns the opened files or arrays.
    """

    def __init__(self, raw: RawData, preprocessor: Preprocessor, notices: list[str]) -> None:
        self.notices = notices
        self._inputs, self._encoder = raw.inputs, raw.inputs.encoder(preprocessor)
        self.names: Sequence[str] = raw.paths or ()  # the others go by their numbers

    def __len__(self) -> int:
        return len(self._inputs)

    def batch(self, rows: Rows) -> Batch:
        """The inputs of these rows, on the CPU."""
        return self._inputs.batch(rows, self._encoder)

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self.batch(np.arange(start, min(start + size, len(self))))


def open_unlabelled(
    source: Any, preprocessor: Preprocessor, reading: Json | None = None
) -> Unlabelled:
    """`source` is a path, a `Data`, a list of paths or of texts, or an array of samples.

    `reading` is the run's `reading_of`.
    """
    kind = preprocessor.inputs.kind
    if kind not in OPENERS:
        raise FedspanError(
            "this model was not trained on a table, arrays, images, sound or labelled texts, so "
            "there is no file to predict from. Call run.model yourself; a language model from "
            "Hugging Face has `generate`."
        )
    request = _request(source, preprocessor.schema.get("target"))
    request.remembered = reading or {}
    try:
        if isinstance(request.source, str) and not request.path.exists():
            raise FedspanError(
                f"there is no file or folder at {request.source[:200]}. Give a path, or a list of "
                "samples."
            )
        _check_prepared(request, kind)
        raw = _opened(request, preprocessor)
    except OSError as error:
        raise FedspanError(
            f"cannot read {str(error.filename)[:200]}: {error.strerror or error}. Give the path "
            "of a file that you may read, or a list of samples."
        ) from error
    request.refuse_unused()
    if not len(raw):
        raise FedspanError("there are no samples to predict. Check the source.")
    return Unlabelled(raw, preprocessor, request.guesses)


def reading_of(clients: Sequence[Data]) -> Json:
    """What a run remembers of how its files were read: the options that all its clients share."""
    options = [recipe.options for recipe in dict.fromkeys(map(recipe_of, clients))]
    reading = {"prepare": True} if all(own.get("prepare") for own in options) else {}
    for name in options[0].keys() & _REMEMBERED:
        if all(own.get(name) == options[0][name] for own in options):
            reading[name] = options[0][name]
    return dict(sorted(reading.items()))


def _opened(request: Request, preprocessor: Preprocessor) -> RawData:
    """A file is read as it shows itself to be. What it leaves open is settled as in training."""
    opener = import_by_name("endpoint_functions.data", OPENERS[preprocessor.inputs.kind])
    while True:
        try:
            raw: RawData = opener(request, preprocessor)
        except OptionNeededError as error:
            if error.option in request.options or error.option not in request.remembered:
                raise
            request.options = {**request.options, error.option: request.remembered[error.option]}
        else:
            return raw


def _check_prepared(request: Request, kind: str) -> None:
    """A run folder holds no code, so only the caller can say that `prepare` has been applied."""
    if not request.remembered.get("prepare") or "prepare" in request.options:
        return
    if not isinstance(request.source, str):
        if kind == "table":
            request.warn("the sites' tables went through prepare. These rows count as prepared")
    elif kind == "table" or suffix(request.source) in TABLES:
        raise FedspanError(
            "the sites' tables went through a function, prepare, before the model saw them. Give "
            "it again, as Data(path, prepare=...), or prepare=False if this file is prepared."
        )


def _request(source: Any, target: str | None) -> Request:
    if isinstance(source, Data):
        if parts_of(source):
            raise FedspanError("a source is predicted whole. Give the Data before its split.")
        recipe = recipe_of(source)
        return Request(recipe.source, recipe.root, target, recipe.options, asked=set(_FOR_TRAINING))
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        source = (source.double() if source.is_floating_point() else source).numpy()
    return Request(os.fspath(source) if isinstance(source, os.PathLike) else source, None, target)
