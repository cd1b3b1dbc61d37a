"""One round's record in the history, made from the exchanges that ended in it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.replies import ClientResult, Reply
from orchestrator.session.exchange import AbsentError, Exchange
from orchestrator.session.roster import SiteSession
from orchestrator.training.evaluation import Evaluation
from orchestrator.training.round import OpenRound

MOST_EVENTS = 200


def record_of(current: OpenRound, evaluation: Evaluation, *, seconds: float) -> Json:
    exchanges = [*current.ended, *evaluation.exchanges]
    by_site: dict[SiteSession, list[Exchange]] = {}
    for exchange in exchanges:
        by_site.setdefault(exchange.site, []).append(exchange)
    sites = [
        _site_row(site, by_site[site]) | _numbers(evaluation.by_site.get(site, {}))
        for site in sorted(by_site, key=lambda site: site.index)
    ]
    events = (event for exchange in exchanges for event in _events(exchange))
    return {
        "round": current.round,
        **_totals(current.results),
        **{f"train_{name}": mean for own in current.counted for name, mean in own.means.items()},
        "test_loss": None,
        "test_accuracy": None,
        **current.notes,
        **evaluation.metrics,
        "seconds": seconds,
        "bytes_down": sum(site["bytes_down"] for site in sites),
        "bytes_up": sum(site["bytes_up"] for site in sites),
        "sites": sites,
        "events": list(itertools.islice(itertools.chain(current.events, events), MOST_EVENTS)),
    }


def add_evaluation(record: Json, evaluation: Evaluation) -> None:
    """One that was made after the round had its record."""
    record |= evaluation.metrics
    rows = {row["site"]: row for row in record["sites"]}
    for exchange in evaluation.exchanges:
        if (site := exchange.site).name not in rows:
            rows[site.name] = _site_row(site, [exchange])
        rows[site.name] |= _numbers(evaluation.by_site.get(site, {}))
        record["events"] += itertools.islice(_events(exchange), MOST_EVENTS - len(record["events"]))
    record["sites"] = list(rows.values())


def _site_row(site: SiteSession, exchanges: Sequence[Exchange]) -> Json:
    """What a site's tasks cost, whether or not they counted, and the totals of those that did."""
    results: list[ClientResult] = []
    row: Json = {"device": None, "bytes_down": 0, "bytes_up": 0}
    row |= {f"seconds_{doing}": 0 for doing in ("waiting", "loading", "training", "evaluating")}
    row["tasks"] = len(exchanges)
    for exchange in exchanges:
        reply = exchange.reply or Reply(task=exchange.task.id)
        doing = "evaluating" if exchange.task.kind == "evaluate" else "training"
        row["bytes_down"] += exchange.stats.bytes_down
        row["bytes_up"] += exchange.stats.bytes_up
        row["seconds_waiting"] += max(0, exchange.seconds - reply.loading - reply.training)
        row["seconds_loading"] += reply.loading
        row[f"seconds_{doing}"] += reply.training
        if exchange.reply:
            row["device"], row["threads"] = reply.device, reply.threads
        if exchange.staleness is not None:
            row["staleness"] = max(exchange.staleness, row.get("staleness", 0))
            results += reply.clients
    if site.spec.role == "test":
        row["role"] = "test"
    return {"site": site.name, **_totals(results), **row}


def _events(exchange: Exchange) -> Iterator[Json]:
    site = exchange.site
    happened = [("retry", f"{site.label}: {retry}") for retry in exchange.stats.retries]
    for error in dict.fromkeys(exchange.failures.values()):
        happened.append(("absent" if isinstance(error, AbsentError) else "failure", str(error)))
    if exchange.reply:
        happened += [("notice", f"{site.label}: {text}") for text in exchange.reply.notices]
    if exchange.left_out:
        happened.append(exchange.left_out)
    return ({"kind": kind, "site": site.name, "message": message} for kind, message in happened)


def _numbers(metrics: Json) -> Json:
    return {name: value for name, value in metrics.items() if not isinstance(value, list)}


def _totals(results: Sequence[ClientResult]) -> Json:
    reported = dict.fromkeys(name for result in results for name in result.metrics)
    return {
        "clients": len(results),
        "samples": sum(result.samples for result in results),
        "steps": sum(result.steps for result in results),
        "train_loss": _mean((result.samples, result.loss) for result in results),
        **{
            f"train_{name}": _mean((result.samples, result.metrics.get(name)) for result in results)
            for name in reported
            if name != "loss"
        },
    }


def _mean(weighted: Iterable[tuple[int, float | None]]) -> float | None:
    """By samples, over the clients that gave a finite value."""
    known = [(n, value) for n, value in weighted if value is not None and math.isfinite(value)]
    weight = sum(n for n, _ in known)
    return math.fsum(n / weight * value for n, value in known) if weight else None
