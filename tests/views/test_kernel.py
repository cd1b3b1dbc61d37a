"""What a notebook's cells show, in a real kernel."""

import re

import pytest

from tests.views.browser import show, texts
from tests.views.kernels import notebook, shown
from tests.views.runs import drawings

pytestmark = pytest.mark.slow

SETUP = """
import gc, os, threading, time, psutil
from orchestrator import Federation, Run, Site, Training
from orchestrator.schedules import Sync
from tests.views.runs import *
from tests.helpers import *
from tests.services import wait_for
"""


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    with notebook(tmp_path_factory.mktemp("notebook")) as book:
        book.run(SETUP)
        yield book


def test_training_has_one_output_which_ends_with_the_result(book):
    cell = book.run("run = plain_run('first', rounds=30)")
    assert [each.output_type for each in cell.outputs] == ["display_data"]
    (card,) = shown(cell)
    accuracy = float(book.value("run.history[-1]['test_accuracy']"))
    for text in (">finished<", "round 30 of 30", f"{100 * accuracy:.1f}%", "south", "/first<"):
        assert text in card
    assert "".join(drawings(card)).count("<polyline") == 3
    assert book.value("'ipywidgets' in __import__('sys').modules") == "False"


def test_warnings_are_in_the_card_and_nowhere_else(book):
    cell = book.run(
        "_ = train([*oddly_named_sites(), broken_site()], small_net(), rounds=4, "
        "schedule=Sync(quorum=3))"
    )
    assert len(cell.outputs) == 1
    (card,) = shown(cell)
    assert card.count("goes on without") == 1
    assert "4 times" in card
    assert "&lt;script&gt;" in card and "<script" not in card and "<img src=x" not in card


def test_a_failure_is_raised_below_its_card(book):
    cell = book.run("train([broken_site()], small_net())", ["raises-exception"])
    assert "below its quorum" in cell.outputs[-1].evalue
    (card,) = shown(cell)
    assert ">failed<" in card and "below its quorum" not in card
    assert "below its quorum" in "".join(cell.outputs[-1].traceback)


def test_a_background_run_stays_in_its_own_cell(book):
    started = book.run(
        "gate = threading.Event()\n"
        "def hold(record):\n"
        "    gate.wait()\n"
        "    print('from the run')\n"
        "federation = Federation([site('a', data(1))])\n"
        "(handle := federation.start(small_net(), rounds=3, on_round=hold))"
    )
    assert len(started.outputs) == 1
    assert ">finished<" not in shown(started)[0]
    watching = book.run("handle")
    waiting = book.run("gate.set(); _ = handle.wait()")
    assert waiting.outputs == []
    assert len(watching.outputs) == 1
    for cell in (started, watching, book.run("handle")):
        assert ">finished<" in shown(cell)[0] and "round 3 of 3" in shown(cell)[0]


def test_a_background_run_that_failed_or_was_stopped_says_how_to_resume(book, browser):
    book.run("federation = Federation([site('a', data(1))])")
    failing = "training=Training(lr=lambda round: 0.1 / (round < 3))"
    for name, options, end in [
        ("failed", failing, "wait_for(handle.done, 'the failure')"),
        ("stopped", "", "wait_for(lambda: handle.history, 'a round'); handle.stop()"),
    ]:
        start = f"federation.start(small_net(), rounds=10**6, out={name!r}, {options})"
        show(browser, shown(book.run(f"handle = {start}; {end}; pass"))[0])
        assert texts(browser, ".state")[0] == name
        way_on = re.search(r"train\(\.\.\., (out=.*, resume=True)\)$", texts(browser, ".next")[0])
        total = "rounds=len(Run.load(handle.folder).history) + 1, accept_changes=True"
        resumed = book.run(f"_ = federation.train(small_net(), {total}, {way_on[1]})")
        assert ">finished<" in shown(resumed)[0] and "resume=True" not in shown(resumed)[0]


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("run.plot()", 1),
        ("figure = run.plot()", 1),
        ("display(run.plot())", 1),
        ("run.model, run.history, run.plot()", 1),
        ("run.plot('labels'); Run.compare([run])", 2),
        ("import matplotlib.pyplot as plt; plt.plot([1, 2]); run.plot()", 2),
        ("run.plot()  # now that pyplot has set up its own display", 1),
    ],
)
def test_a_figure_shows_exactly_once(book, source, count):
    book.run("run = globals().get('run') or plain_run('plots')")
    images = shown(book.run(source), "image/png")
    assert len(images) == len(set(images)) == count
    assert book.run("pass").outputs == []


def test_sites_and_runs_display_as_cards(book):
    assert "this machine" in shown(book.run("Site('here', 'MNIST')"))[0]
    assert len(shown(book.run("plain_run('card')"))) == 1  # its live view, and no second card
    assert "round 3 of 3" in shown(book.run("Run.load('card')"))[0]


def test_running_a_cell_again_leaks_no_process_or_thread(book):
    cell = (
        "federation = Federation([Site('here', data(1), workers=1)])\n"
        "run = federation.train(small_net(), rounds=1)\n"
        "handle = federation.start(small_net(), rounds=1)\n"
        "handle.wait()"
    )
    book.run("def held(): return len(psutil.Process().children(True)), threading.active_count()")
    book.run(cell)
    book.run("processes, threads = held()")
    assert int(book.value("processes")) >= 1
    book.run(cell)
    book.run("wait_for(lambda: held()[0] <= processes and held()[1] <= threads, 'a release', 30)")
    book.run("federation.close()")
    assert book.value("[t.name for t in threading.enumerate() if 'fedspan' in t.name]") == "[]"
