"""What stays at a locked site: few samples, small cells, errors and logs."""

import json
import re
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from endpoint_functions.data.images.boxes import Boxes
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.survey.disclosure import names_shared_by
from endpoint_functions.objectives import as_objective
from endpoint_functions.objectives.base import totals
from endpoint_functions.objectives.class_metrics import class_counts
from endpoint_functions.objectives.multilabel import tag_counts
from endpoint_functions.objectives.small_cells import without_small_cells
from endpoint_functions.objectives.whole_client import metrics_of
from endpoint_functions.site.tasks import KINDS
from endpoint_functions.study.leaving import ANSWERS, EVERY_REPLY
from endpoint_functions.train.batches import Batches
from endpoint_functions.train.measure import add_counts
from orchestrator import Data, Federation, FedspanError, Training
from tests.helpers import site, train
from tests.locked.clinics import agree_on, fedspan
from tests.locked.test_runs import locked_run


def replies(clinic, kind):
    return [
        answer["reply"]
        for message, answer in clinic.messages
        if message["request"].get("task", {}).get("kind") == kind and "reply" in answer
    ]


def add_rows(clinic, *rows):
    with clinic.data.open("a") as file:
        file.writelines(f"{row}\n" for row in rows)


@pytest.fixture
def steps(monkeypatch):
    """The rows of every step that a site takes."""
    taken, plan = [], Batches._plan

    def watched(batches):
        for step in plan(batches):
            taken.append(torch.cat(list(step)).tolist())
            yield step

    monkeypatch.setattr(Batches, "_plan", watched)
    return taken


@pytest.mark.parametrize(("batch_size", "accumulate"), [(1, 1), (19, 1), (6, 3)])
def test_no_step_is_taken_on_too_few_patients(clinic, batch_size, accumulate):
    agree_on([clinic])
    with pytest.raises(FedspanError, match=r"every step must cover at least 20.*Raise batch_size"):
        locked_run(training=Training(steps=50, batch_size=batch_size, accumulate=accumulate))
    assert not any(reply["blobs"] for reply in replies(clinic, "train"))
    assert "at least 20" in clinic.refusals[0]


def test_a_short_last_step_joins_the_one_before(clinic, steps):
    agree_on([clinic])
    rows = locked_run(rounds=1, training=Training(batch_size=5, accumulate=4)).history[0]["samples"]
    assert [len(step) for step in steps] == [20] * (rows // 20 - 1) + [20 + rows % 20]
    steps.clear()
    locked_run(rounds=1, training=Training(batch_size=rows - 1))
    assert [sorted(step) for step in steps] == [list(range(rows))]


def test_steps_count_patients_where_rows_have_a_group(clinic, steps):
    header, *rows = clinic.data.read_text().splitlines()[:61]
    visits = [f"P{number},{row}" for number, row in enumerate(rows) for _ in range(8)]
    clinic.data.write_text("\n".join([f"patient,{header}", *visits]))
    agree_on([clinic], data='label = "disease", group = "patient"')
    locked_run(rounds=1, training=Training(batch_size=20, epochs=2))
    assert min(len({row // 8 for row in step}) for step in steps) >= 20


def test_only_the_site_knows_the_order_and_other_settings_give_another(clinic, steps):
    def first_step(run, **settings):
        steps.clear()
        run(rounds=1, training=Training(**settings))
        return set(steps[0])

    agree_on([clinic])
    at_open = partial(train, [site("north", Data(clinic.data, label="disease"))], "logistic")
    first = first_step(locked_run, steps=2)
    assert first == first_step(locked_run, steps=2)
    for other in (first_step(at_open, steps=2), first_step(locked_run, steps=3)):
        assert len(first & other) < 16


def test_the_runs_folder_is_private(clinic):
    agree_on([clinic])
    assert locked_run(rounds=1).folder.stat().st_mode & 0o777 == 0o700


def test_a_site_with_too_few_patients_approves_no_training(open_clinics):
    with pytest.raises(FedspanError, match="at least 20 patients, and it has fewer"):
        agree_on(open_clinics(19))


def test_few_held_out_samples_are_not_evaluated_or_counted(open_clinics, caplog):
    large, small = open_clinics(300, 30)
    agree_on([large, small])
    evaluated = locked_run().history[-1]["test_samples"]
    assert replies(large, "survey")[0]["entries"]["test"] == [evaluated] and 15 < evaluated < 45
    assert replies(small, "survey")[0]["entries"]["test"] == [0]
    message = next(
        m for m, _ in large.messages if m["request"].get("task", {}).get("kind") == "evaluate"
    )
    assert message["request"]["task"]["arguments"]["parts"] == {"test": "test"}
    assert not replies(small, "evaluate")
    assert "'south': it holds out fewer than 5 patients for testing" in caplog.text
    assert "'north': it holds out" not in caplog.text


def test_rare_names_stay_even_where_the_study_declares_them(clinic):
    add_rows(clinic, *["50,200,Rare-Syndrome,1"] * 4, *["50,200,Five-Have-It,1"] * 5)
    agree_on([clinic], data='label = "disease", categorical = ["pain"]')
    with Federation.from_study("heart.study") as federation:
        federation.train("logistic", rounds=1)
        rows = federation.describe(min_count=1).rows
        leaves = federation.check("logistic").rows[0]["leaves"]
    told = json.dumps([clinic.messages, rows, leaves]).casefold()
    assert "five-have-it" in told
    assert "rare-syndrome" not in told
    cells = [n for row in rows for n in (row["categories"] or {}).values() if n]
    assert cells
    assert min(cells) >= 5


def test_many_boxes_in_one_image_are_one_sample():
    names = Categorical.of(["rare"] * 6 + ["common"] * 5)
    boxes = Boxes(names, np.array([0, 6, 7, 8, 9, 10, 11]), np.zeros((11, 5)), Request("any"))
    with names_shared_by(5):
        assert boxes.summarize(np.arange(6)) == {"most": {"names": {"common": 1}}}


def test_a_column_of_names_as_the_label_sends_no_name(clinic):
    lines = clinic.data.read_text().splitlines()
    named = [f"{line},Patient{number}" for number, line in enumerate(lines[1:])]
    clinic.data.write_text("\n".join([f"{lines[0]},name", *named]))
    agree_on([clinic], data='label = "name", classes = true')
    with pytest.raises(FedspanError):
        locked_run()
    assert replies(clinic, "survey")
    assert "Patient" not in json.dumps(clinic.messages)


def test_a_small_class_is_not_counted_and_still_trains(clinics):
    north, south = clinics
    add_rows(north, *["50,200,none,2"] * 40)
    add_rows(south, *["50,200,none,2"] * 3)
    agree_on(clinics)
    assert locked_run().schema["classes"] == ["0", "1", "2"]
    assert "2" in north.profile.classes and "2" not in south.profile.classes
    assert [replies(one, "survey")[0]["entries"]["labels"] for one in clinics] == [[], []]


def test_describe_under_a_higher_limit_is_refused_as_the_two_would_differ_by_small_cells(clinic):
    agree_on([clinic])
    with Federation.from_study("heart.study") as federation:  # noqa: SIM117
        with pytest.raises(FedspanError, match="min_count is 6, and was approved as 5"):
            federation.describe(min_count=6)


def test_errors_and_warnings_stay_and_the_operator_can_read_them(clinic, monkeypatch):
    def failing(*_):
        raise ValueError(f"Jane Secret, in {clinic.data}")

    agree_on([clinic])
    with monkeypatch.context() as patch:
        patch.setattr(Batches, "_plan", failing)
        with pytest.raises(FedspanError, match="text of an error stays") as failure:
            locked_run()
    assert "ValueError" in [entry.get("failed") for entry in clinic.log]
    add_rows(clinic, "50,200,none,1,Jane Secret,extra")
    with pytest.raises(FedspanError, match="data has changed") as refusal:
        locked_run()
    told = json.dumps(clinic.messages) + str(failure.value) + str(refusal.value)
    assert not re.search(r"Jane|north\.csv|/tmp|(?<![\w.+/-])302\b|\.py", told)
    kept = (clinic.workspace / "errors.log").read_text()
    assert "Jane Secret" in kept and re.search(r"north\.csv.*[a-z] 302\b", kept)


def test_only_listed_fields_leave_and_show_prints_them(clinic):
    agree_on([clinic], data="")  # the guess of a label is a warning
    with Federation.from_study("heart.study") as federation:
        federation.check("logistic")
        federation.train("logistic", rounds=1, training=Training())
    shown = " ".join(fedspan("study", "show", "heart.study").split())
    seen = set()
    for message, answer in clinic.messages:
        request = message["request"]
        listed = dict(ANSWERS[request["op"]].fields)
        left = {name for name, value in answer.items() if value} - {"outbound"}
        if reply := answer.get("reply"):
            listed |= EVERY_REPLY.fields | KINDS[request["task"]["kind"]].leaving.fields
            left |= {name for name, value in reply.items() if value and name != "entries"}
            left |= {f"entries.{key}" for key, value in reply["entries"].items() if value}
        assert all(listed[name].format(min_count=5) in shown for name in left)
        seen |= left
    assert {"updates", "entries.summary", "entries.test", "notices"} <= seen
    assert not seen & {"host", "workspace", "output", "entries.loss"}


def counts_of(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (rows,), generator=generator)
    odds = torch.randn(rows, generator=generator) + 1.5 * labels - 0.7
    logits = torch.stack([torch.zeros(rows), odds], 1)
    return (
        add_counts([class_counts(logits, labels) | totals(torch.tensor(1.0), rows)]),
        odds,
        labels,
    )


@pytest.mark.parametrize("seed", range(20))
def test_no_cell_is_small_and_what_is_reported_is_right(seed):
    sizes = np.random.default_rng(seed).integers(5, 150, 3).tolist()
    whole, odds, labels = zip(*(counts_of(n, seed + n) for n in sizes), strict=True)
    limited = [without_small_cells(counts, 5) for counts in whole]
    for counts in limited:
        tables = [counts[n] for n in ("actual", "guessed", "right", "confusion") if n in counts]
        tables += [counts["calibration"][:, ::2]] if "calibration" in counts else []
        tables += [counts["scores"].filled()[1]] if "scores" in counts else []
        assert not any(((table > 0) & (table < 5)).any() for table in tables)
    objective = as_objective("classification")
    found, exact = (metrics_of(objective, add_counts(parts)) for parts in (limited, whole))
    odds, labels = torch.cat(odds), torch.cat(labels)
    assert found["accuracy"] == pytest.approx(float(((odds > 0) == labels).double().mean()))
    for name in found.keys() - {"auroc", "auroc_interval", "auprc", "roc"}:
        np.testing.assert_allclose(found[name], exact[name])
    if "auroc" in found:
        assert found["auroc"] == pytest.approx(roc_auc_score(labels, odds), abs=0.03)


def test_the_total_of_a_rare_tag_stays():
    def site_with(positives):
        tags = (torch.arange(40) < positives).float()[:, None]
        counts = tag_counts(2 * tags - 1, tags) | totals(torch.tensor(1.0), 40)
        return without_small_cells(add_counts([counts]), 5)

    few, many = site_with(3), site_with(12)
    assert not any((value == 3).any() for value in few.values())
    objective = as_objective("multilabel")
    assert metrics_of(objective, many)["recall"] == 1
    for counts in (few, add_counts([few, many])):
        assert metrics_of(objective, counts).keys() == {"loss", "brier"}


def test_a_small_number_of_events_stays():
    objective = as_objective("survival")

    def counts_with(events):
        targets = torch.stack([torch.arange(30.0), torch.arange(30) < events], 1)
        counts = add_counts([objective.measure(torch.nn.Identity(), (torch.randn(30), targets))])
        return without_small_cells(counts, 5), metrics_of(objective, counts)

    (few, own), (many, exact) = counts_with(2), counts_with(12)
    assert few.keys() == counts_with(28)[0].keys() == {"loss", "count", "withheld pairs"}
    assert metrics_of(objective, many) == exact
    pooled = metrics_of(objective, add_counts([few, many]))
    assert pooled == pytest.approx({"loss": (own["loss"] + exact["loss"]) / 2})


def test_withheld_tables_are_named_in_a_warning(clinic, caplog):
    agree_on([clinic])
    run = locked_run()
    record = run.history[-1]
    with pytest.raises(FedspanError, match="a locked site withholds any table"):
        run.plot("calibration")
    assert "test_accuracy" in record
    assert "test_calibration" not in record
    assert "withheld tables that have a count below 5" in caplog.text
    assert "approximate" in caplog.text
