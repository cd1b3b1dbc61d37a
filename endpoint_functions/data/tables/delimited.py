"""CSV and TSV as people save them.

The first rows tell the delimiter. Arrow then cuts the text into cells, a block at a time. It takes
any quotation mark without complaint, so each block's marks are checked and tidied before.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.files import OptionNeededError
from endpoint_functions.data.tables.arrow import take, text_columns
from endpoint_functions.data.tables.cells import Cells
from endpoint_functions.data.tables.chunk import (
    HEAD_ROWS,
    LONGEST_LINE,
    MOST_COLUMNS,
    Row,
    chunk_rows,
    read_line,
    too_many_columns,
    usual_width,
)

_HEAD_CHARACTERS = 2**20
_TOO_LONG = f"the row has over {LONGEST_LINE:,} characters, the limit"
_DELIMITERS = "\t;,|"  # of two that fit, the earlier wins: commas may be decimal marks
_LINE_END = re.compile(r"\r\n?|\n")
_INSIDE_QUOTES = re.compile(r'[^"]*(?:""[^"]*)*')


class Delimited:
    """One open file. `head` has its first rows that are not empty, and `blocks` gives the rest.

    Unless `quoted`, a quotation mark is an ordinary character. With None, it may be one in a TSV.
    """

    def __init__(self, file: Path, stream: TextIO, quoted: bool | None) -> None:
        self._file, self._stream, self._quoted = file, stream, quoted
        self._ahead = deque(self._first_lines())  # read, and not yet in a block
        self._line_length = sum(map(len, self._ahead)) // max(len(self._ahead), 1) + 1
        csv.field_size_limit(max(LONGEST_LINE, csv.field_size_limit()))
        trials = {mark: self._trial(list(self._ahead), mark) for mark in _DELIMITERS}
        self.delimiter = mark = max(trials, key=lambda mark: _fit(trials[mark], mark))
        self.head = trials[mark]

    def blocks(self, below: int, width: int) -> Iterator[tuple[Rows, list[Cells]]]:
        """The line and the cells of each row `below` that line, without the empty rows."""
        self._tidied("".join(self._ahead.popleft() for _ in range(below)), 1, width)
        line, size = below + 1, min(chunk_rows(width) * self._line_length, LONGEST_LINE)
        while text := self._tidied(self._block(size), line, width):
            table, lines, count = self._parsed(text, line, width)
            line += count
            columns = text_columns(table)
            empty = np.arange(len(lines))
            for cells in columns:
                if len(empty):
                    empty = cells.blank(empty)
            if len(empty) < len(lines):
                kept = np.delete(np.arange(len(lines)), empty)
                yield lines[kept], [cells.take(kept) for cells in columns]

    def _may_be_bare(self, delimiter: str) -> bool:
        return self._quoted is None and delimiter == "\t"  # many TSV files quote nothing

    def _first_lines(self) -> Iterator[str]:
        count = size = 0
        while count < HEAD_ROWS and size <= (_HEAD_CHARACTERS if count > 10 else LONGEST_LINE):
            if not (line := read_line(self._stream, self._file)):
                return
            count, size = count + bool(line.strip()), size + max(len(line), 256)
            yield line

    def _trial(self, lines: list[str], delimiter: str) -> list[Row]:
        """Titles make the first rows ragged, which Arrow does not take."""
        quoting: Any = csv.QUOTE_NONE if self._quoted is False else csv.QUOTE_MINIMAL
        rows, done = [], 0
        while done < len(lines):
            rest = map(lines.__getitem__, range(done, len(lines)))
            reader = csv.reader(
                rest, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
            )
            try:
                cells, count = next(reader), reader.line_num
            except csv.Error:  # a wrong delimiter, or the lines end inside a cell
                if not self._may_be_bare(delimiter):
                    break
                cells, count = lines[done].rstrip("\r\n").split("\t"), 1
            if len(cells) > MOST_COLUMNS:
                break
            if any(map(str.strip, cells)):
                rows.append(Row(done + 1, done + count, cells))
            done += count
        return rows

    def _block(self, size: int) -> str:
        """Whole lines, of about this many characters."""
        lines = []
        while self._ahead and size > 0:
            lines.append(self._ahead.popleft())
            size -= len(lines[-1])
        if size > 0:
            lines += self._stream.read(size), read_line(self._stream, self._file)
        return "".join(lines)

    def _tidied(self, text: str, line: int, width: int) -> str:
        """With its last row read to the end, and only such quotation marks as Arrow reads right."""
        if self._quoted is False or '"' not in text:
            return text
        mark, longest = self.delimiter, len(text) + LONGEST_LINE
        pieces, done, at, last_long = [], 0, 0, -1
        quotes = _Quotes(text, 0, mark, one_line=self._may_be_bare(mark))
        while (quote := quotes.next_irregular(at)) is not None:
            start = quote
            while start > at and text[start - 1] == " ":
                start -= 1
            if start and text[start - 1] not in f"{mark}\r\n":  # amid a cell's words
                at = quote + 1
                continue
            end = _closing_quote(text, quote + 1)
            more = self._until_closed(longest - len(text)) if end == len(text) else []
            whole = "".join([text, *more]) if more else text
            end = _closing_quote(whole, end)
            if end < len(whole) and whole[end + 1 : end + 2] in ("", mark, "\r", "\n"):
                if self._may_be_bare(mark) and _LINE_END.search(whole, quote, end):
                    self._refuse_swallowed_rows(whole, quote, end, line, width)
                    last_long = end
                pieces.append(text[done:start])
                text, done, at = whole, quote, end + 1
                if more:
                    quotes = _Quotes(text, at, mark, one_line=self._may_be_bare(mark))
            elif self._may_be_bare(mark) and _line_around(text, quote)[0] > last_long:
                self._ahead.extendleft(reversed(more))
                start, at = _line_around(text, quote)
                cells = text[max(start, done) : at].split(mark)
                pieces += text[done:start], mark.join(map(_quoted, cells))
                done = at
            else:
                cause = f"{_TOO_LONG}, or " if len(whole) > longest else ""
                raise OptionNeededError(
                    f"{self._file}, row {line + _count_lines(text[:quote])}: {cause}a quoted cell "
                    "is not closed. Inside quotation marks, write a quotation mark twice. If the "
                    "file quotes no cell, give Data(quoted=False).",
                    "quoted",
                )
        return "".join([*pieces, text[done:]])

    def _until_closed(self, most: int) -> list[str]:
        """The lines that an open cell goes on over."""
        lines = []
        while most >= 0 and (line := self._line()):
            lines.append(line)
            most -= len(line)
            if _closing_quote(line, 0) < len(line) and most >= 0:
                break
        return lines

    def _line(self) -> str:
        return self._ahead.popleft() if self._ahead else read_line(self._stream, self._file)

    def _refuse_swallowed_rows(
        self, text: str, opening: int, closing: int, line: int, width: int
    ) -> None:
        start, stop = _line_around(text, opening)[0], _line_around(text, closing)[1]
        lines = _LINE_END.split(text[start:stop])
        if {each.count("\t") + 1 for each in lines if each.strip()} == {width}:
            line += _count_lines(text[:start])
            raise OptionNeededError(
                f"{self._file}, rows {line} to {line + len(lines) - 1}: these could be several "
                "rows with quotation marks in their text, or one row with a quoted cell. Say "
                "which with Data(quoted=False) or Data(quoted=True).",
                "quoted",
            )

    def _parsed(self, text: str, line: int, width: int) -> tuple[Any, Rows, int]:
        """The rows that fit the header, the line of each, and how many lines the text has."""
        text = text if text.endswith("\n") else f"{text}\n"
        table, misfits = self._cut(text, width)
        odd = np.array([row.number - 1 for row in misfits], np.int64)
        heights = np.ones(len(table) + len(odd), np.int64)
        fitting = np.delete(np.arange(len(heights)), odd)
        if '"' in text and _count_lines(text) > len(heights):
            heights[odd] += np.array([_count_lines(row.text) for row in misfits], np.int64)
            for column in table.columns:
                heights[fitting] += pc.count_substring_regex(column, _LINE_END.pattern).to_numpy()
        lines = line + heights.cumsum() - heights
        if len(text) > LONGEST_LINE:
            sizes = np.zeros_like(heights)
            sizes[odd] = [len(row.text) for row in misfits]
            sizes[fitting] = sum(pc.utf8_length(column).to_numpy() for column in table.columns)
            if sizes.max() > LONGEST_LINE:
                raise FedspanError(f"{self._file}, row {lines[sizes.argmax()]}: {_TOO_LONG}.")
        shortened = {
            index: short
            for index, row in zip(odd.tolist(), misfits, strict=True)
            if (short := self._shortened(row, lines[index]))
        }
        if shortened:
            others, _ = self._cut("".join(shortened.values()), width)
            fitting = np.concatenate([fitting, list(shortened)])
            table = take(pa.concat_tables([table, others]), np.argsort(fitting))
        return table, lines[np.sort(fitting)], int(heights.sum())

    def _shortened(self, row: Any, line: int) -> str | None:
        """A row without its empty cells past the header's end. None, if all of it is empty."""
        if row.actual_columns > MOST_COLUMNS:
            raise too_many_columns(self._file)
        if _are_empty(row.text.split(self.delimiter)):
            return None
        extra = row.actual_columns - row.expected_columns
        kept, *rest = row.text.rsplit(self.delimiter, extra)
        if extra < 0 or not _are_empty(rest):
            raise FedspanError(
                f"{self._file}, row {line}: there are {row.actual_columns} cells under a header of "
                f"{row.expected_columns}. Complete or remove the row, and quote cells that contain "
                "the delimiter."
            )
        return f"{kept}\n"

    def _cut(self, text: str, width: int) -> tuple[Any, list[Any]]:
        """Every cell as text, so that Arrow guesses nothing. Also the rows of another width."""
        misfits: list[Any] = []

        def set_aside(row: Any) -> str:
            misfits.append(row)
            return "skip"

        names, content, mark = list(map(str, range(width))), text.encode(), self.delimiter
        # Arrow's reading thread may free it last, which aborts an ending process if it is Python's.
        buffer = pa.allocate_buffer(len(content))
        memoryview(buffer).cast("B")[:] = content
        table = pyarrow.csv.read_csv(
            buffer,
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(content) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=mark,
                quote_char=self._quoted is not False and '"',
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
        # A space after the delimiter is padding, unless the file takes care to quote such spaces.
        if " " in text and f"{mark} " in text and f'{mark}" ' not in text:
            table = pa.Table.from_arrays([pc.ascii_ltrim(c, " ") for c in table.columns], names)
        return table, misfits


class _Quotes:
    """The quotation marks of a text from `start` on, and which of them enclose a cell properly.

    They do so in pairs, and a doubled mark inside a cell ends one pair and begins the next.
    """

    def __init__(self, text: str, start: int, delimiter: str, one_line: bool) -> None:
        # One byte for each character, and a line end on either side.
        padded = np.frombuffer(f"\n{text[start:]}\n".encode("ascii", "replace"), np.uint8)
        places = np.flatnonzero(padded == ord('"'))
        is_edge = np.isin(np.arange(256), list(f"{delimiter}\r\n".encode()))
        before, after = padded.take(places - 1), padded.take(places + 1)
        self._opens, self._doubled = is_edge.take(before), before == ord('"')
        closes = is_edge.take(after) | (after == ord('"'))
        if one_line:
            ends = np.flatnonzero((padded == ord("\n")) | (padded == ord("\r")))
            closes &= np.diff(ends.searchsorted(places), prepend=0) == 0
        begins_pair = (self._opens | self._doubled) & np.append(closes[1:], False)[: len(places)]
        self._places = places + (start - 1)
        self._faults = [2 * np.flatnonzero(~begins_pair[odd::2]) + odd for odd in (0, 1)]

    def next_irregular(self, at: int) -> int | None:
        """Where the first one that opens no proper cell is, from a place outside any cell."""
        first = found = int(self._places.searchsorted(at))
        if first < len(self._places) and self._opens[first]:
            faults = self._faults[first % 2]
            later = faults[faults.searchsorted(first) :]
            found = int(later[0]) if len(later) else len(self._places)
        if found == len(self._places):
            return None
        while found > first and self._doubled[found]:
            found -= 2
        return int(self._places[found])


def _fit(rows: list[Row], delimiter: str) -> tuple[int, bool]:
    """How many rows have one width. A file of one column counts as having commas."""
    width = usual_width(rows)
    agreeing = 0 if width == 1 else sum(len(row.cells) == width for row in rows)
    return agreeing, delimiter == "," and width == 1


def _closing_quote(text: str, start: int) -> int:
    """Its place, from inside a quoted cell, or else the text's end."""
    found = _INSIDE_QUOTES.match(text, start)
    return found.end() if found else start


def _line_around(text: str, position: int) -> tuple[int, int]:
    start = text.rfind("\n", 0, position) + 1
    end = _LINE_END.search(text, position)
    return text.rfind("\r", start, position) + 1 or start, end.start() if end else len(text)


def _count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _are_empty(cells: list[str]) -> bool:
    return all(cell.strip().strip("\0") in ("", '""') for cell in cells)


def _quoted(cell: str) -> str:
    return '"{}"'.format(cell.replace('"', '""')) if '"' in cell else cell
