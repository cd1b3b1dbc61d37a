"""Predicting tokens: the next one, or masked ones. Counts are of tokens, not of samples."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives.base import Metrics, Objective
from endpoint_functions.objectives.batches import scores
from endpoint_functions.objectives.denominators import mean_of

_IGNORED = -100
_PRIME = 2**31 - 1
MASKED_FRACTION = 0.15

Inputs = dict[str, Tensor]


class LanguageModelling(Objective):
    """A batch is a tensor of tokens, a dict as Hugging Face has it, or (tokens, their targets)."""

    target = "tokens"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        logits, targets = self._scores(model, batch, training=True)
        total = functional.cross_entropy(logits, targets, reduction="sum")
        return mean_of(total, (targets != _IGNORED).sum())

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits, targets = self._scores(model, batch, training=False)
        return {
            "loss": functional.cross_entropy(logits, targets, reduction="sum"),
            "count": (targets != _IGNORED).sum(),
            "right": (logits.argmax(1) == targets).sum(),
        }

    def metrics(self, counts: Mapping[str, Tensor]) -> Metrics:
        count = max(float(counts["count"]), 1)
        loss = float(counts["loss"]) / count
        written = ("exact_match", "rouge_l") if counts.get("answers") else ()
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "accuracy": float(counts["right"]) / count,
            **{name: float(counts[name] / counts["answers"]) for name in written},
        }

    def pose(self, inputs: Inputs, labels: Tensor | None, training: bool) -> tuple[Inputs, Tensor]:
        """What the model sees, and what it should give at each position."""
        raise NotImplementedError

    def _has_encoder(self, model: nn.Module) -> bool:
        """Whether the model reads one text and writes another, as T5 does."""
        return False

    def _scores(self, model: nn.Module, batch: Any, training: bool) -> tuple[Tensor, Tensor]:
        if isinstance(batch, tuple | list) and len(batch) == 2:
            inputs, targets = {"input_ids": batch[0].long()}, batch[1]
        else:
            batch = batch[0] if isinstance(batch, tuple | list) else batch
            batch = {"input_ids": batch} if isinstance(batch, Tensor) else batch
            if "input_ids" not in batch:
                raise FedspanError(
                    "a language model's sample is a tensor of tokens, (tokens, targets), or a dict "
                    "with input_ids. Tokenize the Dataset, or give the path of the text."
                )
            inputs = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
            labels = inputs.pop("labels", None)
            inputs["input_ids"] = inputs["input_ids"].long()
            if self._has_encoder(model):
                inputs, targets = _with_answers(inputs, labels)
            else:
                inputs, targets = self.pose(inputs, labels, training)
        check_vocabulary(model, self.schema)
        code = type(model).forward.__code__
        keywords = "input_ids" in code.co_varnames or code.co_argcount < 2  # as wrappers have it
        logits, _ = scores(model, (inputs if keywords else inputs["input_ids"], targets))
        if logits.shape[:-1] != targets.shape:
            raise FedspanError(
                f"the model gave the shape {tuple(logits.shape)} for tokens of the shape "
                f"{tuple(targets.shape)}. A language model gives (batch, position, vocabulary)."
            )
        return logits.flatten(0, -2).float(), targets.flatten().long()


class Causal(LanguageModelling):
    def pose(self, inputs: Inputs, labels: Tensor | None, training: bool) -> tuple[Inputs, Tensor]:
        targets = inputs["input_ids"] if labels is None else labels
        if "attention_mask" in inputs:
            # Padding on the left must not predict a row's first token: only some batches have it.
            padding = inputs["attention_mask"] == 0
            after_padding = functional.pad(padding[:, :-1], (1, 0))
            targets = targets.masked_fill(padding | after_padding, _IGNORED)
        return inputs, functional.pad(targets[:, 1:], (0, 1), value=_IGNORED)

    def _has_encoder(self, model: nn.Module) -> bool:
        has_one = getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True
        if "dialogue" in self.schema and has_one != (self.schema["dialogue"] != "decoder"):
            raise FedspanError(
                "the prompts were laid out for another build of model than this. Give an "
                "encoder-decoder as the module itself or by name, not as a function."
            )
        return has_one


class Masked(LanguageModelling):
    """BERT's recipe: of the chosen tokens, 80% are masked, 10% replaced and 10% left."""

    def pose(self, inputs: Inputs, labels: Tensor | None, training: bool) -> tuple[Inputs, Tensor]:
        if "dialogue" in self.schema:
            raise FedspanError(
                'prompts and chats train a model to answer. Use objective="causal_lm".'
            )
        if labels is not None:
            return inputs, labels
        tokenizer, tokens = self.schema.get("tokenizer", {}), inputs["input_ids"]
        if tokenizer.get("mask") is None:
            raise FedspanError(
                "a masked language model needs a tokenizer with a mask token, or samples that are "
                'masked already and have labels. For a model like GPT, use objective="causal_lm".'
            )
        real = inputs.get("attention_mask", torch.ones_like(tokens)) != 0
        for number in tokenizer["special"]:
            real = real & (tokens != number)
        if training:
            draws = torch.randint(_PRIME, tokens.shape).to(tokens.device, non_blocking=True)
        else:
            draws = _fixed_draws(tokens * real)
        # A short row still gets one: the token with its lowest draw.
        lowest = draws == draws.masked_fill(~real, _PRIME).amin(1, keepdim=True)
        chosen = real & (lowest | (draws < _PRIME * MASKED_FRACTION))
        shown = torch.where(
            draws % 10 < 8, tokenizer["mask"], draws // 10 % tokenizer["vocabulary"]
        )
        shown = torch.where(chosen & (draws % 10 < 9), shown, tokens)
        return inputs | {"input_ids": shown}, torch.where(chosen, tokens, _IGNORED)


def _with_answers(inputs: Inputs, labels: Tensor | None) -> tuple[Inputs, Tensor]:
    """An encoder-decoder makes its decoder's inputs from the labels, by shifting them itself."""
    if labels is None:
        raise FedspanError(
            "an encoder-decoder model turns one text into another. Give Data(prompt=..., "
            "response=...), or a Dataset whose samples have input_ids and labels."
        )
    return inputs | {"labels": labels.long()}, labels


def _fixed_draws(tokens: Tensor) -> Tensor:
    """Numbers that follow from a row alone, so that no batching or split changes its masks."""
    position = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
    draws = ((tokens * position % _PRIME).sum(1, keepdim=True) * 48_271 + position) % _PRIME
    for _ in range(3):
        draws = (draws * 1_103_515_245 + 12_345) % _PRIME
        draws = draws * (draws + 1) % _PRIME
    return draws


def text_config(config: Any) -> Any:
    """A Hugging Face model that also takes images keeps the sizes of its text apart."""
    return getattr(config, "text_config", None) or config


def check_vocabulary(model: nn.Module, schema: Mapping[str, Any]) -> None:
    """A pretrained model that is fed other tokens than its own would train, and learn nonsense."""
    config, tokenizer = getattr(model, "config", None), schema.get("tokenizer", {})
    built_in = tokenizer.get("kind") in ("bytes", "words")
    name = getattr(config, "name_or_path", "")
    if (
        built_in
        and name
        and getattr(text_config(config), "vocab_size", 0) != tokenizer["vocabulary"]
    ):
        raise FedspanError(
            f"the text is cut into {tokenizer['kind']}, but the model has tokens of its own. "
            f"Use Data(..., tokenizer={name!r})."
        )
