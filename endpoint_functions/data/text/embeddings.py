"""Word vectors in the text form of GloVe, word2vec and fastText: a word and its numbers a line."""

import hashlib
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.files import text_blocks
from endpoint_functions.data.sources.formats import refuse_format
from endpoint_functions.data.text.tokenizers import words

LONGEST_LINE = 2**20


class Embeddings:
    """Keeps only the vectors of the words that are `used`. Of Cat and cat, the first counts."""

    def __init__(self, file: Path, used: Container[str]) -> None:
        refuse_format(file)
        self.width, self._vectors = 0, dict[str, NDArray[np.float32]]()
        digest = hashlib.sha256()
        for number, line in enumerate(_lines(file), 1):
            cells = line.replace("\t", " ").split(" ")
            cells = [cell for cell in cells if cell]
            counts = not self.width and len(cells) == 2 and all(map(str.isdigit, cells))
            if not cells or counts:  # word2vec starts with the number of words and their width
                continue
            self.width = self.width or len(cells) - 1
            if not 0 < self.width < len(cells):
                raise _malformed(file, number)
            digest.update(f"{' '.join(cells)}\n".encode())
            word = cells[0].casefold()
            # GloVe has a few entries with spaces in them, such as ". . .".
            phrase = len(cells) > self.width + 1 and not _is_number(cells[-self.width - 1])
            if len(cells) > self.width + 1 and not phrase:
                raise _malformed(file, number)
            if word in used and word not in self._vectors and not phrase:
                self._vectors[word] = _vector(cells[1:], file, number)
        if not self._vectors:
            raise FedspanError(f"{file} has a vector for none of the texts' words. Check both.")
        self.digest = digest.hexdigest()[:16]

    @property
    def nbytes(self) -> int:
        return (200 + 4 * self.width) * len(self._vectors)

    def vectors(self, texts: Iterable[str]) -> Tensor:
        """For each text, the mean of its words' vectors, at length 1."""
        means = torch.from_numpy(np.fromiter(map(self._mean, texts), (np.float32, (self.width,))))
        return functional.normalize(means, out=means)

    def _mean(self, text: str) -> NDArray[np.float32]:
        known = [self._vectors[word] for word in words(text) if word in self._vectors]
        return np.mean(known, axis=0) if known else np.zeros(self.width, np.float32)


def _lines(file: Path) -> Iterator[str]:
    rest = ""
    for block in _blocks(file):
        *lines, rest = (rest + block).split("\n")
        if len(rest) > LONGEST_LINE:
            raise FedspanError(f"{file} has a line over {LONGEST_LINE:,} characters, the limit.")
        yield from lines
    yield rest


def _blocks(file: Path) -> Iterator[str]:
    """In UTF-8, as vectors are published: `encoding` describes a site's own files."""
    try:
        yield from text_blocks(file)
    except OSError as error:
        raise FedspanError(
            f"cannot read {file}: {error.strerror}. Give the embeddings' path as the site sees it."
        ) from error
    except FedspanError:
        raise FedspanError(
            f"{file} is not UTF-8 text, or is cut short. Save the word vectors as UTF-8 text."
        ) from None


def _is_number(cell: str) -> bool:
    return cell.lstrip("-").replace(".", "", 1).isdigit()


def _vector(cells: list[str], file: Path, line: int) -> NDArray[np.float32]:
    try:
        vector = np.array(cells, np.float32)
    except ValueError:
        raise _malformed(file, line) from None
    if not np.isfinite(vector).all():
        raise _malformed(file, line)
    return vector


def _malformed(file: Path, line: int) -> FedspanError:
    return FedspanError(
        f"{file}, line {line}: each line must be a word and as many numbers as the first has, "
        "with spaces between them and decimal points. Repair it."
    )
