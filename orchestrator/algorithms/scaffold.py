"""SCAFFOLD (Karimireddy et al., 2020)."""

from endpoint_functions.learners.scaffold import ScaffoldLearner
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.tensors import Tensors
from orchestrator.algorithms.base import Algorithm, Groups, Round, Setup
from orchestrator.algorithms.checks import need_barrier, need_sgd
from orchestrator.algorithms.steps import Rate, as_rate, descend, pseudo_gradient, rate_at


class Scaffold(Algorithm):
    """Client i adds c - c_i to its gradients. The controls start at zero, and follow option II.

    `server_lr` is the paper's eta_g. Models are weighted by samples, and controls are not.
    """

    def __init__(self, server_lr: Rate = 1.0) -> None:
        self.server_lr = as_rate("server_lr", server_lr)
        self.learner = ScaffoldLearner()

    def check(self, setup: Setup) -> None:
        need_sgd(self, setup)
        need_barrier(self, setup, "a discounted update would part c from the mean of the c_i")

    def broadcast(self, round: Round) -> Groups:
        return round.state

    def step(self, round: Round, update: Update) -> Tensors:
        control, mean = round.state.get("control", {}), update.tensors["model"]
        round.state["control"] = {
            name: control.get(name, 0) + change / round.clients
            for name, change in update.tensors["control"].items()
        }
        rate = rate_at(self.server_lr, round.number)
        return mean if rate == 1 else descend(round, mean, pseudo_gradient(round, mean), rate)
