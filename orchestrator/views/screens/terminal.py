"""A few lines that redraw themselves, for a terminal."""

import sys

from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.text import Text

from orchestrator.support.formatting import printable, title
from orchestrator.views.curves import colour, points, thinned
from orchestrator.views.names import key_lines
from orchestrator.views.screens.base import Screen
from orchestrator.views.snapshot import ProgressSnapshot
from orchestrator.views.summary import Summary

BAR, SPARKLINE = 20, 32
_BLOCKS = "▁▂▃▄▅▆"  # taller ones would touch the line above
_STYLES = {
    **dict.fromkeys(("finished", "done"), "green"),
    **dict.fromkeys(("stopped", "interrupted", "queued", "warning"), "yellow"),
    **dict.fromkeys(("failed", "absent"), "red"),
}


class TerminalScreen(Screen):
    """Names go in as `Text`, never as markup. Rows are padded here: a `Table` is slow to draw."""

    def __init__(self, snapshot: ProgressSnapshot) -> None:
        super().__init__(snapshot)
        self._console = Console(
            file=sys.stderr, force_jupyter=False, markup=False, emoji=False, highlight=False
        )
        self._unicode = not self._console.options.ascii_only
        self._console.print(f"run folder: {printable(snapshot.progress.folder)}", soft_wrap=True)
        for line in key_lines(snapshot.short_names, snapshot.progress.sites):
            self._console.print(line, style="dim", soft_wrap=True)
        self._live = Live(
            self._frame(),
            console=self._console,
            auto_refresh=False,
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),  # else it is meant for a file
        )
        self._live.start(refresh=True)
        self._console.show_cursor()  # or a killed run would leave it hidden

    def draw(self) -> None:
        self._live.update(self._frame(), refresh=True)

    def warn(self, text: str) -> None:
        self._console.print(Text.assemble(("warning: ", "yellow"), printable(text)))

    def close(self) -> None:
        try:
            super().close()
            self._live.update(self._frame())
        finally:
            self._live.stop()

    def _frame(self) -> Group:
        summary = self.snapshot.summary()
        headline, curves, sites = self._headline(summary), self._curves(summary), self._sites()
        for line in (headline, *curves, *sites):
            line.no_wrap, line.overflow = True, "ellipsis" if self._unicode else "crop"
        return Group(
            headline,
            *_sentences([fault.sentence for fault in summary.faults], "yellow"),
            *_sentences(summary.outcome),
            *curves,
            *_sentences(summary.omissions, "yellow"),
            *sites,
            *_sentences(summary.safeguards),
        )

    def _headline(self, summary: Summary) -> Text:
        snapshot, style = self.snapshot, _STYLES.get(summary.tone, "blue")
        rounds, done = snapshot.progress.rounds, snapshot.done
        bar = ProgressBar(rounds, done, width=BAR, complete_style=style, finished_style=style)
        return Text.assemble(
            (f"{summary.label} ", f"bold {style}"),
            *((segment.text, segment.style or "") for segment in self._console.render(bar)),
            f" {snapshot.position}  ",
            (snapshot.timing, "dim"),
        )

    def _curves(self, summary: Summary) -> list[Text]:
        history, figures = summary.results.history, summary.figures
        width = max((len(shown.metric) for shown in figures), default=0)
        digits = len(f"{summary.done:,}")
        return [
            Text.assemble(
                f"  {title(shown.metric):{width}} ",
                (f"{shown.text:>10}  ", "bold"),
                (f"round {shown.round:<{digits},}  ", "dim"),
                (
                    _sparkline(points(history, shown.metric)) if self._unicode else "",
                    colour(shown.metric),
                ),
            )
            for shown in figures
        ]

    def _sites(self) -> list[Text]:
        sites, others = self.snapshot.sites()
        short = self.snapshot.short_names
        names = [Text(short[name]) for name in sites]
        width = max(name.cell_len for name in names)
        devices = max(len(site.device) for site in sites.values())
        lines = [
            Text.assemble(
                "  ",
                name,
                " " * (width - name.cell_len + 2),
                (f"{site.state:12}", _STYLES.get(site.state, "blue")),
                (f"{printable(site.device):{devices}}  ", "dim"),
                (site.note, "yellow"),
            )
            for name, site in zip(names, sites.values(), strict=True)
        ]
        return [*lines, Text(f"  {others}", "dim")] if others else lines


def _sentences(texts: list[str], style: str = "") -> list[Padding]:
    return [Padding(Text(printable(text), style), (0, 0, 0, 2), expand=False) for text in texts]


def _sparkline(line: list[tuple[int, float]]) -> str:
    if not line:
        return ""
    values = [y / 2 for _, y in thinned(line, SPARKLINE)]  # halved, so that their range is finite
    low, span = min(values), max(values) - min(values) or 1
    return "".join(_BLOCKS[round((y - low) / span * (len(_BLOCKS) - 1))] for y in values)
