"""The screens of a study with baselines, many long names and a resume, as Chromium shows them."""

import itertools
import random
import re
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from orchestrator import Data, Federation, FedspanError, Run, Training
from orchestrator.algorithms import Alone, FedAvg, Pooled
from orchestrator.check.table import as_html
from orchestrator.schedules import Sync
from orchestrator.views import report
from orchestrator.views.live import LiveView
from orchestrator.views.names import SITE_WIDTH, site_names
from orchestrator.views.pages import live_card
from tests.helpers import site, small_net, train
from tests.views.bad_days import edited, progress_of, rate_that_fails, snapshot_of
from tests.views.browser import box, opened, overflowing, show, texts
from tests.views.runs import broken_site, data, drawings, plain_run
from tests.views.screens import screens, terminal
from tests.views.test_pages import findings

pytestmark = pytest.mark.slow

ROWS = {"north": 90, "south": 120, "west": 150}
CITIES = ["Leeds", "Bristol", "Newcastle upon Tyne", "Southampton", "Derby"]
UNITS = ["Cardiology", "Oncology", "Gastroenterology"]
WARDS = {
    f"University Hospitals of {city} NHS Foundation Trust, {unit} Ward {k}": (city, unit, k)
    for city, unit, k in itertools.product(CITIES, UNITS, (1, 12))
}


def table_at(path, count, seed):
    values = np.random.RandomState(seed).normal(size=(count, 3))
    lines = [f"{a:.4f},{b:.4f},{'yes' if a + noise > 0 else 'no'}" for a, b, noise in values]
    path.write_text("\n".join(["age,chol,disease", *lines]))
    return Data(str(path), label="disease")


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    return {name: table_at(folder / f"{name}.csv", count, count) for name, count in ROWS.items()}


@pytest.fixture(scope="module")
def study(tables, tmp_path_factory):
    def fold(algorithm, number):
        sites = [site(name, own.fold(number, of=3)) for name, own in tables.items()]
        out = tmp_path_factory.mktemp("study") / "run"
        return train(sites, "logistic", rounds=2, algorithm=algorithm, out=out)

    algorithms = {"alone": Alone(), "federated": FedAvg(), "pooled": Pooled()}
    return {name: [fold(own, number) for number in (0, 1)] for name, own in algorithms.items()}


def paragraphs(browser, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "KINDS", ())  # drawing takes most of a report's time
        opened(browser, folder)
    return dict(text.split(". ", 1) for text in texts(browser, "#opening p"))


def test_pooling_leaves_no_data_out(study, capsys):
    figure = Run.compare(study)
    assert not figure.texts
    assert all("leave out" not in text for text in screens(study["pooled"][0], capsys).values())
    (axes,) = study["pooled"][0].plot("labels").axes
    assert [tick.get_text() for tick in axes.get_xticklabels()] == list(ROWS)


def test_a_baseline_is_not_reported_as_federated(browser, study):
    pooled, alone = study["pooled"][0], study["alone"][0]
    rows = sum(ROWS.values()) - pooled.history[-1]["test_samples"]
    said = paragraphs(browser, pooled.folder)
    assert texts(browser, "h1")[0].endswith("trained on the pooled data of 3 sites")
    assert f"{rows} rows of 3 data owners, pooled in one place" in said["On what"]
    assert said["Where"].startswith("The sites were north, south and west.")
    assert "read in one place" in said["Privacy"] and "no samples" not in said["Privacy"]
    assert "federated" not in str(said)
    said = paragraphs(browser, alone.folder)
    assert "each client alone" in said["What was trained"] and f"{rows} rows" in said["On what"]
    assert not re.search("federated|update", str(said))


def test_a_baselines_export_says_how_it_was_trained_and_can_be_repeated(study):
    pooled, alone = study["pooled"][0], study["alone"][0]
    card = (pooled.export("pooled") / "README.md").read_text()
    assert "pooled in one place" in card and "federated" not in card
    sizes = re.findall(r"^\| (.*) \| (\d+) \| (\d+) \|$", card, re.M)
    assert {name: int(trained) + int(held) for name, trained, held in sizes} == ROWS
    card = (alone.export("alone", client="south") / "README.md").read_text()
    assert "alone" in card and "| south |" in card and not re.search("federated|north", card)

    Path("alone/notes.txt").write_text("mine")
    alone.export("alone", client="south")
    with pytest.raises(FedspanError, match="is not empty"):
        study["alone"][1].export("alone", client="south")
    Path("alone/predict.py").write_text("edited")
    with pytest.raises(FedspanError, match="is not empty"):
        alone.export("alone", client="south")
    assert [
        Path("alone", name).read_text() for name in ("README.md", "notes.txt", "predict.py")
    ] == [card, "mine", "edited"]


def test_a_comparison_is_one_table_also_by_site(browser, study):
    def cell(values):
        return f"{statistics.fmean(values):.1%} ± {statistics.stdev(values):.1%}"

    table = Run.compare(study, metric="test_accuracy").table
    show(browser, table._repr_html_())
    assert texts(browser, "thead th") == ["", *study]
    expected = [cell([run.history[-1]["test_accuracy"] for run in runs]) for runs in study.values()]
    for name, runs in itertools.product(ROWS, study.values()):
        own = [row for run in runs for row in run.clients if row["site"] == name]
        expected.append(cell([row["test_accuracy"] for row in own]))
    assert texts(browser, "td") == [*expected, "2", "2", "2"]
    assert [text.strip() for text in texts(browser, "tbody th")] == ["test accuracy", *ROWS, "runs"]
    assert "Under alone, each client has a model of its own." in texts(browser, "p")
    table.save("table.csv")
    assert len(Path("table.csv").read_text().splitlines()) == 1 + 3 * 4


def test_a_run_says_which_round_it_kept(diverged, run):
    assert (diverged.kept_round, Run.load(diverged.folder).kept_round, run.kept_round) == (5, 5, 3)
    assert repr(diverged).endswith("8 rounds, kept round 5>")
    assert "the model of round 5 was kept" in repr(Run.compare([diverged]).table)


def test_short_names_keep_what_differs_in_any_order_and_company():
    short = site_names(WARDS)
    for name, (city, unit, k) in WARDS.items():
        assert re.fullmatch(f"{city[:5]}.* {unit[:5]}.* Ward {k}", short[name])
    assert {"Leeds Cardiology Ward 1", "Newcastle Tyne Oncology Ward 12"} < set(short.values())
    german = [f"Universitätsklinikum {city}, Klinik für Innere Medizin" for city in ("Ulm", "Jena")]
    names = [*WARDS, *german, "va", "x" * 50 + "1" + "y" * 50, "x" * 50 + "2" + "y" * 50]
    mixed = site_names(random.Random(0).sample(names, len(names)))
    assert mixed == site_names(names) and short.items() < mixed.items()
    assert [mixed[name] for name in (*german, "va")] == ["Ulm", "Jena", "va"]
    assert len(set(mixed.values())) == len(names)
    assert max(map(len, mixed.values())) <= SITE_WIDTH


@pytest.fixture(scope="module")
def wards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wards")
    sites = [site(name, table_at(folder / f"{n}.csv", 60, n)) for n, name in enumerate(WARDS)]
    with Federation(sites) as federation:
        return federation.describe(), federation.train("logistic", rounds=1, out=folder / "run")


def key_in(browser):
    browser.find_element("css selector", ".key summary").click()
    return dict(line.split(" is ") for line in texts(browser, ".key div"))


def test_a_site_has_one_short_name_everywhere_and_a_key(browser, wards):
    description, run = wards
    key = {label: name for name, label in site_names(WARDS).items()}
    check = findings(30)
    check.rows = [replace(row, site=name) for row, name in zip(check.rows, WARDS, strict=True)]
    for page, cells, count in [
        (run._repr_html_(), "td.name", 30),
        (live_card(snapshot_of(run)), "td.name", 10),
        (as_html(check), "td.name", 8),
        (description._repr_html_(), "thead th ~ th", 12),
    ]:
        show(browser, page)
        shown = set(filter(None, texts(browser, cells)))
        assert len(shown) == count and shown <= key_in(browser).keys()
        assert (
            dict(line.split(" is ") for line in texts(browser, ".key div")).items() <= key.items()
        )
    page = opened(browser, run.folder)
    assert set(texts(browser, "#sites td.name")) == set(key) and key_in(browser) == key
    assert sum(all(f">{name}<" in each for name in key) for each in drawings(page.read_text())) >= 3
    with terminal(160) as screen:
        LiveView(progress_of(run)).close()
    assert re.search("Leeds Cardiology Ward 12 +done", "\n".join(screen.display))


@pytest.mark.parametrize("window", [520, 1280])
def test_a_wide_description_has_the_pool_in_view(browser, wards, window):
    show(browser, wards[0]._repr_html_(), window)
    room, pool = box(browser, ".fedspan-description"), box(browser, "thead th")
    assert texts(browser, "thead th")[0] == "pooled"
    assert texts(browser, "tbody td")[:2] == ["1,800", "60"]
    assert pool["x"] + pool["width"] <= room["x"] + room["width"] and pool["y"] < 600
    assert browser.execute_script("return document.body.scrollWidth <= innerWidth")


@pytest.mark.parametrize("window", [520, 700, 900, 1000, 1100])
def test_a_narrow_check_hides_no_column(browser, window):
    show(browser, as_html(findings(2)), window)
    assert texts(browser, ".card")[0].startswith("Not ready: 1 problem.")
    assert overflowing(browser, ".card") == []
    assert {"100.0 GB", "1,234", "123.0 ms", "1.0 GB"} <= set(texts(browser, "td"))


def test_a_resumed_failure_stays_in_the_report(browser, capsys):
    with pytest.raises(FedspanError):
        plain_run("run", rounds=4, lr=rate_that_fails)
    show(browser, Run.load("run")._repr_html_())
    assert texts(browser, ".next")[0].endswith(f"out={str(Path.cwd() / 'run')!r}, resume=True)")
    for rounds in (4, 5):
        run = plain_run("run", rounds=rounds, resume=True, accept_changes=True)
    trouble = paragraphs(browser, run.folder)["What went wrong"]
    assert trouble.startswith("It failed in round 3, and was resumed. In round 3: site 'north'")
    assert "the scanner's export is empty" in trouble
    assert texts(browser, "#faults td:first-child") == ["3"] * 4  # three clients, and the end
    for name, text in screens(run, capsys).items():
        assert text.count("failed in round 3, and was resumed") == 1, name
        assert "resume=True" not in text, name


def test_a_kill_is_remembered_and_a_stop_is_no_fault(browser):
    def copy_and_stop(record):
        shutil.copytree("run", "killed")
        return True

    plain_run("run", on_round=copy_and_stop)
    assert (
        paragraphs(browser, plain_run("run", resume=True).folder)["What went wrong"] == "Nothing."
    )
    trouble = paragraphs(browser, plain_run("killed", resume=True).folder)["What went wrong"]
    assert trouble.startswith("It was killed in round 2, and was resumed.")


def test_the_opening_names_the_column_the_slow_site_and_the_test_site(browser, tables):
    def slow_south(info, history, clients):
        for row in (row for record in history for row in record["sites"]):
            row.update(seconds_waiting=40 * (row["site"] == "south"), seconds_training=2)
            row["seconds_loading"] = 0

    sites = [site(n, own, role="test" if n == "west" else "train") for n, own in tables.items()]
    run = edited(train(sites, "logistic", rounds=2), slow_south)
    said = paragraphs(browser, run.folder)
    assert "It predicts the column disease. The inputs are the columns age and chol." in str(said)
    slowest = "south, with 42 s a round against the others' 2.0 s, mostly in queue and transfer."
    assert said["Where"].endswith(slowest)
    right = [row["prediction"] for row in run.predict(tables["west"])]
    truth = np.loadtxt(re.search("'(.*?)'", repr(tables["west"]))[1], str, delimiter=",")[1:, 2]
    outside = f"no part in training, the test accuracy was {np.mean(right == truth):.1%} and"
    assert re.search(f"At west, which had {outside}.*150 test samples", said["How well"])


def test_the_opening_claims_only_what_was_learned(browser):
    with pytest.raises(FedspanError):
        train([broken_site()], small_net(), out="run")
    said = paragraphs(browser, Path("run").absolute())
    assert said["What was trained"].endswith("It failed in round 1, so it learned nothing.")
    assert "learned from" not in said["On what"]
    sites = [site("north", data(1, 50)), broken_site()]
    run = train(sites, small_net(), schedule=Sync(quorum=1), training=Training(lr=0.1))
    said = paragraphs(browser, run.folder)["On what"]
    assert "learned from 50 samples of 1 data owner" in said and "nothing from broken" in said
