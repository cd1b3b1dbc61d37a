"""A model's repeated parts, as a transformer's layers: the unit of sharding and checkpointing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The members of its outermost lists and sequences, or else its children. Those that share a
    parameter with another part are left out."""
    uses = _uses(model)

    def is_block(part: nn.Module) -> bool:
        own = _uses(part)
        is_called = type(part).forward is not nn.Module.forward
        return is_called and bool(own) and all(uses[key] == count for key, count in own.items())

    def within(part: nn.Module) -> Iterator[nn.Module]:
        for child in part.children():
            is_member = isinstance(part, nn.ModuleList | nn.Sequential) and is_block(child)
            yield from [child] if is_member else within(child)

    return list(within(model)) or list(filter(is_block, model.children()))


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(own) for _, own in module.named_parameters(remove_duplicate=False))


def checkpoint_blocks(model: nn.Module) -> None:
    """Have each block keep only its inputs, and compute the rest again in the backward pass."""
    for block in blocks_of(model):
        vars(block).setdefault("forward", MethodType(_checkpointed, block))


def _checkpointed(block: nn.Module, *args: Any, **options: Any) -> Any:
    def forward(*args: Any) -> Any:
        return type(block).forward(block, *args, **options)

    if not torch.is_grad_enabled():
        return forward(*args)
    return checkpoint(
        forward,
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _counted_once(block)),
    )


@contextmanager
def _counted_once(block: nn.Module) -> Iterator[None]:
    """BatchNorm's statistics have seen this batch already."""
    norms = (part for part in block.modules() if getattr(part, "track_running_stats", False))
    before = [(own, own.clone()) for norm in norms for own in norm.buffers()]
    try:
        yield
    finally:
        for own, value in before:
            own.data.copy_(value)
