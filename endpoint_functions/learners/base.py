"""What an algorithm does at a client."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from endpoint_functions.train.client import Client
from endpoint_functions.wire.tensors import Tensors


class Learner:
    """Trains one client for one round. As it stands, this is FedAvg's half.

    One learner serves many clients, so whatever must last belongs in `client.state`.
    """

    sends: Mapping[str, str | Mapping[str, Sequence[int]]] = {"model": "weights"}
    """The groups that `train` returns. Each holds "parameters", or "weights": buffers too. Or it
    has float32 tensors of its own, by name and shape, as `{"means": (10, 16)}` does."""
    summed: frozenset[str] = frozenset()
    """Groups that are added up over clients. The others are averaged by samples."""
    personal: bool = False
    """Whether `personalize` gives each client a model of its own."""

    def train(self, client: Client) -> Mapping[str, Tensors]:
        """Train the client, and return the groups that `sends` names."""
        client.fit()
        return {"model": client.weights()}

    def loss(self, client: Client, batch: Any) -> Tensor:
        """What `Client.fit` and `Client.gradient` minimize. By default it is the objective's."""
        return client._worker.objective.loss(client._form, batch)

    def kept(self, model: nn.Module) -> Iterable[str]:
        """Names in the state dict that each client trains for itself and never sends."""
        return ()

    def personalize(self, client: Client) -> None:
        """Put the client's own weights into `client.model`, to be evaluated and in `run.models`."""
