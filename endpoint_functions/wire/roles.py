"""Which of a model's tensors travel every round, which travel once, and which stay at a client."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.weights import live_tensors
from endpoint_functions.wire.mean import is_finite, working_dtype
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.tensors import Layout, Spec, layout_from_json, layout_to_json

_EXAMPLE = "{'prototypes': {'means': (10, 16)}}"


@dataclass(frozen=True)
class TensorRoles:
    """A model's tensors by name, sorted by what becomes of each. It is fixed before round 1."""

    shared: Layout
    """Exchanged every round. Tied tensors appear once."""
    parameters: tuple[str, ...]
    """The trainable ones among `shared`. The rest are buffers."""
    kept: Layout
    """Trained by each client for itself."""
    frozen: tuple[str, ...]
    aliases: dict[str, str]
    """Further names of tied tensors."""

    @staticmethod
    def of(model: nn.Module, kept: Callable[[nn.Module], Iterable[str]]) -> "TensorRoles":
        tensors = live_tensors(model)
        first_name: dict[int, str] = {}
        for name, tensor in tensors.items():
            first_name.setdefault(id(tensor), name)
        local = {first_name[id(tensors[name])] for name in kept(model) if name in tensors}
        shared: dict[str, Spec] = {}
        own: dict[str, Spec] = {}
        frozen = []
        for name in first_name.values():
            tensor = tensors[name]
            is_parameter = isinstance(tensor, nn.Parameter)
            if is_parameter and tensor.requires_grad and not is_finite(tensor):
                raise FedspanError(f"the model's {name} holds NaN or infinity before any training")
            # A buffer that starts at infinity is a mask or a sentinel, and has no mean.
            if not (tensor.requires_grad if is_parameter else is_finite(tensor)):
                frozen.append(name)
            else:
                (own if name in local else shared)[name] = Spec(tuple(tensor.shape), tensor.dtype)
        aliases = {n: first_name[id(t)] for n, t in tensors.items() if first_name[id(t)] != n}
        parameters = tuple(name for name in shared if isinstance(tensors[name], nn.Parameter))
        return TensorRoles(shared, parameters, own, tuple(frozen), aliases)

    @property
    def buffers(self) -> frozenset[str]:
        return frozenset(self.shared).difference(self.parameters)

    def to_json(self) -> Json:
        return {
            **vars(self),
            "shared": layout_to_json(self.shared),
            "kept": layout_to_json(self.kept),
        }

    @staticmethod
    def from_json(value: Json) -> "TensorRoles":
        shared, kept = layout_from_json(value["shared"]), layout_from_json(value["kept"])
        parameters, frozen = tuple(value["parameters"]), tuple(value["frozen"])
        return TensorRoles(shared, parameters, kept, frozen, value["aliases"])

    def layout(self, group: str, scope: str) -> Layout:
        """A group shaped like the model. Only "model" is bound to the model's own precision."""
        buffers = self.buffers
        names = {"weights": self.shared, "parameters": self.parameters}[scope]
        layout = {name: self.shared[name] for name in names}
        if group == "model":
            return layout
        return {
            name: spec if name in buffers else Spec(spec.shape, working_dtype(spec.dtype))
            for name, spec in layout.items()
        }


def declared(sends: Mapping[str, Any], whose: str) -> dict[str, str | Json]:
    """What a learner says that it sends, in the form that a task has."""
    if not sends:
        raise FedspanError(f"{whose} sends nothing. Declare a group in sends, such as {_EXAMPLE}")
    groups: dict[str, str | Json] = {}
    for group, scope in sends.items():
        shapes = scope if isinstance(scope, Mapping) and group != "model" else {}
        are_shapes = shapes and all(
            isinstance(name, str) and isinstance(shape, tuple | list) and all(map(_is_size, shape))
            for name, shape in shapes.items()
        )
        is_word = isinstance(group, str) and re.fullmatch(r"\w{1,64}", group, re.ASCII)
        if not (is_word and (are_shapes or scope in ("weights", "parameters"))):
            raise FedspanError(
                f"{whose} sends {group!r}: {scope!r}. A group's name is one word, and it holds "
                f"'weights' or 'parameters'. Any but 'model' may have shapes, as in {_EXAMPLE}"
            )
        layout = {name: Spec(tuple(shape), torch.float32) for name, shape in shapes.items()}
        groups[group] = layout_to_json(layout) if shapes else scope
    return groups


def _is_size(size: object) -> bool:
    return type(size) is int and size > 0


def reply_layouts(sends: Mapping[str, str | Json], roles: TensorRoles | None) -> dict[str, Layout]:
    """The tensors that a task declares for each group of its reply.

    "weights" and "parameters" stand for the model's shared tensors, with and without its buffers.
    Any other tensors are listed, as `layout_to_json` gives them, and need no model.
    """
    layouts: dict[str, Layout] = {}
    for group, scope in sends.items():
        if not isinstance(scope, str):
            layouts[group] = layout_from_json(scope)
        elif roles is not None and scope in ("weights", "parameters"):
            layouts[group] = roles.layout(group, scope)
        else:
            raise FedspanError(f"a group holds 'weights' or 'parameters', not {scope!r}")
    return layouts
