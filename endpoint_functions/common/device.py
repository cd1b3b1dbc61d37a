"""Choosing the site's device, looking after it, and moving batches to it."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import os
import platform
import re
import resource
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from endpoint_functions.bootstrap import raise_if_timed_out
from endpoint_functions.common.capabilities import capabilities
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.process import mark_spoiled, was_spoiled
from endpoint_functions.common.tensor_hooks import hooks_of, set_hooks

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def choose_device(wanted: str | None, slot: int = 0) -> torch.device:
    """The device asked for, else a usable accelerator, else the CPU. Slots take GPUs in turn."""
    if wanted is None:
        kind = _accelerator()
        if kind is None or _fault(_in_turn(kind, slot)):
            return torch.device("cpu")
        wanted = kind
    try:
        device = torch.device(wanted)
    except RuntimeError as error:
        raise FedspanError(
            f"device={wanted!r} is not a device. Use 'cpu', 'cuda', 'cuda:1', 'mps' or 'xpu', "
            "or leave it out and the site chooses"
        ) from error
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is None:
        device = _in_turn(device.type, slot)
    if fault := _fault(device):
        raise FedspanError(
            f"device={wanted!r} cannot be used here ({fault}). {_remedy(fault)}, or leave device= "
            "out and the site chooses"
        )
    if gpu := _gpu_module(device):
        gpu.set_device(device)  # so that a user's bare .cuda() agrees
    return device


def describe_device(wanted: str | None, slot: int = 0) -> dict[str, Any]:
    device = choose_device(wanted, slot)
    if gpu := _gpu_module(device):
        name = gpu.get_device_name(device)
    else:
        name = platform.machine() if device.type == "cpu" else device.type
    return {
        "device": str(device),
        "name": name,
        "gpus": count_gpus(device.type),
        "gpu_bytes": gpu.get_device_properties(device).total_memory if gpu else 0,
        "problem": fallback_notice(wanted, device, slot),
    }


def fallback_notice(wanted: str | None, chosen: torch.device, slot: int) -> str | None:
    """What to tell the user when `choose_device` gave the CPU to a worker that has a GPU."""
    return _unused_gpu(slot) if wanted is None and chosen.type == "cpu" else None


def is_spoiled(device: torch.device) -> bool:
    """Whether a device has stopped computing. After an assert in a kernel, as for a label out of
    range, CUDA fails every call until the process ends. That marks the worker for replacement."""
    if device.type in ("cpu", "meta"):
        return False
    _working.discard(device)
    fault = _fault(device)
    if fault is None or _is_full(fault):
        return False
    mark_spoiled()
    return True


def raise_if_task_is_over(error: BaseException, device: torch.device) -> None:
    """Raise an error again if it is more than one client's failure."""
    raise_if_timed_out(error)
    if is_spoiled(device):
        raise error


def release_memory(device: torch.device) -> None:
    """Give unused memory back to other processes. It is safe after any error on the device."""
    if not is_spoiled(device) and (gpu := _gpu_module(device)):
        gpu.empty_cache()


def reset_peak_memory(device: torch.device) -> None:
    if gpu := _gpu_module(device):
        gpu.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int:
    """The most bytes in use on a device that counts them, else in this process."""
    if gpu := _gpu_module(device):
        return int(gpu.max_memory_allocated(device))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def seed_device(device: torch.device, seed: int) -> None:
    """Seed torch for the CPU and the chosen device, and leave other workers' GPUs alone."""
    torch.default_generator.manual_seed(seed)
    if gpu := _gpu_module(device):
        gpu.manual_seed(seed)
    elif device.type != "cpu":
        torch.manual_seed(seed)


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    """Move a model in place, with the tensors that its author did not register as buffers."""
    hooks = {name: hooks_of(own) for name, own in model.named_parameters()}
    for name, own in model.to(device).named_parameters():
        if device.type != "cpu" and any(hooks.get(name, ())):
            before, after = (
                [functools.partial(_tolerantly, hook) for hook in side] for side in hooks[name]
            )
            set_hooks(own, (list(before), list(after)))
    for module in model.modules():
        loose = {name: value for name, value in vars(module).items() if _is_tensors(value)}
        vars(module).update(to_device(loose, device))
    return model


def _tolerantly(hook: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """A hook's mask is in its closure, where nothing can move it."""
    with tolerant_of_cpu(tensor):
        return hook(tensor)


def _is_tensors(value: object) -> bool:
    """A tensor, or a list or tuple of them, as a recurrent layer's state is."""
    if type(value) in (list, tuple):
        items: Any = value
        return bool(items) and all(type(item) is Tensor for item in items)
    return isinstance(value, Tensor)


def tolerant_of_cpu(like: object) -> contextlib.AbstractContextManager[object]:
    """Within it, an operation that fails on a CPU tensor is given a copy on the device of `like`.

    A loss function's class weights may be a global or in a closure, where nothing can move them.
    """
    if isinstance(like, Tensor) and not like.is_cpu:
        return _RetryOn(like.device)
    return contextlib.nullcontext()


class _RetryOn(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and "weight" in kwargs and args and not getattr(args[0], "is_cpu", True):
            kwargs = to_device(kwargs, self._device)  # `lazy` would ignore them instead of failing
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            in_place = re.fullmatch(r".*[^_]_|__i[a-z]+__|__setitem__", func.__name__)
            if in_place and args and getattr(args[0], "is_cpu", False):
                raise  # it would change a copy
            return func(*to_device(args, self._device), **to_device(kwargs or {}, self._device))


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor from the CPU on `device`, without a wait where pinned memory allows that."""
    pins = capabilities(device).pinned_memory
    return (tensor.pin_memory() if pins and tensor.is_cpu else tensor).to(device, non_blocking=pins)


def upload(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: sent(tensor, device) for name, tensor in tensors.items()}


def download(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tensors on the CPU. Those of a GPU come through pinned memory, with one wait for all."""
    pinned = {t.device for t in tensors.values() if capabilities(t.device).pinned_memory}
    copies = {name: t.to("cpu", non_blocking=t.device in pinned) for name, t in tensors.items()}
    for device in pinned:
        _gpu_module(device).current_stream(device).synchronize()
    return copies


def to_device(value: Any, device: torch.device | str, non_blocking: bool = False) -> Any:
    """A batch with every tensor in it on `device`, however they are nested."""
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=non_blocking)
    if callable(getattr(value, "to", None)) and not isinstance(value, type):
        return copy.copy(value).to(device)  # packed sequences, graphs; some move in place
    if isinstance(value, list | tuple):
        items = [to_device(item, device, non_blocking) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            moved[key] = to_device(item, device, non_blocking)
        return moved
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            item = to_device(getattr(value, field.name), device, non_blocking)
            object.__setattr__(record, field.name, item)
        return record
    return value


def _gpu_module(device: torch.device) -> Any:
    """`torch.cuda`, or its like for this device. None if it has none."""
    return getattr(torch, device.type) if capabilities(device).gpu_module else None


@functools.cache
def _accelerator() -> str | None:
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return found.type if found else None


def count_gpus(kind: str) -> int:
    return torch.accelerator.device_count() if kind != "cpu" and kind == _accelerator() else 0


def _in_turn(kind: str, slot: int) -> torch.device:
    return torch.device(kind, slot % max(count_gpus(kind), 1))


_working: set[torch.device] = set()


def _fault(device: torch.device) -> str | None:
    """Why a device cannot compute. A GPU can be visible and still too old for this torch."""
    if device not in _working:
        try:
            if device.type == "lazy":
                _start_lazy_backend()
            (torch.ones(1, device=device) + 1).item()
        except Exception as error:  # each back end fails with a type of its own
            raise_if_timed_out(error)
            return str(error).strip().partition("\n")[0][:200] or type(error).__name__
        _working.add(device)
    return None


@functools.cache
def _start_lazy_backend() -> None:
    try:
        importlib.import_module("torch._lazy.ts_backend").init()
    except RuntimeError:  # it refuses to start twice, and the user may have started it
        torch.ones(1, device="lazy")


def _is_full(fault: str) -> bool:
    return "out of memory" in fault


def _has_amd_driver() -> bool:
    return Path("/dev/kfd").exists() and not Path("/dev/nvidiactl").exists()


def _remedy(fault: str) -> str:
    if was_spoiled():
        return "An earlier error on the GPU lasts until the process ends, so restart the worker"
    if _is_full(fault):
        return "End what else fills the GPU's memory, or start fewer workers on it"
    tool = "rocm-smi" if _has_amd_driver() else "nvidia-smi"
    return (
        f"Check that `{tool}` shows the GPU in the worker's job, and install the torch build "
        "that matches its driver"
    )


def _unused_gpu(slot: int) -> str | None:
    if kind := _accelerator():
        cause = _fault(_in_turn(kind, slot)) or "it failed a test a moment ago"
    elif not _was_given_a_gpu():
        return None
    elif not (torch.version.cuda or torch.version.hip):
        cause = "it is a build for CPUs only"
    elif torch.version.cuda and _has_amd_driver():
        cause = "it is a build for NVIDIA's GPUs, and the driver is AMD's"
    else:
        cause = "it finds none: the driver may be missing or too old"
        if named := [f"{name}={os.environ[name]}" for name in _VISIBLE if name in os.environ]:
            cause += f", or there is no GPU with {' and '.join(named)}"
    return (
        f"the worker was given a GPU that torch {torch.__version__} cannot use ({cause}), so it "
        f"computes on the CPU. {_remedy(cause)}, or say Site(device='cpu')"
    )


def _was_given_a_gpu() -> bool:
    if named := [os.environ[name] for name in _VISIBLE if name in os.environ]:
        return not any(value in ("", "-1", "NoDevFiles") for value in named)
    return bool(os.environ.get("SLURM_JOB_GPUS")) or os.access(Path("/dev/nvidia0"), os.W_OK)
