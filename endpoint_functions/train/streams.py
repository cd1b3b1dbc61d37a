"""All the calls to CUDA that replaying steps and overlapping clients need."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.common.capabilities import capabilities

cuda: Any = torch.cuda


def open_stream(device: torch.device) -> "Stream | None":
    """None where steps cannot be replayed.

    The generator's state and the check for waits belong to the process. Only on the main thread is
    that the worker's own: any other is an executor's, with the user's code running beside it.
    """
    is_alone = threading.current_thread() is threading.main_thread()
    return (
        Stream(device) if capabilities(device).graphs and torch.version.cuda and is_alone else None
    )


class Stream:
    """A queue of work on a GPU, with its own random state and its own memory for graphs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, cuda.Stream(device)
        self._generator = cuda.default_generators[device.index]
        self._mark: Any = None
        self.forget_graphs()

    def forget_graphs(self) -> None:
        """torch frees a pool with its last graph, and a failed capture spoils the state."""
        self._stream.synchronize()
        self._pool, self._random = cuda.graph_pool_handle(), self._generator.clone_state()
        self._pool_bytes = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Work within it is queued here, after all that has been queued outside.

        It draws what the device's generator would have. Graphs of different streams that shared
        one state would overwrite each other's place in it.
        """
        generator = self._generator
        outer, seed, offset = (
            generator.graphsafe_get_state(),
            generator.initial_seed(),
            generator.get_offset(),
        )
        self._stream.wait_stream(cuda.current_stream(self._device))
        generator.graphsafe_set_state(self._random)
        try:
            generator.manual_seed(seed)
            generator.set_offset(offset)
            with cuda.stream(self._stream):
                yield
        finally:
            generator.graphsafe_set_state(outer)

    def join(self) -> None:
        """What is queued outside from now on comes after this stream's work."""
        cuda.current_stream(self._device).wait_stream(self._stream)

    def catch_up(self) -> None:
        """Wait for what had been queued at the last call, so that the GPU is never left idle."""
        earlier, self._mark = self._mark, self._stream.record_event()
        if earlier is not None:
            earlier.synchronize()

    @contextmanager
    def undrawn(self) -> Iterator[None]:
        """The numbers that are drawn within it will be drawn again."""
        offset = self._generator.get_offset()
        yield
        self._generator.set_offset(offset)

    def capture(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """A function that repeats the step's kernels, and the tensor that gets their result.

        The step is also run once.
        """
        mode = cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
            cuda.set_sync_debug_mode("error")  # a wait raises here, and not in the capture
        try:
            step()
        finally:
            cuda.set_sync_debug_mode(mode)
        graph, collects = cuda.CUDAGraph(), gc.isenabled()
        options = {"pool": self._pool, "stream": self._stream, "capture_error_mode": "thread_local"}
        cuda.empty_cache()
        reserved = cuda.memory_reserved(self._device)
        gc.disable()  # freeing an old graph would end the capture
        try:
            with cuda.graph(graph, **options):
                result = step()
        except BaseException:
            self._leave_pool()
            raise
        finally:
            if collects:
                gc.enable()
        self._pool_bytes += max(0, cuda.memory_reserved(self._device) - reserved)
        return graph.replay, result

    def _leave_pool(self) -> None:
        """After a failed capture, torch's allocator still takes one to be under way."""
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
            with suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(self._device.index, self._pool)

    def room(self, tensor_bytes: int) -> int:
        """How many more like it fit in half of the GPU's free memory, each with such tensors."""
        free, _ = cuda.mem_get_info(self._device)
        # Its ordinary steps need as much again as its graphs.
        return int(free // 2 // (2 * self._pool_bytes + tensor_bytes + (1 << 26)))
