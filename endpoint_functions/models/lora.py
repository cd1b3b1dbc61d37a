"""The option `lora`: a rank, or the arguments of peft's `LoraConfig`."""

from functools import cache
from typing import Any

from torch import Tensor, nn

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.models.base import Model


def split_lora(model: Model) -> tuple[Model, dict[str, Any] | None]:
    """The model that its family builds, and the adapter's settings if it has one."""
    options = dict(model.options)
    lora = options.pop("lora", None)
    if type(lora) is int and lora > 0:
        lora = {"r": lora}
    if not (lora is None or isinstance(lora, dict)):
        raise FedspanError(
            f"lora must be a rank such as 8, or a dict of LoraConfig's arguments, not {lora!r}."
        )
    return Model(model.name, model.pretrained, **options), lora


def freezes_base(lora: dict[str, Any] | None) -> bool:
    """Some settings train parts of the base too, or change them when the adapter is made."""
    if lora is None or lora.get("modules_to_save") or lora.get("trainable_token_indices"):
        return False
    keeps_weights = lora.get("init_lora_weights", True) in (True, False, "gaussian")
    return keeps_weights and lora.get("bias", "none") == "none"


def _in_float32(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return inputs[0].float(), *inputs[1:]


def with_lora(network: nn.Module, settings: dict[str, Any], head: list[str]) -> nn.Module:
    """Only the adapter and the head, which has no pretrained weights, stay trainable.

    Both are float32 whatever the base is, as half precision would round small steps away.
    """
    peft = require("peft", "lora")
    for part in map(network.get_submodule, head):
        if any(weight.element_size() < 4 for weight in part.parameters()):
            part.float().register_forward_pre_hook(_in_float32)
    defaults: dict[str, Any] = {
        "modules_to_save": head or None,
        "fan_in_fan_out": any(type(layer).__name__ == "Conv1D" for layer in network.modules()),
    }
    kind = getattr(getattr(network, "config", None), "model_type", None)
    if kind is None:
        defaults["target_modules"] = [
            name
            for name, layer in network.named_modules()
            if type(layer) in (nn.Linear, nn.Conv2d)
            and getattr(layer, "groups", 1) == 1
            and name not in head
        ]
    elif kind not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        defaults["target_modules"] = "all-linear"
    try:
        adapted: nn.Module = peft.get_peft_model(network, peft.LoraConfig(**defaults | settings))
    except (TypeError, ValueError) as error:
        raise FedspanError(f"peft refuses lora={settings!r}: {error}") from error
    for layer in adapted.modules():
        if kind is None and type(layer) is peft.tuners.lora.Linear and not layer.lora_variant:
            layer.__class__ = _adapted_when_read()
    # A pretrained model comes in eval(), which must not pass for a choice about a part of it.
    return adapted if network.training else adapted.eval()


@cache
def _adapted_when_read() -> type:
    class Linear(require("peft", "lora").tuners.lora.Linear):  # type: ignore[misc]
        """Swin's attention, for one, reads its layers' weights and never calls them."""

        @property
        def weight(self) -> Tensor:
            weight: Tensor = self.get_base_layer().weight
            for name in () if self.merged or self.disable_adapters else self.active_adapters:
                if name in self.lora_A:
                    weight = weight + self.get_delta_weight(name).to(weight.dtype)
            return weight

        def __reduce__(self) -> Any:
            return _blank_layer, (), vars(self)

    return Linear


def _blank_layer() -> object:
    return object.__new__(_adapted_when_read())
