"""The experiment files of docs/reference/workloads.md, each for a few rounds on generated data."""

import math
from pathlib import Path

import pytest

from orchestrator import Run
from tests.cli.commands import experiment
from tests.cli.conftest import fedspan  # noqa: F401
from tests.workloads import samples

DOCS = Path(__file__).parents[2] / "docs"

EXPERIMENTS = {
    "causal_lm": (lambda: samples.stories("stories"), "perplexity"),
    "token_files": (lambda: samples.token_files("tokens"), "perplexity"),
    "instructions": (lambda: samples.chats("chats.jsonl"), "perplexity"),
    "masked_lm": (lambda: samples.reviews("reviews.csv", 60), "perplexity"),
    "text_classification": (lambda: samples.reviews("reviews.csv"), "accuracy"),
    "text_tags": (lambda: samples.questions("questions.jsonl"), "f1"),
    "detection": (lambda: samples.voc("voc", 6), "map"),
    "segmentation": (lambda: samples.voc("voc", 6), "mean_iou"),
    "keyword_spotting": (lambda: samples.speech_commands("commands", 2, 3), "accuracy"),
    "speech_recognition": (lambda: samples.common_voice("voice", 8), "wer"),
    "dqn": (lambda: None, "return"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_it_learns_and_its_run_loads(name, fedspan):  # noqa: F811
    make_data, metric = EXPERIMENTS[name]
    make_data()
    assert f"(../experiments/{name}.toml)" in (DOCS / "reference/workloads.md").read_text()
    file = experiment((DOCS / f"experiments/{name}.toml").read_text())
    fedspan(
        "run",
        file,
        "--rounds",
        4,
        "--set",
        "training.steps=2",
        "--set",
        "evaluate_every=4",
        "--out",
        "run",
    )
    run = Run.load("run")
    first, *_, last = run.history
    assert last["clients"] >= 2
    assert 0 < last["train_loss"] < 0.98 * first["train_loss"]
    assert 0 <= last[f"test_{metric}"] < math.inf
    assert all(each.isfinite().all() for each in run.model.parameters())
