"""Hooks, which torch loses when it copies, pickles or replaces what they are on."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Hooks = tuple[list[Callable[..., Any]], list[Callable[..., Any]]]
"""Those that get the gradient, and those that are called once it is in `.grad`."""


def hooks_of(tensor: Tensor) -> Hooks:
    before, after = tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
    return list(before.values()), list(after.values())


def set_hooks(tensor: Tensor, hooks: Hooks) -> None:
    if hooks == hooks_of(tensor):
        return
    for held in filter(None, (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)):
        held.clear()
    requires_grad = tensor.requires_grad
    tensor.requires_grad_()  # a weight may have been frozen since it got them
    for hook in hooks[0]:
        tensor.register_hook(hook)
    for hook in hooks[1]:
        tensor.register_post_accumulate_grad_hook(hook)
    tensor.requires_grad_(requires_grad)


def reserve_hook_numbers(model: nn.Module) -> None:
    """Each process numbers hooks from 0, so a new one would replace one that was unpickled."""
    for module in model.modules():
        for name, held in vars(module).items():
            if name.endswith("_hooks") and isinstance(held, dict):
                after = (number + 1 for number in held if isinstance(number, int))
                RemovableHandle.next_id = max(RemovableHandle.next_id, max(after, default=0))
