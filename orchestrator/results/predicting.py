"""`Run.predict`: a trained model on new samples, through the training's own preprocessing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Preprocessor
from endpoint_functions.data.unlabelled.openers import open_unlabelled
from endpoint_functions.objectives import batches
from endpoint_functions.wire.messages import Json
from orchestrator.results.reading import reader_of, settings_of
from orchestrator.results.standalone.outputs import Prediction
from orchestrator.support.progress import log

BATCH_SIZE = 64
LARGE_BATCH_SIZE = 4  # of samples whose outputs or layers are as large as an image


def predictions(model: nn.Module, info: Json, source: Any) -> Iterator[Prediction]:
    """A batch at a time, so that a long source needs little memory."""
    read, settings = reader_of(info), settings_of(info)
    if read is None:
        raise FedspanError(
            "a language model has no one prediction for a sample. For its loss on a text, use "
            "Federation.evaluate. To generate text, use run.model, or export the run"
        )
    names, inputs = _open(source, Preprocessor(info["schema"]), info.get("reading"))
    samples = iter(names or map(str, count(1)))
    for batch in inputs:
        with evaluating(model):
            found = read(call(model, batch), settings)
        yield from [{"sample": next(samples), **prediction} for prediction in found]


def rows_at_once(schema: Json) -> int:
    """A table's rows and other vectors are small, so a batch has many."""
    return int(min(max(BATCH_SIZE, 2**17 // schema["shape"][0]), 2048))


def call(model: nn.Module, inputs: Any) -> Any:
    """As a site calls it, on the model's own device and in its own precision."""
    weight = next((weight for weight in model.parameters() if weight.is_floating_point()), None)
    if weight is not None:

        def fitted(tensor: Tensor) -> Tensor:
            return tensor.to(weight) if tensor.is_floating_point() else tensor.to(weight.device)

        inputs = _map_tensors(fitted, inputs)
    return batches.predict(model, (inputs, None))[0]


def _map_tensors(function: Any, inputs: Any) -> Any:
    if isinstance(inputs, dict):  # a subclass may say how the model is called
        return type(inputs)({key: _map_tensors(function, item) for key, item in inputs.items()})
    if isinstance(inputs, tuple | list):
        return type(inputs)([_map_tensors(function, item) for item in inputs])
    return function(inputs) if isinstance(inputs, Tensor) else inputs


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _open(
    source: Any, preprocessor: Preprocessor, reading: Json | None
) -> tuple[Sequence[str], Iterator[Any]]:
    """The samples' names, if they have any, and their batches."""
    if preprocessor.inputs.kind in ("given", "episodes"):
        return (), _as_given(source, preprocessor.schema.get("shape"))
    samples = open_unlabelled(source, preprocessor, reading)
    for notice in samples.notices:
        log.warning("%s", notice)
    if preprocessor.inputs.kind in ("table", "arrays") and len(preprocessor.schema["shape"]) == 1:
        return samples.names, samples.batches(rows_at_once(preprocessor.schema))
    large = preprocessor.schema.get("target") in ("masks", "boxes")
    return samples.names, samples.batches(LARGE_BATCH_SIZE if large else BATCH_SIZE)


def _as_given(source: Any, shape: list[int] | None) -> Iterator[Any]:
    if isinstance(source, Tensor | np.ndarray):
        if source.ndim == 0 or list(source.shape) == shape != [1]:
            raise FedspanError("this is one sample. Give samples along the first axis: x[None]")
        yield from torch.as_tensor(source).split(BATCH_SIZE)
    elif isinstance(source, Dataset):
        for batch in DataLoader(source, BATCH_SIZE, collate_fn=getattr(source, "collate_fn", None)):
            yield _inputs_of(batch)
    else:
        raise FedspanError(
            "this model was not trained on files, so it has no preprocessing for one. Give a "
            "Dataset like those of the sites, or a tensor with the samples along its first axis"
        )


def _inputs_of(batch: Any) -> Any:
    try:
        return batches.inputs_and_targets(batch)[0]
    except FedspanError:  # it has no targets
        return batch[0] if isinstance(batch, tuple | list) else batch
