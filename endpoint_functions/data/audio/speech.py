"""Clips with transcripts, listed in a table as Common Voice has them.

A batch is ((spectrograms, their lengths), (characters, their lengths)); the lengths are lists.
"""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.audio.encoders import TranscriptEncoder, UtteranceEncoder
from endpoint_functions.data.audio.sound_files import (
    SoundFiles,
    random_below,
    random_between,
    read_wave,
    wave_length,
)
from endpoint_functions.data.audio.spectrograms import BANDS, RATE, log_mel
from endpoint_functions.data.preprocessor import Json
from endpoint_functions.data.samples import Batch, Rows
from endpoint_functions.data.sources.fields import Field, RawData, TrainTest
from endpoint_functions.data.sources.files import child, entries, own_splits, suffix
from endpoint_functions.data.sources.formats import AUDIO, TABLES, refuse_format
from endpoint_functions.data.sources.names import MISSING, normalize_name
from endpoint_functions.data.sources.request import Request, located
from endpoint_functions.data.tables.cells import Cells
from endpoint_functions.data.tables.chunks import Chunk, chunks
from endpoint_functions.data.tables.reader import Groups
from endpoint_functions.data.text.store import TextStore

_FASTEST = 50  # characters a second: CTC needs a frame for each, and a model may halve the frames
_PATHS = ("path", "sample_path", "file", "filename", "file_name", "audio", "audio_filepath")
_SENTENCES = ("sentence", "transcript", "transcription", "text")
_PERHAPS_MISSING = (
    "some transcripts are only NA, NULL or the like, and are learned as speech. If they mean that "
    "the transcript is missing, remove their rows"
)


def read(request: Request) -> TrainTest:
    path = located(request)
    tables = (
        [entry for entry in entries(path) if suffix(entry) in TABLES] if path.is_dir() else [path]
    )
    train, test = own_splits(path, tables)
    if train.is_dir():
        only = child(path, "validated.tsv") or (tables[0] if len(tables) == 1 else None)
        if only is None:
            raise FedspanError(
                f"{path} needs train.tsv, with the columns path and sentence, beside a folder "
                "clips. Or name the table itself as the data."
            )
        train = only
    return _source(train, request), _source(test, request) if test else None


def spoken(text: str) -> str:
    """Lower case, with single spaces and no punctuation but apostrophes inside words."""
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    kept = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return " ".join(filter(None, (word.strip("'") for word in "".join(kept).split())))


def _source(table: Path, request: Request) -> RawData:
    if len(request.names("text")) > 1:
        raise FedspanError("a clip has one transcript. Name one column in Data(text=...).")
    paths: list[str] = []
    groups = Groups(request)

    def transcripts() -> Iterator[str]:
        for chunk in _chunks(table, request):
            sentences = _column(chunk, request.names("text") or _SENTENCES)
            paths.extend(_clips(chunk))
            groups.add(chunk)
            for index, sentence in enumerate(chunk.columns[sentences]):
                if not (text := spoken("" if sentence is None else str(sentence))):
                    raise chunk.error(
                        index, sentences, "it has no words. Fill it in, or remove it."
                    )
                if str(sentence).strip().lower() in MISSING:  # "na" is also a word
                    request.warn(_PERHAPS_MISSING)
                yield text

    texts = TextStore(transcripts())
    return RawData(Utterances(paths, texts, request), Transcripts(texts), groups.columns(), paths)


def clip_paths(table: Path, request: Request) -> list[str]:
    """The clips that a table names, in its order. It need not have transcripts."""
    return [path for chunk in _chunks(table, request) for path in _clips(chunk)]


def _chunks(table: Path, request: Request) -> Iterator[Chunk]:
    # Common Voice writes quotation marks as they are, and some are never closed.
    return map(_unquoted, chunks(table, request, quoted=suffix(table) != ".tsv"))


def _clips(chunk: Chunk) -> Iterator[str]:
    column, folder = _column(chunk, _PATHS), chunk.file.parent
    folders = child(folder, "clips") or folder, folder
    for index, name in enumerate(chunk.columns[column]):
        clip = _clip(str(name), folders)
        if clip is None:
            raise chunk.error(index, column, f"there is no such clip in {folders[0]}.")
        yield clip


def _unquoted(chunk: Chunk) -> Chunk:
    """Without the marks that a spreadsheet may put around every cell."""
    columns = {
        name.strip('"'): Cells(
            [cell.strip().strip('"') if isinstance(cell, str) else cell for cell in cells]
        )
        for name, cells in chunk.columns.items()
    }
    return Chunk(chunk.file, chunk.rows, columns, chunk.delimiter)


def _column(chunk: Chunk, names: list[str] | tuple[str, ...]) -> str:
    name = next((name for name in map(normalize_name, names) if name in chunk.columns), names[0])
    chunk.column(name)
    return name


def _clip(written: str, folders: tuple[Path, Path]) -> str | None:
    """Early releases leave the suffix out, and people convert MP3 to WAV but keep the table."""
    name = written.replace("\\", "/")
    stem = name.rpartition(".")[0] if suffix(name) in AUDIO else name
    for spelling in (name, *(stem + ending for ending in AUDIO)):
        for folder in folders:
            if (folder / spelling).is_file():
                refuse_format(folder / spelling)
                return str(folder / spelling)
    return None


class Utterances(SoundFiles[UtteranceEncoder]):
    encoder_type = UtteranceEncoder

    def __init__(self, paths: list[str], texts: TextStore, request: Request) -> None:
        super().__init__(paths, request)
        self.texts = texts

    def summarize(self, rows: Rows) -> Json:
        for row, path in enumerate(self.paths):
            if len(self.texts[row]) * RATE > _FASTEST * wave_length(path):
                raise FedspanError(
                    f"{path} is too short for its transcript, at over {_FASTEST} characters a "
                    "second. Correct its row, or remove it."
                )
        return {}

    def augmented_batch(self, rows: Rows, encoder: UtteranceEncoder) -> Batch:
        return encoder.stacked([_augmented(self.paths[row]) for row in rows.tolist()])


def _augmented(path: str) -> Tensor:
    """Another speed and volume, then SpecAugment's masks over some bands and some frames."""
    wave = read_wave(path, speed=random_between(0.9, 1.1))
    spectrogram = log_mel(wave * 10 ** (random_between(-6, 6) / 20))  # from decibels
    for axis, widest in ((0, BANDS // 8), (1, min(40, spectrogram.shape[1] // 20))):
        for _ in range(2):
            width = random_below(widest + 1)
            start = random_below(spectrogram.shape[axis] - width + 1)
            spectrogram.narrow(axis, start, width).zero_()
    return spectrogram


class Transcripts(Field[TranscriptEncoder]):
    """Sites exchange which characters they have, and nothing more."""

    encoder_type = TranscriptEncoder

    def __init__(self, texts: TextStore) -> None:
        self.texts = texts

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def nbytes(self) -> int:
        return self.texts.nbytes

    def summarize(self, rows: Rows) -> Json:
        found = {character for row in range(len(self)) for character in self.texts[row]}
        return {"most": dict.fromkeys(sorted(found), 1)}

    def read(self, rows: Rows) -> list[str]:
        return [self.texts[row] for row in rows.tolist()]
