"""Preprocessing text. Tokens come as `input_ids` and `attention_mask`, as Hugging Face has them."""

import zlib
from array import array
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import AT_SITE, Encoder, Json
from endpoint_functions.data.text.embeddings import Embeddings
from endpoint_functions.data.text.store import TextStore
from endpoint_functions.data.text.tokenizers import (
    LARGEST_VOCABULARY,
    Windows,
    agree_tokenizer,
    load_tokenizer,
    padded,
    words,
)

SHORTEST_WINDOW, LONGEST_WINDOW = 4, 2**20
MOST_BUCKETS = 2**22
_LONGEST_TOKEN = 100  # characters; a text is shortened before its first tokens are found


@dataclass(frozen=True, kw_only=True)
class TextEncoder(Encoder):
    """An encoder of texts that may tokenize them, into rows of at most `context` tokens."""

    tokenizer: Json | None = None
    context: int | None = None
    site_tokenizer: str | None = field(default=None, repr=False, metadata=AT_SITE)

    def load_tokenizer(self) -> Windows:
        """It is loaded once. Sites call this early, or each forked loader would load it again."""
        return self._windows

    def _padded(self, rows: Sequence[list[int]]) -> dict[str, Tensor]:
        assert self.tokenizer is not None
        return padded(rows, self.tokenizer["pad"])

    @cached_property
    def _windows(self) -> Windows:
        if self.tokenizer is None or self.context is None:
            raise FedspanError(
                "this data is text, but the model's preprocessing has no tokenizer. Give data of "
                "the kind that the model was trained on."
            )
        return load_tokenizer(self.tokenizer, self.context, self.site_tokenizer)


@dataclass(frozen=True, kw_only=True)
class PassageEncoder(TextEncoder):
    """Gives every token of its passages, so a batch may have more rows than passages."""

    kind = "passages"

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "PassageEncoder":
        size = agreed_window(total)
        # Room for a passage that has more tokens than most, where the model has it.
        context = min(needs.get("context", size), 2 * size)
        return cls(tokenizer=agree_tokenizer(total, needs), context=context)

    def encode(self, passages: Iterable[str]) -> dict[str, Tensor]:
        return self._padded([row for passage in passages for row in self._windows(passage)])


@dataclass(frozen=True, kw_only=True)
class DocumentEncoder(TextEncoder):
    """Gives a text's first tokens to a model that reads them, or else one vector of length 1."""

    kind = "documents"

    shape: list[int] | None = None
    text: str  # "tokens", "hashed words" or "embeddings"
    embeddings: Embeddings | None = field(default=None, repr=False, metadata=AT_SITE)

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "DocumentEncoder":
        same, chosen = total["same"], total["most"].get("options", ())
        if not (needs.get("tokens") or same["tokenizer"]["kind"] != "default"):
            if "window" in chosen:
                raise FedspanError("this model reads all of a text. Leave out Data(window=...).")
            if not 1 <= same["features"] <= MOST_BUCKETS:
                raise ValueError("not a number of features")
            how = "embeddings" if same["embeddings"] else "hashed words"
            return cls(shape=[int(same["features"])], text=how)
        if same["embeddings"] or "buckets" in chosen:
            option = "embeddings" if same["embeddings"] else "buckets"
            raise FedspanError(f"this model reads tokens. Leave out Data({option}=...).")
        size = agreed_window(total)
        context = min(size, needs.get("context", size))
        return cls(tokenizer=agree_tokenizer(total, needs), context=context, text="tokens")

    @property
    def width(self) -> int:
        """Of a text's vector."""
        assert self.shape is not None
        return self.shape[0]

    def encode(self, texts: Sequence[str]) -> Tensor | dict[str, Tensor]:
        if self.text != "tokens":
            return self.vectors(texts)
        return self._padded(first_tokens(texts, self._windows, self.context or 0))

    def vectors(self, texts: Sequence[str] | TextStore) -> Tensor:
        if self.text != "embeddings":
            return hashed_words(texts, self.width)
        if self.embeddings is None:
            raise FedspanError(
                "the model was trained on word vectors. Name their file in Data(embeddings=...)."
            )
        return self.embeddings.vectors(texts)


@dataclass(frozen=True)
class TokenEncoder(Encoder):
    """Pads windows that are token numbers already."""

    kind = "tokens"

    tokenizer: Json
    context: int

    @classmethod
    def agree(cls, total: Json, needs: Json) -> "TokenEncoder":
        size, largest = agreed_window(total), int(total["most"]["token"])
        if not 0 <= largest < LARGEST_VOCABULARY:
            raise ValueError("not a token's number")
        if size > needs.get("context", size):
            raise FedspanError(
                f"the model reads {needs['context']} tokens at once, and a window has {size}. "
                f"Use Data(window={needs['context']})."
            )
        spare = {"pad": largest + 1, "mask": largest + 2, "special": []}
        numbers = {"kind": "numbers", "vocabulary": largest + 3, **spare}
        if needs.get("pretrained"):
            numbers |= {"vocabulary": largest + 1, "pad": 0, "mask": None}
        tokenizer: Json = needs.get("schema", {}).get("tokenizer") or numbers
        if largest >= tokenizer["vocabulary"]:
            raise FedspanError(
                f"the token files have numbers beyond the model's {tokenizer['vocabulary']:,} "
                "tokens. Write them with the model's own tokenizer."
            )
        return cls(tokenizer, size)

    def encode(self, windows: Sequence[Sized]) -> dict[str, Tensor]:
        return padded(windows, self.tokenizer["pad"])


def agreed_window(total: Json) -> int:
    size = total["same"]["window"]
    if not isinstance(size, int) or not SHORTEST_WINDOW <= size <= LONGEST_WINDOW:
        raise ValueError("not a window's size")
    return size


def first_tokens(texts: Iterable[str], windows: Windows, context: int) -> list[list[int]]:
    return [windows(text[: _LONGEST_TOKEN * context])[0] for text in texts]


def hashed_words(texts: Iterable[str], buckets: int) -> Tensor:
    """1 + log(count) in each word's bucket, at length 1. CRC-32 is the same at every site."""
    hashes, ends = array("q"), [0]
    for text in texts:
        hashes.extend(map(zlib.crc32, map(str.encode, words(text))))
        ends.append(len(hashes))
    starts = np.repeat(np.arange(len(ends) - 1) * buckets, np.diff(ends))
    places, counts = np.unique(starts + np.array(hashes) % buckets, return_counts=True)
    rows, weights = places // buckets, 1 + np.log(counts)
    vectors = np.zeros((len(ends) - 1, buckets), np.float32)
    vectors.put(places, weights / np.sqrt(np.bincount(rows, weights**2))[rows])
    return torch.from_numpy(vectors)
