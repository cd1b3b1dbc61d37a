"""FedSGD (McMahan et al., 2017)."""

import torch

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.learners.fedsgd import SURPLUS, GradientLearner
from endpoint_functions.objectives.lightning import LightningSteps
from endpoint_functions.train.settings import optimizer_arguments
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.tensors import Tensors
from orchestrator.algorithms.base import Algorithm, Round, Setup
from orchestrator.algorithms.checks import need_fixed_data
from orchestrator.algorithms.steps import Rate, as_rate, check_server_optimizer, optimize, rate_at
from orchestrator.support.progress import log


class FedSGD(Algorithm):
    """Clients send gradients, and the optimizer of the run's `Training` steps on their mean.

    A gradient covers all of a client's data, or `Training.steps` batches.
    """

    def __init__(self, server_lr: Rate | None = None) -> None:
        self.server_lr = None if server_lr is None else as_rate("server_lr", server_lr)
        self.learner = GradientLearner()

    def check(self, setup: Setup) -> None:
        need_fixed_data(self, setup)
        for training in setup.trainings:
            if training.loop:
                raise FedspanError(
                    "FedSGD's clients take no steps, so your own loop would never run. "
                    "Give your loss as objective=, or use FedAvg"
                )
            if training.scheduler or training.parameter_groups:
                raise FedspanError(
                    "FedSGD's clients take no steps, so scheduler and parameter_groups would do "
                    "nothing. Give lr a function of the round, or use FedAvg"
                )
            check_server_optimizer(training.optimizer, optimizer_arguments(training, lr=1.0))
        if any(training.epochs > 1 or training.seconds for training in setup.trainings):
            log.warning("FedSGD takes one gradient a round, so epochs and seconds have no effect")
        if isinstance(setup.objective, LightningSteps):
            log.warning("FedSGD steps with the optimizer of Training, and not the module's own")

    def step(self, round: Round, update: Update) -> Tensors:
        training, mean = round.training, update.tensors["gradient"]
        weight = 1 + update.scalars.get(SURPLUS, 0) / update.samples
        gradient = {name: mean[name] / (weight if weight > 0 else 1) for name in round.parameters}
        if training.max_grad_norm:
            norm = torch.nn.utils.get_total_norm(gradient.values())
            for tensor in gradient.values():
                tensor *= (training.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        rate = rate_at(self.server_lr or training.rate, round.number)
        arguments = optimizer_arguments(training, rate)
        return optimize(round, mean, gradient.items(), training.optimizer, arguments)
