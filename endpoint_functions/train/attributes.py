"""What a model holds besides its weights, as each client left it.

A worker's clients use one model, and each must find it as if nobody else did. So after a turn its
changes to plain attributes, hooks, `requires_grad` and buffers outside the state dict go into that
client's state, and before the next turn they are undone.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.tensor_hooks import reserve_hook_numbers
from endpoint_functions.common.weights import is_dense
from endpoint_functions.train.snapshot import Snapshot, shown
from endpoint_functions.wire.tensors import Tensors

FORMAT = 1
LARGEST_COPIED = 1 << 26
"""Bytes. A larger tensor outside the state dict is only watched."""
_CHANGES = "changes"
_OF_THE_FIT = ("training", "_trainer", "_metric_attributes", "_current_fx_name", "_device")
"""Attributes of a module that each fit sets anew, all but the first of them Lightning's."""
_COMPUTED_FROM = ("_orig", "_v")
"""Pruning and the older norms compute `weight` from `weight_orig` or `weight_v` at each call."""


class Attributes:
    """Notes a model as it stands. `weights` are its tensors that travel, by name."""

    def __init__(self, model: nn.Module, weights: Tensors, device: torch.device) -> None:
        self._model, self._snapshot, self._device = model, Snapshot(), device
        self._snapshot.add(model, "model")
        paths = self._snapshot.paths
        self._modules = {paths[id(vars(module))]: module for module in model.modules()}
        self._modes = [(vars(module), module.training) for module in model.modules()]
        self._travelling = {
            paths[id(held)]: {key for key in held if f"{path}.{key}".lstrip(".") in weights}
            for path, module in model.named_modules()
            for held in (module._parameters, module._buffers)
            if id(held) in paths
        }
        travelling = set(map(id, weights.values()))
        loose = {
            path: own
            for path, own in self._snapshot.tensors.items()
            if id(own) not in travelling and is_dense(own) and not own.is_meta and own.is_leaf
        }
        self._large = {p: own._version for p, own in loose.items() if own.nbytes > LARGEST_COPIED}
        self._values = {p: own.detach().clone() for p, own in loose.items() if p not in self._large}

    def reset(self, kept: Tensors | None) -> bool:
        """Undo all changes, and make those that `keep` gave. False if there was none to either."""
        for (
            attributes,
            mode,
        ) in self._modes:  # an evaluation is the usual change, and quickly undone
            attributes["training"] = mode
        changed, objects = self._snapshot.restore(), self._snapshot.objects
        changes, values = self._load(kept) if kept else ({}, {})
        for path, first in self._values.items():
            own, value = objects[path], values.get(path, first)
            if own.shape != value.shape:
                own.data = own.new_empty(value.shape)
            own.detach().copy_(value)
        self._snapshot.apply(changes)
        if changes:  # another worker may have made them
            reserve_hook_numbers(self._model)
        return changed or bool(kept)

    def is_as_noted(self) -> bool:
        """A quick look, at all but generators and the values of tensors."""
        return self._snapshot.is_untouched()

    def keep(self, notice: Callable[[str], None]) -> dict[str, Tensor]:
        """The changes since the model was noted. Empty if there are none."""
        objects = self._snapshot.objects
        for path, version in self._large.items():
            if objects[path]._version != version:
                raise FedspanError(f"{shown(path)} changed in training. Register it as a buffer")
        values = {
            path: objects[path].detach().clone()
            for path, first in self._values.items()
            if not _equal(objects[path], first)
        }
        changes = {}
        for path, change in self._snapshot.changes().items():
            if isinstance(change, dict):
                change = {
                    key: value
                    for key, value in change.items()
                    if self._lasts(path, key) and self._pickles(value, shown(path, key), notice)
                }
                if change:
                    changes[path] = change
            elif self._pickles(change, shown(path), notice):
                changes[path] = change
        return self._dump((FORMAT, changes, values)) if changes or values else {}

    def _lasts(self, path: str, key: Any) -> bool:
        if (module := self._modules.get(path)) is None:
            return key not in self._travelling.get(path, ())
        is_computed = any(f"{key}{ending}" in module._parameters for ending in _COMPUTED_FROM)
        return not (key in _OF_THE_FIT or is_computed)

    def _pickles(self, value: Any, name: str, notice: Callable[[str], None]) -> bool:
        try:
            self._dump(value)
        except Exception:  # a __reduce__ may raise anything
            notice(f"{name} cannot be pickled, so each turn of a client starts without it")
            return False
        return True

    def _dump(self, value: Any) -> dict[str, Tensor]:
        file = io.BytesIO()
        pickler = _Pickler(file, self._snapshot.paths, self._device)
        pickler.dump(value)
        return pickler.tensors | {
            _CHANGES: torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        }

    def _load(self, kept: Tensors) -> tuple[dict[str, Any], Tensors]:
        """Only this site has written and read its clients' state, so it may be unpickled."""
        objects, device, made = self._snapshot.objects, self._device, dict[str, Tensor]()

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, known: Any) -> Any:
                if isinstance(known, str):
                    return objects[known]
                name, is_parameter, requires_grad, on_cpu = known
                if name not in made:
                    own = kept[name].cpu() if on_cpu else kept[name].to(device)
                    made[name] = nn.Parameter(own, requires_grad) if is_parameter else own
                return made[name]

        format, changes, values = Unpickler(io.BytesIO(kept[_CHANGES].cpu().numpy().data)).load()
        if format > FORMAT:
            raise FedspanError("its attributes were kept by a newer fedspan: upgrade fedspan")
        return changes, values


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Refers to the model's own parts by their paths, and sets other tensors aside."""

    def __init__(self, file: io.BytesIO, paths: dict[int, str], device: torch.device) -> None:
        super().__init__(file)
        self._paths, self._device, self._names = paths, device, dict[int, tuple[str, Tensor]]()
        self.tensors: dict[str, Tensor] = {}

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._paths and not isinstance(value, tuple):
            return self._paths[id(value)]
        if not is_dense(value):
            return None
        name, _ = self._names.setdefault(id(value), (str(len(self._names)), value))
        self.tensors[name] = value.detach()
        return (
            name,
            isinstance(value, nn.Parameter),
            value.requires_grad,
            value.device != self._device,
        )


def _equal(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
