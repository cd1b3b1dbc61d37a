"""The figures of a paper: estimates with intervals, and survival curves."""

import math
from collections.abc import Sequence
from itertools import cycle, groupby

from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from orchestrator.support.formatting import Row, printable
from orchestrator.views.plots import canvas
from orchestrator.views.plots.canvas import AS_TEXT, PALETTE, Plot
from orchestrator.views.table import INDENT

_WIDTH, _INK = 7.5, "#222222"


def forest(
    lines: Sequence[tuple[str, Sequence[float], str]],
    title: str,
    notes: Sequence[str],
    null: float | None = None,
) -> Plot:
    """A line is a heading, a value with its interval if it has them, and a text at the right.

    `null` is the value of no effect. If it is 1, they are ratios, on a logarithmic axis.
    """
    plot, (axes,) = canvas.new_plot(0.9 + 0.27 * len(lines), width=_WIDTH)
    for place, (_, numbers, _) in enumerate(lines):
        axes.plot(numbers[1:], [place] * len(numbers[1:]), color=_INK, linewidth=1.2)
        axes.plot(numbers[:1], [place] * len(numbers[:1]), "s", color=_INK, markersize=4.5)
    if null is not None:
        axes.axvline(null, color="#999999", linewidth=0.8, linestyle="--", zorder=0)
    if null == 1:
        axes.set_xscale("log")
        decades = math.log10(axes.get_xlim()[1] / axes.get_xlim()[0])
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 3 else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(ylim=(len(lines) - 0.4, -0.6), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.set_xlabel(printable(title), fontsize=10, **AS_TEXT)
    names = [printable(name.replace(INDENT, 2 * INDENT, 1), 44) for name, _, _ in lines]
    for side, texts in (("left", names), ("right", [text for _, _, text in lines])):
        edge = axes.secondary_yaxis("left" if side == "left" else "right")
        edge.spines[side].set_visible(False)
        style = {"fontsize": 9, "fontfamily": canvas.families(texts), "ha": "left", **AS_TEXT}
        edge.set_yticks(range(len(lines)), texts, **style)
        widest = max((own.get_window_extent().width for own in edge.get_yticklabels()), default=0)
        edge.tick_params(length=0, pad=8 + widest * 72 / plot.dpi * (side == "left"))
    canvas.add_note(plot, notes)
    return plot


def survival_curves(
    rows: Sequence[Row], ranges: Sequence[Row], time: str, by: str | None, notes: Sequence[str]
) -> Plot:
    groups = {group: list(own) for group, own in groupby(rows, lambda row: str(row["group"]))}
    below = 0.2 + 0.2 * len(groups)
    plot = Plot(figsize=(_WIDTH, 4.2 + below), layout="constrained")
    axes, table = plot.subplots(2, sharex=True, height_ratios=[3.5, below])
    end, legend = max(row["time"] for row in rows) or 1, []
    ticks = [at for at in MaxNLocator(7, steps=[1, 5, 10]).tick_values(0, end) if 0 <= at <= end]
    for place, ((group, own), colour) in enumerate(zip(groups.items(), cycle(PALETTE))):
        keys = ("time", "survival", "low", "high")
        times, shares, lows, highs = ([row[key] for row in own] for key in keys)
        # A drop at the end of each interval would lift a curve with long ones above the others.
        axes.fill_between(times, lows, highs, step="mid", color=colour, alpha=0.18, linewidth=0)
        (line,) = axes.step(times, shares, where="mid", color=colour, linewidth=1.6)
        legend.append((line, f"{by} = {group}"))
        for row in (row for row in ranges if row in own):
            axes.vlines(row["time"], row["least"], row["most"], color=colour, linewidth=3)
        known = {row["time"]: row["at_risk"] for row in own if row["at_risk"] is not None}
        shown: list[float] = []
        for moment in sorted(known, key=lambda moment: moment not in ticks):
            if all(abs(moment - other) > 0.75 * ticks[1] for other in shown):
                shown.append(moment)
                table.text(moment, place, f"{known[moment]:,}", ha="center", va="center", size=9)
    axes.set(ylim=(0, 1.02), xlim=(-0.04 * end, 1.04 * end), xticks=ticks, ylabel="Survival")
    axes.set_xlabel(printable(time), **AS_TEXT)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9, labelbottom=True)
    if by:
        canvas.add_legend(axes, legend, loc="best")
    table.set_title("Number at risk", loc="left", fontsize=9, fontweight="bold")
    table.set_ylim(len(groups) - 0.5, -0.5)
    table.spines[:].set_visible(False)
    table.tick_params(bottom=False, labelbottom=False, labelsize=9, pad=10)
    canvas.name_ticks(table.yaxis, list(groups))
    canvas.add_note(plot, notes)
    return plot
