"""A table as a stream of chunks, be it a file, a folder of files or a DataFrame."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from endpoint_functions.common.errors import FedspanError, NoRowsError
from endpoint_functions.data.sources.files import suffix, walk
from endpoint_functions.data.sources.formats import SPREADSHEETS, TABLES, refuse_format
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.cells import Cells, is_missing, text
from endpoint_functions.data.tables.chunk import Chunk
from endpoint_functions.data.tables.frames import as_frame, frame_chunks, is_frame
from endpoint_functions.data.tables.table_files import file_chunks, read_json, record_chunks

__all__ = ["Chunk", "Table", "chunks", "label_column", "read_json"]

_NAMING_OPTIONS = ("label", "text", "ignore", "categorical", "time", "event", "prompt", "messages")
_TOTALS = ("total", "total:", "totals", "grand_total", "sum", "summe", "gesamt", "totale")
_MEANS = ("mean", "mean:", "average", "avg", "mittelwert", "moyenne", "promedio")
_FEWEST_SUMMED = 10
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Table:
    """One split of a table source, after `prepare`. Each pass over it gives its chunks.

    Readers make one. It owns the DataFrame, if there is one, so that `prepare` runs once however
    many passes they take. There is at least one chunk, and all have the same columns.
    """

    def __init__(
        self,
        path: Path,
        request: Request,
        expected: Collection[str] = (),  # names that show a row to be the header
        quoted: bool | None = None,
    ) -> None:
        self.path, self.request, self._quoted = path, request, quoted
        self._expected = {*expected, *request.grouping}
        for option in _NAMING_OPTIONS:
            self._expected.update(map(normalize_name, request.listed(option)))
        self._prepare = request.option("prepare")
        if self._prepare is False:  # it is prepared already
            self._prepare = None
        if self._prepare is not None and not callable(self._prepare):
            raise FedspanError("prepare must be a function from a DataFrame to a DataFrame.")

    def __iter__(self) -> Iterator[Chunk]:
        if self._prepare is None:
            stream = self._as_stored()
        else:
            stream = (replace(c, prepared=True) for c in frame_chunks(self._prepared, self.path))
        return stream if self.request.rules == 1 else _without_totals(stream)

    @cached_property
    def _prepared(self) -> Any:
        if is_frame(self.request.frames.get(self.path)):
            frame = self.request.frames[self.path].copy()
        else:
            frame = as_frame(self._as_stored, self.request)
        frame = self._prepare(frame)
        if not is_frame(frame):
            raise FedspanError(f"prepare must return a DataFrame, not a {type(frame).__name__}.")
        if frame.empty:
            frames = self.request.frames
            is_whole = len(frames) == 1 if frames else self.path == self.request.path
            raise (NoRowsError if is_whole else FedspanError)(
                f"prepare left no rows of {self.path}. If it drops rows with a gap, check whether "
                "this site leaves a whole column empty."
            )
        return frame

    def _as_stored(self) -> Iterator[Chunk]:
        given = self.request.frames.get(self.path)
        if given is None:
            stream: Iterator[Chunk] = chain.from_iterable(map(self._of_file, self._files()))
        elif is_frame(given):
            stream = frame_chunks(given, self.path)
        else:
            stream = record_chunks(self.path, given)
        first: Chunk | None = None
        for chunk in stream:
            first = first or Chunk(chunk.file, [], dict.fromkeys(chunk.columns, Cells(())))
            if different := first.columns.keys() ^ chunk.columns.keys():
                raise FedspanError(
                    f"only one of {first.file} and {chunk.file} has the column "
                    f"{min(different)!r}. Give them the same columns, or name one file."
                )
            yield chunk
        if first is None:
            raise FedspanError(f"{self.path} has no rows of data.")

    def _of_file(self, file: Path) -> Iterator[Chunk]:
        """Spark and pandas move a column by which they partition into folders such as ward=icu."""
        folders = file.relative_to(self.path).parts[:-1] if self.request.rules > 1 else ()
        pairs = [map(unquote, folder.split("=")) for folder in folders if folder.count("=") == 1]
        partitions = {normalize_name(name): (name, cell) for name, cell in pairs if name}
        for chunk in file_chunks(file, self.request, self._expected, self._quoted):
            columns = {
                name: Cells([None if cell == _NULL_PARTITION else cell] * len(chunk.rows))
                for name, (_, cell) in partitions.items()
            }
            headings = {name: written for name, (written, _) in partitions.items()}
            # They come first, as the last column may be the label.
            yield replace(
                chunk, columns=columns | chunk.columns, headings={**headings, **chunk.headings}
            )

    def _files(self) -> list[Path]:
        files = list(walk(self.path))
        for file in files:
            refuse_format(file)
        if self.path.is_dir():
            files = [file for file in files if suffix(file) in (*TABLES, ".json")]
        if len({suffix(file) in SPREADSHEETS for file in files}) > 1:  # often one table, twice
            raise FedspanError(f"{self.path} holds spreadsheets and other tables. Name one file.")
        return list(map(Path, files))


def _without_totals(stream: Iterator[Chunk]) -> Iterator[Chunk]:
    """A sheet's last row often adds up the others, and would count as a sample."""
    for _, own in groupby(stream, lambda chunk: chunk.file):
        count = 0
        for chunk in own:
            count += 1
            yield chunk
        if column := _named_totals(chunk) or _plain_totals(chunk, is_whole=count == 1):
            raise chunk.error(-1, column, "this looks like a row of totals or means. Remove it.")


def _filled_last(chunk: Chunk) -> Iterator[str]:
    return (name for name, cells in chunk.columns.items() if not is_missing(cells[-1]))


def _sizes(cells: Cells) -> NDArray[np.float64]:
    """Text is infinite. A number that can be read in two ways is the smaller."""
    sizes: NDArray[np.float64] = np.abs(np.fmin(*map(cells.numbers, ".,")))
    return sizes


def _named_totals(chunk: Chunk) -> str | None:
    """Where the last row alone says Total or Mean, if the rest is numbers and one could be that."""
    title = next(filled := _filled_last(chunk), "")
    word = normalize_name(text(chunk.columns[title][-1])) if title else ""
    if word not in (*_TOTALS, *_MEANS):
        return None
    said = chunk.columns[title].apply(lambda cell: normalize_name(text(cell)) == word, bool)
    sizes = [_sizes(chunk.columns[name]) for name in filled]
    if said.sum() > 1 or any(np.isinf(own[-1]) for own in sizes):
        return None
    if word in _MEANS:
        known = ((own[:-1][np.isfinite(own[:-1])], own[-1]) for own in sizes)
        gaps = ((abs(last - own.mean()), own.std()) for own, last in known if len(own) > 1)
        return title if any(gap < spread / 4 for gap, spread in gaps) else None
    are_sums = ((own[:-1] > 0).sum() > 1 and own[-1] > 0.99 * np.nansum(own[:-1]) for own in sizes)
    return title if any(are_sums) else None


def _plain_totals(chunk: Chunk, is_whole: bool) -> str | None:
    """Under any title or none: all else in the last row could be a sum, twice of many values."""
    summed = []
    for place, name in enumerate(_filled_last(chunk)):
        cells = chunk.columns[name]
        *near, last = _sizes(cells.take(np.arange(len(cells))[-50:]))  # enough to clear most
        if np.isinf(last) and not place:
            continue
        if np.isinf(last) or last < 0.99 * np.nansum(near):
            return None
        above = np.nansum((sizes := _sizes(cells))[:-1])
        if last < 0.99 * above or (is_whole and last > 1.01 * above):
            return None
        if (sizes[:-1] > 0).sum() >= _FEWEST_SUMMED:
            summed.append(name)
    return summed[0] if len(summed) > 1 else None


def chunks(
    path: Path, request: Request | None = None, quoted: bool | None = None
) -> Iterator[Chunk]:
    """One pass over a `Table`. `quoted` is the default of the option of that name."""
    return iter(Table(path, request or Request(path), quoted=quoted))


def label_column(chunk: Chunk, request: Request, taken: Iterable[str]) -> str:
    """The default: the column named label or target, else the last that has no other use."""
    free = [name for name in chunk.columns if name not in set(taken)]
    named = [name for name in free if name in ("label", "labels", "target", "targets")]
    if len(named) > 1 or not free:
        raise FedspanError(f"which column of {chunk.where} is the label? Name it: Data(label=...).")
    if not named and len(free) > 1:
        request.warn(
            f"the label is the last column, {free[-1]!r}. Confirm it, or name another, with "
            "Data(label=...) or --label"
        )
    return (named or free)[-1]
