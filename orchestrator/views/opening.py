"""The plain sentences with which a report opens, for a reader who did not run it."""

import ast
import re
from collections.abc import Sequence
from statistics import median

from orchestrator.storage.contents import Results
from orchestrator.support.formatting import (
    Row,
    counted,
    duration,
    first_few,
    listed,
    printable,
    shown_metrics,
    title,
)
from orchestrator.views.figures import Figure, by_round, site_figures
from orchestrator.views.names import short_names, site_names
from orchestrator.views.protection import gaps
from orchestrator.views.summary import Summary, algorithm_name, data_settings, model_name

MOST_NAMED = 10
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PHASES = {
    "seconds_waiting": "queue and transfer",
    "seconds_loading": "loading",
    "seconds_training": "training",
}
_TASKS = {
    "causal_lm": "predicting the next token",
    "masked_lm": "filling in masked tokens",
    "multilabel": "tagging",
    "ctc": "speech recognition",
    "dqn": "reinforcement learning",
    "survival": "survival analysis",
}
_ENDINGS = {
    "stopped": "It was stopped",
    "interrupted": "It was interrupted",
    "failed": "It failed",
    "killed": "Its process was killed",
}


def headline(results: Results) -> str:
    info = results.info
    if "settings" not in info:
        return "A federated run that has not begun to train"
    what = f"{model_name(info)} for {_task(info)}"
    sites = counted(len(results.training_sites), "site")
    if not results.history:
        return f"{what}, with no round trained"
    if results.is_pooled:
        return f"{what}, trained on the pooled data of {sites}"
    return f"{what}, trained at {sites}{', each alone' if results.is_alone else ''}"


def method(results: Results) -> str:
    """How the model was trained, to follow that word."""
    if results.is_pooled:
        return "on the sites' data pooled in one place, as a baseline"
    if results.is_alone:
        return "by each client alone on its own data, as a baseline"
    return "by federated learning"


def opening(summary: Summary) -> dict[str, str]:
    """Paragraphs by their questions. One that the run cannot answer yet is left out."""
    results = summary.results
    begun = "settings" in results.info
    paragraphs = {
        "What was trained": _what(summary) if begun else [],
        "On what": _data(summary) if begun else [],
        "Where": _places(results),
        "How well": _quality(summary) if summary.done else [],
        "What went wrong": _trouble(summary),
        "Privacy": _privacy(summary) if begun else [],
    }
    return {question: " ".join(answer) for question, answer in paragraphs.items() if answer}


def _task(info: Row) -> str:
    name = info.get("objective") or info.get("objective_base")
    return _TASKS.get(name, title(name)) if name else "a custom objective"


def _what(summary: Summary) -> list[str]:
    info = summary.results.info
    named = info.get("model")
    kind = "pretrained model" if named and named.get("pretrained") else "model"
    model = f"The {kind if named else 'custom model'} {model_name(info)}"
    done, planned = counted(summary.done, "round"), info.get("rounds", summary.done)
    trained = (
        f"trained for {_task(info)} {method(summary.results)}, with the algorithm "
        f"{algorithm_name(info)}"
    )
    if summary.under_way:
        return [f"{model} is being {trained}.", f"It has had {done} of {planned:,} so far."]
    if summary.status == "finished":
        return [f"{model} was {trained}, for {done}."]
    ending = _ENDINGS.get(summary.status, "It ended")
    if not summary.done:
        return [f"{model} was to be {trained}.", f"{ending} in round 1, so it learned nothing."]
    return [f"{model} was {trained}.", f"{ending} after {done} of {planned:,}."]


def _data(summary: Summary) -> list[str]:
    info = summary.results.info
    schema, sentences = info.get("schema", {}), _extent(summary)
    # A locked site names its own data.
    given = [] if any(site.get("locked") for site in info["sites"]) else data_settings(info)
    if sources := _arguments(given, r"^Data\("):
        sentences.append(f"The sites read {_some([repr(source) for source in sources])}.")
    columns = [*schema.get("columns", ()), *schema.get("categories", ())]
    if times := _arguments(given, ", time="):
        events = _some(_arguments(given, ", event="))
        sentences.append(f"It predicts the risk of the event {events}, timed by {_some(times)}.")
    elif labels := _arguments(given, ", label="):
        sentences.append(f"It predicts the column{'s' * (len(labels) > 1)} {_some(labels)}.")
    elif columns and given and not any(", label=" in text for text in given):
        sentences.append("It predicts the column label or target, or else the table's last.")
    if columns:
        sentences.append(f"The inputs are the columns {_some(columns)}.")
    elif shape := schema.get("shape"):
        sentences.append(f"An input has {' by '.join(map(str, shape))} values.")
    if classes := schema.get("classes"):
        sentences.append(f"The classes are {_some(classes)}.")
    return sentences


def _extent(summary: Summary) -> list[str]:
    """How much data there is. A site counts only if the model has had an update from it."""
    results, sentences = summary.results, []
    clients = results.training_clients
    if summary.done and not results.is_pooled:
        heard = {row["site"] for past in summary.history for row in past["sites"] if row["clients"]}
        clients = [client for client in clients if client["site"] in heard]
        if idle := [name for name in results.training_sites if name not in heard]:
            sentences.append(f"It has nothing from {_sites(results, idle)}.")
        if (most := max(past["clients"] for past in summary.history)) < len(clients):
            sentences.insert(0, f"A round took at most {most:,} of those owners.")
    owners = counted(len(clients), "data owner")
    if any(client.get("samples") is None for client in clients):
        return [f"The data has {owners}, and not every one's size is known.", *sentences]
    if not clients:
        return sentences
    schema = results.info.get("schema", {})
    unit = "row" if schema.get("columns") or schema.get("categories") else "sample"
    size = counted(sum(client["samples"] for client in clients), unit)
    parts = ("test_samples", "validation_samples")
    held_out = sum(client.get(part) or 0 for client in clients for part in parts)
    verb = "learned" if summary.done else "was to learn"
    pooled = ", pooled in one place" if results.is_pooled else ""
    more = f", and {held_out:,} more were held out" if held_out else ""
    if results.is_alone:
        each = f"Each owner's model {verb} from its own data alone."
        return [f"There are {size} of {owners}{more}.", each, *sentences]
    return [f"It {verb} from {size} of {owners}{pooled}{more}.", *sentences]


def _arguments(given: Sequence[str], before: str) -> list[str]:
    """The texts that each site's `Data` has in one place, or none unless they all have some."""
    texts: list[str] = []
    for data in given:
        if not (found := re.search(rf"{before}[\[(]?((?:(?:{_TEXT})(?:, )?)+)", data)):
            return []
        texts += map(ast.literal_eval, re.findall(_TEXT, found[1]))
    return list(dict.fromkeys(texts))


def _some(names: Sequence[object]) -> str:
    shown = short_names(map(str, names), 60)
    return listed(shown) if len(shown) <= MOST_NAMED else first_few(shown, MOST_NAMED)


def _sites(results: Results, names: Sequence[str]) -> str:
    short = site_names(results.site_names)
    return _some([short[name] for name in names])


def _places(results: Results) -> list[str]:
    sites, names = results.info.get("sites", ()), results.training_sites
    if not names:
        return []
    sentences = [f"The {'site was' if len(names) == 1 else 'sites were'} {_sites(results, names)}."]
    if testing := results.test_sites:
        sentences.append(f"Outside the totals, {_sites(results, testing)} only tested.")
    if all(site["local"] for site in sites):
        sentences.append("Everything ran on the orchestrator's own machine.")
    elif endpoints := sum(bool(site["endpoint"]) for site in sites):
        share = "Every site" if endpoints == len(sites) else f"Of the sites, {endpoints:,}"
        sentences.append(f"{share} ran on a Globus Compute endpoint.")
    return sentences + _slowest(results)


def _slowest(results: Results) -> list[str]:
    """By medians, which a cold start does not move. A small lead is only noise."""
    usual = {
        name: {key: median(row.get(key) or 0 for row in trained) for key in _PHASES}
        for name, rows in results.by_site().items()
        if (trained := [row for row in rows if row["clients"]])
    }
    if len(usual) < 2:
        return []
    seconds = {name: sum(phases.values()) for name, phases in usual.items()}
    *others, slowest = sorted(seconds, key=seconds.__getitem__)
    rest = median(seconds[name] for name in others)
    if seconds[slowest] < max(1.5 * rest, rest + 0.5):
        return []
    phase = max(_PHASES, key=usual[slowest].__getitem__)
    return [
        f"The slowest was {_sites(results, [slowest])}, with {duration(seconds[slowest])} a round "
        f"against the others' {duration(rest)}, mostly in {_PHASES[phase]}."
    ]


def _measured(figures: Sequence[Figure], samples: float | None) -> str:
    values = listed([f"the {title(shown.metric)} was {shown.text}" for shown in figures])
    return values + (f", with {counted(int(samples), 'test sample')}" if samples else "")


def _at_test_sites(summary: Summary) -> list[str]:
    names, sentences = summary.results.test_sites, []
    rows = [row for past in summary.history for row in past["sites"] if row["site"] in names]
    metrics = [key for key in reversed(shown_metrics(rows)) if key.startswith("test_")]
    found = site_figures(summary.history, [*metrics, "test_samples"]) if names else {}
    for name in names[:MOST_NAMED]:
        own, site = found.get(name, {}), _sites(summary.results, [name])
        if figures := [own[key] for key in metrics if key in own]:
            sentences.append(
                f"At {site}, which had no part in training, "
                f"{_measured(figures, own['test_samples'].value)}, after round "
                f"{figures[-1].round:,}."
            )
    return sentences


def _quality(summary: Summary) -> list[str]:
    sentences = [sentence for sentence in summary.outcome if sentence not in summary.resumes]
    held_out = [shown for shown in summary.figures if shown.part != "train"]
    for number, figures in by_round(held_out[::-1] or summary.figures):
        samples = summary.history[number - 1].get("test_samples")
        sentences.append(f"After round {number:,}, {_measured(figures, samples)}.")
    outside = _at_test_sites(summary)
    if not held_out:
        sentences += [] if outside else ["The model was not measured on held-out data."]
    elif held_out[-1].round < summary.round:
        sentences.append(f"The model of round {summary.round:,} was not measured.")
    elif summary.results.best and summary.results.best.metric == "test_loss":
        sentences.append("The same test data chose that round, so these figures flatter it.")
    if held_out and summary.results.info.get("personal"):
        sentences.append("These are figures of each client's own model.")
    return sentences + summary.omissions + outside


def _trouble(summary: Summary) -> list[str]:
    sentences = [fault.sentence for fault in summary.faults]
    sentences += summary.resumes
    for ending in summary.results.info.get("resumed_after", ())[-1:]:
        for event in ending["events"][:1]:
            cause = printable(event["message"].partition("\n")[0], 300).rstrip(".:")
            sentences.append(f"In round {ending['round']:,}: {cause}.")
    if summary.status == "killed":
        sentences.append("The run's process ended without closing it. It can be resumed.")
    if summary.results.info.get("error"):
        sentences.append("This error ended the run:")
    if sentences:
        return sentences
    if any(event["kind"] != "change" for event in summary.results.events):
        return ["No site failed or missed a deadline. Smaller events are listed under Faults."]
    return ["Nothing so far." if summary.under_way else "Nothing."]


def _privacy(summary: Summary) -> list[str]:
    shared = "fedspan takes model updates and summary figures from a site, and no samples."
    if summary.results.is_pooled:
        shared = "All the sites' training samples were read in one place, so none stayed private."
    elif summary.results.is_alone:
        shared = "fedspan takes each client's own model and summary figures, and no samples."
    return ["\n".join([shared, *summary.safeguards, " ".join(gaps(summary.results))]).strip()]
