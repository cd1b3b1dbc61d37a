"""Where each site's time went."""

import math

import numpy as np
from matplotlib.patches import Patch

from orchestrator.storage.contents import Results
from orchestrator.support.formatting import counted
from orchestrator.views.names import site_names
from orchestrator.views.plots import canvas
from orchestrator.views.waits import with_unknown_time

MOST_SPANS = 60
MOST_SITES = canvas.MOST_TICKS
_PHASES = {
    "seconds_waiting": ("queue and transfer", "#eb9a3a"),
    "seconds_loading": ("loading", "#9576c4"),
    "seconds_training": ("training", "#3f84d0"),
    "idle": ("idle", "#e3e3e3"),
    "seconds_evaluating": ("evaluating", "#4aa872"),
    "seconds_unknown": ("no answer: not known", "#d9605a"),
}
_IDLE, _UNKNOWN = map(list(_PHASES).index, ("idle", "seconds_unknown"))


def timeline(results: Results) -> canvas.Plot:
    """Sites report how long each phase took, not when: a round's are laid end to end."""
    history, by_site = results.history, with_unknown_time(results)
    if not history:
        raise canvas.NothingToPlotError("no round has ended, so there is no timeline")
    per_span = math.ceil(len(history) / MOST_SPANS)
    spans = np.add.reduceat([row["seconds"] for row in history], range(0, len(history), per_span))
    busy = {name: np.zeros((len(spans), len(_PHASES))) for name in by_site}
    for name, rows in by_site.items():
        for row in rows:
            busy[name][(row["round"] - 1) // per_span] += [row.get(key, 0) for key in _PHASES]
    busiest = set(sorted(busy, key=lambda name: -busy[name].sum())[:MOST_SITES])
    names = [name for name in busy if name in busiest]

    unit, scale = canvas.time_unit(spans.sum())
    figure, (axes,) = canvas.new_plot(1.4 + max(0.22 * len(names), min(0.45 * len(names), 2)))
    for level, name in enumerate(names):
        # Tasks that overlap (sent ahead, or buffered) add up to more than their round.
        worked = busy[name].sum(1)
        widths = busy[name] * (spans / np.maximum(np.maximum(worked, spans), 1e-12))[:, None]
        widths[:, _IDLE] = np.maximum(spans - worked, 0)
        starts = widths.cumsum().reshape(widths.shape) - widths
        for phase, (_, tone) in enumerate(_PHASES.values()):
            bars = list(zip(starts[:, phase] / scale, widths[:, phase] / scale, strict=True))
            axes.broken_barh(bars, (level - 0.36, 0.72), facecolors=tone, linewidth=0)
    axes.vlines(spans.cumsum()[:-1] / scale, -0.5, len(names) - 0.5, color="white", linewidth=0.8)
    axes.set(xlim=(0, spans.sum() / scale or 1), ylim=(len(names) - 0.5, -0.5))
    label = f"{unit}; each span is {counted(per_span, 'round')}"
    axes.set_xlabel(label, loc="right" if canvas.is_narrow() else "center")  # names take the left
    axes.spines["left"].set_visible(False)
    short = site_names(by_site)
    canvas.name_ticks(axes.yaxis, [short[name] for name in names])
    some = f" (the {len(names)} busiest of {len(busy)})" if len(names) < len(busy) else ""
    canvas.set_title(axes, f"where each site's time went{some}")
    entries = [(Patch(color=tone), label) for label, tone in _PHASES.values()]
    if results.info.get("settings", {}).get("schedule") == "Buffered":
        entries[_IDLE] = entries[_IDLE][0], "idle, or told later"  # its tasks outlast rounds
    if not any(busy[name][:, _UNKNOWN].any() for name in names):
        del entries[_UNKNOWN]
    canvas.add_legend(figure, entries, loc="outside lower center", ncols=len(entries))
    return figure
