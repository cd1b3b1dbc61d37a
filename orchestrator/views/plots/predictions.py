"""How good a classifier's predictions were, at the last evaluation up to the kept model."""

import numpy as np
from matplotlib.axes import Axes

from endpoint_functions.common.curves import MOST_CLASSES_IN_CONFUSION, ROC_RATES, wilson
from orchestrator.storage.contents import Results
from orchestrator.support.formatting import Row, figure
from orchestrator.views.figures import Figure, omissions
from orchestrator.views.names import short_names
from orchestrator.views.plots import canvas

MOST_CLASSES_WITH_COUNTS = 12


def roc(results: Results) -> canvas.Plot:
    record = _last(results, "test_roc", "ROC curve", "classes or tags, with both outcomes")
    plot, axes = _square("ROC", record, "false positive rate", "true positive rate")
    (line,) = axes.plot([0, *ROC_RATES], [0, *record["test_roc"]], color=canvas.PALETTE[0])
    label = f"AUROC {record['test_auroc']:.3f}"
    if interval := record.get("test_auroc_interval"):
        label += f" (95%: {interval[0]:.3f} to {interval[1]:.3f})"
    else:
        label = f"mean {label}"
    canvas.add_legend(axes, [(line, label)], loc="lower right")
    _explain(plot, results, record)
    return plot


def calibration(results: Results) -> canvas.Plot:
    record = _last(results, "test_calibration", "calibration", "probabilities of classes or tags")
    predicted, happened, counts = np.array(record["test_calibration"]).T
    low, high = np.array(list(map(wilson, happened, counts))).T
    of_best = len(record.get("test_class_recall", ())) > 2
    across = "probability of the predicted class" if of_best else "predicted probability"
    plot, axes = _square("calibration", record, across, "share that came true")
    bars = axes.vlines(predicted, low, high, color=canvas.PALETTE[0], alpha=0.35, linewidth=3)
    (line,) = axes.plot(predicted, happened, color=canvas.PALETTE[0], marker="o", markersize=4)
    brier = f"Brier score {figure('brier', record.get('test_brier'))}"
    canvas.add_legend(
        plot, [(line, brier), (bars, "95% interval")], loc="outside lower center", ncols=2
    )
    _explain(plot, results, record)
    return plot


def confusion(results: Results) -> canvas.Plot:
    needs = f"up to {MOST_CLASSES_IN_CONFUSION} classes"
    record = _last(results, "test_confusion", "confusion matrix", needs)
    counts = np.array(record["test_confusion"])
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    agreed = results.info.get("schema", {}).get("classes", [])
    names = [str(agreed[i] if i < len(agreed) else i) for i in range(len(counts))]
    plot, (axes,) = canvas.new_plot(3.8 if canvas.is_narrow() else 4.6, width=5.6)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    if not canvas.is_narrow() or len(counts) > MOST_CLASSES_WITH_COUNTS:
        plot.colorbar(image, shrink=0.8, label="share of the true class").outline.set_visible(False)
    if len(counts) <= MOST_CLASSES_WITH_COUNTS:
        size = 10 if len(counts) <= 5 else 8
        for (row, column), count in np.ndenumerate(counts):
            tone = "white" if shares[row, column] > 0.55 else "#333333"
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=tone, size=size)
    axes.spines[:].set_visible(False)
    crowded = len(names) * max(map(len, names)) > 36
    names = short_names(names, 18 if canvas.is_narrow() else 24)
    canvas.name_ticks(axes.xaxis, names, rotation=90 if crowded else 0)
    canvas.name_ticks(axes.yaxis, names)
    axes.tick_params(labelsize=9 if len(names) <= 20 else 7)
    axes.set(xlabel="predicted", ylabel="true")
    canvas.set_title(axes, f"confusion after round {record['round']:,}")
    _explain(plot, results, record)
    return plot


def _explain(plot: canvas.Plot, results: Results, record: Row) -> None:
    notes = omissions(results, [Figure("test_loss", None, record["round"])])
    if record["round"] < results.kept_round:
        notes.append(f"The kept model is a later one, of round {results.kept_round:,}.")
    elif results.best:
        notes.append("This is the kept model.")
    canvas.add_note(plot, notes)


def _last(results: Results, key: str, name: str, needs: str) -> Row:
    for record in reversed(results.history[: results.kept_round]):
        if record.get(key):
            return record
    reason = f"It needs held-out data with {needs}"
    if any(site.get("locked") for site in results.info.get("sites", ())):
        reason += ", and a locked site withholds any table that has a small count"
    raise canvas.NothingToPlotError(f"this run has no {name}. {reason}")


def _square(name: str, record: Row, across: str, up: str) -> tuple[canvas.Plot, Axes]:
    plot, (axes,) = canvas.new_plot(4.0, width=4.2)
    axes.plot([0, 1], [0, 1], color="#999999", linestyle="--", linewidth=1)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=across, ylabel=up)
    axes.grid(alpha=0.3)
    canvas.set_title(axes, f"{name} after round {record['round']:,}")
    return plot, axes
