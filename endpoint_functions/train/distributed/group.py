"""The process group of one fit, and what rank 0 tells the others through it.

Only tensors cross it, in shapes that each rank knows beforehand.
"""

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from endpoint_functions.common.capabilities import capabilities
from endpoint_functions.train.distributed.placement import Placement
from endpoint_functions.train.distributed.rendezvous import Store

LONGEST_COLLECTIVE_SECONDS = 1800


def join(
    store: Store, placement: Placement, rank: int, device: torch.device, seconds: float
) -> None:
    """A group for one fit only: libraries that see one wait for the other ranks in evaluation."""
    backend = capabilities(device).process_backend
    if device.type != "cpu":  # flags go by gloo, so that reading one does not wait for the GPU
        backend = f"cpu:gloo,{device.type}:{backend}"
    variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}  # abort the group and spare the process
    if placement.nodes == 1:  # no port opens to the network
        loopback = socket.if_indextoname(1)
        variables |= {"NCCL_SOCKET_IFNAME": loopback, "GLOO_SOCKET_IFNAME": loopback}
    with _environment(variables):
        try:
            dist.init_process_group(
                backend,
                store=store,
                rank=rank,
                world_size=placement.world_size,
                timeout=timedelta(seconds=min(seconds, LONGEST_COLLECTIVE_SECONDS)),
                device_id=None if device.index is None else device,
            )
        except RuntimeError:
            _restart_numbering()
            raise


def _restart_numbering() -> None:
    """Groups meet under a number, and one that failed to form has used its number up. New ranks
    would count from 0 and never meet this process, which does so only after leaving a group."""
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    dist.destroy_process_group()


def abort() -> None:
    """Make this rank's collectives return, whatever the other ranks do."""
    world: Any = dist.group.WORLD
    if hasattr(world, "abort"):
        world.abort()
    elif world and "nccl" in dist.get_backend():  # before torch 2.7, only the back end has it
        world._get_backend(torch.device("cuda")).abort()


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def agree(flags: Sequence[bool]) -> list[bool]:
    """Rank 0's flags, in place of this rank's own."""
    values = torch.tensor(flags, dtype=torch.uint8)
    dist.broadcast(values, src=0)
    return values.bool().tolist()


def broadcast_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """Give every rank the gradients of rank 0, and none where it has none."""
    present = agree([parameter.grad is not None for parameter in parameters])
    for parameter, has_one in zip(parameters, present, strict=True):
        if not has_one:
            parameter.grad = None
            continue
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter)
        broadcast(parameter.grad)


def average_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """A parameter that no rank has a gradient for stays without one."""
    counts = torch.tensor([parameter.grad is not None for parameter in parameters]).long()
    dist.all_reduce(counts)
    pending = []
    for parameter, count in zip(parameters, counts.tolist(), strict=True):
        if count:
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = own.div_(dist.get_world_size())
            pending.append(dist.all_reduce(parameter.grad, async_op=True))
    for work in pending:
        work.wait()


def broadcast(tensor: torch.Tensor) -> None:
    """Overwrite a tensor with rank 0's. It crosses as bytes, as gloo lacks some types."""
    values = tensor.detach().contiguous()
    if values.numel():
        dist.broadcast(values.view(-1).view(torch.uint8), src=0)
        tensor.detach().copy_(values)


def concatenate(rows: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Every rank's rows in the order of the ranks, and where this one's begin."""
    counts = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    counts[dist.get_rank()] = len(rows)
    dist.all_reduce(counts)
    first = int(counts[: dist.get_rank()].sum())
    whole = rows.new_zeros(int(counts.sum()), *rows.shape[1:])
    whole[first : first + len(rows)] = rows
    dist.all_reduce(whole)
    return whole, first


def mean(value: float) -> float:
    total = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
