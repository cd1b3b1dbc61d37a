"""Loading an export's network."""

from functools import cache
from typing import Any

import torch
from torch import nn

from endpoint_functions.models.deepspeech import DeepSpeech
from orchestrator.results.standalone.files import HERE, beside, preprocessing


@cache
def load_traced() -> nn.Module:
    return torch.export.load(beside("model.pt2")).module()


@cache
def load_hugging_face() -> Any:
    import transformers

    return getattr(transformers, preprocessing()["loader"]).from_pretrained(HERE).eval()


@cache
def load_adapter() -> Any:
    import peft
    import transformers

    options: dict[str, Any] = {}
    if packing := preprocessing().get("quantization"):
        options["quantization_config"] = transformers.BitsAndBytesConfig(**packing)  # type: ignore[no-untyped-call]
        options["dtype"] = packing["bnb_4bit_compute_dtype"]
    return getattr(peft, preprocessing()["loader"]).from_pretrained(str(HERE), **options).eval()


def _with_weights(network: nn.Module) -> nn.Module:
    network.load_state_dict(torch.load(beside("weights.pt"), weights_only=True))
    return network.eval()


@cache
def load_detector() -> nn.Module:
    from torchvision.models import get_model

    return _with_weights(get_model(weights_backbone=None, **preprocessing()["arguments"]))


@cache
def load_deepspeech() -> nn.Module:
    return _with_weights(DeepSpeech(**preprocessing()["arguments"]))
