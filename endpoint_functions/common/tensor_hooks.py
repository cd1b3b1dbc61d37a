"""Gradient hooks on tensors, which torch leaves out when it copies, pickles or replaces one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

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
