"""The host's share of a round: a CPU that takes a GPU's paths, with the GPU's arithmetic left out.

Every call is still made, on tensors of one value, and weights are still copied as into pinned
memory. What the driver adds to each call, and the wait for the GPU, are not in this figure.
"""

from contextlib import nullcontext
from dataclasses import replace

import torch
from torch.nn import functional

from endpoint_functions.common.capabilities import CAPABILITIES
from endpoint_functions.data.images import field
from endpoint_functions.data.samples import Resident
from endpoint_functions.site import worker
from endpoint_functions.train import replay, streams
from endpoint_functions.wire import mean

ONES = [torch.ones(1) for _ in range(1000)]


class Idle:
    """A stream whose graphs do nothing."""

    entered = undrawn = staticmethod(nullcontext)
    join = catch_up = forget_graphs = staticmethod(lambda: None)
    capture = staticmethod(lambda step: (lambda: None, step()))
    room = staticmethod(lambda tensor_bytes: 100)


def on_ones(function):
    def call(*arguments, **options):
        return function(
            *(ONES[: len(a)] if isinstance(a, list) else a for a in arguments), **options
        )

    return call


def unless_evaluating(function, outputs):
    """The gate, which watches an evaluation once, sees the real function."""

    def call(inputs, *arguments, **options):
        if torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack():
            return function(inputs, *arguments, **options)
        return outputs(inputs, *arguments)

    return call


def replay_nothing(graph, inputs):
    for _ in range(len(inputs) + 2):  # a replay also sets its generator's seed and offset
        ONES[0].copy_(ONES[1])
    return graph.loss.clone()


def take_views(samples, indices):
    samples.rows.index_select(0, indices).clone()
    return samples.inputs[: len(indices)], samples.targets[: len(indices)]


def leave_out_the_device():
    CAPABILITIES["cpu"] = replace(CAPABILITIES["cpu"], graphs=True, channels_last=())
    field.RESIDENT_BYTES *= 4
    streams.open_stream = lambda device: Idle()
    replay._replay, replay._agree, Resident.take = replay_nothing, lambda *_: True, take_views
    for name in ("_foreach_copy_", "_foreach_lerp_", "_foreach_norm"):
        setattr(torch, name, on_ones(getattr(torch, name)))
    add = on_ones(torch._foreach_add_)
    torch._foreach_add_ = lambda *lists, alpha=1: add(*lists, alpha=0)
    begin = mean._RunningTensor.__init__

    def begin_without_a_copy(running, first):
        begin(running, ONES[0] if first.is_floating_point() else first)
        running.value = first if first.is_floating_point() else running.value

    mean._RunningTensor.__init__ = begin_without_a_copy
    pinned = {}
    worker.upload = lambda tensors, _: {
        name: pinned.setdefault(name, torch.empty_like(own)).copy_(own)
        for name, own in tensors.items()
    }
    functional.conv2d = unless_evaluating(functional.conv2d, lambda x, *_: x[:, :1, :1, :1].clone())
    functional.linear = unless_evaluating(
        functional.linear, lambda x, w, *_: torch.rand(len(x), min(len(w), 10))
    )
    for name in ("batch_norm", "max_pool2d"):
        setattr(
            functional, name, unless_evaluating(getattr(functional, name), lambda x, *_: x.clone())
        )
