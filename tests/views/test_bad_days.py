"""Every screen tells the same truth about a run that went badly. test_pages.py has their layout."""

import json
import re
from dataclasses import replace

import pytest
import torch
from matplotlib.colors import to_hex

from orchestrator import Run
from orchestrator.cli.status import status
from orchestrator.storage.contents import Results
from orchestrator.views.faults import rounds_named
from orchestrator.views.names import short_names
from orchestrator.views.pages import live_card
from orchestrator.views.plots import canvas
from orchestrator.views.summary import Summary
from tests.views import bad_days
from tests.views.bad_days import HEIDELBERG, HEILBRONN, absent_and_not_finite, edited
from tests.views.runs import data, plain_run
from tests.views.screens import screens

pytestmark = pytest.mark.thorough


def notes(figure):
    return " ".join(" ".join(text.get_text() for text in figure.texts).split())


def accuracy_of(model):
    held_out = [data(seed)[1].tensors for seed in (1, 2)]
    inputs, labels = (torch.cat(part) for part in zip(*held_out, strict=True))
    return (model(inputs).argmax(1) == labels).float().mean().item()


def test_patience_shows_the_kept_model_and_why_the_run_stopped(diverged, capsys):
    kept, last = (
        f"{accuracy_of(diverged.model):.1%}",
        f"{diverged.history[-1]['test_accuracy']:.1%}",
    )
    assert kept != last
    for name, text in screens(diverged, capsys).items():
        assert "the test loss had not improved in 3 evaluations (patience=3)" in text, name
        assert "The kept model is that of round 5" in text, name
        assert kept in text, name
        assert name == "log" or last not in text, name
    status(diverged.folder, as_json=True)
    assert json.loads(capsys.readouterr().out)["kept_round"] == 5
    assert "best model so far is that of round 5" in live_card(
        bad_days.snapshot_of(diverged, "running")
    )


def test_plots_and_comparisons_speak_of_the_kept_model(diverged):
    (row,) = Run.compare([diverged], metric="test_accuracy").table
    assert (row["mean"], row["rounds"]) == (pytest.approx(accuracy_of(diverged.model)), [5])
    counts = diverged.plot("confusion").axes[0].texts
    right = sum(int(text.get_text()) for text in counts[::4])
    assert right / 60 == pytest.approx(accuracy_of(diverged.model))
    loss = diverged.plot().axes[0]
    assert list(loss.lines[-1].get_xdata()) == [5, 5]
    assert (
        diverged.history[0]["train_loss"] < loss.get_ylim()[1] < diverged.history[-1]["train_loss"]
    )
    assert (
        notes(diverged.plot("clients"))
        == "Measured after round 8. The kept model is that of round 5."
    )


@pytest.mark.slow
def test_a_figure_from_an_earlier_round_names_it(capsys):
    with pytest.raises(ZeroDivisionError):
        plain_run("run", rounds=9, evaluate_every=2, on_round=lambda row: 1 / (row["round"] - 3))
    run = Run.load("run")
    accuracy = f"{run.history[1]['test_accuracy']:.1%}"
    for name, text in screens(run, capsys).items():
        assert re.search(f"{accuracy} round 2|round 2[:,][^:]* {accuracy}", text), name


@pytest.mark.slow
def test_a_run_says_why_it_stopped_until_it_is_resumed(capsys):
    run = plain_run("run", rounds=9, evaluate_every=2, on_round=lambda row: row["round"] == 3)
    for name, text in screens(run, capsys).items():
        assert "It stopped because on_round returned True." in text, name
    resumed = plain_run("run", rounds=4, evaluate_every=2, resume=True)
    assert "because" not in resumed._repr_html_()


def test_a_nan_and_an_absent_site_are_not_hidden_by_older_figures(faulty, capsys):
    run = edited(faulty, absent_and_not_finite)
    older = f"{run.history[-2]['test_loss']:#.4g}"
    said = screens(run, capsys)
    for name, text in said.items():
        assert "not finite" in text and "test loss was NaN or infinite in round 6" in text, name
        assert f"figures of round 6 leave out site '{HEILBRONN}'" in text, name
        assert f"Site '{HEILBRONN}' missed the deadline in rounds 3 to 6." in text, name
        assert name == "log" or older not in text, name
    assert f"{run.history[1]['sites'][1]['test_accuracy']:.1%} round 2" in said["card"]
    assert f"{HEILBRONN} absent" in said["terminal"]
    assert "cross" in notes(run.plot()) and "hollow" in notes(Run.compare([run]))
    assert f"'{HEILBRONN}' are from round 2" in notes(run.plot("clients"))
    assert Run.compare([run, faulty], metric="test_loss").table[0]["name"] == "faulty"


def test_a_site_that_kept_failing_is_named_before_any_figure(faulty, run, capsys):
    for name, text in screens(faulty, capsys).items():
        fault = text.index(f"Site '{HEILBRONN}' failed in rounds 3 to 6.")
        if name != "report":
            assert "finished with faults" in text, name
        if name not in ("report", "log"):
            assert fault < text.index("loss"), name
    assert not re.search("fault|leave out|kept", " ".join(screens(run, capsys).values()))


def test_time_without_an_answer_is_not_drawn_as_queue_and_transfer(faulty, run):
    figure = edited(faulty, absent_and_not_finite).plot("timeline")
    legend = figure.legends[0]
    labels = {
        to_hex(patch.get_facecolor()): text.get_text()
        for patch, text in zip(legend.get_patches(), legend.get_texts(), strict=True)
    }
    late = {
        labels[to_hex(bars.get_facecolor()[0])]: sum(
            p.get_extents().width for p in bars.get_paths()[2:]
        )
        for bars in figure.axes[0].collections[6:12]
    }
    assert late.pop("no answer: not known") == pytest.approx(4 * 6)
    assert not any(late.values())
    assert len(run.plot("timeline").legends[0].get_texts()) == 5


@pytest.mark.parametrize(
    "names",
    [
        [HEIDELBERG, HEILBRONN],
        [
            f"University Hospital {town}, Department of Radiology"
            for town in ("Bonn", "Bern", "Köln")
        ],
        ["Городская клиническая больница № 1", "Городская клиническая больница № 7"],
        [f"国立大学法人東京大学医学部附属{part}病院臨床研究推進センター" for part in "本分"],
        [f"अखिल भारतीय आयुर्विज्ञान संस्थान अस्पताल {town}" for town in ("दिल्ली", "भोपाल")],
        [f"{'a' * 40}{n}{'b' * 40}{m}{'c' * 40}" for n in "12" for m in "12"],
        ["a\x00", "a\x01", "a  b", "a b"],
    ],
)
@pytest.mark.parametrize("width", [18, 24, 32])
def test_shortened_names_differ(names, width):
    shown = short_names(names, width)
    assert len(set(shown)) == len(names)
    assert not any(re.search("…[\u093e-\u094d]", name) for name in shown)  # no mark is cut off
    if len(names) < 4:
        assert not any("#" in name for name in shown)
        assert all(len(name.encode("ascii", "ignore")) <= width for name in shown)


def test_plots_tell_names_apart(faulty, monkeypatch):
    for kind in ("timeline", "labels", "clients"):
        (axes,) = faulty.plot(kind).axes
        ticks = axes.get_yticklabels() if kind == "timeline" else axes.get_xticklabels()
        first, second, _ = (tick.get_text() for tick in ticks)
        assert first.endswith("Heidelberg") and second.endswith("Heilbronn")
    monkeypatch.setattr(canvas, "_family_with", lambda character: None)
    assert canvas.legible(["Москва", "東京", "大阪"]) == ["Москва", "東京 #2", "大阪 #3"]
    monkeypatch.undo()
    assert canvas.families(["\N{MATHEMATICAL BOLD CAPITAL A}"])[1:]  # matplotlib ships other fonts


def test_runs_in_folders_of_one_name_are_compared_under_their_parents(run):
    copies = [edited(run, lambda *_: None, f"{rate}/run") for rate in ("fast", "slow")]
    legend = Run.compare(copies).legends[0]
    assert [text.get_text() for text in legend.get_texts()] == ["fast/run", "slow/run"]


def test_many_faults_take_few_sentences(faulty):
    results = Results.read(faulty.folder)
    events = [[{"kind": "failure", "site": f"s{n % 30}", "message": "x"}] for n in range(900)]
    history = [{**faulty.history[0], "round": n + 1, "events": own} for n, own in enumerate(events)]
    faults = Summary(replace(results, history=history)).faults
    assert faults[0].sentence == "Site 's29' failed in 30 of the rounds from 30 to 900."
    assert faults[-1].sentence == "The events list more faults, at 26 sites."
    assert rounds_named([1, 3, 4, 7, 8, 9]) == "rounds 1, 3, 4 and 7 to 9"
