"""An export's README.md: the task, the sites, the metrics, and how to call the model."""

import re
from collections import Counter
from importlib import metadata

from endpoint_functions.wire.messages import Json
from orchestrator.results.export.inputs import Inputs
from orchestrator.results.export.network import Network
from orchestrator.results.reading import Reader
from orchestrator.results.standalone.networks import load_traced
from orchestrator.storage.contents import Results
from orchestrator.support.formatting import Row, counted, figure, first_few, is_number, printable
from orchestrator.support.privacy_text import not_covered, spent_line
from orchestrator.views.opening import method
from orchestrator.views.summary import algorithm_name

MOST_NAMED = 20
_MEANINGS = {
    "read_classes": "the likeliest class. `probabilities` has each class's",
    "read_tags": "the tags whose probability is over a half. `probabilities` has each tag's",
    "read_values": "a number for each target, in the target's own units",
    "read_outputs": "the network's own output",
    "read_actions": "the number of the best action",
    "read_masks": "each pixel's class number, at the network's input size",
    "read_boxes": "a list of boxes, each with its class and score",
    "read_transcripts": "the text that was heard",
}


def card(
    results: Results, client: str | None, inputs: Inputs, network: Network, read: Reader | None
) -> str:
    info = dict(results.info)
    name = _plain(info["model"]["name"]) if info["model"] else "A model"
    task = info["objective"] or "an objective of its authors' own"
    record: Row = results.history[results.kept_round - 1] if results.history else {}
    summary = (
        f"It was trained with fedspan {method(results)}, for "
        f"{counted(results.kept_round, 'round')} of {_plain(algorithm_name(info))}, in the run "
        f"{_plain(info['id'])}."
    )
    if client is not None:
        summary += f" It is the model of the client {_plain(client)}, as are the metrics."
        record = next(row for row in results.clients if row["client"] == client)
    if classes := info["schema"].get("classes"):
        summary += f" Its classes are, in order: {first_few(map(_plain, classes), MOST_NAMED)}."
    sections = [
        f"# {name} for {task.replace('_', ' ')}",
        summary,
        "## Sites",
        _sites(results, client),
        "## Metrics",
        _metrics(record, of_other_models=bool(info.get("personal")) and client is None),
        *_privacy(info),
        "## How to call it",
        *_usage(info, inputs, network, read),
    ]
    return "\n\n".join(sections) + "\n"


def _sites(results: Results, client: str | None) -> str:
    train, test = Counter[str](), Counter[str]()
    owners = {*results.training_sites, *results.test_sites}
    for row in results.clients:
        if row["site"] not in owners or (results.is_alone and row["client"] != client):
            continue
        train[row["site"]] += row.get("samples") or 0
        test[row["site"]] += row.get("test_samples") or 0
    rows = [f"| {_plain(site)} | {train[site]:,} | {test[site]:,} |" for site in train]
    if len(rows) > MOST_NAMED:
        rows[MOST_NAMED:] = [f"| all {len(train):,} | {train.total():,} | {test.total():,} |"]
    return "\n".join(["| Site | Training samples | Held out |", "|---|---|---|", *rows])


def _metrics(record: Row, *, of_other_models: bool) -> str:
    if of_other_models:
        return "The run measured each client's own model, and not this shared one."
    rows = [
        f"| {_plain(key.replace('_', ' '))} | {figure(key, value)} |"
        for key, value in record.items()
        if key.startswith(("test_", "validation_")) and is_number(value)
    ]
    if not rows:
        return "This model was not measured on held-out data."
    return "\n".join(["| On held-out data | |", "|---|---|", *rows])


def _privacy(info: Json) -> list[str]:
    if not (spent := spent_line(info)):
        return []
    return [
        "## Privacy",
        f"It was trained with differential privacy, and spent at most {spent}. No outside party "
        "has reviewed that guarantee, which covers neither the weights that training began from "
        "nor these:",
        "\n".join(f"- {_plain(item, 200)}" for item in not_covered(info)),
    ]


def _usage(info: Json, inputs: Inputs, network: Network, read: Reader | None) -> list[str]:
    torch = f"torch {metadata.version('torch').partition('+')[0]}"
    torch += " (another version may not load it)" if network.load is load_traced else " or later"
    libraries = ", ".join(dict.fromkeys([torch, "numpy", *inputs.libraries, *network.libraries]))
    opening = f"This folder holds {network.files}. It needs {libraries}, and not fedspan."
    if network.generation:
        return [opening, "Run this in the folder:", f"```python\n{network.generation}\n```"]
    if read is not None:
        function = "predict"
        result = f"Each gets a dict, whose `prediction` is {_MEANINGS[read.__name__]}."
    elif network.only_generates:
        function, result = "generate", "Each gets the token numbers of an answer."
    else:
        function, result = "scores", "Each gets a score for every position and token."
    example = inputs.example.replace("torch.DTYPE", f"torch.{network.dtype}")
    imported = f"{function}, preprocessing" if "preprocessing()" in example else function
    code = f"from predict import {imported}\n\nsamples = {example}\nprint({function}(samples))"
    if example.startswith("[torch."):
        code = f"import torch\n{code}"
    return [
        f"{opening} `predict.py` prepares samples as in training, by `preprocessing.json`. "
        "Run this in the folder:",
        f"```python\n{code}\n```",
        f"A sample is {inputs.sample}. {result}",
    ]


def _plain(text: str, longest: int = 80) -> str:
    """A user's text, in which Markdown finds no link, tag or end of a cell."""
    line = printable(" ".join(str(text).split()), longest)
    return re.sub(r"([\\`*_\[\]<>|&!#~$]|:(?=//))", r"\\\1", line)
