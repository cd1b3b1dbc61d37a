"""Labelled texts as inputs."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.fields import RESIDENT_BYTES
from endpoint_functions.data.sources.request import Request, bounded
from endpoint_functions.data.text.embeddings import Embeddings
from endpoint_functions.data.text.encoders import MOST_BUCKETS, DocumentEncoder
from endpoint_functions.data.text.passages import Texts
from endpoint_functions.data.text.store import TextStore
from endpoint_functions.data.text.tokenizers import words


class Documents(Texts[DocumentEncoder]):
    encoder_type = DocumentEncoder

    def __init__(self, texts: TextStore, request: Request) -> None:
        super().__init__(texts, request, default_window=256)
        self.buckets: int = bounded(request, "buckets", 2**14, 1, MOST_BUCKETS)
        file = request.option("embeddings")
        self._file = None if file is None else Request(file, request.root).path
        self._chosen = {name: 1 for name in ("buckets", "window") if name in request.options}
        if sum(name in request.options for name in ("buckets", "embeddings", "tokenizer")) > 1:
            raise FedspanError("give only one of buckets, embeddings and tokenizer.")

    @property
    def nbytes(self) -> int:
        return self.texts.nbytes + (self._embeddings.nbytes if self._embeddings else 0)

    @cached_property
    def _embeddings(self) -> Embeddings | None:
        if self._file is None:
            return None
        used = {word for row in range(len(self)) for word in words(self.texts[row])}
        return Embeddings(self._file, used)

    def summarize(self, rows: Rows) -> Json:
        summary, vectors = super().summarize(rows), self._embeddings
        summary["same"]["embeddings"] = vectors.digest if vectors else None
        summary["same"]["features"] = vectors.width if vectors else self.buckets
        return summary | {"most": {"options": self._chosen}}

    def encoder(self, preprocessor: Preprocessor) -> DocumentEncoder:
        encoder = replace(
            super().encoder(preprocessor),
            site_tokenizer=self.tokenizer.definition_for(preprocessor.schema),
            embeddings=self._embeddings,
        )
        if encoder.text == "tokens":
            encoder.load_tokenizer()
        elif self._embeddings and encoder.text != "embeddings":
            raise FedspanError("the model reads hashed words. Leave out Data(embeddings=...).")
        elif self._embeddings and self._embeddings.width != encoder.width:
            raise FedspanError(
                f"the model was trained on word vectors of {encoder.width} numbers, and those of "
                f"{self._file} have {self._embeddings.width}. Name the file that it was trained on."
            )
        return encoder

    def encode_all(self, encoder: DocumentEncoder, device: torch.device) -> Tensor | None:
        if encoder.text == "tokens" or 4 * encoder.width * len(self) > RESIDENT_BYTES:
            return None
        return encoder.vectors(self.texts)
