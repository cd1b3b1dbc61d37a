"""DiLoCo (Douillard et al., 2023)."""

import torch

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.train.settings import optimizer_class
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.tensors import Tensors
from orchestrator.algorithms.base import Algorithm, Round, Setup
from orchestrator.algorithms.checks import check_below_one, need_barrier
from orchestrator.algorithms.steps import Rate, as_rate, descend, pseudo_gradient, rate_at, velocity
from orchestrator.support.progress import log


class DiLoCo(Algorithm):
    """Clients take many steps of an AdamW that they keep, and the server one of Nesterov's method.

    With g the clients' mean change: v = momentum * v + g, and w -= server_lr * (g + momentum * v).
    The defaults are the paper's.
    """

    def __init__(self, server_lr: Rate = 0.7, momentum: float = 0.9) -> None:
        self.server_lr = as_rate("server_lr", server_lr)
        self.momentum = check_below_one("momentum", momentum)

    def check(self, setup: Setup) -> None:
        need_barrier(self, setup, "its momentum needs all clients to start from one model")
        if not all(training.keep_optimizer for training in setup.trainings):
            raise FedspanError(
                "DiLoCo's clients keep their optimizer from round to round. Say, for example, "
                "Training(optimizer='adamw', lr=4e-4, steps=500, keep_optimizer=True)"
            )
        if any(optimizer_class(each.optimizer) is torch.optim.SGD for each in setup.trainings):
            log.warning("DiLoCo's defaults suit optimizer='adamw' at the sites, and these use SGD")

    def step(self, round: Round, update: Update) -> Tensors:
        mean, rate = update.tensors["model"], rate_at(self.server_lr, round.number)
        v = velocity(round, mean, "momentum_buffer", self.momentum)
        ahead = ((n, g.add_(v[n], alpha=self.momentum)) for n, g in pseudo_gradient(round, mean))
        return descend(round, mean, ahead, rate)
