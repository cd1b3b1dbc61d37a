"""How a run stands, in words or as JSON, from its folder alone."""

import json
from pathlib import Path
from statistics import median
from typing import Any

import typer

from orchestrator.cli.detaching import LOG
from orchestrator.storage.contents import Results
from orchestrator.storage.files import read_info
from orchestrator.storage.history import Outline, skim_history
from orchestrator.storage.liveness import silence
from orchestrator.support.formatting import duration, figure, printable, title
from orchestrator.support.privacy_text import privacy_rows
from orchestrator.views.figures import figures_of, in_words, omissions
from orchestrator.views.summary import Summary, resume_advice

RECENT_ROUNDS = 20
EVENTS_SHOWN = 5


def print_status(folder: Path, *, as_json: bool) -> None:
    summary = Summary(Results.skim(folder))
    info, history = summary.results.info, summary.results.history
    faults = [fault.sentence for fault in summary.faults]
    if as_json:
        facts = {
            "status": summary.status,
            "round": summary.done,
            **{key: info.get(key) for key in ("rounds", "host", "pid", "error")},
            "stopped_because": summary.stopped_because,
            "latest": history[-1] if history else None,
            "kept_round": summary.results.kept_round,
            "faults": faults,
            "privacy": privacy_rows(info),
        }
        typer.echo(json.dumps(facts, indent=2))
        return
    lines = [("run", str(folder)), ("status", "\n".join([_state(summary), *summary.outcome]))]
    if info.get("error"):
        lines.append(("error", info["error"]))
    lines += [("fault", sentence) for sentence in faults]
    lines += _progress(summary)
    if summary.safeguards:
        lines.append(("privacy", "\n".join(summary.safeguards)))
    if (folder / LOG).exists():
        lines.append(("log", str(folder / LOG)))
    if not summary.under_way and summary.status != "finished":
        lines.append(("next", resume_line(folder)))
    for label, text in lines:
        typer.echo(f"{label:8}{printable(text)}".replace("\n", "\n" + " " * 8))


def _state(summary: Summary) -> str:
    folder, info, state = summary.results.folder, summary.results.info, summary.status
    process = f"process {info['pid']} on {info['host']}" if "pid" in info else "its process"
    seen = f"last sign of life {duration(silence(folder))} ago"
    if state == "killed":
        return f"killed: {process} is gone ({seen})"
    if state == "starting":
        return f"starting: {process} is waiting for the sites to answer ({seen})"
    return f"{summary.label}: {process} ({seen})" if state == "running" else summary.label


def _progress(summary: Summary) -> list[tuple[str, str]]:
    history, rounds = summary.results.history, summary.results.info.get("rounds")
    done = f"{len(history)} of {rounds}" if rounds else str(len(history))
    recent = history[-RECENT_ROUNDS:]
    if not recent:
        return [("round", done)]
    pace = median(record["seconds"] for record in recent)
    done += f", {duration(pace)} each"
    if summary.under_way and rounds:
        done += f", about {duration(pace * (rounds - len(history)))} to go"
    measured = figures_of(summary.history, _metrics(summary.results.outline))
    shown = [*in_words(measured), *omissions(summary.results, measured)]
    lines = [("round", done)]
    if shown:
        lines.append(("latest" if summary.round == summary.done else "kept", "\n".join(shown)))
    events = [(record["round"], event) for record in recent for event in record.get("events", ())]
    for number, event in events[-EVENTS_SHOWN:]:
        lines.append(("event", f"round {number}: {event['message']}"))
    return lines


def _metrics(outline: Outline) -> list[str]:
    """The losses and metrics, without counts and curves."""
    keys = [key for key, measured in outline.metrics.items() if measured]
    return [
        key for part in ("train_", "validation_", "test_") for key in keys if key.startswith(part)
    ]


def figures(record: dict[str, Any]) -> str:
    """A round's losses and test metrics, in words."""
    return ", ".join(
        f"{title(key)} {figure(key, value)}"
        for key, value in record.items()
        if key.startswith(("train_", "test_")) and isinstance(value, float)
    )


def resume_line(folder: Path) -> str:
    return resume_advice(folder, read_info(folder)["status"], len(skim_history(folder)[0]))
