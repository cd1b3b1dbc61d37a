"""HTML for notebooks and the report. Templates escape every value, so names stay text.

A notebook that is not trusted loses its `style` and `svg` elements, but keeps style attributes and
images. So drawings are images, and what the layout cannot do without is in attributes.
"""

import base64
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from orchestrator.storage.contents import Results
from orchestrator.support import formatting
from orchestrator.support.formatting import counted, main_metric, printable
from orchestrator.support.progress import SiteStatus
from orchestrator.transport.site_spec import SiteSpec
from orchestrator.views import curves, figures
from orchestrator.views.names import key_of, site_names
from orchestrator.views.snapshot import ProgressSnapshot
from orchestrator.views.summary import Summary

MOST_NOTICES = 4
MOST_ROWS = 50
_RECENT_ROUNDS = 50


def svg_address(drawing: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}"


def now() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z")


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: value if isinstance(value, Markup) else printable(value),
)
_templates.globals.update(formatting=formatting, curves=curves, by_round=figures.by_round, now=now)
_templates.filters["svg_address"] = svg_address


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)


def live_card(snapshot: ProgressSnapshot, *, folded: bool = False) -> str:
    summary = snapshot.summary()
    sites, others = snapshot.sites()
    error = summary.results.info["error"] or ""
    notices = [notice for notice in snapshot.notices.values() if notice.text not in error]
    notices = notices[-MOST_NOTICES:]
    said = " ".join(printable(" ".join([error, *(notice.text for notice in notices)])).split())
    for name, site in sites.items():
        cause = re.sub(r"^client .*?: ", "", site.note).removesuffix("…")
        if cause in said:
            sites[name] = replace(site, note="")
    shown = "" if snapshot.progress.error_is_below else error
    return _card(
        summary,
        sites,
        snapshot.short_names,
        others=others,
        timing=snapshot.timing,
        notices=notices,
        error=shown,
        way_on=snapshot.way_on,
        live=True,
        folded=folded,
    )


def run_card(results: Results) -> str:
    names = list(results.by_site()) if results.history else []
    traffic = results.total("bytes_down") + results.total("bytes_up")
    summary = Summary(results)
    return _card(
        summary,
        dict.fromkeys(names[:MOST_ROWS]),
        site_names([*results.site_names, *names]),
        others=_more(len(names)),
        timing=f"{formatting.duration(results.total('seconds'))}, {formatting.size(traffic)} moved",
        notices=[],
        error=results.info.get("error"),
        way_on=summary.way_on,
        live=False,
    )


def sites_card(sites: Sequence[SiteSpec]) -> str:
    return render("sites.html", sites=sites[:MOST_ROWS], others=_more(len(sites)))


def _more(sites: int) -> str:
    return f"and {counted(sites - MOST_ROWS, 'more site')}" if sites > MOST_ROWS else ""


def _card(
    summary: Summary,
    sites: Mapping[str, SiteStatus | None],
    short: Mapping[str, str],
    **values: Any,
) -> str:
    results = summary.results
    rounds = max(results.info.get("rounds", 1), summary.done, 1)
    panels = {
        name: figures.figures_of(summary.history, metrics)
        for name, metrics in curves.panels(results.history).items()
    }
    charts = curves.charts(results.history, rounds, results.best and results.best.round)
    return render(
        "card.html",
        summary=summary,
        rounds=rounds,
        panels={name: shown for name, shown in panels.items() if shown},
        charts={chart.title: chart for chart in charts},
        short=short,
        key=key_of(short, sites),
        **_site_table(summary, sites),
        **values,
    )


def _site_table(summary: Summary, sites: Mapping[str, SiteStatus | None]) -> dict[str, Any]:
    info, history = summary.results.info, summary.history
    metric = main_metric(summary.results.history) or "test_loss"
    metrics = ["clients", "samples", "train_loss", metric]
    totals = {shown.metric: shown.round for shown in summary.figures}
    # A live card is drawn often, so it looks back no further than it must.
    start = min(len(history) - _RECENT_ROUNDS, totals.get(metric, len(history)) - 1)
    recent = history[max(0, start) :] if summary.under_way else history
    found = figures.site_figures(recent, metrics)
    devices = {
        row["site"]: row["device"] for past in recent for row in past["sites"] if row["device"]
    }
    described = {site["name"]: site for site in info.get("sites", ())}
    rows = [
        {
            **described.get(name, {}),
            "name": name,
            "device": (status.device if status else devices.get(name)) or "",
            "status": status,
            "figures": found.get(name, {}),
        }
        for name, status in sites.items()
    ]
    columns = [key for key in metrics if any(key in row["figures"] for row in rows)]
    return {"sites": rows, "columns": {key: totals.get(key, summary.round) for key in columns}}
