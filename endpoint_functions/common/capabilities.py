"""What each kind of device can do. Code asks this table, and never for a device's name.

`lazy` has whatever of CUDA's it can run, so that a machine without a GPU tests those paths.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The defaults are the plainest ways, which any device can take."""

    loaders: bool = False
    """Whether forked processes read ahead by default, while the device computes."""
    pinned_memory: bool = False
    """Whether a batch gets there faster from pinned memory."""
    channels_last: tuple[str, ...] = ()
    """The precisions in which convolutions are faster with channels last."""
    batched_operations: bool = False
    """Whether `vmap`, and operations on lists of tensors, can be relied on."""
    fused_adam: bool = False
    graphs: bool = False
    """Whether issuing a kernel takes longer than running it, as on CUDA. Steps are then replayed,
    and other work is given to the device in few large pieces."""
    gpu_module: bool = False
    """Whether torch has a module like `torch.cuda` for it, to select, name, seed and measure it."""
    process_backend: str | None = None
    """The back end of `torch.distributed` through which processes share a batch."""


CAPABILITIES = {
    # Max-pooling on a CPU is vectorised only over channels, so it needs them last.
    "cpu": Capabilities(
        channels_last=("fp32", "bf16", "fp16"),
        batched_operations=True,
        fused_adam=True,
        process_backend="gloo",
    ),
    "cuda": Capabilities(
        loaders=True,
        pinned_memory=True,
        channels_last=("bf16", "fp16"),
        batched_operations=True,
        fused_adam=True,
        graphs=True,
        gpu_module=True,
        process_backend="nccl",
    ),
    "lazy": Capabilities(loaders=True, channels_last=("fp32",), batched_operations=True),
    "xpu": Capabilities(gpu_module=True),
}


def capabilities(device: torch.device) -> Capabilities:
    return CAPABILITIES.get(device.type) or Capabilities()
