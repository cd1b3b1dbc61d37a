"""A long history is skimmed, and says the same as when it is read whole."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import Training
from orchestrator.cli.status_text import print_status
from orchestrator.schedules import Sync
from orchestrator.storage import history
from orchestrator.storage.contents import Results
from tests.helpers import blobs, site, small_net, train


def rate(round):
    if round in (2, 3, 4, 26, 130):
        raise ValueError("planted")
    return 0.1


def train_for(rounds, out, **options):
    sites = [
        site("a", lambda: (blobs(8), blobs(8, 1))),
        site("b", blobs(8, 2), training={"lr": rate}),
    ]
    options |= {"schedule": Sync(quorum=1), "training": Training(lr=0.1), "evaluate_every": 40}
    return train(sites, small_net(), rounds=rounds, out=out, **options)


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("long") / "run"
    train_for(60, out)
    return train_for(131, out, resume=True)


def status(run, capsys):
    capsys.readouterr()
    for as_json in (False, True):
        print_status(run.folder, as_json=as_json)
    return capsys.readouterr().out


def test_status_reads_only_the_last_pages_and_knows_of_all(long_run, capsys, monkeypatch):
    read, counts = history._read, []
    monkeypatch.setattr(history, "_read", lambda *where: counts.append(where[2]) or read(*where))
    skimmed = status(long_run, capsys)
    assert sum(counts) <= 2 * 3 * history.PAGE  # the last 50 rounds, for each form
    assert "Site 'b' failed in rounds 2 to 4, 26 and 130." in skimmed
    monkeypatch.setattr(Results, "skim", Results.read)
    assert status(long_run, capsys) == skimmed


@pytest.mark.parametrize("content", [None, "", '{"format": 2}', json.dumps({"ends": [1] * 99})])
def test_an_outline_that_does_not_fit_is_worked_out_again(long_run, capsys, content):
    path, expected = long_run.folder / "outline.json", status(long_run, capsys)
    saved = path.read_text()
    path.unlink() if content is None else path.write_text(content)
    assert status(long_run, capsys) == expected
    assert list(Results.skim(long_run.folder).history[20:][::-7]) == long_run.history[20:][::-7]
    path.write_text(saved)


def test_a_runs_figures_are_read_without_torch(long_run):
    script = f"""
import sys
from orchestrator import Run
run = Run.load({str(long_run.folder)!r})
print(len(run.history), len(run.events), len(run.clients), run.status, "torch" in sys.modules)
"""
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert printed.split() == ["131", "5", "2", "finished", "False"]
