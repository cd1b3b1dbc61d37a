"""A small transformer language model that needs only torch."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.models.base import Family, Model, whole_options
from endpoint_functions.objectives import Objective
from endpoint_functions.objectives.language import Masked


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.dense = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states: Tensor, visible: Tensor | None, causal: bool) -> Tensor:
        parts = self.attend(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(
            parts[0], parts[1], parts[2], visible, is_causal=causal
        )
        states = states + self.mix(seen.transpose(1, 2).flatten(2))
        result: Tensor = states + self.dense(states)
        return result


class GPT(nn.Module):
    """Gives logits (batch, position, vocabulary). Unless `causal`, it also looks ahead."""

    def __init__(
        self, vocabulary: int, context: int, width: int, layers: int, heads: int, causal: bool
    ) -> None:
        super().__init__()
        self.causal = causal
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=width**-0.5)
        self.head.weight = self.tokens.weight

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        states = self.tokens(input_ids) + self.positions(positions)
        # Padding is on the right, where a causal model never looks.
        hidden = attention_mask is not None and not self.causal
        visible = attention_mask[:, None, None] != 0 if hidden else None  # type: ignore[index]
        for block in self.blocks:
            states = block(states, visible, self.causal)
        logits: Tensor = self.head(self.norm(states))
        return logits


class BuiltInGPT(Family):
    def names(self) -> Collection[str]:
        return ("gpt",)

    def build(self, model: Model, schema: dict[str, Any], objective: Objective) -> nn.Module:
        if model.pretrained:
            self.stage(model)
        if objective.target != "tokens" or "tokenizer" not in schema:
            raise FedspanError(
                'gpt is a language model. Use objective="causal_lm" or "masked_lm", with the path '
                "of text or token files."
            )
        sizes = whole_options(model, width=128, layers=4, heads=4)
        if sizes["width"] % sizes["heads"]:
            raise FedspanError(f"the width of {model!r} must be a multiple of its heads.")
        causal = not isinstance(objective, Masked)
        return GPT(schema["tokenizer"]["vocabulary"], schema["context"], **sizes, causal=causal)
