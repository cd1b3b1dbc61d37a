"""Repeats of one experiment, such as its seeds or folds: their means and their spread."""

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.storage.contents import Results, flattened
from orchestrator.support.formatting import (
    Row,
    counted,
    figure,
    is_number,
    listed,
    main_metric,
    metrics_in,
    sites_named,
    title,
)
from orchestrator.views.curves import points
from orchestrator.views.faults import rounds_named
from orchestrator.views.figures import figures_of, omissions
from orchestrator.views.names import key_lines, site_names
from orchestrator.views.table import INDENT, Table


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float | None]:
    """The sample standard deviation, which one run does not have.

    It is not divided by the root of their number: repeats share data, so they are not independent.
    """
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def by_round(repeats: Sequence[Results], metric: str) -> dict[int, list[float]]:
    """Only the rounds that every repeat measured, so that a mean never changes its members."""
    lines = [dict(points(results.history, metric)) for results in repeats]
    shared = [number for number in lines[0] if all(number in line for line in lines)]
    return {number: [line[number] for line in lines] for number in shared}


class Comparison(Table):
    """A row for each name and metric, over each run's last value up to its kept round.

    A run whose value is not finite is not counted: an earlier one would speak for another model.
    It displays as a paper's table, with a column for each name and the main metric also by site.
    """

    def __init__(
        self, groups: Sequence[Sequence[Results]], names: Sequence[str], metric: str | None
    ) -> None:
        runs = [run for group in groups for run in group]
        records = [record for run in runs for record in run.history]
        measured = [
            key
            for key in metrics_in(records)
            if key.startswith(("train_", "validation_", "test_")) and not key.endswith("_samples")
        ]
        named = list(zip(names, groups, strict=True))
        rows = (_row(*each, key) for key in ([metric] if metric else measured) for each in named)
        self._by_site = metric or main_metric(records) or "test_loss"
        self._short = site_names(name for run in runs for name in run.site_names)
        super().__init__(filter(None, rows))
        self._notes = [*_notes(named, self._by_site), *key_lines(self._short, self._sites())]

    def _sites(self) -> list[str]:
        rows = (row for row in self if row["metric"] == self._by_site)
        return list(dict.fromkeys(site for row in rows for site in row["sites"]))

    def _cells(self) -> Sequence[Sequence[object]]:
        keys = "runs", "mean", "std"
        lines = (
            [row["name"], row["metric"], site, *(own[key] for key in keys), row["personal"]]
            for row in self
            for site, own in {None: row, **row["sites"]}.items()
        )
        return [["name", "metric", "site", *keys, "personal"], *lines]

    def _grid(self) -> Sequence[Sequence[str]]:
        most: dict[str, int] = {}
        by_metric: dict[str, dict[str, Row]] = {}
        for row in self:
            most[row["name"]] = max(row["runs"], most.get(row["name"], 0))
            by_metric.setdefault(row["metric"], {})[row["name"]] = row

        def line(heading: str, metric: str, by_name: Mapping[str, Row | None]) -> list[str]:
            return [heading, *(_cell(metric, by_name.get(name), most[name]) for name in most)]

        grid = [["", *most]]
        for metric in sorted(by_metric, key=lambda metric: metric != self._by_site):
            grid.append(line(title(metric), metric, rows := by_metric[metric]))
            for site in self._sites() if metric == self._by_site else ():
                own = {name: row["sites"].get(site) for name, row in rows.items()}
                grid.append(line(INDENT + self._short[site], metric, own))
        return [*grid, ["runs", *map(str, most.values())]]


def _row(name: str, group: Sequence[Results], metric: str) -> dict[str, Any]:
    records = [
        run.history[shown.round - 1]
        for run in group
        for shown in figures_of(run.history[: run.kept_round], [metric])
        if shown.value is not None
    ]
    if not records:
        return {}
    by_site: dict[str, list[float]] = {}
    for row in flattened(records, "sites"):
        if is_number(row.get(metric)):
            by_site.setdefault(row["site"], []).append(row[metric])
    return {
        "name": name,
        "metric": metric,
        **_spread([record[metric] for record in records]),
        "rounds": [record["round"] for record in records],
        "personal": any(run.info.get("personal") for run in group),
        "sites": {site: _spread(values) for site, values in by_site.items()},
    }


def _spread(values: Sequence[float]) -> dict[str, Any]:
    mean, std = mean_and_deviation(values)
    return {"runs": len(values), "mean": mean, "std": std}


def with_deviation(metric: str, mean: float | None, std: float | None) -> str:
    """As "1.503 ± 0.015", with as many decimals in both."""
    text = figure(metric, mean)
    if std is None:
        return text
    decimals = re.fullmatch(r"[-\d,]+\.(\d+)", text)
    return f"{text} ± {std:.{len(decimals[1])}f}" if decimals else f"{text} ± {figure(metric, std)}"


def _cell(metric: str, spread: Row | None, runs: int) -> str:
    if spread is None:
        return ""
    text = with_deviation(metric, spread["mean"], spread["std"])
    return text if spread["runs"] == runs else f"{text} ({counted(spread['runs'], 'run')})"


def _notes(named: Sequence[tuple[str, Sequence[Results]]], metric: str) -> list[str]:
    notes = []
    if any(len(group) > 1 for _, group in named):
        notes.append("Each figure is the runs' mean ± their standard deviation.")
    if personal := [name for name, group in named if any(r.info.get("personal") for r in group)]:
        notes.append(f"Under {listed(personal)}, each client has a model of its own.")
    outside: set[str] = set()
    for name, group in named:
        if kept := [run.kept_round for run in group if run.kept_round < len(run.history)]:
            notes.append(f"Under {name}, the model of {rounds_named(set(kept))} was kept.")
        for run in group:
            figures = figures_of(run.history[: run.kept_round], [metric])
            notes += [f"{name}: {sentence}" for sentence in omissions(run, figures)]
            outside.update(run.test_sites)
    if outside:
        notes.append(f"The totals are without {sites_named(sorted(outside))}, which only tested.")
    return list(dict.fromkeys(notes))
