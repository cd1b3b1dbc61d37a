"""Refusals that several algorithms share."""

import torch

from endpoint_functions.common.checks import check_number
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives.base import feeds_itself
from endpoint_functions.train.settings import optimizer_arguments, optimizer_class
from orchestrator.algorithms.base import Algorithm, Setup
from orchestrator.support.progress import log


def check_below_one(name: str, value: float) -> float:
    if (number := check_number(name, value)) >= 1:
        raise FedspanError(f"{name} must be below 1, not {number!r}")
    return number


def need_barrier(algorithm: Algorithm, setup: Setup, why: str) -> None:
    if setup.schedule.asynchronous:
        raise FedspanError(
            f"{type(algorithm).__name__} cannot run under {type(setup.schedule).__name__}, "
            f"because {why}. Use Sync, with extra= or a deadline to pass over slow sites"
        )


def need_sgd(algorithm: Algorithm, setup: Setup) -> None:
    if any(
        optimizer_class(training.optimizer) is not torch.optim.SGD for training in setup.trainings
    ):
        raise FedspanError(
            f"{type(algorithm).__name__} reads a gradient from how far the weights moved, which "
            "holds only for SGD. Use optimizer='sgd', with or without momentum"
        )
    for training in setup.trainings:
        own = {
            (group.get("lr"), group.get("momentum")) for group in training.parameter_groups.values()
        }
        momentum = optimizer_arguments(training, lr=1.0).get("momentum")
        unsteady = {
            "a scheduler": training.scheduler,
            "keep_optimizer with momentum": training.keep_optimizer and momentum,
            "a parameter group with a rate or momentum of its own": any(
                rate not in (None, training.lr) or its not in (None, momentum or 0)
                for rate, its in own
            ),
        }
        if cause := next(filter(unsteady.get, unsteady), None):
            raise FedspanError(
                f"{type(algorithm).__name__} reads a gradient from how far the weights moved, "
                f"which holds only for SGD at one rate. Leave out {cause}, or use FedProx"
            )


def need_dense_gradients(algorithm: Algorithm, setup: Setup) -> None:
    if any(
        optimizer_class(training.optimizer) is torch.optim.SparseAdam
        for training in setup.trainings
    ):
        raise FedspanError(
            f"{type(algorithm).__name__} adds a term to every gradient, and SparseAdam takes only "
            "sparse ones. Use optimizer='adam'"
        )


def need_fixed_data(algorithm: Algorithm, setup: Setup) -> None:
    if feeds_itself(setup.objective):
        raise FedspanError(
            f"{type(algorithm).__name__} takes gradients over a client's data, and "
            f"{type(setup.objective).__name__} makes its own batches as it trains. Use FedAvg"
        )


def need_whole_updates(algorithm: Algorithm, setup: Setup, why: str) -> None:
    if setup.compression and setup.compression.lower().startswith("top"):
        raise FedspanError(
            f"{type(algorithm).__name__} cannot use compression={setup.compression!r}, because "
            f"{why}. Use 'int8'"
        )


def warn_if_too_few(algorithm: Algorithm, setup: Setup, least: int) -> None:
    if setup.per_round < least:
        log.warning(
            "%s withstands no faulty client with %d clients a round. That takes %d",
            type(algorithm).__name__,
            setup.per_round,
            least,
        )
