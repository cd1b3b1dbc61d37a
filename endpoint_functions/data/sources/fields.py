"""What a reader gives back: raw samples by row, before any preprocessing."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.capabilities import capabilities
from endpoint_functions.common.device import sent
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Encoder, Json, Preprocessor
from endpoint_functions.data.samples import (
    Batch,
    BatchReader,
    DeviceReader,
    OnDemand,
    Resident,
    Rows,
    Sampler,
)
from endpoint_functions.data.sources.names import Categorical, normalize_name

RESIDENT_BYTES = 256 * 2**20  # encoded inputs up to this size are kept as one tensor

E = TypeVar("E", bound=Encoder)


class Field(ABC, Generic[E]):
    """The inputs, or the targets, of an opened source.

    A reader makes it, and it owns the files or arrays. It summarizes them for the survey and reads
    raw samples by row. Its `Encoder` does everything that depends on other sites or the model.
    """

    encoder_type: type[E]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def summarize(self, rows: Rows) -> Json:
        """What sites must agree on, by the rules in `summaries`, and never a sample.

        Statistics cover `rows`: the site's training rows, in order. A test split has none.
        """

    @abstractmethod
    def read(self, rows: Rows) -> Any:
        """These raw samples, in the form that its encoder takes."""

    def encoder(self, preprocessor: Preprocessor) -> E:
        """The model's encoder for this field. An override refuses data that does not fit it."""
        return preprocessor.encoder(self.encoder_type)

    def batch(self, rows: Rows, encoder: E) -> Batch:
        return encoder.encode(self.read(rows))

    @property
    def augments(self) -> bool:
        """Whether training takes `augmented_batch` in place of `batch`."""
        return False

    def augmented_batch(self, rows: Rows, encoder: E) -> Batch:
        """A batch that is changed at random, by torch's global generator."""
        return self.batch(rows, encoder)

    def encode_all(self, encoder: E, device: torch.device) -> Tensor | None:
        """Every row as one CPU tensor, if that is worth keeping on `device`."""
        return None

    def device_reader(self, encoder: E, device: torch.device) -> DeviceReader | None:
        """A way for a GPU to make this side of the training batches, in place of loaders."""
        return None

    def encode_in_chunks(self, encoder: E, shape: Sequence[int], chunk_rows: int) -> Tensor:
        """Every row as one float32 tensor, with few raw samples in memory at once."""
        whole = torch.empty(len(self), *shape)
        for start in range(0, len(self), chunk_rows):
            stop = min(start + chunk_rows, len(self))
            whole[start:stop] = self.batch(np.arange(start, stop), encoder)
        return whole

    @property
    def labels(self) -> Categorical | None:
        """Each sample's class, for splits by class."""
        return None

    @property
    def nbytes(self) -> int:
        """Roughly the memory that it holds, so that the worker's cache stays bounded."""
        return 64 * len(self)


@dataclass(eq=False)
class RawData:
    """The training or the test samples of one source, as a reader found them.

    With no `targets`, `inputs` gives the whole batch. Holding out and splitting look only at its
    length, labels and columns. `sampler` joins it to a model's `Preprocessor`.
    """

    inputs: Field[Any]
    targets: Field[Any] | None = None
    columns: Mapping[str, Categorical] = field(
        default_factory=dict
    )  # for groups and natural clients
    paths: Sequence[str] | None = None  # what a mapping file calls each sample
    row_keys: NDArray[np.uint64] | None = None  # of a table, if the request wants them
    keyed_by: Sequence[str] = ()  # the columns that those are a hash of

    whole: ClassVar[bool] = False  # nothing is held out

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def fields(self) -> dict[str, Field[Any]]:
        sides = {"inputs": self.inputs, "targets": self.targets}
        return {side: found for side, found in sides.items() if found is not None}

    @property
    def labels(self) -> Categorical | None:
        return (self.inputs if self.targets is None else self.targets).labels

    def all_labels(self) -> Categorical | None:
        """`labels`, even if that takes reading every sample."""
        return self.labels

    def column(self, name: str) -> Categorical:
        if normalize_name(name) in self.columns:
            return self.columns[normalize_name(name)]
        if self.paths is not None and normalize_name(name) == "folder":
            return Categorical.of(Path(path).parent.name for path in self.paths)
        known = [*self.columns, *([] if self.paths is None else ["folder"])]
        raise FedspanError(
            f"the data has no column {name!r} to group its samples by. "
            f"It has: {', '.join(known) or 'none'}."
        )

    def sampler(
        self, preprocessor: Preprocessor, device: torch.device, training: bool
    ) -> tuple[Sampler, int]:
        """A quick function from a client's row numbers to its samples, and the bytes it holds."""
        sides = [_encoded(side, preprocessor, device, training) for side in self.fields.values()]
        tensors = [side for side in sides if isinstance(side, Tensor)]
        held = sum(tensor.nbytes for tensor in tensors)
        if len(tensors) == 2:
            inputs, targets = (tensor.to(device) for tensor in tensors)
            return lambda rows: Resident(rows, inputs, targets), held
        on_device = None
        if training and capabilities(device).graphs and isinstance(sides[-1], Tensor):
            on_device = self._device_reader(preprocessor, sides[-1], device) if sides[1:] else None
        return lambda rows: OnDemand(rows, sides, on_device), held

    def _device_reader(
        self, preprocessor: Preprocessor, targets: Tensor, device: torch.device
    ) -> DeviceReader | None:
        inputs = self.inputs.device_reader(self.inputs.encoder(preprocessor), device)
        if inputs is None:
            return None
        return inputs._replace(read=lambda rows: (inputs.read(rows), sent(targets[rows], device)))


TrainTest = tuple[RawData, RawData | None]  # None: the source has no test samples of its own


def _encoded(
    side: Field[Any], preprocessor: Preprocessor, device: torch.device, training: bool
) -> Tensor | BatchReader:
    """All rows, encoded once, or else a function that reads and encodes a batch."""
    encoder = side.encoder(preprocessor)
    if training and side.augments:
        return lambda rows: side.augmented_batch(rows.numpy(), encoder)
    whole = side.encode_all(encoder, device)
    if whole is not None:
        return whole
    return lambda rows: side.batch(rows.numpy(), encoder)
