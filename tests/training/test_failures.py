"""What a failure tells: the line that failed, whose it is, and its events."""

import csv
import json
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from torch import nn

from orchestrator import Federation, FedspanError, Run, Training
from orchestrator.schedules import Sync
from orchestrator.storage.contents import Results
from orchestrator.support.brief_errors import is_our_fault
from orchestrator.support.tracebacks import where_it_failed
from orchestrator.views.spreadsheets import spreadsheets
from tests.helpers import blobs, site, small_net, train
from tests.services.machine import ROOT

FAILING_LINE = "return 0.1 / (3 - number)"


def rate(number):
    return 0.1 / (3 - number)


class Failing(nn.Linear):
    def forward(self, inputs):
        raise ValueError(f"a batch of {len(inputs)}")


def until_round_three(_, batches, __):
    calls = Path("calls")
    calls.write_text(f"{calls.read_text() if calls.exists() else ''}x")
    assert len(calls.read_text()) < 3, "the scanner is off"


def three_sites():
    odd = site("c", blobs(9), training={"loop": until_round_three})
    return [site("a", blobs(9)), site("b", blobs(9)), odd]


def test_a_site_that_is_left_out_has_its_line_in_the_warning_and_the_event(caplog):
    run = train(three_sites(), small_net, rounds=3, schedule=Sync(quorum=2))
    (event,) = run.events
    assert (event["round"], event["kind"], event["site"]) == (3, "failure", "c")
    for text in (event["message"], caplog.text):
        assert f'Mend your code or its data:\n  File "{__file__}", line ' in text
        assert 'in until_round_three\n    assert len(calls.read_text()) < 3, "the scanner' in text


def test_a_check_has_the_line_and_blames_only_code_of_the_users():
    with Federation([site("a", blobs(9))]) as federation:
        (own,) = federation.check(Failing(4, 3)).problems
        (misfit,) = federation.check(nn.Linear(7, 3)).problems
    assert "Mend your code" in own and own.endswith('ValueError(f"a batch of {len(inputs)}")')
    assert "Mend" not in misfit and 'File "torch/nn/modules/linear.py"' in misfit


def test_errors_at_one_line_quote_it_once():
    with pytest.raises(FedspanError) as caught:
        train([site("a", blobs(9)), site("b", blobs(7))], Failing(4, 3))
    assert str(caught.value).count("Mend your code") == 1
    assert str(caught.value).endswith(", at the same line")


@pytest.mark.parametrize(
    ("file", "said"),
    [
        (
            "/home/me/orchestrator/net.py",
            'Mend your code or its data:\n  File "/home/me/orchestrator/net.py"',
        ),
        ("/scratch/code/net-0123456789ab/net.py", 'Mend your code or its data:\n  File "net.py"'),
        ("/env/lib/python3.12/site-packages/PIL/Image.py", 'in your code:\n  File "PIL/Image.py"'),
        ("/usr/lib64/python3.11/json/decoder.py", 'not in your code:\n  File "json/decoder.py"'),
        ("/env/lib/python3.12/site-packages/endpoint_functions/entry.py", None),
        ("h5py/_objects.pyx", None),
    ],
)
def test_whose_a_line_is(file, said):
    where = where_it_failed(f'  File "{file}", line 3, in read\n    f(x)\n    ^^^^\nOSError\n')
    assert where.endswith(f"{said}, line 3, in read\n    f(x)") if said else not where


@pytest.mark.slow
def test_the_failure_that_ends_a_run_is_among_its_events_also_after_a_resume():
    with pytest.raises(FedspanError):
        train(three_sites(), small_net, rounds=4, schedule=Sync(quorum=3), out="run")
    events = Run.load("run").events
    assert [(e["round"], e["kind"], e["site"]) for e in events] == [
        (3, "failure", "c"),
        (3, "failure", None),
    ]
    assert "the scanner is off" in events[0]["message"]
    assert events[1]["message"].startswith("the run ended, as round 3 is below its quorum")
    table = spreadsheets(Results.read(Path("run")))["events.csv"].decode("utf-8-sig")
    rows = list(csv.DictReader(table.splitlines(keepends=True)))
    assert [row["message"] for row in rows] == [event["message"] for event in events]
    Path("calls").unlink()
    options = {"schedule": Sync(quorum=3), "out": "run", "resume": True}
    assert train(three_sites(), small_net, rounds=4, **options).events == events


def test_a_failure_before_the_first_round_names_its_site():
    with pytest.raises(FedspanError) as caught:
        train([site("a", blobs(9)), site("ab", "missing.csv")], "mlp", out="run")
    expected = {"round": 1, "kind": "failure", "site": "ab", "message": str(caught.value)}
    assert Run.load("run").events == [expected]
    info = json.loads(Path("run/run.json").read_text())
    del info["ending"]  # as format 1 has it
    Path("run/run.json").write_text(json.dumps(info))
    assert Run.load("run").events == [expected | {"site": None}]


def test_an_error_of_the_users_here_keeps_its_type_and_its_line():
    with pytest.raises(ZeroDivisionError) as caught:
        train([site("a", blobs(9))], small_net, rounds=4, out="run", on_round=rate_of_record)
    (event,) = Run.load("run").events
    assert event["message"].startswith("ZeroDivisionError: ")
    assert event["message"].endswith(FAILING_LINE)
    assert pickle.loads(pickle.dumps(caught.value)).__notes__ == caught.value.__notes__


def rate_of_record(record):
    return rate(record["round"])


def test_a_fault_in_fedspan_itself_keeps_its_frames():
    with pytest.raises(TypeError) as caught:
        Results(Path(), {}, [None], []).total("seconds")
    assert not is_our_fault(caught.value)  # this file's frame is among them
    assert is_our_fault(caught.value.with_traceback(caught.tb.tb_next))


def test_background_runs_are_found_without_their_handles_or_federations(caplog):
    gate = threading.Event()
    for out in ("one", "two"):
        options = {"out": out, "on_round": lambda _: gate.wait(60) and None}
        Federation([site("a", blobs(9))]).start(small_net, rounds=2, **options)
    try:
        handles = Federation.running()
        assert list(handles) == [str(Path.cwd() / "one"), str(Path.cwd() / "two")]
        with pytest.raises(FedspanError, match=r"Federation\.running\(\)\['.*/one'\]\.stop\(\)"):
            train([site("a", blobs(9))], small_net, out="one", training=Training())
    finally:
        gate.set()
    assert [handle.wait().status for handle in handles.values()] == ["finished"] * 2
    assert (Federation.running(), caplog.text) == ({}, "")


SCRIPT = """
import os, signal, sys, torch
from orchestrator import Federation
from tests.helpers import blobs, site
from orchestrator import Data
from orchestrator.schedules import Sync

class Net(torch.nn.Linear):
    def forward(self, inputs):
        return self.missing(inputs)

def interrupt(record):
    raise KeyboardInterrupt

def shown(attempt):
    try:
        attempt()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    print("=====", file=sys.stderr)

federation = Federation([site("a", blobs(9)), site("b", blobs(9))])
shown(lambda: Federation([site("a", "missing.csv")]).train("mlp", rounds=1))
shown(lambda: federation.train(torch.nn.Linear(4, 3), rounds=3, on_round=interrupt))
shown(lambda: site("a", blobs(9), workers=0))
shown(lambda: Data("digits").split(10, "dirichlet=0.5"))
shown(lambda: Sync(quorum=1.0))
shown(lambda: 1 / 0)
os.environ["FEDSPAN_FULL_TRACEBACK"] = "1"
shown(lambda: federation.train(Net(4, 3), rounds=1))
del os.environ["FEDSPAN_FULL_TRACEBACK"]
federation.train(Net(4, 3), rounds=1)
"""


@pytest.mark.slow
def test_a_script_shows_its_own_lines_and_the_cause_once(monkeypatch):
    Path("job.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True, timeout=400)
    path, interrupt, setting, split, quorum, unrelated, whole, model = done.stderr.split("=====\n")
    assert done.returncode == 1
    for text in (path, interrupt, setting, split, quorum, model):
        assert str(ROOT / "orchestrator") not in text and "endpoint_functions" not in text
        assert "job.py" in text and len(text.splitlines()) <= 16
    assert path.partition("FedspanError: site 'a'")[2].count("missing.csv") >= 1
    assert "KeyboardInterrupt: 1 round is saved" in interrupt and "resume=True" in interrupt
    assert model.count("has no attribute 'missing'") == model.count("self.missing(inputs)") == 1
    assert unrelated.startswith("Traceback (most recent call last):")
    assert "training/launch.py" in whole and "endpoint_functions/train/" in whole
