"""Frozen weights that a site loads by name instead of receiving them, and checks by hash."""

import hashlib
from dataclasses import dataclass

from torch import Tensor, nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.weights import live_tensors
from endpoint_functions.models import Model, build_model
from endpoint_functions.objectives import Objective
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.tensors import raw_bytes

_OTHERWISE = "Or pass the nn.Module itself, whose frozen weights are then sent once."


def hash_of(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(raw_bytes(tensor).numpy().data)
    return digest.hexdigest()


@dataclass(frozen=True)
class FrozenBackbone:
    model: Model
    hashes: dict[str, str]

    def build(self, schema: Json, objective: Objective) -> nn.Module:
        """The whole model. `transformers` maps the weights, which so take no memory."""
        try:
            module = build_model(self.model, schema, objective)
        except FedspanError as error:
            raise FedspanError(f"{error} {_OTHERWISE}") from error
        found = live_tensors(module)
        for name, expected in self.hashes.items():
            if name not in found or hash_of(found[name]) != expected:
                raise FedspanError(
                    f"its copy of the pretrained {self.model.name} differs from the "
                    f"orchestrator's, first in {name}. Give both the same weights and library "
                    f"versions. {_OTHERWISE}"
                )
        return module
