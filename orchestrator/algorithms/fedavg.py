"""FedAvg (McMahan et al., 2017)."""

from orchestrator.algorithms.base import Algorithm


class FedAvg(Algorithm):
    """The next model is the mean of the clients' models, weighted by their samples."""
