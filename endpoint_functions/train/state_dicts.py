"""A nested state dict as named tensors, which is what client state holds. Nothing is pickled."""

import json
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.common.checks import plain_value
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.values import from_json
from endpoint_functions.wire.tensors import Tensors

FORMAT = 1
_OUTLINE = "outline"


def flatten(state: dict[str, Any]) -> dict[str, Tensor]:
    """Its tensors, not copied, and one more that holds the rest as JSON.

    Functions are left out, as whatever loads the state was built with the same ones.
    """
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        match value := plain_value(value):
            case None | bool() | int() | float() | str():
                return value
            case Tensor():
                name = str(len(tensors))
                tensors[name] = value.detach().to_dense()
                return {"sparse" if value.is_sparse else "tensor": name}
            case list():
                return [encode(item) for item in value]
            case tuple():
                return {"tuple": [encode(item) for item in value]}
            case dict():
                pairs = [[encode(k), encode(v)] for k, v in value.items() if not callable(v)]
                return {"counter" if isinstance(value, Counter) else "dict": pairs}
        raise FedspanError(
            f"the state of its optimizer or scheduler holds a {type(value).__name__}, which cannot "
            "be kept between rounds. Let state_dict() give only tensors, numbers, text, lists and "
            "dicts"
        )

    outline = json.dumps({"format": FORMAT, "state": encode(state)}).encode()
    return tensors | {_OUTLINE: torch.frombuffer(bytearray(outline), dtype=torch.uint8)}


def unflatten(tensors: Tensors) -> dict[str, Any]:
    def decode(value: dict[str, Any]) -> Any:
        if "counter" in value:
            return Counter(from_json({"dict": value["counter"]}, decode))
        return (
            tensors[value["sparse"]].to_sparse(1) if "sparse" in value else tensors[value["tensor"]]
        )

    outline = json.loads(tensors[_OUTLINE].cpu().numpy().tobytes())
    if outline["format"] > FORMAT:
        raise FedspanError("its optimizer's state was kept by a newer fedspan: upgrade fedspan")
    state: dict[str, Any] = from_json(outline["state"], decode)
    return state
