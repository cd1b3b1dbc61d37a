"""The table of a check, as text and as HTML."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.check.row import Row
from orchestrator.support.formatting import counted, first_few, sites_named, size
from orchestrator.support.tracebacks import users_frames
from orchestrator.views.names import key_lines, key_of, site_names
from orchestrator.views.pages import render
from orchestrator.views.table import aligned

MOST_ROWS = 8

# A heading, the field of the row, and how to write it.
COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("site", "site", str),
    ("state", "state", str),
    ("locked", "locked", lambda locked: "yes" if locked else "no"),
    ("Python", "python", str),
    ("torch", "torch", str),
    ("device", "device", str),
    ("free space", "free_bytes", size),
    ("clients", "clients", "{:,}".format),
    ("samples", "samples", "{:,}".format),
    ("held out", "test_samples", "{:,}".format),
    ("shape", "shape", lambda shape: "x".join(map(str, shape)) or "scalar"),
    ("classes", "classes", lambda names: f"{len(names):,}"),
    ("step", "step_seconds", lambda s: f"{s:.1f} s" if s >= 1 else f"{s * 1000:.1f} ms"),
    ("peak memory", "peak_bytes", size),
    ("a round", "round_bytes", size),
]
HEADINGS = [heading for heading, _, _ in COLUMNS]
# Mostly the same at every site, and then said once below the table.
_OFTEN_SHARED: dict[str, Callable[[str], str]] = {
    "locked": lambda cell: "locked" if cell == "yes" else "not locked",
    "Python": "Python {}".format,
    "torch": "torch {}".format,
    "device": "on {}".format,
    "shape": "shape {}".format,
    "classes": "{} classes".format,
    "a round": "{} of weights a round".format,
}


@dataclass
class Findings:
    """What a check has found so far. `probing` fills it in as sites answer, and views draw it."""

    rows: list[Row]
    problems: list[str] = field(default_factory=list)
    """Those of the federation as a whole. A site's own are in its row."""
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Warnings that the data does not mean the same at every site, or is not what it seems."""
    forecast: str = ""
    """The memory and disk of a run, if they are large enough to matter."""
    complete: bool = False

    def all_problems(self) -> list[str]:
        of_sites = [f"site {row.site!r}: {text}" for row in self.rows for text in row.problems]
        return of_sites + self.problems

    def all_warnings(self) -> list[str]:
        of_sites = [f"site {row.site!r}: {text}" for row in self.rows for text in row.warnings]
        return of_sites + self.warnings + self.doubts

    def verdict(self) -> str:
        if not self.complete:
            waiting = sum(row.state == "queued" for row in self.rows)
            return f"Waiting for {counted(waiting, 'site') if waiting else 'the sites'}..."
        if count := len(self.all_problems()):
            return f"Not ready: {counted(count, 'problem')}."
        if self.doubts:
            warnings = counted(len(self.doubts), "warning")
            return f"It would train, but look first at {warnings} about the data."
        return "Ready to train."

    def tone(self) -> str:
        if not self.complete:
            return "running"
        if self.all_problems():
            return "failed"
        return "warning" if self.doubts else "done"

    def problem_notes(self) -> list[tuple[str, str]]:
        """Headings and texts. Sites that say the same share a note, here and below."""
        texts = self._of_sites(lambda row: row.problems)
        notes = [("Problem", f"{sites_named(names)}: {text}") for text, names in texts.items()]
        notes += [("Problem", text) for text in self.problems]
        frames = self._of_sites(lambda row: [users_frames(row.traceback, "\n".join(row.problems))])
        return notes + [
            (f"At {sites_named(names)}", f"\n{text}") for text, names in frames.items() if text
        ]

    def warning_notes(self) -> list[tuple[str, str]]:
        texts = self._of_sites(lambda row: row.warnings)
        of_sites = [f"{sites_named(names)}: {text}" for text, names in texts.items()]
        notes = [("Warning", text) for text in self.doubts + of_sites + self.warnings]
        return notes + [("Forecast", self.forecast)] * bool(self.forecast)

    def _of_sites(self, read: Callable[[Row], list[str]]) -> dict[str, list[str]]:
        """The sites that say each text."""
        sites: dict[str, list[str]] = {}
        for row in self.rows:
            for text in read(row):
                sites.setdefault(text, []).append(row.site)
        return sites

    def leaving(self) -> list[tuple[str, str]]:
        notes: dict[str, str] = {}
        for sentence, names in self._of_sites(lambda row: row.leaves).items():
            everyone = len(names) == len(self.rows) > 1
            heading = f"What leaves {'every site' if everyone else first_few(map(repr, names), 5)}"
            notes[heading] = f"{notes.get(heading, '')}\n  {sentence}"
        return list(notes.items())


def _cells(row: Row) -> list[str]:
    values = [(getattr(row, name), write) for _, name, write in COLUMNS]
    return ["-" if value is None else " ".join(write(value).split()) for value, write in values]


def as_line(row: Row) -> str:
    """One site so far, for a log."""
    site, state, *cells = _cells(row)
    known = [
        f"{name} {cell}" for name, cell in zip(HEADINGS[2:], cells, strict=True) if cell != "-"
    ]
    return ". ".join([f"{site}: {', '.join([state, *known])}", *row.problems])


def as_text(findings: Findings, width: int | None = None) -> str:
    short = site_names(names := [row.site for row in findings.rows])
    lines = ([short[row.site], *_cells(row)[1:]] for row in findings.rows)
    grid = "\n".join([aligned([HEADINGS, *lines], width), *key_lines(short, names)])
    said = [*findings.leaving(), *findings.problem_notes(), *findings.warning_notes()]
    notes = [f"{kind}: {text}".replace(": \n", ":\n") for kind, text in said]
    # The verdict comes again at the end, which is what a terminal shows of a long table.
    return "\n".join([findings.verdict(), "", grid, "", *notes, findings.verdict()])


def _least_width(column: tuple[str, Sequence[str]]) -> int:
    """In pixels, with some to spare. A heading wraps, and a figure does not."""
    heading, cells = column
    return round(10 + 7.7 * max(map(len, [*heading.split(), *cells])))


def as_html(findings: Findings) -> str:
    """It must fit a notebook's width and about one screen, so troubled sites come first."""
    rows = findings.rows
    if len(rows) > MOST_ROWS:
        rows = sorted(
            rows, key=lambda row: (not row.problems, row.state == "reachable", not row.warnings)
        )
    columns = dict(zip(HEADINGS, zip(*map(_cells, rows), strict=True), strict=True))
    short, states = site_names(row.site for row in rows), columns.pop("state")
    del columns["site"]
    shared = []
    for heading, cells in list(columns.items()):
        known = set(cells) - {"-"}
        if not known:
            del columns[heading]
        elif len(known) == 1 and len(rows) > 1 and heading in _OFTEN_SHARED:
            shared.append(_OFTEN_SHARED[heading](known.pop()))
            del columns[heading]
    return render(
        "check.html",
        verdict=findings.verdict(),
        tone=findings.tone(),
        problems=findings.problem_notes(),
        warnings=findings.warning_notes(),
        leaving=findings.leaving(),
        headings=list(columns),
        rows=[
            (short[row.site], states[index], [cells[index] for cells in columns.values()])
            for index, row in enumerate(rows)
        ],
        key=key_of(short, (row.site for row in rows)),
        room=180 + sum(map(_least_width, columns.items())),
        most_rows=MOST_ROWS,
        shared=shared,
    )
