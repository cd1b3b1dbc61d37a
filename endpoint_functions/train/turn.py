"""One client's turn, started over when a faster or larger way to step fails."""

from collections.abc import Callable
from typing import TypeVar

import torch

from endpoint_functions.common.capabilities import capabilities
from endpoint_functions.common.device import release_memory
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.torch_settings import restoring_thread
from endpoint_functions.objectives.base import feeds_itself
from endpoint_functions.train.client import Client
from endpoint_functions.train.private.choice import client_for
from endpoint_functions.train.private.client import PrivateClient
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.messages import Assignment

T = TypeVar("T")


def take_turn(
    worker: WorkerView,
    assignment: Assignment,
    learn: Callable[[Client], T],
    *,
    stop_at: float,
) -> tuple[Client, T]:
    """Call `learn` with a new `Client`.

    It is called again with twice the micro-batches when memory runs out, and without channels last
    when the model reshapes its activations in a way that this layout does not allow.
    """
    training, replica = worker.training, worker.replica
    pays = training.precision in capabilities(worker.device).channels_last and not training.loop
    pays &= worker.accountant is None  # starting over would spend privacy again
    micro_batches = 1
    while True:
        replica.arrange(channels_last=pays and replica.suits_channels_last)
        with worker.timing_load():
            client = client_for(worker, assignment, micro_batches=micro_batches, stop_at=stop_at)
        try:
            with restoring_thread():
                result = learn(client)
            break
        except torch.OutOfMemoryError as error:
            micro_batches *= 2
            makes_own_steps = (
                training.loop or feeds_itself(worker.objective) or isinstance(client, PrivateClient)
            )
            if makes_own_steps or micro_batches > training.batch_size // 2:
                raise FedspanError(
                    f"{worker.device} is out of memory. Lower batch_size, set precision='bf16', "
                    "or give each GPU only one worker"
                ) from error
        except RuntimeError as error:
            if not (replica.channels_last and "view size is not compatible" in str(error)):
                raise
            replica.suits_channels_last = False
        # Only here has the error let go of the failed step's tensors.
        replica.model.zero_grad()
        release_memory(worker.device)
    if micro_batches > 1:
        worker.notice(
            f"{worker.device} ran out of memory, so each batch of {training.batch_size} "
            f"is accumulated in {micro_batches} micro-batches"
        )
    return client, result
