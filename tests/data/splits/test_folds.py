"""The holdout, validation, folds and merged classes."""

import json

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.utils.data import TensorDataset

from endpoint_functions import data
from endpoint_functions.data.description import with_rules
from endpoint_functions.data.loading import opened
from endpoint_functions.objectives import as_objective
from orchestrator import Data, Federation, FedspanError, Run, Training
from tests.data.opening import picture
from tests.helpers import blobs, site, small_net, train


def write(path, rows):
    lines = [f"{row},{row * 7 % 11},{1000 + row // 4},{row % 3}" for row in rows]
    path.write_text("\n".join(["number,dose,family,label", *lines]))
    return str(path)


def parts(source, rows=None):
    """The training, validation and test rows, by the numbers that they were written with."""
    data.forget()
    found = opened(source, as_objective("classification")).parts(source)
    return [set(part.tolist() if rows is None else np.array(rows)[part]) for part in found]


@pytest.mark.parametrize("group", [None, "family"])
def test_validation_comes_out_of_training_and_moves_no_test_row(group, tmp_path):
    path = write(tmp_path / "t.csv", range(4000))
    plain, with_validation = Data(path, group=group), Data(path, group=group, validation=0.2)
    training, validation, test = parts(with_validation)
    assert (len(training), len(validation), len(test)) == pytest.approx((2800, 800, 400), abs=160)
    for before, after in zip(plain.split(3), with_validation.split(3), strict=True):
        assert parts(before)[::2] == [parts(after)[0] | parts(after)[1], parts(after)[2]]
    if group:
        assert not {row // 4 for row in validation} & {row // 4 for row in training | test}


@pytest.mark.slow
@pytest.mark.parametrize("group", [None, "family"])
def test_folds_share_out_the_rows_and_adding_rows_moves_none(group, tmp_path):
    def folds(rows, seed=0):
        whole = Data(write(tmp_path / "t.csv", rows), group=group, validation=0.1)
        return [parts(whole.fold(i, seed=seed), rows) for i in range(5)]

    before = folds(range(1000))
    assert sorted(row for _, _, test in before for row in test) == list(range(1000))
    assert all(130 < len(test) < 270 and 50 < len(aside) < 150 for _, aside, test in before)
    after = folds(np.random.RandomState(0).permutation(1200))
    assert [[part & {*range(1000)} for part in fold] for fold in after] == before
    assert folds(range(1000), seed=1) != before
    if group:
        assert all(len(test) == 4 * len({row // 4 for row in test}) for _, _, test in before)


def saved_as(kind, folder, people):
    """A source with these people in this order, and whose each of its rows is."""
    folder.mkdir()
    inputs, labels = np.c_[people, people % 7], people % 3
    if kind == "images":
        for person in people.tolist():
            picture(folder / f"class{person % 3}" / f"{person:04}.png", person % 256)
        return {"source": folder}, sorted(people, key=lambda person: (person % 3, person))
    if kind in ("arrays", "pixels"):
        pixels = np.stack([people // 16, people % 16], 1).astype(np.uint8).repeat(8, 1)
        np.savez(
            folder / "a.npz",
            x=inputs / 2 if kind == "arrays" else pixels.reshape(-1, 4, 4),
            y=labels,
        )
        return {"source": folder / "a.npz"}, people
    if kind == "texts":
        records = ({"text": f"note {person}", "label": person % 3} for person in people.tolist())
        (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        return {"source": folder / "a.jsonl", "text": "text"}, people
    return {
        "source": write(folder / "a.csv", people),
        "group": (kind == "groups" and "family") or None,
    }, people


@pytest.mark.parametrize("kind", ["table", "groups", "arrays", "pixels", "texts", "images"])
def test_no_row_changes_sides_when_others_come_or_go(kind, tmp_path):
    random, sides = np.random.RandomState(0), {}
    for version in range(3):
        people = random.permutation(400)[: 200 + 50 * version]
        options, order = saved_as(kind, tmp_path / f"export {version}", people)
        found = parts(Data(holdout=0.3, validation=0.2, **options), order)
        shares = [len(part) / len(people) for part in found]
        assert shares == pytest.approx([0.5, 0.2, 0.3], abs=0.15)
        for side, part in enumerate(found):
            assert {sides.setdefault(person, side) for person in part} == {side}


def test_options_that_choose_among_the_columns_move_no_row(tmp_path):
    path = write(tmp_path / "t.csv", range(200))
    choices = [
        {"ignore": "number"},
        {"categorical": "dose"},
        {"label": "dose"},
        {"relabel": {2: 1}},
    ]
    for options in choices:
        assert parts(Data(path, **options)) == parts(Data(path))


def test_dates_that_are_written_anew_move_no_row(tmp_path):
    found = []
    for form in (
        "2024-03-{:02} 10:00:00",
        "{}/3/24",
        "{:02}.03.2024",
        "{} Mar 2024",
        "March {} 2025",
    ):
        lines = [f"{row},{form.format(row % 28 + 1)},{row % 2}" for row in range(100)]
        (tmp_path / "t.csv").write_text("\n".join(["age,seen,label", *lines]))
        found.append(parts(Data(tmp_path / "t.csv", ignore="seen")))
    assert found[1:] == found[:-1]


@pytest.mark.parametrize("seed", range(3))
def test_equal_rows_are_spread_over_the_folds_and_stay_when_more_are_added(seed, tmp_path):
    random = np.random.RandomState(seed)
    profiles = random.choice(8, 1500, p=random.dirichlet(np.ones(8)))

    def folds(count):
        lines = [f"{'yn'[p & 1]},{p & 2},{p // 4}" for p in profiles[:count]]
        (tmp_path / "t.csv").write_text("\n".join(["smoker,ward,label", *lines]))
        return [parts(Data(tmp_path / "t.csv").fold(i, seed=seed))[2] for i in range(5)]

    before, after = folds(1000), folds(1500)
    assert sorted(row for fold in after for row in fold) == list(range(1500))
    assert before == [fold & {*range(1000)} for fold in after]
    for fold in after:  # as scikit-learn's StratifiedKFold would deal them, give or take
        counts = np.bincount(profiles[list(fold)], minlength=8)
        assert counts == pytest.approx(np.bincount(profiles, minlength=8) / 5, abs=4)


def test_rows_that_differ_little_fall_into_the_folds_as_if_by_chance(tmp_path):
    path = write(tmp_path / "t.csv", range(6000))
    folds = [np.array(list(parts(Data(path).fold(i))[2])) for i in range(5)]
    assert chisquare([np.bincount(fold % 12) for fold in folds], axis=None).pvalue > 0.001


def test_too_few_groups_to_hold_any_out_are_named(tmp_path, caplog):
    path = write(tmp_path / "t.csv", range(40, 52))
    train([site("a", Data(path, group="family", holdout=0.05))], "logistic")
    assert "so few values of 'family' that none is held out" in caplog.text
    with pytest.raises(FedspanError, match="so few values of 'family' that all are held out"):
        parts(Data(path, group="family", holdout=0.9999))


def test_a_model_of_0_2_is_measured_and_trained_on_the_rows_that_it_had(tmp_path):
    own = Data(write(tmp_path / "t.csv", range(200)), holdout=0.25)
    assert (len(parts(with_rules([own], 1)[0])[2]), len(parts(own)[2]) == 50) == (50, False)
    new = train([site("a", own)], "logistic", out=tmp_path / "run")
    info = json.loads((tmp_path / "run/run.json").read_text())
    del info["rules"], info["reading"]
    for own_data in info["fingerprints"].values():
        own_data["0"] = own_data["0"].partition("/")[0]
    (tmp_path / "run/run.json").write_text(json.dumps(info | {"format": 2}))
    old = Run.load(tmp_path / "run")
    with Federation([site("a", own)]) as federation:
        assert federation.evaluate(new)["test_samples"] == len(parts(own)[2])
        assert federation.evaluate(old.model)["test_samples"] == 50
    again = train([site("a", own)], old)
    assert train([site("a", own)], again).history[-1]["test_samples"] == 50


def test_a_client_keeps_its_samples_in_every_fold():
    clients = Data("digits").split(3, "dirichlet:0.5")
    every = [[set.union(*parts(client.fold(i))) for client in clients] for i in (0, 4)]
    assert every[0] == every[1] and sum(map(len, every[0])) == 1797


def test_a_dataset_can_be_folded():
    inputs, labels = blobs(300).tensors
    tests = [parts(Data(TensorDataset(inputs[:n], labels[:n])).fold(1))[2] for n in (200, 300)]
    assert 20 < len(tests[0]) < 60 and tests[0] == tests[1] & {*range(200)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Data("digits").fold(5), "numbered from 0 to 4"),
        (lambda: Data("digits").fold(0, of=1), "there are 2 to"),
        (lambda: Data("digits", holdout=0.3).fold(0), "Leave out test, holdout"),
        (lambda: Data("digits", validation=0.95), "leave nothing to train on"),
        (lambda: Data("digits", validation=10), "validation is a share"),
        (lambda: Data("digits", relabel={0.5: 1}), "integers or text"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(FedspanError, match=message):
        make()


def test_a_dict_merges_classes(tmp_path):
    merged = Data(write(tmp_path / "t.csv", range(90)), holdout=0, relabel={0: 0, 1: 1, 2: 1})
    run = train([site("a", merged)], "logistic")
    assert (run.schema["classes"], run.clients[0]["labels"]) == (["0", "1"], {"0": 30, "1": 60})
    named = Data(str(tmp_path / "t.csv"), holdout=0, relabel={0: "well", 1: "ill", 2: "ill"})
    assert train([site("a", named)], "logistic").clients[0]["labels"] == {"ill": 60, "well": 30}


def test_a_dict_merges_the_class_numbers_of_a_dataset():
    inputs, labels = blobs(30).tensors
    by_hand = TensorDataset(inputs, labels.clamp(max=1))
    runs = [
        train([site("a", source)], small_net(), training=Training(lr=0.1))
        for source in (Data(blobs(30), relabel={2: 1}), by_hand)
    ]
    torch.testing.assert_close(*(run.model.state_dict() for run in runs))


def test_a_holdout_that_can_have_no_effect_is_named(caplog):
    train([site("a", Data(blobs(30), holdout=0.2))], small_net())
    assert "holdout= has no effect on a Dataset" in caplog.text
