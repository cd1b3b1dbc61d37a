"""What an exported model takes, for each kind of data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from endpoint_functions.data import Preprocessor
from endpoint_functions.wire.messages import Json
from orchestrator.results.predicting import rows_at_once
from orchestrator.results.standalone import inputs

_MOST_COLUMNS_SHOWN = 20


@dataclass(frozen=True)
class Inputs:
    encode: Callable[..., Any]
    sample: str  # what one is, in words
    example: str  # a list of them, in Python
    libraries: tuple[str, ...] = ()  # beyond torch and NumPy
    batch_size: int = 32


def inputs_of(schema: Json) -> Inputs:
    kind = Preprocessor(schema).inputs.kind
    if kind == "table":
        return _rows(schema)
    if kind in ("images", "scenes"):
        encode = inputs.encode_images if kind == "images" else inputs.encode_scenes
        sample = (
            "the path of an image, or an array (channels, height, width) of bytes or of numbers "
            "on the scale of the training's: from 0 to 1 for pictures"
        )
        return Inputs(encode, sample, '["image.png"]', ("pillow",))
    if kind in ("clips", "utterances"):
        listen = inputs.encode_clips if kind == "clips" else inputs.encode_utterances
        return Inputs(listen, "the path of a sound file", '["clip.wav"]', ("soundfile", "soxr"))
    if kind == "tokens":
        return Inputs(inputs.encode_token_numbers, "a list of token numbers", "[[0, 1, 2]]")
    if kind in ("arrays", "given", "episodes"):
        return _numbers(schema, scaled=kind == "arrays")
    return _texts(schema)


def _rows(schema: Json) -> Inputs:
    sample = (
        "a dict from column to cell, as the sites' tables had them after any `prepare`. A missing "
        "number counts as the sites' mean, and an unseen category "
        "as none of the known ones"
    )
    row = dict(zip(schema["columns"], schema["fill"], strict=True))
    row |= {column: known[-1] for column, known in schema["categories"].items() if known}
    if len(row) <= _MOST_COLUMNS_SHOWN:
        return Inputs(inputs.encode_rows, sample, repr([row]), batch_size=rows_at_once(schema))
    columns = '[*preprocessing()["columns"], *preprocessing()["categories"]]'
    return Inputs(
        inputs.encode_rows, sample, f"[dict.fromkeys({columns})]", batch_size=rows_at_once(schema)
    )


def _numbers(schema: Json, *, scaled: bool) -> Inputs:
    shape = tuple(map(int, schema.get("shape", (1,))))
    if scaled:
        sample = f"an array of the shape {shape}, in the units of the sites' files"
        return Inputs(inputs.encode_arrays, sample, f"[torch.zeros({shape})]")
    sample = "a tensor, prepared as the sites' own code prepared theirs"
    return Inputs(inputs.encode_tensors, sample, f"[torch.zeros({shape}, dtype=torch.DTYPE)]")


def _texts(schema: Json) -> Inputs:
    example, tokenizer = '["Some text."]', schema.get("tokenizer", {}).get("kind")
    if schema.get("text") == "hashed words":
        return Inputs(inputs.encode_hashed_words, "a text", example)
    if schema.get("text") == "embeddings":
        sample = "a text. Copy the file of word vectors that the sites used here, as `vectors.txt`"
        return Inputs(inputs.encode_word_vectors, sample, example)
    if tokenizer in ("bytes", "words"):
        return Inputs(inputs.encode_plain_tokens, "a text", example)
    sample = "a text"
    if tokenizer == "site":
        sample += ". Copy the `tokenizer.json` that the sites used here"
    return Inputs(inputs.encode_published_tokens, sample, example, ("tokenizers",))
