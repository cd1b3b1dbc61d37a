"""How clients differ: in their labels, their results and whom they learn from."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from orchestrator.storage.contents import Results
from orchestrator.support.formatting import (
    Row,
    counted,
    figure,
    is_number,
    main_metric,
    sites_named,
    title,
)
from orchestrator.views.faults import rounds_named
from orchestrator.views.figures import site_figures
from orchestrator.views.names import site_names
from orchestrator.views.plots import canvas

MOST_CLASSES = len(canvas.PALETTE)
MOST_BARS = 100
MOST_COLOURED_SITES = 10


def label_mix(results: Results) -> canvas.Plot:
    clients = results.training_clients
    totals: Counter[str] = Counter()
    for client in clients:
        totals.update(client.get("labels", {}))
    if not totals:
        raise canvas.NothingToPlotError(
            "this run has no label counts. Sites report them for data with classes, "
            "and for up to 1,000 clients each, but not under a secure sum or differential privacy"
        )
    common = {name for name, _ in totals.most_common(MOST_CLASSES)}
    agreed = results.info.get("schema", {}).get("classes", [])
    names = [name for name in dict.fromkeys([*agreed, *totals]) if name in common]
    layers = [[client.get("labels", {}).get(name, 0) for client in clients] for name in names]
    tones = list(canvas.PALETTE[: len(names)])
    if len(totals) > len(names):
        whole = [sum(client.get("labels", {}).values()) for client in clients]
        layers.append(list(whole - np.sum(layers, axis=0)))
        names.append(f"{len(totals) - len(names):,} more")
        tones.append("#dddddd")

    plot, (axes,) = canvas.new_plot(3.6)
    bottom = np.zeros(len(clients))
    for layer, tone in zip(layers, tones, strict=True):
        if len(clients) <= MOST_BARS:
            axes.bar(range(len(clients)), layer, bottom=bottom, color=tone)
        else:
            edges = np.arange(len(clients) + 1) - 0.5
            axes.stairs(bottom + layer, edges, baseline=bottom, fill=True, color=tone)
        bottom = bottom + layer
    axes.set_ylim(0, 1.04 * max(bottom.max(), 1))
    _name_clients(plot, results, clients)
    canvas.set_title(axes, "training samples of each client, by label")
    canvas.measure_in(axes, "samples")
    entries = [(Patch(color=tone), name) for tone, name in zip(tones, names, strict=True)]
    canvas.add_legend(plot, entries[::-1], loc="outside right center")
    return plot


def by_client(results: Results, metric: str | None = None) -> canvas.Plot:
    tested = [client for client in results.clients if "test_loss" in client]
    if metric is not None:
        canvas.check_metric(metric, results.clients)
    elif not tested and results.info.get("secure_sum"):
        raise canvas.NothingToPlotError("a secure sum hides the results of each site and client")
    elif not tested:
        raise canvas.NothingToPlotError(
            "this run has no results by client. They are saved when a run ends whose sites "
            "evaluate on their own held-out data: leave out test="
        )
    metric = metric or main_metric(tested) or "test_loss"
    clients = [client for client in results.clients if is_number(client.get(metric))]
    if not clients:
        raise canvas.NothingToPlotError(f"no client's {title(metric)} was a finite number")
    values = [client[metric] for client in clients]
    plot, (axes,) = canvas.new_plot(3.2)
    middle = float(np.median(values))
    style = {"color": "#555555", "linestyle": "--", "linewidth": 1}
    entries: list[tuple[Artist, str]] = []
    if len(clients) <= MOST_BARS:
        sites = list(dict.fromkeys(client["site"] for client in clients))
        coloured = 1 < len(sites) <= MOST_COLOURED_SITES and len(sites) < len(clients)
        tones = {site: canvas.PALETTE[index if coloured else 0] for index, site in enumerate(sites)}
        axes.bar(range(len(clients)), values, color=[tones[client["site"]] for client in clients])
        if coloured:
            short = site_names(results.site_names)
            entries += [(Patch(color=tone), short[site]) for site, tone in tones.items()]
        median = axes.axhline(middle, **style)  # type: ignore[arg-type]
        _name_clients(plot, results, clients)
    else:
        ranks = np.linspace(1, len(values), min(len(values), 1000)).round().astype(int)
        axes.plot(ranks, np.sort(values)[ranks - 1], color=canvas.PALETTE[0])
        median = axes.axhline(middle, **style)  # type: ignore[arg-type]
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_xlabel("clients, from the lowest to the highest")
    canvas.set_title(axes, f"{title(metric)} by client")
    canvas.measure_in(axes, metric)
    entries.append((median, f"median {figure(metric, middle)}"))
    canvas.add_legend(plot, entries, loc="outside right center")
    canvas.add_note(plot, _dates(results, clients, metric))
    return plot


def _dates(results: Results, clients: Sequence[Row], metric: str) -> list[str]:
    """A client's figure is from the last round that measured its site."""
    shown, sites = {client["site"] for client in clients}, dict[int, list[str]]()
    for site, own in site_figures(results.history, [metric]).items():
        if site in shown and metric in own:
            sites.setdefault(own[metric].round, []).append(site)
    if not sites or not metric.startswith(("test_", "validation_")):
        return []
    last, *earlier = sorted(sites, reverse=True)
    notes = [f"Measured after round {last:,}."]
    if earlier:
        names = sites_named([name for number in earlier for name in sites[number]])
        notes.append(f"The figures of {names} are from {rounds_named(earlier)}.")
    if last != results.kept_round:
        notes.append(f"The kept model is that of round {results.kept_round:,}.")
    holders = sum(bool(row.get(f"{metric.partition('_')[0]}_samples")) for row in results.clients)
    if holders > len(clients):
        notes.append(f"There is no figure for {counted(holders - len(clients), 'client')}.")
    return notes


def collaboration(results: Results) -> canvas.Plot:
    record = next((row for row in reversed(results.history) if row.get("collaboration")), None)
    if record is None:
        raise canvas.NothingToPlotError(
            "this run has no collaboration weights. Train with algorithm=CoBo()"
        )
    weights = np.array(record["collaboration"], dtype=float)
    names = _client_names(results, results.training_clients)
    plot, (axes,) = canvas.new_plot(4.6, width=5.6)
    image = axes.imshow(weights, cmap="Blues", vmin=0, interpolation="nearest")
    plot.colorbar(image, shrink=0.8).outline.set_visible(False)
    axes.spines[:].set_visible(False)
    canvas.name_ticks(axes.xaxis, names, rotation=90)
    canvas.name_ticks(axes.yaxis, names)
    axes.tick_params(labelsize=9 if len(names) <= 20 else 7)
    axes.set(xlabel="learns from", ylabel="client")
    canvas.set_title(axes, f"collaboration after round {record['round']:,}")
    return plot


def _client_names(results: Results, clients: Sequence[Row]) -> list[str]:
    short = site_names(results.site_names)
    return [short[row["site"]] + row["client"].removeprefix(row["site"]) for row in clients]


def _name_clients(plot: canvas.Plot, results: Results, clients: Sequence[Row]) -> None:
    (axes,), names = plot.axes, _client_names(results, clients)
    room = (34 if canvas.is_narrow() else 76) // max(len(names), 3)
    if room >= 11 or max(map(len, names)) < room:
        canvas.name_ticks(axes.xaxis, names, wrap=room)
    else:
        canvas.name_ticks(axes.xaxis, names, rotation=45, ha="right", rotation_mode="anchor")
        plot.set_figheight(plot.get_figheight() + 0.04 * max(0, max(map(len, names)) - 10))
    margin = max(0.6, 2 - len(names) / 2)
    axes.set_xlim(-margin, len(names) - 1 + margin)
