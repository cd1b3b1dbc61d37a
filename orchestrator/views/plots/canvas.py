"""What the plots share: a figure that needs no display, its look, and labels that stay text."""

import functools
import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter

from endpoint_functions.common.errors import FedspanError, suggestion
from orchestrator.support.formatting import Row, is_share, metrics_in, printable
from orchestrator.views.kernel import kernel_shell, publish
from orchestrator.views.names import numbered, short_names, wrapped
from orchestrator.views.pages import svg_address
from orchestrator.views.table import Table

WIDTH = 9.0
PHONE_WIDTH = 3.9
MOST_TICKS = 40
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
PALETTE = (
    *("#3f84d0", "#eb9a3a", "#4aa872", "#d9605a", "#9576c4", "#5fbcc9"),
    *("#e58bb7", "#a07a5e", "#d4c04c", "#7d8794", "#a9c9ee", "#a5d69a"),
)
_DPI = 90

_unshown: list["Plot"] = []
_narrow = ContextVar("narrow", default=False)


class NothingToPlotError(FedspanError):
    """The run lacks what this plot shows."""


class Plot(Figure):
    """A figure that pyplot does not know, so no window opens and nothing keeps it alive.

    A notebook shows it once: where it is displayed, or else when its cell ends.
    """

    table: Table
    """Only a comparison has one: its means and deviations, as rows for `pandas.DataFrame`."""

    def shown_with_its_cell(self) -> "Plot":
        if shell := kernel_shell():
            _unshown.append(self)
            shell.events.register("post_execute", _show_the_rest)  # a second time changes nothing
        return self

    def as_address(self) -> str:
        """An SVG image whose text stays text, which a browser sets in its own fonts."""
        drawing = io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}), _allowing_missing_glyphs():
            self.savefig(drawing, format="svg", metadata={"Creator": None, "Date": None})
        return svg_address(drawing.getvalue())

    def _ipython_display_(self) -> None:
        while self in _unshown[1:]:  # those that the cell made earlier come first
            _show(_unshown.pop(0))
        if self in _unshown:
            _unshown.remove(self)
        _show(self)


@contextmanager
def _allowing_missing_glyphs() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _show(plot: Plot) -> None:
    image, width = io.BytesIO(), round(plot.get_figwidth() * _DPI)
    with _allowing_missing_glyphs():
        plot.savefig(image, format="png", dpi=2 * _DPI)
    bundle = {"image/png": image.getvalue(), "text/plain": repr(plot)}
    # A cluster seldom has the fonts that its user's browser has.
    if any(lacking(text.get_text()) for text in plot.findobj(Text)):
        bundle["text/html"] = f'<img alt="A plot." width="{width}" src="{plot.as_address()}">'
    publish(bundle, metadata={"image/png": {"width": width}})


def _show_the_rest() -> None:
    while _unshown:
        _show(_unshown.pop(0))


@contextmanager
def for_a_phone() -> Iterator[None]:
    """Plots made meanwhile are narrow, with their panels and legends below one another."""
    token = _narrow.set(True)
    try:
        yield
    finally:
        _narrow.reset(token)


def is_narrow() -> bool:
    return _narrow.get()


def new_plot(height: float, columns: int = 1, width: float = WIDTH) -> tuple[Plot, list[Axes]]:
    rows = 1
    if is_narrow():
        rows, columns, width = columns, 1, PHONE_WIDTH
        height = height if rows == 1 else 0.8 * height * rows
    figure = Plot(figsize=(width, height), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, gridspec_kw={"wspace": 0.06}).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color("#999999")
        axes.tick_params(labelsize=9, color="#999999")
        axes.set_axisbelow(True)
    return figure, panels


def set_title(axes: Axes, text: str) -> None:
    style = {"fontsize": 11, "fontweight": "bold", **AS_TEXT}
    if is_narrow() and len(text) > 20:
        # Beside long names the panel itself is too narrow for a title.
        axes.figure.suptitle(textwrap.fill(text, 38), x=0.02, ha="left", **style)
    else:
        axes.set_title(text, loc="left", **style)


def add_note(plot: Plot, sentences: Sequence[str]) -> None:
    """What the reader must know about the figures, in small print below them."""
    lines = textwrap.wrap(printable(" ".join(sentences)), round(13 * plot.get_figwidth()))
    if not lines:
        return
    inches = 0.17 * len(lines) + 0.05
    plot.set_figheight(plot.get_figheight() + inches)
    margin = inches / plot.get_figheight()
    plot.set_layout_engine("constrained", rect=(0, margin, 1, 1 - margin))
    # A legend at the bottom stays there, and the room that is made lies above it.
    boxes = [legend.get_window_extent() for legend in plot.legends]
    floor = max((box.y1 for box in boxes if box.y0 < plot.dpi / 4), default=0) / plot.bbox.height
    style = {"fontsize": 9, "color": "#555555", "fontfamily": families(lines), **AS_TEXT}
    plot.text(0.01, floor + 0.005, "\n".join(lines), va="bottom", **style)


def measure_in(axes: Axes, metric: str) -> None:
    axes.grid(axis="y", alpha=0.3)
    if is_share(metric):
        axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))


def name_ticks(axis: Axis, names: Sequence[str], wrap: int = 0, **style: Any) -> None:
    """Name the positions 0, 1, 2..., or every few of them if there are many."""
    most = MOST_TICKS // 3 if is_narrow() and axis is axis.axes.xaxis else MOST_TICKS
    positions = range(0, len(names), math.ceil(len(names) / most))
    labels = legible(names)[:: positions.step]
    if wrap:
        labels = [wrapped(label, wrap) for label in labels]
    axis.set_ticks(positions, labels, fontfamily=families(labels), **AS_TEXT, **style)
    axis.set_tick_params(length=0)


def add_legend(owner: Axes | Figure, entries: Iterable[tuple[Artist, str]], **place: Any) -> None:
    artists, given = zip(*entries, strict=True)
    names = legible(short_names(given, 44))
    if is_narrow() and isinstance(owner, Figure):
        columns = max(1, min(4, 44 // (max(map(len, names)) + 7)))
        place = {"loc": "outside lower center", "ncols": columns}
        owner.set_figheight(owner.get_figheight() + 0.2 * math.ceil(len(names) / columns))
    # Names go in afterwards, because matplotlib drops those that begin with an underscore.
    legend = owner.legend(artists, ["name"] * len(names), frameon=False, fontsize=9, **place)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, fontfamily=families([name]), **AS_TEXT)


def check_metric(metric: str, rows: Iterable[Row]) -> None:
    if metric not in (known := metrics_in(rows)):
        raise FedspanError(f"there is no metric {metric!r}. {suggestion(str(metric), known)}")


def time_unit(seconds: float) -> tuple[str, int]:
    if seconds > 3 * 3600:
        return "hours", 3600
    return ("minutes", 60) if seconds > 300 else ("seconds", 1)


@functools.cache
def _family_with(character: str) -> str | None:
    """An installed font that has the character. Last Resort only has a box for each script."""
    for font in font_manager.fontManager.ttflist:
        if font.style != "normal" or font.name.replace(" ", "").lstrip(".").startswith(
            "LastResort"
        ):
            continue
        try:
            if font_manager.get_font(font.fname).get_char_index(ord(character)):
                return font.name
        except (OSError, RuntimeError):  # it was removed since matplotlib listed it, or is damaged
            continue
    return None


def lacking(text: str) -> list[str]:
    """The characters that the chosen font cannot draw."""
    if text.isascii():
        return []
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return [
        character for character in text.replace("\n", "") if not font.get_char_index(ord(character))
    ]


def families(names: Iterable[str]) -> list[str]:
    """The chosen fonts, and after them those that have the rest of these names' characters."""
    others = dict.fromkeys(map(_family_with, lacking("".join(names))))
    return [*matplotlib.rcParams["font.family"], *filter(None, others)]


def legible(names: Sequence[str]) -> list[str]:
    """Names that no font here can draw become boxes, so they get their positions to differ by."""
    boxed = {name for name in names if not all(map(_family_with, lacking(name)))}
    if len(boxed) < 2:
        return list(names)
    return [numbered(name, index) if name in boxed else name for index, name in enumerate(names)]
