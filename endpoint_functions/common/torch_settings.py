"""Putting back torch's settings, so that what one task's code switched does not reach the next.

Grad mode, autocast and the default device belong to a thread. The others belong to the process,
which may be the user's own. So they are never set to defaults, only back to what was found.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from endpoint_functions.common.cache import LRUCache
from endpoint_functions.common.directory import work_in

Values = dict[str, Any]


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _attribute(owner: object, name: str) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _read_determinism() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _write_determinism(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


def _write_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


def _autocast(kind: str) -> _Setting:
    def write(value: tuple[bool, torch.dtype]) -> None:
        torch.set_autocast_enabled(kind, value[0])
        torch.set_autocast_dtype(kind, value[1])
        torch.clear_autocast_cache()

    return _Setting(
        lambda: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)), write
    )


_OF_THREAD = {
    "grad": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    # In torch 2.6, `get_default_device` raises once the default has been set back to None.
    "device": _Setting(lambda: torch.empty(0).device, _write_default_device),
    "threads": _Setting(torch.get_num_threads, torch.set_num_threads),
    **{f"autocast on {kind}": _autocast(kind) for kind in ("cpu", "cuda", "xpu")},
}
_OF_PROCESS = {
    "dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "determinism": _Setting(_read_determinism, _write_determinism),
    "anomalies": _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "matmul": _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "mkldnn": _attribute(torch.backends.mkldnn, "enabled"),
    **{
        f"cudnn.{name}": _attribute(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    },
}

_lock = threading.Lock()
_found: list[Values] = []  # for each running task, what the first of them found
_lasting: LRUCache[Values] = LRUCache(most_items=64)
_this_thread = threading.local()


@contextmanager
def clean_task(launch: str) -> Iterator[None]:
    """One task. Tasks on threads share the process's settings, so the last to end restores them."""
    with _lock:
        _found.append(_found[0] if _found else _read(_OF_PROCESS))
        _this_thread.lasting = _lasting.get(launch, dict)
        _write(_OF_PROCESS, _this_thread.lasting)
    try:
        with restoring_thread():
            torch.set_grad_enabled(True)
            yield
    finally:
        with _lock:
            work_in(None)
            del _this_thread.lasting
            found = _found.pop()
            if not _found:
                _write(_OF_PROCESS, found)


@contextmanager
def restoring_thread() -> Iterator[None]:
    found = _read(_OF_THREAD)
    try:
        yield
    finally:
        _write(_OF_THREAD, found)


@contextmanager
def lasting() -> Iterator[Values]:
    """For code that runs once for many tasks, as a module's top level does.

    What it sets for the process holds in the launch's later tasks, and is put in the dict.
    """
    before = _read(_OF_PROCESS)
    changes: Values = {}
    yield changes
    changes.update({name: now for name, now in _read(_OF_PROCESS).items() if now != before[name]})
    set_for_launch(changes)


def set_for_launch(changes: Values) -> None:
    if changes and hasattr(_this_thread, "lasting"):
        _this_thread.lasting.update(changes)
        _write(_OF_PROCESS, changes)


def _read(settings: Mapping[str, _Setting]) -> Values:
    values: Values = dict.fromkeys(settings)
    for name, setting in settings.items():
        try:
            values[name] = setting.read()
        except RuntimeError:  # torch's older TF32 getters, once its newer setters are used
            continue
    return values


def _write(settings: Mapping[str, _Setting], values: Values) -> None:
    for name, now in _read(settings).items():
        if values.get(name) not in (None, now):
            settings[name].write(values[name])
