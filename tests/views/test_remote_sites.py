"""The live view of a run over real endpoints: a queue, a retry, a refusal and an interrupt."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from orchestrator import Federation, Site, Training
from tests.locked.clinics import fedspan, write_experiment, write_patients
from tests.locked.hospitals import Hospital
from tests.services import started_endpoints, wait_for
from tests.transport.globus.jobs import HeldLoop, Samples, linear
from tests.views.browser import overflowing, show, texts
from tests.views.cells import FAILS, card_of, error_of
from tests.views.kernels import notebook, shown

pytestmark = [pytest.mark.services, pytest.mark.slow, pytest.mark.usefixtures("service")]

SETUP = """
import time
from pathlib import Path
from orchestrator import Federation, Site, Training
from orchestrator.schedules import Sync
from tests.transport.globus.jobs import HeldLoop, Samples, linear

near = Site("near", Samples(0), endpoint={near!r})
far = Site("far", Samples(1), endpoint={far!r}, training={{"loop": HeldLoop(Path({folder!r}))}})
federation = Federation([near, far])
"""


@pytest.fixture
def held(tmp_path):
    """The loop of the site "far"."""
    yield (loop := HeldLoop(tmp_path))
    loop.release()


@pytest.fixture
def book(endpoints, service, held, tmp_path):
    with notebook(tmp_path) as book:
        book.run(SETUP.format(near=endpoints[0].id, far=endpoints[1].id, folder=str(tmp_path)))
        yield book


def until_the_card_says(book, pattern):
    def watch():  # nbclient takes in no update for a cell that has ended
        cells.append(book.run("time.sleep(0.5); handle"))
        return re.search(pattern, card_of(cells[-1]))

    cells = []
    with suppress(TimeoutError):
        wait_for(watch, pattern, 120)
    assert re.search(pattern, card_of(cells[-1]))
    return cells[-1]


def states_in(browser, cell):
    """Each site's state, in a card that must fit a narrow window."""
    show(browser, shown(cell)[0], 600)
    assert overflowing(browser, ".card") == []
    return dict(zip(texts(browser, "td.name bdi"), texts(browser, "td .state"), strict=True))


def test_a_site_that_refuses_and_then_is_offline(book, browser, service):
    with started_endpoints(service, "clinic", options=["--locked"]) as (endpoint,):
        endpoint.shorten_waits()
        hospital = Hospital(endpoint, write_patients("clinic.csv", 100, 0))
        fedspan("study", "write", write_experiment([hospital]))
        cell = book.run(
            "handle = Federation.from_study('heart.study').start('logistic', rounds=1)\n"
            "while not handle.done(): time.sleep(0.1)"
        )
    assert states_in(browser, cell) == {"clinic": "failed"}
    assert "'clinic': it has approved no study" in texts(browser, ".message.failed")[0]
    assert texts(browser, ".next") == ["Nothing was trained. Mend the cause, and run again"]
    assert "that it approved" not in card_of(cell)

    book.run(f"both = Federation([near, Site('away', Samples(1), endpoint={endpoint.id!r})])")
    book.run("handle = both.start(linear(), rounds=1, schedule=Sync(quorum=1))")
    cell = until_the_card_says(book, "near done .*away .*is offline")
    assert states_in(browser, cell) == {"near": "done", "away": "queued"}
    assert "fedspan endpoint start" in texts(browser, ".note")[0]
    book.run("both.close()")


def test_a_queue_a_retry_and_an_interrupt_are_shown(book, browser, endpoints, held, tmp_path):
    (tmp_path / "other").mkdir()
    other = HeldLoop(tmp_path / "other")
    with Federation([Site("other", Samples(2), endpoint=endpoints[1].id)]) as colleague:
        ahead = colleague.start(linear(), rounds=1, training=Training(loop=other))
        try:
            wait_for(other.attempts, "another run to take the endpoint's only worker", 240)
            book.run("handle = federation.start(linear(), rounds=1, out='run')")
            cell = until_the_card_says(book, r"^starting .*near done cpu far queued")
            assert states_in(browser, cell) == {"near": "done", "far": "queued"}
        finally:
            other.release()
        ahead.wait()

    wait_for(held.attempts, "the task to start", 240)
    until_the_card_says(book, r"^running .*near done .*far training")
    os.kill(int(held.attempts()[0][0]), signal.SIGKILL)
    until_the_card_says(book, r"far training .*worker")
    wait_for(lambda: len(held.attempts()) == 2, "the second attempt", 240)
    held.release()
    assert book.value("[(e['kind'], e['site']) for e in handle.wait().events]") == (
        "[('retry', 'far')]"
    )
    until_the_card_says(book, r"^finished .*round 1 of 1 .*far done")

    def stop_button(kernel):
        wait_for(lambda: len(held.attempts()) == 3, "round 2 to start", 240)
        os.kill(kernel, signal.SIGINT)

    (tmp_path / "go").unlink()
    resume = "federation.train(linear(), rounds=2, out='run', resume=True)"
    with ThreadPoolExecutor(1) as user:
        pressed = user.submit(stop_button, int(book.value("__import__('os').getpid()")))
        interrupted = book.run(resume, FAILS)
        pressed.result()
    assert re.search(r"^interrupted round 1 of 2 .*far stopped", card_of(interrupted))
    told = error_of(interrupted)
    assert re.search(r"(?s)1 round is saved.*resume=True.*still be running at: far", told)
    assert "orchestrator/" not in told
    held.release()
    assert card_of(book.run(f"_ = {resume}")).startswith("finished round 2 of 2")
    assert len(held.attempts()) == 3  # the site kept the reply of the task that went on
    book.run("federation.close()")
