"""The option `quantize="nf4"`: a frozen base's linear layers in four bits (Dettmers et al., 2023).

A model is built, named and hashed in its checkpoint's type. Only a site's copy is then packed.
"""

from collections import ChainMap
from typing import Any

import torch
from torch import Tensor, nn

from endpoint_functions.common.errors import require
from endpoint_functions.models.base import Model
from endpoint_functions.wire.tensors import Lazy, Tensors, layout_of


def is_quantized(named: Model | None) -> bool:
    return named is not None and named.options.get("quantize") is not None


def packed_layers(model: Any) -> dict[str, Any]:
    """Those that `transformers` packs too, by the name of their weight."""
    spared = {"original_module", *(model._keep_in_fp32_modules or ())}
    return {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if type(layer).__name__ in ("Linear", "Conv1D")
        and not any(own.requires_grad for own in layer.parameters())
        and not list(layer.children())
        and layer is not model.get_output_embeddings()
        and spared.isdisjoint(name.split("."))
    }


def _by_output(layer: nn.Module, weight: Tensor) -> Tensor:
    """GPT-2's layers hold their weights transposed."""
    return weight if isinstance(layer, nn.Linear) else weight.T


def pack(model: nn.Module, frozen: Tensors, device: torch.device) -> Tensors:
    """Move one layer at a time to the device. Returns the rest of the `frozen` tensors."""
    library, layers = require("bitsandbytes", "quantize"), packed_layers(model)
    for name, layer in layers.items():
        weight = _by_output(layer, frozen.get(name, layer.weight).detach()).contiguous()
        packed = library.nn.Linear4bit(
            *reversed(weight.shape), False, weight.dtype, False, "nf4", device="meta"
        )
        packed.weight = library.nn.Params4bit(
            weight, False, compress_statistics=False, quant_type="nf4", module=packed
        )
        packed.bias = layer.bias
        packed.support_avx512bf16_for_cpu = False  # it would repack them, for inference alone
        owner, _, attribute = name.removesuffix(".weight").rpartition(".")
        setattr(model.get_submodule(owner), attribute, packed.to(device).train(layer.training))
    return {name: frozen[name] for name in frozen if name not in layers}


def as_rounded(model: nn.Module, tensors: Tensors) -> Tensors:
    """The tensors with the values that they have at a site, in their own type."""
    library, layers = require("bitsandbytes", "quantize").functional, packed_layers(model)

    def rounded(name: str) -> Tensor:
        weight = _by_output(layers[name], tensors[name].detach()).contiguous()
        unpacked = library.dequantize_4bit(*library.quantize_4bit(weight, quant_type="nf4"))
        return _by_output(layers[name], unpacked.reshape(weight.shape))

    layout = layout_of({name: layer.weight for name, layer in layers.items()})
    return ChainMap(Lazy(layout, rounded), tensors)  # type: ignore[arg-type]
