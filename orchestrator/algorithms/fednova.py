"""FedNova (Wang et al., 2020)."""

from endpoint_functions.learners.fednova import NovaLearner
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.tensors import Tensors
from orchestrator.algorithms.base import Algorithm, Round, Setup
from orchestrator.algorithms.checks import need_sgd
from orchestrator.algorithms.steps import along


class FedNova(Algorithm):
    """Each change is divided by the work behind it, so more steps give a client no more say."""

    def __init__(self) -> None:
        self.learner = NovaLearner()

    def check(self, setup: Setup) -> None:
        need_sgd(self, setup)

    def step(self, round: Round, update: Update) -> Tensors:
        return along(round, update.tensors["gradient"], update.scalars["reach"] / update.samples)
