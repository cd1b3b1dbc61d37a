"""The orchestrator's half of each algorithm."""

from endpoint_functions.learners import Learner
from orchestrator.algorithms.base import Algorithm
from orchestrator.algorithms.fedavg import FedAvg

__all__ = ["Algorithm", "FedAvg", "Learner"]
