"""Files of token numbers, which stay on disk and are sampled in windows."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Json, Preprocessor
from endpoint_functions.data.samples import Batch, OnDemand, Rows, Sampler, Samples
from endpoint_functions.data.sources.fields import Field, RawData, TrainTest
from endpoint_functions.data.sources.files import suffix, walk
from endpoint_functions.data.sources.formats import TOKENS
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.text.encoders import TokenEncoder
from endpoint_functions.data.text.passages import window
from endpoint_functions.data.text.tokenizers import LARGEST_VOCABULARY

_TYPES = ("uint8", "uint16", "uint32", "int32", "int64")
_SCAN = 2**22


def read(request: Request) -> TrainTest:
    def source(path: Path) -> RawData:
        files = [file for file in walk(path) if suffix(file) in TOKENS]
        if not files:
            raise FedspanError(f"{path} holds no {' or '.join(TOKENS)} file. Check the path.")
        tokens = Tokens({file: _mapped(file, request) for file in files}, window(request))
        columns = {}
        if "file" in request.grouping:
            owners = np.repeat(np.arange(len(files)), np.diff(tokens.ends))
            columns["file"] = Categorical(owners, [os.path.relpath(file, path) for file in files])
        return _TokenData(tokens, None, columns)

    return request.each_split(source)


def _mapped(file: str, request: Request) -> NDArray[Any]:
    kind = request.option("dtype")
    if kind not in (None, *_TYPES):
        raise FedspanError(f"dtype is one of {', '.join(_TYPES)}, not {kind!r}.")
    if file.lower().endswith(".gz"):
        raise FedspanError(f"{file} is compressed, so it cannot be mapped. Unpack it.")
    tokens: NDArray[Any]
    try:
        if suffix(file) == ".npy":
            tokens = np.load(file, mmap_mode="r")
        else:
            tokens = np.memmap(file, kind or "uint16", "r")
    except (ValueError, EOFError) as error:
        raise FedspanError(
            f"{file} is not a file of token numbers ({error}). Check the file, and Data(dtype=...)."
        ) from error
    if kind not in (None, tokens.dtype.name):
        raise FedspanError(f"{file} says that it holds {tokens.dtype}. Leave out Data(dtype=...).")
    if tokens.dtype.kind not in "iu" or tokens.ndim != 1 or len(tokens) < 2:
        raise FedspanError(
            f"{file} holds {tokens.dtype} in the shape {tokens.shape}. Save the tokens as one "
            "run of two or more integers."
        )
    # Wider numbers would be read as twice as many, of which every second is about 0.
    wide = tokens[1:4096:2].max() < 8 <= tokens[:4096:2].max() and len(tokens) >= 16
    if wide and suffix(file) == ".bin" and kind is None:
        raise FedspanError(
            f'{file} seems to hold numbers wider than uint16. Say which: Data(dtype="uint32").'
        )
    return tokens


class Tokens(Field[TokenEncoder]):
    """Each file, cut into windows. The last of a file may be short."""

    encoder_type = TokenEncoder

    def __init__(self, files: dict[str, NDArray[Any]], size: int) -> None:
        self.names, self.window = list(files), size
        self.arrays = list(map(np.asarray, files.values()))  # a memmap is slow to slice
        self._last_starts = np.array([len(tokens) - size for tokens in self.arrays])
        self.ends = np.cumsum([0, *(-(-len(tokens) // size) for tokens in self.arrays)])

    def __len__(self) -> int:
        return int(self.ends[-1])

    @property
    def nbytes(self) -> int:
        return 8 * len(self)

    def summarize(self, rows: Rows) -> Json:
        largest = 0
        for name, tokens in zip(self.names, self.arrays, strict=True):
            for start in range(0, len(tokens), _SCAN):
                part = tokens[start : start + _SCAN]
                largest = max(largest, int(part.max()))
                if part.min() < 0 or largest >= LARGEST_VOCABULARY:
                    raise FedspanError(
                        f"{name} has numbers outside 0 to {LARGEST_VOCABULARY:,}, which is the "
                        "limit for tokens. Check the file, and Data(dtype=...)."
                    )
        return {"same": {"window": self.window}, "most": {"token": largest}}

    def read(self, rows: Rows, shifts: Rows | None = None) -> list[NDArray[Any]]:
        """Each window, moved on by its shift as far as its file allows."""
        files = np.searchsorted(self.ends, rows, side="right") - 1
        starts = (rows - self.ends[files]) * self.window
        if shifts is not None:
            starts = np.maximum(starts, np.minimum(starts + shifts, self._last_starts[files]))
        return [
            self.arrays[file][start : start + self.window]
            for file, start in zip(files.tolist(), starts.tolist(), strict=True)
        ]

    @property
    def augments(self) -> bool:
        return True


class _TokenData(RawData):
    """Training shifts its windows, which depends on the rows that a client has."""

    inputs: Tokens

    def sampler(
        self, preprocessor: Preprocessor, device: torch.device, training: bool
    ) -> tuple[Sampler, int]:
        if not training:
            return super().sampler(preprocessor, device, training)
        encoder = self.inputs.encoder(preprocessor)
        return lambda rows: _Shifted(self.inputs, rows, encoder), 0


class _Shifted(Samples):
    """A window starts anywhere, but never reaches into one that is held out or another client's."""

    def __init__(self, tokens: Tokens, rows: Tensor, encoder: TokenEncoder) -> None:
        self.tokens, self.rows, self.encoder = tokens, rows, encoder

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Tensor) -> Batch:
        rows = self.rows[indices]
        owns_next = self.rows[(indices + 1).clamp(max=len(self) - 1)] == rows + 1
        shifts = torch.where(owns_next, torch.randint(self.tokens.window, rows.shape), 0)
        return self.encoder.encode(self.tokens.read(rows.numpy(), shifts.numpy()))

    def apart(self) -> Samples:
        return OnDemand(self.rows, [lambda rows: self.tokens.batch(rows.numpy(), self.encoder)])
