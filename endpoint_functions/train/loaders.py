"""Reading batches onto the device, in the worker or in forked processes that read ahead."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from endpoint_functions.common.capabilities import capabilities
from endpoint_functions.common.device import count_gpus, to_device
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Samples
from endpoint_functions.data.samples import DeviceReader
from endpoint_functions.train.child_errors import sendable
from endpoint_functions.train.settings import Training

FEWEST_LOADERS, MOST_LOADERS = 2, 16
AT_ONCE_VALUES, AT_ONCE_BATCHES = 1 << 22, 32
_DEVICE_IN_LOADER = (
    "its data uses the device in a loader process, which may use only the CPU. Keep the tensors "
    "of datasets and transforms on the CPU, or say Training(loader_workers=0)"
)


def read_batches(
    samples: Samples,
    indices: Iterable[Tensor],
    device: torch.device,
    training: Training,
    notice: Callable[[str], None],
) -> Iterator[Any]:
    """A batch on the device for each tensor of indices. Loaders draw on `indices` ahead of time."""
    loaders, can = training.loader_workers, capabilities(device)
    if can.graphs and (samples.resident or loaders is None) and (reader := samples.on_device):
        # An own loop may keep a batch, and a time budget must count only those that were used.
        values = 0 if training.loop or training.seconds else AT_ONCE_VALUES
        return _read_at_once(reader, indices, values // max(reader.values, 1))
    if samples.resident:
        return samples.batches(indices)
    if loaders is None:
        loaders = _default_loaders(device, len(samples) // training.batch_size) * can.loaders
    if type(samples).batches is not Samples.batches:  # a stream, which only one reader can follow
        loaders = 0
    if loaders and multiprocessing.current_process().daemon:
        notice("a daemon process cannot start loader workers, so it reads its data itself")
        loaders = 0
    batches = _forked(samples, indices, device, loaders) if loaders else samples.batches(indices)
    return (to_device(batch, device, non_blocking=True) for batch in batches)


def _read_at_once(reader: DeviceReader, indices: Iterable[Tensor], rows: int) -> Iterator[Any]:
    """Several small batches in one call, of about so many rows."""
    parts: list[Tensor] = []
    sizes: list[int] = []
    for part in itertools.chain(indices, [None]):
        if part is not None:
            parts.append(part)
            sizes.append(part.shape[0])
        if parts and (part is None or sum(sizes) >= rows or len(parts) == AT_ONCE_BATCHES):
            sides = reader.read(torch.cat(parts))
            yield from zip(*(side.split_with_sizes(sizes) for side in sides), strict=True)
            parts, sizes = [], []


def _default_loaders(device: torch.device, batches: int) -> int:
    """One for each of the worker's cores but its own, and no more than repay their fork."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    workers = int(os.environ.get("PARSL_WORKER_COUNT") or count_gpus(device.type) or 1)
    own = max(cores // workers, torch.get_num_threads())
    return max(FEWEST_LOADERS, min(own - 1, MOST_LOADERS, batches // 2))


def _forked(
    samples: Samples, indices: Iterable[Tensor], device: torch.device, loaders: int
) -> Iterator[Any]:
    for batch in torch.utils.data.DataLoader(
        _LoaderDataset(samples, device),
        batch_size=None,
        sampler=enumerate(indices, int(torch.randint(2**31, ()))),
        collate_fn=lambda batch: batch,
        num_workers=loaders,
        pin_memory=capabilities(device).pinned_memory,
        multiprocessing_context="fork",
        worker_init_fn=_start_loader,
    ):
        if isinstance(batch, Exception):
            raise batch
        yield batch


def _start_loader(_: int) -> None:
    # Collecting the worker's garbage could free a CUDA tensor, which a fork must not do.
    gc.freeze()
    # An executor's exit hook would join the forking thread, fail, and look like a crash to torch.
    threading._threading_atexits.clear()  # type: ignore[attr-defined]


class _LoaderDataset(torch.utils.data.Dataset[Any]):
    """Samples as a loader process reads them: each item is a whole batch, or an error."""

    def __init__(self, samples: Samples, device: torch.device) -> None:
        self._samples = samples
        # The guard slows every operation, so it watches only a loader's first batch.
        self._guard = None if device.type == "cpu" else _CpuOnly(device)

    def __getitem__(self, seeded_indices: tuple[int, Tensor]) -> Any:
        seed, indices = seeded_indices  # so that no draw depends on the number of loaders
        for seed_with in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed_with(seed)
        guard, self._guard = self._guard, None
        try:
            with guard or contextlib.nullcontext():
                batch = self._samples.take(indices)
            if guard:
                guard.check(batch)
        except Exception as error:  # DataLoader would put a traceback in place of its message
            if "in forked subprocess" in str(error):  # torch advises what a user cannot do here
                return FedspanError(_DEVICE_IN_LOADER)
            return sendable(error, "a loader process")
        return batch


class _CpuOnly(TorchFunctionMode):
    """Refuses any use of the device, as CUDA does in a fork, but with advice, and on `lazy` too."""

    def __init__(self, device: torch.device) -> None:
        self._kind = device.type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.check((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self.check(result)
        return result

    def check(self, value: Any) -> None:
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, list | tuple):
            for item in value:
                self.check(item)
            return
        place = value.device if isinstance(value, Tensor) else value
        if isinstance(place, torch.device) and place.type == self._kind:
            raise FedspanError(_DEVICE_IN_LOADER)
