"""A run as one HTML file that loads nothing, and as tables for spreadsheets."""

from pathlib import Path
from typing import Any

import matplotlib

from endpoint_functions.common.errors import FedspanError
from orchestrator.storage.contents import Results
from orchestrator.support.formatting import Row, main_metric, shown_metrics
from orchestrator.views.figures import figures_of, site_figures
from orchestrator.views.names import key_of, site_names
from orchestrator.views.opening import headline, opening
from orchestrator.views.pages import render
from orchestrator.views.plots import KINDS, plot
from orchestrator.views.plots.canvas import PHONE_WIDTH, NothingToPlotError, for_a_phone
from orchestrator.views.spreadsheets import spreadsheets
from orchestrator.views.summary import Summary
from orchestrator.views.waits import with_unknown_time

MOST_ROWS = 500
_SUMMED = ("bytes_down", "bytes_up", "seconds_waiting", "seconds_training", "seconds_unknown")


def write_report(folder: Path, csv: bool = False) -> list[Path]:
    """Write report.html into a run's folder, and with `csv` its tables. The run may be going."""
    results = Results.read(folder.expanduser().absolute())
    files = {"report.html": _page(results).encode(), **(spreadsheets(results) if csv else {})}
    paths = [folder.expanduser() / name for name in files]
    for path, content in zip(paths, files.values(), strict=True):
        try:
            path.write_bytes(content)
        except OSError as error:
            raise FedspanError(
                f"{path} cannot be written ({error.strerror}). Copy the run's folder to a place "
                "where you can write, and report on the copy"
            ) from error
    return paths


def _page(results: Results) -> str:
    history, summary = results.history, Summary(results)
    happened = results.events
    metric = main_metric(history) or "test_loss"
    metrics = [shown.metric for shown in figures_of(history, shown_metrics(history))]
    events = _grouped([event for event in happened if event["kind"] != "change"])
    settings = results.info.get("settings", {})
    training = [key for key in settings if key.startswith("training.")]
    short = site_names([*results.site_names, *results.by_site()])
    return render(
        "report.html",
        results=results,
        info=results.info,
        summary=summary,
        headline=headline(results),
        opening=opening(summary),
        metric=metric,
        metrics=metrics,
        images={kind: images for kind in KINDS if (images := _images(results, kind))},
        settings=[(key, value) for key, value in settings.items() if key not in training],
        training=[(key.removeprefix("training."), settings[key]) for key in training],
        sites=_sites(summary, metric),
        short=short,
        key=key_of(short, results.by_site()),
        changes=[event for event in happened if event["kind"] == "change"],
        events=events[:MOST_ROWS],
        more_events=max(0, len(events) - MOST_ROWS),
        rounds=[
            (row, {shown.metric: shown.text for shown in figures_of([row], metrics)})
            for row in history[-MOST_ROWS:]
        ],
    )


def _images(results: Results, kind: str) -> list[str]:
    """A plot as a data address, and then as another for a phone if it is too wide for one."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        try:
            plots = [plot(results, kind)]
        except NothingToPlotError:
            return []
        if plots[0].get_figwidth() > 1.1 * PHONE_WIDTH:
            with for_a_phone():
                plots.append(plot(results, kind))
        return [drawn.as_address() for drawn in plots]


def _sites(summary: Summary, metric: str) -> list[Row]:
    """Each site's description, totals and figure. What it has not told is None, and never 0."""
    results = summary.results
    described = {site["name"]: site for site in results.info.get("sites", [])}
    figures = site_figures(summary.history, [metric])
    samples: dict[str, int] = {}
    for client in results.clients:
        if client.get("samples") is not None:
            samples[client["site"]] = samples.get(client["site"], 0) + client["samples"]
    return [
        {
            **{key: sum(row.get(key) or 0 for row in rows) for key in _SUMMED},
            **described.get(name, {}),
            "name": name,
            "samples": samples.get(name),
            "rounds": sum(bool(row.get("clients")) for row in rows),
            "figure": figures.get(name, {}).get(metric),
        }
        for name, rows in with_unknown_time(results).items()
    ]


def _grouped(events: list[dict[str, Any]]) -> list[Row]:
    """One row for an event that recurs, with its first and last round."""
    groups: dict[tuple[str, str, str], dict[str, Any]] = {}
    for event in events:
        key = event["kind"], event["site"], event["message"]
        group = groups.setdefault(key, {**event, "count": 0})
        group.update(count=group["count"] + 1, last=event["round"])
    return list(groups.values())
