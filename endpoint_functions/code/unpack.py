"""Opening, at the site, the user's code that `orchestrator.shipping.pack` made into a package.

A package is a line of JSON with the source of the user's modules, and then a pickle. Nothing else
at a site is unpickled from what the orchestrator sent.
"""

import base64
import hashlib
import json
import math
import mmap
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from endpoint_functions.code import orchestrator_stub, user_modules
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.tensor_hooks import set_hooks

HOOKS = "_fedspan_hooks"
FORMAT = 2
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# A process that packs is an orchestrator: its modules are the user's own, and are never replaced.
packing_processes: set[int] = set()

_lock = threading.RLock()
_loader: ContextVar["CodeLoader"] = ContextVar("loader")


def blob_name(sha256: str) -> str:
    return f"code-{sha256}"


class CodeLoader:
    """Opens one site's packages for one worker, so that they share the globals of a script."""

    def __init__(self, find_blob: Callable[[str], Path], folder: Path) -> None:
        """The source of the user's modules is kept under `folder`."""
        self._find_blob, self.folder = find_blob, folder
        self.scripts: dict[str, dict[str, Any]] = {}
        """By module, the globals of the functions that came as bytecode."""

    def load(self, sha256: str) -> Any:
        """The value in the package that has this hash."""
        path = self._find_blob(blob_name(sha256))
        with path.open("rb") as file, _lock:
            if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                path.unlink()
                raise FedspanError(f"its copy of your code, {path}, was damaged. Resume the run")
            file.seek(0)
            self._install(json.loads(file.readline()))
            earlier = {module: dict(names) for module, names in self.scripts.items()}
            _loader.set(self)
            try:
                return pickle.load(file)
            except ModuleNotFoundError as error:
                raise FedspanError(
                    f"your code needs the Python package {error.name}, which the worker's Python "
                    f"({sys.executable}) does not have. Install it at the site"
                ) from error
            finally:
                for module, names in earlier.items():  # each package brings its own copy
                    self.scripts[module].update(names)

    def _install(self, header: dict[str, Any]) -> None:
        if header["format"] != FORMAT:
            raise FedspanError("your code was packed by another version of fedspan. Resume the run")
        if header["bytecode"] and header["python"] != PYTHON:
            raise FedspanError(other_python(header["bytecode"], header["python"], PYTHON))
        if os.getpid() not in packing_processes:
            sources = {
                name: user_modules.ModuleSource(path, base64.b64decode(text), is_package)
                for name, (path, text, is_package) in header["sources"].items()
            }
            orchestrator_stub.install()
            user_modules.install(sources, self.folder)


def other_python(bytecode: Sequence[str], packed_by: str, at_site: str) -> str:
    return (
        f"it runs Python {at_site} and this is Python {packed_by}, but {', '.join(bytecode)} can "
        "travel only as bytecode. Define it at the top level of a .py file and import it, or use "
        "the same Python on both sides"
    )


def script_globals(module: str, basics: dict[str, Any]) -> dict[str, Any]:
    return _loader.get().scripts.setdefault(module, basics)


def class_identity(original: str) -> str:
    """Cloudpickle overwrites a class whose id it knows: the user's own, or another run's."""
    return f"{original}:{_loader.get().folder}"


def make_data(
    dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], raw: bytearray | None
) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if not raw and size >= 1 << 20:  # these zeros take no memory until they are written to
        zeros = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        return zeros.view(dtype).as_strided(shape, stride)
    data = torch.empty_strided(shape, stride, dtype=dtype)
    if raw:
        data.copy_(torch.frombuffer(raw, dtype=torch.uint8).view(dtype).reshape(shape))
    elif data.numel():
        data.as_strided((data.numel(),), (1,)).view(torch.uint8).zero_()  # some dtypes have no 0
    return data


def make_tensor(data: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    if is_parameter:
        return nn.Parameter(data, requires_grad)
    return data.detach().requires_grad_(requires_grad)


def set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
    if hooks := vars(tensor).pop(HOOKS, None):
        set_hooks(tensor, hooks)


def make_parametrized(plain: type[nn.Module], names: list[str]) -> nn.Module:
    """An empty module of the class that `register_parametrization` would have made."""
    module = object.__new__(plain)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module
