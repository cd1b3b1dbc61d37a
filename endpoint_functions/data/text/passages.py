"""Running text for a language model. A sample is a passage, which fills one or more windows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import Field
from endpoint_functions.data.sources.request import Request, bounded
from endpoint_functions.data.text.encoders import (
    LONGEST_WINDOW,
    SHORTEST_WINDOW,
    PassageEncoder,
    TextEncoder,
)
from endpoint_functions.data.text.store import TextStore
from endpoint_functions.data.text.tokenizers import TokenizerChoice

_CHARACTERS_A_TOKEN = 4  # samples are counted before the tokenizer is agreed


def window(request: Request, default: int = 128) -> int:
    size: int = bounded(request, "window", default, SHORTEST_WINDOW, LONGEST_WINDOW)
    return size


def cut(blocks: Iterable[str], request: Request) -> Iterator[str]:
    """One document as passages, each of which ends before a space or a line if it can."""
    size, text = _CHARACTERS_A_TOKEN * window(request), ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > size:
            end = max(text.rfind(gap, start + size // 2, start + size + 1) for gap in " \n")
            end = start + size if end < 0 else end
            if not text[start:end].isspace():
                yield text[start:end]
            start = end
        text = text[start:]
    if text.strip():
        yield text.rstrip()


T = TypeVar("T", bound=TextEncoder)


class Texts(Field[T]):
    """Texts, with the source's choice of a window and a tokenizer."""

    def __init__(self, texts: TextStore, request: Request, default_window: int = 128) -> None:
        self.texts, self.window = texts, window(request, default_window)
        self.tokenizer = TokenizerChoice(request)

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def nbytes(self) -> int:
        return self.texts.nbytes

    def summarize(self, rows: Rows) -> Json:
        summary = self.tokenizer.summarize((self.texts[row] for row in rows), len(rows))
        summary["same"]["window"] = self.window
        return summary

    def read(self, rows: Rows) -> list[str]:
        return [self.texts[row] for row in rows.tolist()]


class Passages(Texts[PassageEncoder]):
    """Gives the whole batch."""

    encoder_type = PassageEncoder

    def encoder(self, preprocessor: Preprocessor) -> PassageEncoder:
        definition = self.tokenizer.definition_for(preprocessor.schema)
        encoder = replace(super().encoder(preprocessor), site_tokenizer=definition)
        encoder.load_tokenizer()
        return encoder
