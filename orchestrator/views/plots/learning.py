"""Metrics as training goes on, for one run or several."""

import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType

from endpoint_functions.common.errors import FedspanError, suggestion
from orchestrator.storage.contents import Results
from orchestrator.storage.history import HELD_OUT, is_not_finite
from orchestrator.support.formatting import (
    byte_unit,
    main_metric,
    metrics_in,
    title,
)
from orchestrator.views import repeats
from orchestrator.views.curves import MOST_POINTS, ceiling, colour, panels, points, thinned
from orchestrator.views.figures import left_out
from orchestrator.views.names import short_names
from orchestrator.views.plots import canvas

MOST_MARKERS = 40
_BAND = 0.18  # its opacity
_DASHES = ((0, ()), (0, (5, 3)), (0, (1.5, 2)))
_COSTS = {"round": (), "time": ("seconds",), "bytes": ("bytes_down", "bytes_up")}


def curves(results: Results, metric: str | None = None, x: str = "round") -> canvas.Plot:
    history = results.history
    label, (positions,) = _positions([results], x)
    if metric is not None:
        canvas.check_metric(metric, history)
    known = metrics_in(history)
    wanted = panels(history) if metric is None else {title(metric): [metric]}
    present = {name: [key for key in keys if key in known] for name, keys in wanted.items()}
    shown = {name: keys for name, keys in present.items() if keys}
    if not shown:
        raise canvas.NothingToPlotError("this run has no loss to plot. Name a metric=")
    figure, boxes = canvas.new_plot(3.2, len(shown), width=3 * (len(shown) + 1))
    notes = (
        [f"The dashed line is the kept model, of round {results.kept_round:,}."]
        if results.best
        else []
    )
    for axes, (name, metrics) in zip(boxes, shown.items(), strict=True):
        lines = [_line(axes, results, positions, key) for key in metrics]
        for key in metrics:
            notes += _mark_not_finite(axes, results, positions, key)
            notes += _mark_partial(axes, results, positions, key, colour(key))
        if results.best:
            kept = positions[results.best.round - 1]
            axes.axvline(kept, color="#777777", linestyle="--", linewidth=1)
        notes += _cut_off(axes, name, lines)
        _label_axes(axes, name, label)
        if metric is None:
            kinds = [key.partition("_")[0] for key in metrics]
            canvas.add_legend(axes, zip(lines, kinds, strict=True))
    canvas.add_note(figure, list(dict.fromkeys(notes)))
    return figure


def compare(
    groups: Sequence[Sequence[Results]],
    names: Sequence[str] | None,
    metric: str | None,
    x: str,
) -> canvas.Plot:
    """Each group is the repeats of one experiment, or a single run."""
    runs = [results for group in groups for results in group]
    label, by_run = _positions(runs, x)
    remaining = iter(by_run)
    positions = [list(itertools.islice(remaining, len(group))) for group in groups]
    names = names or _folder_names([group[0].folder for group in groups])
    rows = [row for results in runs for row in results.history]
    if metric is None:
        known = metrics_in(rows)
        loss = next((key for key in ("test_loss", "validation_loss") if key in known), "train_loss")
        metrics = [loss, *filter(None, [main_metric(rows)])]
    else:
        canvas.check_metric(metric, rows)
        metrics = [metric]
    figure, boxes = canvas.new_plot(3.4, len(metrics), width=3 * len(metrics) + 4)
    notes = []
    for axes, key in zip(boxes, metrics, strict=True):
        lines = [
            _mean_line(axes, group, own, key, tone)
            for group, own, tone in zip(groups, positions, itertools.cycle(canvas.PALETTE))
        ]
        for line, dashes in zip(lines, itertools.cycle(_DASHES)):
            line.set_linestyle(dashes)  # so that runs that agree do not hide each other
        for group, own, tone in zip(groups, positions, itertools.cycle(canvas.PALETTE)):
            for results, across in zip(group, own, strict=True):
                notes += _mark_not_finite(axes, results, across, key, tone)
                notes += _mark_partial(axes, results, across, key, tone)
                notes += _mark_kept(axes, results, across, key, tone)
        notes += _cut_off(axes, key, lines)
        _label_axes(axes, title(key), label)
    legend: list[tuple[Artist, str]] = [
        (line, f"{name} ({len(group)} runs)" if len(group) > 1 else name)
        for line, name, group in zip(lines, short_names(names, 32), groups, strict=True)
    ]
    if len(runs) > len(groups):
        legend.append(
            (Patch(color="#7d8794", alpha=_BAND, linewidth=0), "± 1 deviation of the runs")
        )
    canvas.add_legend(figure, legend, loc="outside right center")
    canvas.add_note(figure, list(dict.fromkeys(notes)))
    figure.table = repeats.Comparison(groups, names, metric)
    return figure


def _folder_names(folders: Sequence[Path]) -> list[str]:
    """With as many of their parents as it takes to tell them apart."""
    for depth in range(1, max(len(folder.parts) for folder in folders) + 1):
        names = [str(Path(*folder.parts[-depth:])) for folder in folders]
        if len(set(names)) == len(set(folders)):
            break
    return names


def _mean_line(
    axes: Axes, group: Sequence[Results], positions: list[list[float]], metric: str, tone: ColorType
) -> Line2D:
    values = repeats.by_round(group, metric)
    across = [statistics.fmean(own[number - 1] for own in positions) for number in values]
    spreads = list(map(repeats.mean_and_deviation, values.values()))
    means = np.array([mean for mean, _ in spreads])
    if len(group) > 1:
        deviations = np.array([deviation for _, deviation in spreads])
        low, high = means - deviations, means + deviations
        axes.fill_between(across, low, high, color=tone, alpha=_BAND, linewidth=0)
        axes.vlines(across[-1:], low[-1:], high[-1:], color=tone)  # one round has no band
    return _draw(axes, across, means.tolist(), tone)


def _positions(runs: Sequence[Results], x: str) -> tuple[str, list[list[float]]]:
    """The axis's label, and where each round of each run ends on it."""
    if not isinstance(x, str) or x not in _COSTS:
        raise FedspanError(f"x cannot be {x!r}. {suggestion(str(x), _COSTS)}")
    if not any(results.history for results in runs):
        raise canvas.NothingToPlotError("no round has ended, so there is nothing to plot")
    if x == "round":
        return x, [[row["round"] for row in results.history] for results in runs]
    totals = [
        list(itertools.accumulate(sum(row[key] for key in _COSTS[x]) for row in results.history))
        for results in runs
    ]
    most = max(own[-1] for own in totals if own)
    unit, scale = canvas.time_unit(most) if x == "time" else byte_unit(most)
    label = unit if x == "time" else f"{unit} moved, down and up"
    return label, [[total / scale for total in own] for own in totals]


def _line(axes: Axes, results: Results, positions: Sequence[float], metric: str) -> Line2D:
    """It breaks where a figure was not finite, and not where none was measured."""
    values = dict(points(results.history, metric))
    values |= dict.fromkeys(not_finite(results, metric), math.nan)
    rounds = sorted(values)
    across = [positions[number - 1] for number in rounds]
    return _draw(axes, across, [values[number] for number in rounds], colour(metric))


def _draw(axes: Axes, across: list[float], values: list[float], tone: ColorType) -> Line2D:
    marker = "o" if len(values) <= MOST_MARKERS else ""
    return axes.plot(across, values, color=tone, marker=marker, markersize=3)[0]


def _label_axes(axes: Axes, name: str, label: str) -> None:
    canvas.set_title(axes, name)
    canvas.measure_in(axes, name)
    axes.set_xlabel(label)
    if label == "round":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5]))


# Marks where a curve would otherwise mislead. Each returns its explanation.


def not_finite(results: Results, metric: str) -> list[int]:
    return [row["round"] for row in results.history if is_not_finite(row, metric)]


def _mark_not_finite(
    axes: Axes,
    results: Results,
    positions: Sequence[float],
    metric: str,
    tone: ColorType = "#d9483b",
) -> list[str]:
    across = [positions[n - 1] for n in thinned(not_finite(results, metric), MOST_POINTS)]
    if not across:
        return []
    along_the_top = axes.get_xaxis_transform()
    axes.plot(across, [0.97] * len(across), "x", color=tone, transform=along_the_top)
    return ["A cross is a figure that was NaN or infinite."]


def _mark_partial(
    axes: Axes, results: Results, positions: Sequence[float], metric: str, tone: ColorType
) -> list[str]:
    part = metric.partition("_")[0]
    if part not in ("train", *HELD_OUT):
        return []
    line = thinned(points(results.history, metric), MOST_POINTS)
    partial = [(positions[n - 1], value) for n, value in line if left_out(results, part, n)]
    if not partial:
        return []
    across, values = zip(*partial, strict=True)
    axes.scatter(across, values, 26, facecolors="white", edgecolors=tone, zorder=3)
    return ["A hollow point leaves out some site's data."]


def _cut_off(axes: Axes, name: str, lines: Sequence[Line2D]) -> list[str]:
    values = [
        [y for y in np.asarray(line.get_ydata()).tolist() if math.isfinite(y)] for line in lines
    ]
    top = ceiling(name, values)
    if top is None:
        return []
    axes.set_ylim(min(0, *(min(own) for own in values if own)), top)
    return ["A curve that leaves the top goes far higher."]


def _mark_kept(
    axes: Axes, results: Results, positions: Sequence[float], metric: str, tone: ColorType
) -> list[str]:
    kept = results.best and results.history[results.best.round - 1]
    if not kept or kept.get(metric) is None:
        return []
    axes.scatter([positions[kept["round"] - 1]], [kept[metric]], 110, [tone], marker="*", zorder=4)
    return ["A star is the model that a run kept."]
