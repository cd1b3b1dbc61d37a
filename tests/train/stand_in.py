"""A stand-in for a CUDA stream on the CPU, which freezes what a CUDA graph freezes.

A capture notes a step's operations with their plain arguments, and the memory of the tensors that
were there before it. A replay repeats just those, runs none of the step's Python, and leaves its
result in the same tensor. As on a GPU, a capture raises if a tensor's value is read.
"""

from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from endpoint_functions.common.capabilities import CAPABILITIES
from endpoint_functions.train import streams


class Made(int):
    """The number of a tensor that the graph makes."""


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.numbers, self.held = [], {}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output} & {*func.tags} or "nonzero" in str(func)
        if waits or func is torch.ops.aten.lift_fresh.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        frozen = tree_map(self.frozen, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            self.numbers[id(leaf)] = Made(len(self.held))
            self.held.append(leaf)
        self.calls.append((func, *frozen))
        return result

    def frozen(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        return self.numbers[id(value)] if id(value) in self.numbers else value.detach()

    @torch.no_grad()
    def replay(self, result):
        made = []

        def found(value):
            return made[value] if type(value) is Made else value

        for func, *frozen in self.calls:
            args, kwargs = tree_map(found, frozen)
            made.extend(tree_leaves(func(*args, **kwargs)))
        result.copy_(made[self.numbers[id(result)]])


class StandIn:
    lanes = 3
    """How many there is memory for."""

    def __init__(self, opened):
        self.captures = self.replays = self.turns = 0
        self.is_joined, self._opened = True, opened
        opened.append(self)

    @contextmanager
    def entered(self):
        assert self.is_joined, "its last turn was never waited for"
        self.is_joined, self.turns = False, self.turns + 1
        yield

    def join(self):
        self.is_joined = True

    def forget_graphs(self):
        pass

    def catch_up(self):
        pass

    def undrawn(self):
        return torch.random.fork_rng(devices=[])

    def capture(self, step):
        step()
        with Recording() as recording:
            result = step()
        self.captures += 1

        def replay():
            assert not self.is_joined, "a graph ran outside its stream"
            self.replays += 1
            recording.replay(result)

        return replay, result

    def room(self, tensor_bytes):
        return self.lanes - 1


def act_as_a_gpu(monkeypatch, kind=StandIn):
    """From now on, the CPU of sites in this process takes a GPU's paths. Gives their streams."""
    opened = []
    like_cuda = replace(CAPABILITIES["cpu"], graphs=True, channels_last=("bf16", "fp16"))
    monkeypatch.setitem(CAPABILITIES, "cpu", like_cuda)
    monkeypatch.setattr(streams, "open_stream", lambda device: kind(opened))
    return opened
