"""From text to token numbers, in the same way at every site.

The schema's "tokenizer" has the keys kind, vocabulary (a size), pad, mask and special (numbers).
A Hugging Face tokenizer adds those of `CHAT_KEYS` that it has. A model's own travels inside the
schema, so that sites need neither a network nor its folder.
"""

import base64
import hashlib
import json
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.preprocessor import Json
from endpoint_functions.data.sources.request import Request, bounded, data_root
from endpoint_functions.data.survey.disclosure import MANY_SAMPLES

LARGEST_VOCABULARY = 2_000_000
FEWEST_SAMPLES = 3  # behind a word that leaves, however small the source
_MOST_WORDS_COUNTED = 2_000_000
_PAD, _MASK, _UNKNOWN, START, _FIRST = range(5)  # START also ends an answer
# The end-of-text token's number, the chat template, and the special tokens that it may name.
CHAT_KEYS = ("end", "template", "named")
_BUILT_IN = {"pad": _PAD, "mask": _MASK, "special": [_PAD, _MASK, START]}

# Chinese and Japanese have no spaces, so each character is a word. `\w` lacks the vowel marks of
# Indic scripts.
_IDEOGRAPHS = r"\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"(?:[^\W{_IDEOGRAPHS}]|[\u0300-\u036f\u0900-\u0dff])"
# Among ASCII characters a letter is one plain class, which is found several times as quickly.
_WORD, _ASCII_WORD = (
    re.compile(rf"{letter}{{1,40}}(?:'{letter}{{1,40}})?|\S") for letter in (_LETTER, "[0-9a-z_]")
)

Windows = Callable[[str], list[list[int]]]  # a text as rows that each fit the model's context


def words(text: str) -> list[str]:
    """Words and punctuation marks, whatever their letter case."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    return (_ASCII_WORD if plain.isascii() else _WORD).findall(plain)


class TokenizerChoice:
    """One source's choice of tokenizer: bytes, words, a Hugging Face one, or the model's."""

    def __init__(self, request: Request) -> None:
        self.name: str | None = request.option("tokenizer")
        if not isinstance(self.name, str | None):
            raise FedspanError('tokenizer is "bytes", "words", or a Hugging Face name or folder.')
        self.size, self._own, self._min_count = 0, None, 0
        if self.name == "words":
            self.size = bounded(request, "vocabulary", 10_000, _FIRST + 1, LARGEST_VOCABULARY)
            if "min_count" in request.options:
                self._min_count = bounded(request, "min_count", MANY_SAMPLES, 1, 10**9)
        elif self.name not in (None, "bytes"):
            folder = data_root(request.root) / str(self.name)
            self._own = published(str(folder if folder.is_dir() else self.name))
            if self._own is None:
                raise FedspanError(f"{self.name} has no tokenizer. Name a model that has one.")

    def summarize(self, texts: Iterable[str], samples: int) -> Json:
        if self._own is not None:
            # Its folder may have another name at another site.
            facts = {key: value for key, value in self._own.items() if key != "definition"}
            return {"same": {"tokenizer": facts | {"kind": "site"}}}
        same = {"tokenizer": {"kind": self.name or "default", "vocabulary": self.size}}
        if not self.size:
            return {"same": same, "add": {"words": {}}}
        least = self._min_count or max(FEWEST_SAMPLES, min(MANY_SAMPLES, samples // 3))
        counts = _commonest(texts, 2 * self.size)
        shared = {word: count for word, count in counts.items() if count >= least}
        summary: Json = {"same": same, "add": {"words": shared}}
        if len(shared) < len(counts) and not self._min_count:
            summary["withheld"] = {
                f"words that fewer than {least} texts have stay at the site, as names are among "
                "them, and count as unknown. Data(min_count=...) sets that number": 1
            }
        return summary

    def definition_for(self, schema: Json) -> str | None:
        """That of a Hugging Face tokenizer at the site, which the schema does not hold."""
        agreed = schema.get("tokenizer", {})
        if self._own is None:
            is_same = self.name in (None, agreed.get("kind"))
        else:
            is_same = self._own["digest"] == agreed.get("digest")
        if not is_same:
            raise FedspanError(
                f"the model was not trained with the tokenizer {self.name}. Name its own in "
                "Data(tokenizer=...), or leave that out if the run did."
            )
        return None if self._own is None else str(self._own["definition"])


def load_tokenizer(agreed: Json, context: int, site_definition: str | None) -> Windows:
    """The function that the schema's "tokenizer" describes."""
    if definition := definition_of(agreed, site_definition):
        return published_windows(unpacked(definition), context)
    return built_in_windows(agreed, context)


def built_in_windows(agreed: Json, context: int) -> Windows:
    numbers_of = built_in_numbers(agreed)

    def cut(text: str) -> list[list[int]]:
        numbers = numbers_of(text)
        starts = range(0, max(1, len(numbers)), context - 1)
        return [[START, *numbers[start : start + context - 1]] for start in starts]

    return cut


def definition_of(agreed: Json, site_definition: str | None) -> str | None:
    """That of a Hugging Face tokenizer; None for bytes and words."""
    if agreed["kind"] not in ("model", "site"):
        return None
    definition: str | None = site_definition or agreed.get("definition")
    if definition is None:
        raise FedspanError(
            "the model was trained with a tokenizer that lies at the sites. Name it in "
            "Data(tokenizer=...)."
        )
    return definition


def built_in_numbers(agreed: Json) -> Callable[[str], list[int]]:
    if agreed["kind"] != "words":
        return lambda text: (np.frombuffer(text.encode(), np.uint8) + np.int16(_FIRST)).tolist()
    known = {word: _FIRST + place for place, word in enumerate(agreed["words"])}
    return lambda text: [known.get(word, _UNKNOWN) for word in words(text)]


def text_of(agreed: Json) -> Callable[[list[int]], str]:
    """From numbers back to text, without the special tokens."""
    if definition := definition_of(agreed, None):
        return unpacked(definition).decode  # type: ignore[no-any-return]
    if agreed["kind"] == "words":
        known = dict(enumerate(agreed["words"], _FIRST))
        return lambda numbers: " ".join(known[n] for n in numbers if n in known)
    return lambda numbers: bytes(n - _FIRST for n in numbers if 0 <= n - _FIRST < 256).decode(
        errors="replace"
    )


def agree_tokenizer(total: Json, needs: Json) -> Json:
    """The schema's "tokenizer", from the sites' choice and the model's own."""
    chosen, own = total["same"]["tokenizer"], needs.get("schema", {}).get("tokenizer")
    kind = chosen["kind"]
    if kind == "default" and needs.get("tokenizer_of"):
        own = published(needs["tokenizer_of"])
    if own and (kind == "default" or chosen.get("digest") == own["digest"]):
        return dict(own)
    if needs.get("pretrained") and (own or kind != "site"):
        raise FedspanError(
            "a pretrained model understands only the tokenizer that it was trained with. "
            + ("Leave out Data(tokenizer=...)." if own else "Name it in Data(tokenizer=...).")
        )
    if kind == "site":
        numbers = [chosen["vocabulary"], chosen["pad"], chosen["mask"] or 0, *chosen["special"]]
        numbers.append(chosen.get("end", 0))
        if not all(isinstance(n, int) and 0 <= n <= LARGEST_VOCABULARY for n in numbers):
            raise ValueError("not a token's number")
        return dict(chosen)
    if kind != "words":
        return {"kind": "bytes", "vocabulary": _FIRST + 256, **_BUILT_IN}
    counts = total["add"]["words"]
    kept = sorted(counts, key=lambda word: (-counts[word], word))[: chosen["vocabulary"] - _FIRST]
    if not kept:
        raise FedspanError(
            "no word is in enough texts of one source to leave it, so there is no vocabulary. "
            'Use Data(tokenizer="bytes"), or lower Data(min_count=...).'
        )
    return {"kind": "words", "vocabulary": _FIRST + len(kept), **_BUILT_IN, "words": kept}


def padded(rows: Sequence[Sized], pad: int) -> dict[str, Tensor]:
    """Lists or arrays of token numbers, as the batch that Hugging Face models take."""
    lengths = np.array([max(1, len(row)) for row in rows])
    numbers = np.full((len(rows), lengths.max()), pad, np.int64)
    for place, row in enumerate(rows):
        numbers[place, : len(row)] = np.fromiter(row, np.int64) if isinstance(row, list) else row
    mask = (np.arange(numbers.shape[1]) < lengths[:, None]).astype(np.int64)
    return {"input_ids": torch.from_numpy(numbers), "attention_mask": torch.from_numpy(mask)}


def published(name: str, revision: str | None = None) -> Json | None:
    """The tokenizer of a Hugging Face name or folder, if it has one."""
    library = require("transformers", "text")
    try:
        loaded = library.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise FedspanError(
            f"cannot load the tokenizer of {name} ({error}). Check the name. Without a network, "
            f"run `fedspan data stage --model {name}` where there is one, or name a folder."
        ) from error
    special = sorted(loaded.all_special_ids)
    # For a folder with no tokenizer in it, transformers makes up an empty one.
    if not hasattr(loaded, "backend_tokenizer") or len(loaded) <= len(special) + 2:
        return None
    vocabulary = json.dumps(loaded.get_vocab(), sort_keys=True).encode()
    definition = zlib.compress(loaded.backend_tokenizer.to_str().encode())
    pads = loaded.pad_token_id, loaded.eos_token_id, 0
    return {
        "kind": "model",
        "vocabulary": len(loaded),
        "pad": next(number for number in pads if number is not None),
        "mask": loaded.mask_token_id,
        "special": special,
        "digest": hashlib.sha256(vocabulary).hexdigest()[:16],
        "definition": base64.b64encode(definition).decode(),
        **_chat_facts(loaded),
    }


def _chat_facts(loaded: Any) -> Json:
    facts: Json = {} if loaded.eos_token_id is None else {"end": loaded.eos_token_id}
    template = loaded.chat_template
    if isinstance(template, dict):  # some have others beside it, such as one for tools
        template = template.get("default")
    if template:
        named = {k: v for k, v in loaded.special_tokens_map.items() if isinstance(v, str)}
        facts |= {"template": template, "named": named}
    return facts


def unpacked(definition: str) -> Any:
    """A `tokenizers.Tokenizer` that neither pads nor truncates."""
    text = zlib.decompress(base64.b64decode(definition)).decode()
    tokenizer = require("tokenizers", "text").Tokenizer.from_str(text)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def published_windows(tokenizer: Any, context: int) -> Windows:
    room = context - tokenizer.num_special_tokens_to_add(False)

    def cut(text: str) -> list[list[int]]:
        first = tokenizer.encode(text, add_special_tokens=False)
        first.truncate(room)
        first = tokenizer.post_process(first)
        return [first.ids, *(rest.ids for rest in first.overflowing)]

    return cut


def _commonest(texts: Iterable[str], most: int) -> dict[str, int]:
    """In how many samples each of the commonest words is."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(dict.fromkeys(words(text), 1))
        if len(counts) > _MOST_WORDS_COUNTED + 2 * most:
            counts = Counter(dict(counts.most_common(_MOST_WORDS_COUNTED // 2 + most)))
    # Sorted by spelling, because the order of first appearance would spell out the first sample.
    return dict(sorted(counts.most_common(most)))
