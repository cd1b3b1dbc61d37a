"""`Federation.sweep`."""

import csv
import re
import statistics
from pathlib import Path

import numpy as np
import pytest

from orchestrator import Data, Federation, FedspanError, Run, Training
from orchestrator.algorithms import Ditto, FedAvg, FedProx
from tests.faults import Scripted, is_training, once
from tests.helpers import blobs, site, small_net

CLIENTS = Data("digits", validation=0.1).split(2)
OVER = {"algorithm": [FedAvg(), FedProx(mu=0.5), Ditto()], "lr": [0.001, 0.3]}
QUICK = {"rounds": 2, "training": Training(steps=4)}


@pytest.mark.slow
def test_its_rows_are_the_means_of_single_runs_and_it_shows_one_view(capsys):
    with Federation([site("a", CLIENTS)]) as federation:
        found = federation.sweep("logistic", over=OVER, seeds=2, **QUICK)
        shown = capsys.readouterr().err
        training = Training(steps=4, lr=0.3)
        alone = [
            federation.train(
                "logistic", rounds=2, algorithm=FedProx(mu=0.5), training=training, seed=n
            )
            for n in range(2)
        ]
    row = found.rows[3]
    assert (row["name"], row["lr"]) == ("FedProx(mu=0.5), lr=0.3", 0.3)
    losses = [run.history[-1]["test_loss"] for run in alone]
    assert row["test_loss"] == pytest.approx(statistics.mean(losses))
    assert row["test_loss_std"] == pytest.approx(statistics.stdev(losses))
    assert [row["personal"] for row in found] == [False] * 4 + [True] * 2
    assert found.best["validation_loss"] == min(row["validation_loss"] for row in found)
    assert "run 12 of 12: Ditto, lr=0.3, seed 1" in shown and "round" not in shown
    found.save("table.tex")
    lines = Path("table.tex").read_text().splitlines()
    assert sum(" & personal & " in line for line in lines) == 2
    assert rf"{row['test_accuracy']:.1%}".replace("%", r"\%") in lines[7]
    assert {row["name"] for row in found.plot().table} == set(found.runs)


def test_it_goes_on_after_an_interruption_and_trains_only_what_is_new():
    executor, stop = Scripted(), once(lambda record: executor.count("train") == 3)

    def interrupt(record):
        if stop(record):
            raise KeyboardInterrupt

    options = {"rounds": 2, "out": "grid", "on_round": interrupt}
    with Federation([site("a", (blobs(30), blobs(9)), executor=executor)]) as federation:
        with pytest.raises(KeyboardInterrupt, match="call sweep again with out="):
            federation.sweep(small_net(), over={"lr": [0.1, 0.2]}, **options)
        found = federation.sweep(small_net(), over={"lr": [0.3, 0.1, 0.2]}, **options)
    trained = {
        request["task"]["id"] + request["run"]
        for request in executor.requests
        if is_training(request)
    }
    assert len(trained) == 6
    assert [len(runs[0].history) for runs in found.runs.values()] == [2, 2, 2]
    with pytest.raises(FedspanError, match="validation data alone"):
        _ = found.best


def test_its_files_name_each_setting_plainly():
    over = {"model": [small_net()], "algorithm": [FedProx(mu=0.5)], "lr": np.logspace(-1.5, -1, 1)}
    with Federation([site("a", (blobs(70), blobs(9)))]) as federation:
        found = federation.sweep(over=over, seeds=2, rounds=1)
    found.save("table.csv")
    found.save("table.tex")
    model = f"Sequential of {sum(own.numel() for own in small_net().parameters())} weights"
    (row,) = csv.DictReader(Path("table.csv").read_text("utf-8-sig").splitlines())
    assert (row["model"], row["algorithm"]) == (model, "FedProx(mu=0.5)")
    assert (float(row["lr"]), float(row["test_loss"])) == (over["lr"][0], found[0]["test_loss"])
    line = Path("table.tex").read_text().splitlines()[4]
    assert line.startswith(f"{model} & FedProx(mu=0.5) & 0.0316228 & global & ")
    mean, deviation = re.search(r"\.(\d+) ± \d+\.(\d+) &", line).groups()
    assert len(mean) == len(deviation)


def test_a_sweep_needs_a_model_in_one_place_or_the_other():
    with pytest.raises(FedspanError, match="needs model="):
        Federation([site("a", blobs(8))]).sweep(over={"lr": [0.1]}, rounds=1)


def test_a_rate_that_diverges_is_marked_and_the_others_go_on():
    with Federation([site("a", (blobs(30), blobs(9)))]) as federation:
        found = federation.sweep(small_net(), over={"lr": [1e38, 0.1]}, rounds=3)
    assert "NaN or infinit" in found[0]["error"] and "test_loss" not in found[0]
    assert list(found.runs) == ["lr=0.1"] and isinstance(found.runs["lr=0.1"][0], Run)
    assert "failed" in repr(found)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"over": {"learning_rate": [1]}}, "no setting 'learning_rate'"),
        ({"over": {"lr": 0.1}}, "must be a list"),
        ({"over": {"lr": [0.1, 0.1]}}, "are both 'lr=0.1'"),
        ({"over": {"seed": [0, 1]}}, "Give seeds="),
        ({"over": {"lr": [0.1]}, "epochs": 2}, "Put it into training="),
        ({"over": {"rounds": [1]}}, "both in over and an argument"),
        ({"over": {"model": ["logistic"]}}, "both in over and an argument"),
        ({"over": {"compression": [None, "int3"]}}, "int3"),
        ({"over": {"lr": [0.1, -1]}}, "lr"),
    ],
)
def test_a_mistake_anywhere_in_the_grid_is_refused_before_the_first_run(options, words):
    executor = Scripted()
    with pytest.raises(FedspanError, match=words):
        Federation([site("a", blobs(8), executor=executor)]).sweep("mlp", rounds=1, **options)
    assert not executor.requests
