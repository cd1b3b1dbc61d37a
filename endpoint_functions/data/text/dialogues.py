"""Prompts with their responses, and chats, for a language model that learns only to answer."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import AT_SITE, Encoder, Json, Preprocessor
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import Field
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.text.chat import IGNORED, ChatTokenizer, Dialogue, Row, plain_turns
from endpoint_functions.data.text.encoders import agreed_window
from endpoint_functions.data.text.passages import window
from endpoint_functions.data.text.store import TextStore
from endpoint_functions.data.text.tokenizers import (
    CHAT_KEYS,
    TokenizerChoice,
    agree_tokenizer,
    definition_of,
    padded,
)

DEFAULT_WINDOW = 1024


@dataclass(frozen=True)
class DialogueEncoder(Encoder):
    """Gives `input_ids`, `attention_mask` and `labels`, as Hugging Face models take them."""

    kind = "dialogues"

    tokenizer: Json
    context: int
    dialogue: str  # how the model is built: "decoder" or "encoder-decoder"
    site_tokenizer: str | None = field(default=None, repr=False, metadata=AT_SITE)

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "DialogueEncoder":
        tokenizer, chosen = agree_tokenizer(total, needs), total["same"]["tokenizer"]
        # The sites may give the model's own tokenizer with another template.
        tokenizer |= {key: chosen[key] for key in CHAT_KEYS if key in chosen}
        if "digest" in tokenizer and "end" not in tokenizer:
            raise FedspanError(
                "the tokenizer has no end-of-text token, so an answer could not end. Choose a "
                "model that generates text."
            )
        size = agreed_window(total)
        layout = "encoder-decoder" if needs.get("encoder_decoder") else "decoder"
        return cls(tokenizer, min(size, needs.get("context", size)), layout)

    def encode(self, dialogues: Iterable[Dialogue]) -> dict[str, Tensor]:
        """What lies beyond `context` tokens is cut off."""
        rows = [row for dialogue in dialogues for row in self.rows(dialogue)]
        batch = padded([row.tokens[: self.context] for row in rows], self.tokenizer["pad"])
        labels = padded([row.labels[: self.context] for row in rows], IGNORED)["input_ids"]
        return batch | {"labels": labels}

    def rows(self, dialogue: Dialogue) -> list[Row]:
        if self.dialogue == "decoder":
            return self._chat.decoder_rows(dialogue)
        return list(self._chat.encoder_decoder_rows(dialogue))

    @cached_property
    def _chat(self) -> ChatTokenizer:
        return ChatTokenizer(self.tokenizer, definition_of(self.tokenizer, self.site_tokenizer))


class Dialogues(Field[DialogueEncoder]):
    """Gives the whole batch. `records` has each dialogue as JSON."""

    encoder_type = DialogueEncoder

    def __init__(self, records: TextStore, request: Request, where: Path) -> None:
        self.records, self.where = records, where
        self.window, self.tokenizer = window(request, DEFAULT_WINDOW), TokenizerChoice(request)
        self.truncate = request.flag("truncate")

    def __len__(self) -> int:
        return len(self.records)

    @property
    def nbytes(self) -> int:
        return self.records.nbytes

    def summarize(self, rows: Rows) -> Json:
        texts = (
            " ".join(f"{prompt} {answer}" for prompt, answer, _ in plain_turns(dialogue))
            for dialogue in self.read(rows)
        )
        summary = self.tokenizer.summarize(texts, len(rows))
        summary["same"]["window"] = self.window
        return summary

    def read(self, rows: Rows) -> Iterable[Dialogue]:
        return (json.loads(self.records[row]) for row in rows.tolist())

    def encoder(self, preprocessor: Preprocessor) -> DialogueEncoder:
        """Tries every dialogue, so that none stops a later round or loses its answer unsaid."""
        definition = self.tokenizer.definition_for(preprocessor.schema)
        encoder = replace(super().encoder(preprocessor), site_tokenizer=definition)
        lengths = np.zeros(len(self), np.int64)
        for row, dialogue in enumerate(self.read(np.arange(len(self)))):
            try:
                lengths[row] = max(map(len, chain(*encoder.rows(dialogue))))
            except FedspanError as error:
                raise FedspanError(f"{self.where}, sample {row + 1}: {error}") from error
        too_long = np.flatnonzero(lengths > encoder.context)
        if len(too_long) and not self.truncate:
            raise FedspanError(
                f"{self.where}: {len(too_long):,} of its samples have more than the "
                f"{encoder.context:,} tokens that the model reads here; the first is sample "
                f"{too_long[0] + 1}. Give Data(window={lengths.max()}) if the model has room for "
                "that, or Data(truncate=True) to cut off their ends."
            )
        return encoder
