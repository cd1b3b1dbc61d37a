"""Copies of a user's module, which itself must only be read."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from endpoint_functions.common.device import move_model
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.tensor_hooks import hooks_of, set_hooks
from endpoint_functions.wire.messages import Json


def with_shapes(model: nn.Module, schema: Json) -> nn.Module:
    """Lazy layers learn their sizes from a batch of zeros in the shape that the sites report."""
    if "shape" not in schema or not any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        return model
    shaped = own_copy(model).eval()
    try:
        with torch.no_grad():
            shaped(torch.zeros(2, *schema["shape"]))
    except Exception as error:
        raise FedspanError(
            f"the model has lazy layers, and failed on zeros of the shape {schema['shape']} "
            f"({error}). Call it once on a batch of its own before training"
        ) from error
    return shaped


def own_copy(model: nn.Module) -> nn.Module:
    lazy = {id(buffer): copy.copy(buffer) for buffer in model.buffers() if is_lazy(buffer)}
    return move_model(deep_copy(model, lazy), torch.device("cpu"))


def deep_copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """As `copy.deepcopy`, but with the hooks and attributes of the parameters."""
    with _DetachingCopies():
        copied = copy.deepcopy(model, memo)
        for parameter in model.parameters():
            if (twin := memo.get(id(parameter), parameter)) is not parameter:
                set_hooks(twin, copy.deepcopy(hooks_of(parameter), memo))
                if type(parameter) is nn.Parameter:
                    vars(twin).update(copy.deepcopy(vars(parameter), memo))
    return copied


def on_meta(parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)


@contextmanager
def weightless() -> Iterator[None]:
    """What this thread builds within it has buffers, but parameters without values or memory."""
    thread = threading.get_ident()

    def hollow(_: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        is_new = threading.get_ident() == thread and not (parameter.is_meta or is_lazy(parameter))
        return on_meta(parameter) if is_new else None

    with nn.modules.module.register_module_parameter_registration_hook(hollow):
        yield


class _DetachingCopies(TorchFunctionMode):
    """deepcopy refuses computed tensors, which pruning or a forward pass may leave anywhere."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))
