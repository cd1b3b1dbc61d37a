import csv
import json
import math
import shutil
import subprocess
import sys
from base64 import b64decode
from xml.etree import ElementTree

import pandas as pd
import pytest

from orchestrator import FedspanError
from orchestrator.views.report import write_report
from tests.helpers import site, small_net, train
from tests.views.browser import opened, texts
from tests.views.runs import NAMES, SCRIPT, broken_site, plain_run

pytestmark = pytest.mark.slow


def test_the_report_shows_the_run_and_loads_nothing(browser, run):
    page = opened(browser, run.folder)
    events = [json.loads(each["message"])["message"] for each in browser.get_log("performance")]
    requests = [each["params"] for each in events if each["method"] == "Network.requestWillBeSent"]
    asked = {each["request"]["url"] for each in requests if each["documentURL"] == page.as_uri()}
    assert {url for url in asked if not url.startswith("data:")} == {page.as_uri()}
    assert browser.get_log("browser") == []

    headings = ["Curves", "Predictions", "Sites", "Clients", "Faults", "Settings", "Versions"]
    assert texts(browser, "h2") == headings
    images = browser.execute_script("return [...document.images].map(i => [i.id, i.naturalWidth])")
    assert [name for name, _ in images] == [
        "curves",
        "roc",
        "calibration",
        "confusion",
        "timeline",
        "labels",
        "clients",
    ]
    assert all(width > 380 for _, width in images)
    assert f"{100 * run.history[-1]['test_accuracy']:.1f}%" in texts(browser, ".tiles b")
    assert texts(browser, "#sites tbody tr:first-child td")[:5] == ["north", "cpu", "2", "60", "3"]
    assert "lr 0.1" in texts(browser, "#settings tr")
    assert sys.version.split()[0] in texts(browser, "#versions td")

    assert texts(browser, "#rounds td:first-child") == ["", "", ""]
    browser.find_element("css selector", "#rounds summary").click()
    assert texts(browser, "#rounds td:first-child") == ["1", "2", "3"]
    assert browser.execute_script("return document.body.scrollWidth <= innerWidth")


def test_names_and_errors_stay_text_in_the_browser(browser, odd_run):
    opened(browser, odd_run.folder)
    assert browser.title == "Sequential for classification, trained at 4 sites"
    assert texts(browser, "#folder")[0].startswith("<b>odd & $x^$, begun")
    short, *others = texts(browser, "#sites td:first-child")
    assert others == [*NAMES[1:], "broken"] and short.startswith("<img src=x")
    assert NAMES[0] in texts(browser, "body")[0]  # in full, in the key
    assert not browser.find_elements("css selector", "script, img[onerror]")
    rounds, name, kind, message, times = texts(browser, "#faults td")
    assert (rounds, name, kind, times) == ("1 to 2", "broken", "failure", "2")
    assert SCRIPT.replace("\x1b", "?") in message
    drawing = browser.find_element("id", "timeline").get_attribute("src").partition(",")[2]
    assert NAMES[2] in ElementTree.fromstring(b64decode(drawing)).itertext()


def test_a_run_that_failed_in_its_first_round(browser, tmp_path):
    with pytest.raises(FedspanError):
        train([broken_site()], small_net(), out="run")
    opened(browser, tmp_path / "run")
    assert texts(browser, "#status") == ["failed"]
    assert "</table><script>" in texts(browser, "#error")[0]
    assert "No round has ended." in texts(browser, "p")


def test_a_run_that_failed_before_any_site_answered(tmp_path):
    with pytest.raises(FedspanError):
        train([site("a", str(tmp_path / "absent"))], small_net(), out="run")
    page, rounds, *_ = write_report(tmp_path / "run", csv=True)
    assert 'id="status">failed<' in page.read_text()
    assert "absent" in page.read_text()
    assert list(pd.read_csv(rounds)) == ["round"]


def test_a_running_run_is_told_from_a_killed_one(tmp_path):
    pages = []

    def report(record):
        if record["round"] == 1:
            pages.append(write_report(tmp_path / "run", csv=False)[0].read_text())
            shutil.copytree(tmp_path / "run", tmp_path / "as if killed")

    assert plain_run("run", rounds=2, on_round=report).status == "finished"
    assert 'id="status">running<' in pages[0]
    assert "1 of 2" in pages[0]
    (page,) = write_report(tmp_path / "as if killed", csv=False)
    assert 'id="status">killed<' in page.read_text()


def test_the_tables_hold_the_history(run):
    paths = {path.name: path for path in write_report(run.folder, csv=True)}
    assert list(paths) == ["report.html", "rounds.csv", "sites.csv", "clients.csv", "events.csv"]
    rounds = pd.read_csv(paths["rounds.csv"])
    for key in ("round", "train_loss", "test_accuracy", "bytes_up"):
        assert list(rounds[key]) == pytest.approx([record[key] for record in run.history], 1e-12)
    sites = pd.read_csv(paths["sites.csv"])
    assert list(sites["site"]) == ["north", "south"] * 3
    assert math.isclose(sites["train_loss"][:2].mean(), rounds["train_loss"][0])  # 60 samples each
    assert list(pd.read_csv(paths["clients.csv"])["samples"]) == [40, 20, 60]


def test_no_cell_is_a_formula(odd_run):
    cells = set()
    for path in write_report(odd_run.folder, csv=True)[1:]:
        with path.open(encoding="utf-8-sig", newline="") as file:
            cells.update(*csv.reader(file))
    assert {NAMES[0], NAMES[1], f"'{NAMES[2]}"} <= cells
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]


def test_a_report_needs_neither_torch_nor_pyplot(run):
    script = (
        "import sys, pathlib; from orchestrator.views.report import write_report;"
        "write_report(pathlib.Path(sys.argv[1]), True);"
        "assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, run.folder], check=True)


def test_a_wrong_folder_is_named(run, tmp_path):
    with pytest.raises(FedspanError, match="not a run folder"):
        write_report(tmp_path, csv=False)
    copy = shutil.copytree(run.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.html"))
    (copy / "report.html").mkdir()
    with pytest.raises(FedspanError, match=r"report\.html cannot be written"):
        write_report(copy, csv=False)
