"""A learner's own `loss`, in the form of an objective, so that every kind of step can take it."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives import Objective
from endpoint_functions.objectives.lightning import LightningSteps
from endpoint_functions.objectives.survival import Survival
from endpoint_functions.train.settings import Training

if TYPE_CHECKING:
    from endpoint_functions.train.client import Client


class OwnLoss:
    """Comes before an objective's own class, whose other methods stay as they are."""

    _learner: Any
    _client: "Client"
    _is_shared: bool

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        client = self._client
        client._form, before = model, self._is_shared and _kept_by(client)
        loss: Tensor = self._learner.loss(client, batch)
        if before and before != _kept_by(client):
            raise FedspanError(
                f"{type(self._learner).__name__}.loss changes client.state or client.scalars, and "
                "with several processes each sees only a part of a batch. Use processes=1"
            )
        return loss


def has_own_loss(learner: Any) -> bool:
    return bool(type(learner).loss.__module__ != "endpoint_functions.learners.base")


def minimized(client: "Client", *, is_shared: bool = False) -> Objective:
    """What the client's steps take for their objective. `is_shared` is between processes."""
    objective, learner = client._worker.objective, client._worker.learner
    if not has_own_loss(learner):
        return objective
    refuse_unused(learner, objective, client.training, is_cut=client._micro_batches > 1)
    own: Any = object.__new__(type(type(objective).__name__, (OwnLoss, type(objective)), {}))
    vars(own).update(vars(objective), _learner=learner, _client=client, _is_shared=is_shared)
    return own  # type: ignore[no-any-return]


def refuse_unused(
    learner: object, objective: Objective, training: Training, *, is_cut: bool = False
) -> None:
    name = f"{type(learner).__name__}.loss"
    if training.loop or isinstance(objective, LightningSteps):
        whose = "a loop of your own" if training.loop else "a LightningModule"
        raise FedspanError(f"{whose} computes its own loss, so {name} would never be called")
    is_cut |= (training.accumulate, training.processes, training.nodes) != (1, 1, 1)
    if is_cut and isinstance(objective, Survival):
        raise FedspanError(
            f"survival compares all the samples of a step, and {name} would see only a part. Take "
            "each step as one batch that fits, with no accumulate, processes or nodes"
        )


def _kept_by(client: "Client") -> object:
    tensors = [(id(t), t._version) for group in client.state.values() for t in group.values()]
    return tensors, dict(client.scalars)
