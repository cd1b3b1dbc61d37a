"""`Training(generate=)`: what a model answers to held-out prompts, against the given answers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.text.chat import IGNORED
from endpoint_functions.data.text.tokenizers import START, padded, text_of, words
from endpoint_functions.objectives.base import Counts

Tokens = list[int]


def count_answers(
    model: nn.Module, batches: Iterable[Any], schema: Mapping[str, Any], most: int
) -> Counts:
    """Each sample's last answer is written greedily, up to the end token or `most` tokens."""
    check_schema(schema)
    tokenizer = schema["tokenizer"]
    end, as_text = tokenizer.get("end", START), text_of(tokenizer)
    common = require("rapidfuzz.distance", "text").LCSseq.similarity
    sums = torch.zeros(3, dtype=torch.float64)
    for batch in batches:
        if not (pairs := _prompts_and_answers(batch, schema["dialogue"] == "decoder")):
            continue
        prompts, answers = zip(*pairs, strict=True)
        write = _with_cache if hasattr(model, "generate") else _token_by_token
        written = write(model, list(prompts), most, end, schema, batch["input_ids"].device)
        for pair in zip(written, answers, strict=True):
            own, given = (as_text(_before(end, tokens)).strip() for tokens in pair)
            mine, theirs = ([w for w in words(text) if w[0].isalnum()] for text in (own, given))
            overlap = 2 * common(mine, theirs) / (len(mine) + len(theirs) or 1)
            sums += torch.tensor([1, own == given, 1 if own == given else overlap])
    return dict(zip(("answers", "exact_match", "rouge_l"), sums, strict=True))


def check_schema(schema: Mapping[str, Any]) -> None:
    if "dialogue" not in schema or schema["tokenizer"]["kind"] == "site":
        raise FedspanError(
            "generate needs prompts with answers, as in Data(prompt=..., response=...) or "
            "Data(messages=...), and the model's own tokenizer or a built-in one"
        )


def _before(end: int, tokens: Tokens) -> Tokens:
    return tokens[: tokens.index(end)] if end in tokens else tokens


def _prompts_and_answers(batch: Mapping[str, Tensor], in_one_row: bool) -> list[tuple[Tokens, ...]]:
    pairs: list[tuple[Tokens, ...]] = []
    columns = (batch[key].tolist() for key in ("input_ids", "attention_mask", "labels"))
    for tokens, mask, labels in zip(*columns, strict=True):
        taught = [place for place, label in enumerate(labels) if label != IGNORED]
        if starts := [place for place in taught if not place or labels[place - 1] == IGNORED]:
            prompt = tokens[: max(1, starts[-1])] if in_one_row else tokens[: sum(mask)]
            pairs.append((prompt, labels[starts[-1] : taught[-1] + 1]))
    return pairs


def _with_cache(
    model: Any,
    prompts: list[Tokens],
    most: int,
    end: int,
    schema: Mapping[str, Any],
    device: torch.device,
) -> list[Tokens]:
    is_decoder, pad = schema["dialogue"] == "decoder", schema["tokenizer"]["pad"]
    order = -1 if is_decoder else 1  # a decoder's padding goes on the left
    batch = padded([prompt[::order] for prompt in prompts], pad)
    inputs = {key: (own.flip(1) if is_decoder else own).to(device) for key, own in batch.items()}
    skipped = inputs["input_ids"].shape[1] if is_decoder else 1
    room = getattr(model.config, "max_position_embeddings", skipped + most) - skipped
    if room < most and len(prompts) > 1:  # the longest prompt must not cut the others' answers
        return [_with_cache(model, [own], most, end, schema, device)[0] for own in prompts]
    greedy = {"do_sample": False, "num_beams": 1, "use_cache": True, "synced_gpus": False}
    tokens = model.generate(
        **inputs, **greedy, max_new_tokens=min(most, room), eos_token_id=end, pad_token_id=pad
    )
    written: list[Tokens] = tokens[:, skipped:].tolist()
    return written


def _token_by_token(
    model: Callable[..., Any],
    prompts: list[Tokens],
    most: int,
    end: int,
    schema: Mapping[str, Any],
    device: torch.device,
) -> list[Tokens]:
    written: list[Tokens] = [[] for _ in prompts]
    for _ in range(most):
        rows = [(p + own, own) for p, own in zip(prompts, written, strict=True) if end not in own]
        if not (rows := [row for row in rows if len(row[0]) <= schema["context"]]):
            break
        inputs = padded([row for row, _ in rows], schema["tokenizer"]["pad"])["input_ids"]
        output = model(inputs.to(device))
        for (row, own), logits in zip(rows, getattr(output, "logits", output), strict=True):
            own.append(int(logits[len(row) - 1].argmax()))
    return written
