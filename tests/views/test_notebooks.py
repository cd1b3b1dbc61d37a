"""The notebooks, each executed from top to bottom in a real kernel."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import nbformat
import numpy as np
import pytest

from orchestrator.storage.history import read_history
from tests.services import wait_for
from tests.services.machine import ROOT
from tests.views.browser import box, show, texts
from tests.views.kernels import notebook, shown

NAMES = [
    "comparing_algorithms",
    "heart_study",
    "lora",
    "own_model_and_folders",
    "quickstart",
    "remote_endpoints",
]


def code_cells(name):
    cells = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4).cells
    return [cell for cell in cells if cell.cell_type == "code"]


def executed(book, name):
    return [book.run(cell.source) for cell in code_cells(name)]


def test_notebooks_are_stored_without_outputs():
    assert sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb")) == NAMES
    for name in NAMES:
        assert not any(cell.outputs or cell.execution_count for cell in code_cells(name))


def test_the_quickstart_is_ten_lines_in_one_cell():
    (cell,) = code_cells("quickstart")
    assert len(cell.source.splitlines()) == 10


@pytest.mark.slow
def test_the_quickstart_learns_the_digits(tmp_path):
    with notebook(tmp_path) as book:
        (cell,) = executed(book, "quickstart")
        assert float(book.value("run.history[-1]['test_accuracy']")) > 0.9
    assert (len(shown(cell)), len(shown(cell, "image/png"))) == (1, 1)
    assert not any(each.output_type == "stream" for each in cell.outputs)


@pytest.mark.slow
def test_a_model_from_site_folders_knows_a_new_picture(tmp_path):
    with notebook(tmp_path) as book:
        cells = executed(book, "own_model_and_folders")
        assert float(book.value("run.history[-1]['test_accuracy']")) > 0.9
    assert shown(cells[-1], "text/plain") == ["'triangle'"]


@pytest.mark.slow
def test_algorithms_are_compared_and_cobo_finds_the_pairs(tmp_path):
    with notebook(tmp_path) as book:
        cells = executed(book, "comparing_algorithms")
        book.run("sent = {name: run.history[-1]['bytes_up'] for name, run in runs.items()}")
        assert book.value("sorted(sent, key=sent.get)[::4]") == "['FedAvg, 8 bits', 'SCAFFOLD']"
        book.run("import numpy as np; w = np.array(cobo.history[-1]['collaboration'])")
        assert book.value("(w * (1 - np.eye(6))).argmax(1).tolist()") == "[1, 0, 3, 2, 5, 4]"
    assert sum(len(shown(cell, "image/png")) for cell in cells) == 5


def write_hospitals(folder):
    """Files shaped like the UCI's: no header, ? for a gap, and a cholesterol of 0 for none."""
    random, labels = np.random.RandomState(0), {}
    folder.mkdir()
    for name, count in {"cleveland": 150, "hungarian": 150, "switzerland": 60, "va": 100}.items():
        ill = labels[name] = random.rand(count) < (0.9 if name == "switzerland" else 0.5)
        codes = [random.randint(low, high, count) for low, high in [(0, 2), (0, 3), (1, 4)] * 2]
        table = [
            *(random.normal(52 + 5 * ill, 9).round(), codes[0], np.where(ill, 4, codes[2])),
            random.normal(130, 18, count).round(),
            random.normal(240, 50, count).round() * (name != "switzerland"),
            *(codes[3], codes[1], random.normal(150 - 25 * ill, 22).round(), codes[0] * ill),
            *(random.normal(0.5 + ill, 0.8).round(1), codes[5], codes[4], codes[2] + 3),
            ill * codes[5],
        ]
        cells = np.char.mod("%.1f" if name == "cleveland" else "%g", np.column_stack(table))
        gaps = [0, 0, 0, *[0.05] * 7, 0.6, 0.95, 0.7, 0] if name != "cleveland" else 0
        cells[random.rand(*cells.shape) < gaps] = "?"
        np.savetxt(folder / f"processed.{name}.data", cells, fmt="%s", delimiter=",")
    return labels


@pytest.mark.slow
def test_the_heart_study_goes_from_raw_files_to_an_export(browser, tmp_path):
    ill = write_hospitals(tmp_path / "heart")["va"]
    with notebook(tmp_path) as book:
        cells = executed(book, "heart_study")
        again = book.run(code_cells("heart_study")[-1].source)
        assert shown(again, "text/plain") == shown(cells[-1], "text/plain")
        assert book.value("[each['prediction'] for each in predictions]") == "['yes', 'no']"
        book.run("predictions = run.predict(data['va'])")
        assert "chol" in book.value("description.warnings")
        book.run("held = [[r.history[-1]['test_samples'] for r in own] for own in runs.values()]")
        assert book.value("held[0] == held[1] == held[2], sum(held[0])") == "(True, 460)"
        book.run("ends = [r.history[-1]['test_accuracy'] for own in runs.values() for r in own]")
        assert float(book.value("min(ends)")) > 0.8
        book.run(f"ill = {ill.tolist()}")
        book.run("right = [(p['prediction'] == 'yes') == y for p, y in zip(predictions, ill)]")
        assert (
            book.value("outside['site'], sum(right) / 100 == outside['test_accuracy']")
            == "('va', True)"
        )
    assert list(tmp_path.glob("runs/*/export/model.pt2"))
    show(browser, "".join(shown(cells[3])))
    lines = texts(browser, "details.fedspan")
    assert len(lines) == 14 and box(browser, "body")["height"] < 1000
    assert re.fullmatch(r"finished logistic, Pooled, fold 1: test accuracy \S+ round 10", lines[5])
    assert texts(browser, ".run")[-1] == "logistic, Pooled, fold 4"
    show(browser, shown(cells[4])[0])
    assert texts(browser, "thead th") == ["", "alone", "federated", "pooled"]
    assert len(texts(browser, "td")) == 3 * 6


@pytest.mark.slow
def test_lora_lowers_the_loss_and_sends_only_the_adapter(tmp_path):
    with notebook(tmp_path) as book:
        executed(book, "lora")
        first, last = (float(book.value(f"run.history[{n}]['test_loss']")) for n in (0, -1))
        assert last < first
        adapter = 6 * 8 * (768 + 3 * 768) * 4  # layers, rank, c_attn's two sides, bytes
        assert adapter / 2 < int(book.value("sent")) < 1.1 * adapter
    assert list(tmp_path.glob("runs/*/adapter/adapter_model.safetensors"))


@pytest.mark.slow
@pytest.mark.services
def test_remote_endpoints_are_checked_interrupted_and_resumed(endpoints, service, tmp_path):
    def interrupt(kernel):
        wait_for(lambda: any(map(read_history, tmp_path.glob("runs/*"))), "a round", 300)
        os.kill(kernel, signal.SIGINT)

    with notebook(tmp_path) as book, ThreadPoolExecutor(1) as user:
        for cell in code_cells("remote_endpoints"):
            tags = cell.metadata.get("tags", [])
            if "parameters" in tags:
                book.run(f"clinic_id, lab_id = {[each.id for each in endpoints]}")
            elif "raises-exception" in tags:
                pressed = user.submit(interrupt, int(book.value("__import__('os').getpid()")))
                interrupted = book.run(cell.source, tags)
                pressed.result()
            elif "federation.check" in cell.source:
                book.run(f"check = {cell.source}")
                assert book.value("check.ok") == "True"
            else:
                book.run(cell.source)
        assert book.value("run.status, len(run.history)") == "('finished', 8)"
        assert float(book.value("run.history[-1]['test_accuracy']")) > 0.8
    assert ">interrupted<" in shown(interrupted)[0]
    assert interrupted.outputs[-1].ename == "KeyboardInterrupt"
    assert "resume=True" in interrupted.outputs[-1].evalue
