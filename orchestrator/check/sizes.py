"""The memory that a run will need, by arithmetic, and the option that would make it fit."""

import math
from dataclasses import replace

from endpoint_functions.common.weights import live_tensors
from endpoint_functions.job.parts import Job
from endpoint_functions.models.four_bits import is_quantized, packed_layers
from endpoint_functions.train.optimization import kept_bytes
from endpoint_functions.train.settings import Training
from orchestrator.support.formatting import size

ORCHESTRATOR_COPIES = 3
"""The mean and the next model. The built-in server optimizers' state is on disk."""
FOUR_BITS = 4.5 / 8
"""Bytes a weight, with a scale for each 64."""
WORTH_SAYING = 10**9
USABLE = 0.8
"""Of a GPU's memory. The rest is for activations."""


def _sizes(job: Job, training: Training) -> tuple[float, int]:
    """The bytes of weights, gradients and optimizer together, and of the trained weights."""
    tensors, roles = live_tensors(job.model), job.roles
    packed = packed_layers(job.model) if is_quantized(job.named) else {}
    frozen = sum(
        tensors[name].numel() * (FOUR_BITS if name in packed else tensors[name].element_size())
        for name in roles.frozen
    )
    trained = sum(spec.nbytes for spec in (*roles.shared.values(), *roles.kept.values()))
    return frozen + 2 * trained + kept_bytes(replace(training, keep_optimizer=True), roles), trained


def device_bytes(job: Job, training: Training, gpus: int) -> int:
    """Of one process, without activations."""
    whole, trained = _sizes(job, training)
    if not training.shard:
        return round(whole + trained)  # and the weights as they were sent
    processes = max(gpus, 1) if training.processes == "all" else int(training.processes)
    return round(whole / (processes * training.nodes))


def way_to_fit(job: Job, training: Training, gpus: int, capacity: int) -> str:
    """For a run whose `device_bytes` leave too little of a GPU's `capacity`."""
    needed = math.ceil(_sizes(job, training)[0] / (USABLE * capacity))
    ways = []
    if not is_quantized(job.named):
        nodes = math.ceil(needed / max(gpus, 1))
        more = f", nodes={nodes}" if nodes > 1 else ""
        ways.append(f"Training(shard=True, processes='all'{more}) on {max(needed, 2)} GPUs or more")
    if job.named and job.schema.get("family") == "hugging_face" and not is_quantized(job.named):
        weights = sum(own.numel() for own in job.model.parameters())
        options = {"lora=8, dtype='bfloat16'": 2, "lora=8, quantize='nf4'": FOUR_BITS}
        ways += [
            f"Model(..., {option}), for about {size(round(weights * each))}"
            for option, each in options.items()
            if weights * each < USABLE * capacity
        ][:1]
    return f"It would fit with {', or with '.join(ways)}" if ways else "Choose a smaller model"
