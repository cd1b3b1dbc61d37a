"""A user's own `Dataset` or `DataLoader`, used as it is."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from endpoint_functions.common.directory import own_directory, work_in
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.custom.loader import Loaded, Streamed
from endpoint_functions.data.custom.wrappers import Collate, collate_of, random_parts, reseed
from endpoint_functions.data.description import is_dataset
from endpoint_functions.data.preprocessor import Encoder, Json, Preprocessor
from endpoint_functions.data.samples import Batch, OnDemand, Resident, Rows, Sampler, Samples
from endpoint_functions.data.sources.fields import RESIDENT_BYTES, Field, RawData, TrainTest
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.targets.encoders import MOST_CLASSES
from endpoint_functions.objectives.batches import inputs_and_targets

# How much is read to learn the number of classes, from a Dataset that does not list its labels.
PEEK_SAMPLES, PEEK_VALUES = 1000, 2**23


def read(request: Request) -> TrainTest:
    value = request.source
    train, test = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
    if isinstance(train, list) and len(train) == 2 and all(map(_is_torch_dataset, train)):
        train, test = train  # as random_split returns them
    for part in [train] if test is None else [train, test]:
        if not (is_dataset(part) or isinstance(part, DataLoader)):
            raise FedspanError(
                f"the data function returned a {type(part).__name__}. It must return a Dataset, "
                "a DataLoader, or (train, test) of those. Wrap tensors in a TensorDataset."
            )
    return _raw(train), None if test is None else _raw(test)


@dataclass(frozen=True)
class UserDatasetEncoder(Encoder):
    """Changes nothing. It holds what a few samples showed, so that a named model can be sized."""

    kind = "given"

    given: bool = True
    shape: list[int] | None = None
    target: str | None = None
    classes: list[str] | None = None
    outputs: int | None = None

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "UserDatasetEncoder":
        shape = None
        if shapes := total["add"].get("shapes"):
            shape = [int(side) for side in max(sorted(shapes), key=shapes.get).split()]
        count = min(total["most"].get("classes", 0), MOST_CLASSES)
        if count > 0 and needs["target"] in (None, "classes"):
            classes = [str(number) for number in range(count)]
            return cls(shape=shape, target="classes", classes=classes, outputs=count)
        return cls(shape=shape, outputs=int(total["most"].get("outputs", 1)))

    def encode(self, batch: Batch) -> Batch:
        return batch


class UserDataset(Field[UserDatasetEncoder]):
    """Gives the whole batch, collated as PyTorch does or by the Dataset's `collate_fn`."""

    encoder_type = UserDatasetEncoder

    def __init__(self, dataset: Any, collate: Collate | None = None) -> None:
        self.dataset, self.streams = dataset, isinstance(dataset, IterableDataset)
        if not isinstance(dataset, Sized) and not self.streams:
            raise FedspanError(f"{type(dataset).__name__} has no __len__. Give it one.")
        self.size = len(dataset) if isinstance(dataset, Sized) else sum(1 for _ in dataset)
        self._directory = own_directory()
        self._collate = collate or collate_of(dataset)
        self.random_parts = random_parts(dataset)
        self.tensors = None if self._collate else _tensors(dataset)

    def __len__(self) -> int:
        return self.size

    @property
    def nbytes(self) -> int:
        return 2**23 if self.tensors is None else sum(tensor.nbytes for tensor in self.tensors)

    @cached_property
    def labels(self) -> Categorical | None:
        """The labels that it lists, unless its samples show that it changes them."""
        labels = None if self.streams else _as_categorical(_listed_labels(self.dataset), self.size)
        if labels is not None and self.tensors is None:
            for row in np.unique(labels.codes, return_index=True)[1][-4:].tolist():
                if _class_number(_sides(self.dataset[row])[1]) != labels.codes[row]:
                    return None
        return labels

    def read_labels(self) -> Categorical | None:
        return _as_categorical(
            [_sides(self.dataset[row])[1] for row in range(self.size)], self.size
        )

    def summarize(self, rows: Rows) -> Json:
        summary: Json = {"add": {}, "most": {}}
        values = 0
        for count, sample in enumerate(self._peek()):
            inputs, target = _sides(sample)
            if count == 0 and hasattr(inputs, "shape"):
                summary["add"]["shapes"] = {" ".join(map(str, inputs.shape)): 1}
            number = _class_number(target)
            summary["most"]["outputs"] = int(np.prod(getattr(target, "shape", ())))
            if number is None:
                return summary
            summary["most"]["classes"] = max(summary["most"].get("classes", 0), number + 1)
            values += int(np.prod(getattr(inputs, "shape", PEEK_VALUES // 32)))
            if self.labels is not None:
                summary["most"]["classes"] = len(self.labels.names)
            if self.labels is not None or values > PEEK_VALUES:
                break
        return summary

    def _peek(self) -> Iterable[Any]:
        if self.streams:
            return islice(self.dataset, PEEK_SAMPLES)
        if not self.size:
            return []
        # The last comes early, because samples are often sorted by class.
        drawn = np.random.RandomState(0).permutation(self.size)[:PEEK_SAMPLES].tolist()
        return (self.dataset[row] for row in dict.fromkeys([0, self.size - 1, *drawn]))

    def read(self, rows: Rows) -> Batch:
        work_in(self._directory)  # pooled clients are read side by side
        reseed(self.random_parts)
        return self.collate([self.dataset[row] for row in rows.tolist()])

    def collate(self, samples: list[Any]) -> Batch:
        if self._collate:
            return self._collate(samples)
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError) as error:
            raise FedspanError(
                f"the samples of {type(self.dataset).__name__} cannot be stacked into a batch. "
                "Make them tensors of one shape (for images: Resize and ToTensor), give the "
                "Dataset a method collate_fn(samples), or return a DataLoader."
            ) from error


class _UserData(RawData):
    inputs: UserDataset
    whole = True

    def all_labels(self) -> Categorical | None:
        if self.labels is None and not self.inputs.streams:
            return self.inputs.read_labels()
        return self.labels

    def sampler(
        self, preprocessor: Preprocessor, device: torch.device, training: bool
    ) -> tuple[Sampler, int]:
        dataset = self.inputs
        if dataset.streams:
            return lambda rows: Iterated(dataset, rows), 0
        if dataset.tensors is None:
            return super().sampler(preprocessor, device, training)
        must_move = device.type != "cpu" and all(tensor.is_cpu for tensor in dataset.tensors)
        if must_move and dataset.nbytes > 4 * RESIDENT_BYTES:
            return super().sampler(preprocessor, device, training)
        inputs, targets = (tensor.detach().to(device) for tensor in dataset.tensors)
        return lambda rows: Resident(rows, inputs, targets), 0


class _LoaderData(_UserData):
    """The survey sees the samples of one pass of the loader, and nothing can take a part of it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        if loader.batch_sampler is None:
            raise FedspanError(
                "a DataLoader with batch_size=None hides how many samples a batch has. Give it a "
                "batch_size or a batch_sampler."
            )
        self._samples: Samples
        if isinstance(loader.dataset, IterableDataset):
            dataset = UserDataset(loader.dataset, loader.collate_fn)
            assert loader.batch_size is not None
            if loader.drop_last:
                dataset.size -= dataset.size % loader.batch_size
            stream = Iterated(dataset, torch.arange(dataset.size), most=dataset.size)
            self._samples = Streamed(stream, loader.batch_size)
        else:
            self._samples = loaded = Loaded(loader)
            drawn = Subset(loader.dataset, sorted(loaded.rows.tolist()))
            dataset = UserDataset(drawn, loader.collate_fn)
        super().__init__(dataset)

    def sampler(
        self, preprocessor: Preprocessor, device: torch.device, training: bool
    ) -> tuple[Sampler, int]:
        def all_or_none(rows: Tensor) -> Samples:
            if len(rows) not in (0, len(self)):
                raise FedspanError(
                    "a DataLoader cannot be split, as its sampler chooses the samples. Give each "
                    "client its own, or return the Dataset."
                )
            return self._samples if len(rows) else OnDemand(rows, [])

        return all_or_none, 0


def _raw(value: Any) -> _UserData:
    return _LoaderData(value) if isinstance(value, DataLoader) else _UserData(UserDataset(value))


class Iterated(Samples):
    """An IterableDataset, read in its own order from where the plan's first index points."""

    def __init__(self, dataset: UserDataset, rows: Tensor, most: int | None = None) -> None:
        """`most` cuts each pass short."""
        if len(rows) not in (0, len(dataset)):
            raise FedspanError("an IterableDataset cannot be split. Give each client its own.")
        self.field, self.size, self._most = dataset, len(rows), most

    def __len__(self) -> int:
        return self.size

    def take(self, indices: Tensor) -> Batch:
        return next(self.batches([indices]))

    def batches(self, plan: Iterable[Tensor]) -> Iterator[Batch]:
        stream = None
        reseed(self.field.random_parts)
        for indices in plan:
            stream = stream or islice(self._endless(), int(indices[0]), None)
            yield self.field.collate(list(islice(stream, len(indices))))

    def _endless(self) -> Iterator[Any]:
        while True:
            empty = True
            for sample in islice(self.field.dataset, self._most):
                empty = False
                yield sample
            if empty:
                raise FedspanError(
                    f"{type(self.field.dataset).__name__} gave no samples when read again. "
                    "Its __iter__ must start afresh each time."
                )


def _is_torch_dataset(value: object) -> bool:
    return isinstance(value, torch.utils.data.Dataset | DataLoader)


def _tensors(dataset: Any) -> tuple[Tensor, ...] | None:
    """The inputs and targets of a plain TensorDataset, or of a Subset of one."""
    if type(dataset) is Subset and (whole := _tensors(dataset.dataset)) is not None:
        return tuple(
            tensor[torch.as_tensor(dataset.indices, dtype=torch.int64)] for tensor in whole
        )
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return dataset.tensors
    return None


def _listed_labels(dataset: Any) -> Any:
    if type(dataset) is Subset:
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else [whole[int(row)] for row in dataset.indices]
    if type(dataset) is TensorDataset:
        return dataset.tensors[-1].cpu() if len(dataset.tensors) > 1 else None
    if getattr(dataset, "target_transform", None) is not None:
        return None
    listed = getattr(dataset, "targets", None)
    indexable = isinstance(listed, list | Tensor | np.ndarray) and isinstance(dataset, Sized)
    return listed if indexable and len(listed) == len(dataset) else None  # type: ignore[arg-type]


def _as_categorical(labels: Any, size: int) -> Categorical | None:
    if labels is None or not size or _class_number(labels[0]) is None:
        return None
    if isinstance(labels, list):
        labels = [_class_number(label) for label in labels]
        if None in labels:
            return None
    codes = np.asarray(labels).reshape(-1).astype(np.int64)
    if codes.min() < 0 or codes.max() >= MOST_CLASSES:
        return None
    return Categorical(codes, [str(number) for number in range(codes.max() + 1)])


def _class_number(target: Any) -> int | None:
    if isinstance(target, Tensor | np.ndarray | np.generic) and np.prod(target.shape) == 1:
        target = target.item()
    return int(target) if isinstance(target, int) else None


def _sides(sample: Any) -> tuple[Any, Any]:
    """A sample's input and target, as far as they can be told."""
    try:
        inputs, target = inputs_and_targets(sample)
    except FedspanError:
        return sample, None
    if isinstance(inputs, Mapping) and len(inputs) == 1:
        [inputs] = inputs.values()
    return inputs, target
