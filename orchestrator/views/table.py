"""The one class of table: plain rows, shown in a terminal or a notebook and saved as a file."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size

from endpoint_functions.common.errors import FedspanError
from orchestrator.support.brief_errors import brief_errors
from orchestrator.support.formatting import figure, is_number, printable
from orchestrator.views.pages import render
from orchestrator.views.spreadsheets import as_csv

INDENT = "  "
"""Before a line's first cell, it puts the line under the one above."""
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[*"},  # the end of the line above would take them
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


class Table(list[dict[str, Any]]):
    """A result as a list of plain dicts, which `pandas.DataFrame` takes. It displays as a table."""

    def __init__(self, rows: Iterable[dict[str, Any]] = (), notes: Iterable[str] = ()) -> None:
        super().__init__(rows)
        self._notes = list(notes)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The dicts, as an ordinary list."""
        return list(self)

    @brief_errors
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as .csv, with all digits, or as .md or .tex, as it is displayed."""
        file = Path(path).expanduser()
        match file.suffix.lower():
            case ".csv":
                content = as_csv(self._cells())
            case ".md":
                content = _markdown(self._plain_grid(), self._notes).encode()
            case ".tex":
                content = _latex(self._plain_grid(), self._notes).encode()
            case _:
                raise FedspanError(f"a table is saved as .csv, .md or .tex, not as {file.name!r}")
        try:
            file.write_bytes(content)
        except OSError as error:
            raise FedspanError(f"{file} cannot be written ({error.strerror})") from error

    def __repr__(self) -> str:
        table = aligned(self._plain_grid(), shutil.get_terminal_size((120, 0)).columns)
        return "\n".join([table, "", *map(printable, self._notes)]).rstrip()

    def _repr_html_(self) -> str:
        return render("table.html", grid=self._plain_grid(), notes=self._notes, indent=INDENT)

    def _cells(self) -> Sequence[Sequence[object]]:
        """The headings and the rows, for a spreadsheet."""
        keys = list(dict.fromkeys(key for row in self for key in row)) or [""]
        return [keys, *([row.get(key) for key in keys] for row in self)]

    def _grid(self) -> Sequence[Sequence[str]]:
        """The headings and the lines, for a reader."""
        return [list(map(_text, line)) for line in self._cells()]

    def _plain_grid(self) -> list[list[str]]:
        return [[re.sub(r"[\t\n]", " ", printable(cell)) for cell in line] for line in self._grid()]


def _text(value: object) -> str:
    return figure("", value) if is_number(value) else "" if value is None else str(value)


def _markdown(grid: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=/)|(?<=www)\.", r"\\\g<0>", text)

    cells = [[re.sub(f"^{INDENT}", "&emsp;", escaped(text)) for text in line] for line in grid]
    cells.insert(1, [":--", *["--:"] * (len(grid[0]) - 1)])
    below = (f"\n{escaped(' '.join(printable(note).split()))}" for note in notes)
    return "\n".join([*(f"| {' | '.join(line)} |" for line in cells), *below, ""])


def _latex(grid: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        signs = re.sub(r"-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))
        return re.sub(f"^{INDENT}", r"\\quad ", signs)

    head, *body = (rf"{' & '.join(map(escaped, line))} \\" for line in grid)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(grid[0]) - 1)}}}"
    small = escaped(" ".join(printable(" ".join(notes)).split()))
    below = [rf"\par\smallskip{{\footnotesize {small}\par}}"] if notes else []
    lines = [begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", *below]
    return "\n".join([*lines, ""])


def aligned(grid: Sequence[Sequence[str]], width: int | None = None) -> str:
    """Columns that do not fit in `width` go on below, beside the first column again."""
    names, *columns = (_padded(column) for column in zip(*grid, strict=True))
    bands = [names]
    for column in columns:
        if width and bands[-1] is not names and cell_len(bands[-1][0] + column[0]) - 2 > width:
            bands.append(names)
        bands[-1] = [line + cell for line, cell in zip(bands[-1], column, strict=True)]
    return "\n\n".join("\n".join(map(str.rstrip, band)) for band in bands)


def _padded(column: Sequence[str]) -> list[str]:
    widest = max(map(cell_len, column))
    return [set_cell_size(cell, widest + 2) for cell in column]
