"""A model keeps its classes, preprocessing and objective wherever it goes."""

import copy
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional

from endpoint_functions.objectives.language import Masked
from orchestrator import Data, Federation, FedspanError, Model, Run, Training
from orchestrator.algorithms import Ditto
from tests.helpers import assert_same_bits, blobs, site, train
from tests.results import animals
from tests.workloads.samples import stories, table

pytestmark = pytest.mark.thorough

LEARN = {"rounds": 3, "training": Training(lr=0.05, optimizer="adam", batch_size=8)}
STILL = {"training": Training(lr=0.0)}
TWO = ["dog", "fox"]


def accuracy(run):
    return run.history[-1]["test_accuracy"]


def at(data):
    return [site("a", data)]


def prices(path="prices", shift=0.0):
    sizes = np.random.default_rng(0).uniform(0, 10, 80) + shift
    return Data(str(table(f"{path}.csv", ["size", "price"], [[x, 100 + 7 * x] for x in sizes])))


@pytest.fixture
def first():
    return train(at(animals.rows("all")), "logistic", out="first", **LEARN)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [animals.rows, animals.pictures, animals.texts, animals.clips])
def test_a_model_keeps_its_classes_where_some_are_absent(kind, caplog):
    first = train(at(kind("all")), "logistic", **LEARN)
    assert accuracy(first) == 1
    with Federation(at(kind("two", TWO, seed=1))) as federation:
        for model in (first, copy.deepcopy(Run.load(first.folder).model)):
            again = federation.train(model, rounds=1, **STILL)
            assert accuracy(again) == 1
            assert again.schema == first.schema
        assert federation.evaluate(first)["test_accuracy"] == 1
        assert federation.check(first.model).ok
    assert "anew" not in caplog.text


def test_one_class_is_enough_for_a_trained_model(first):
    assert accuracy(train(at(animals.rows("one", ["fox"])), first.model, **STILL)) == 1


def test_personal_models_keep_their_classes():
    run = train(at(animals.rows("all")), "logistic", algorithm=Ditto(), **LEARN)
    again = train(at(animals.rows("two", TWO)), run.models["a"], **STILL)
    assert accuracy(again) == 1


def test_a_model_around_a_trained_one_keeps_its_classes(first):
    around = nn.Sequential(first.model, nn.Linear(3, 5), nn.Linear(5, 3))
    assert train(at(animals.rows("two", TWO)), around).schema == first.schema


def test_a_new_head_gets_the_sites_classes_and_keeps_its_scaling(first, caplog):
    model = nn.Sequential(first.model, nn.Linear(3, 2))
    again = train(at(animals.rows("two", TWO)), model, **LEARN)
    assert again.schema == first.schema | {"classes": TWO, "outputs": 2}
    assert accuracy(again) == 1
    assert "new head, so its classes are derived anew" in caplog.text


@pytest.mark.parametrize("whole_run", [False, True])
def test_other_classes_are_derived_anew_with_a_warning(first, whole_run, caplog):
    animals.rows("other")
    file = Path("other.csv")
    file.write_text(file.read_text().replace("cat", "owl").replace("fox", "owl"))
    again = train(at("other.csv"), first if whole_run else first.model)
    assert again.schema["classes"] == ["dog", "owl"]
    assert again.schema["mean"] == first.schema["mean"]
    assert "in this order: dog, owl" in caplog.text


def test_other_columns_are_derived_anew_with_a_warning(first, caplog):
    lines = [[row, row % 7, ["x", "y", "z"][row % 3], TWO[row % 2]] for row in range(60)]
    data = str(table("t.csv", ["height", "age", "coat", "label"], lines))
    with pytest.raises(FedspanError, match="other patients, give the site another name"):
        train(at(data), first.model)
    again = train([site("b", data)], first.model)
    assert again.schema["columns"] == ["age", "height"]
    assert again.schema["classes"] == animals.ANIMALS
    assert "in the column 'height', so the preprocessing of its inputs is derived" in caplog.text


def test_an_unseen_category_is_named(first, caplog):
    lines = [[row, row % 7, "white", TWO[row % 2]] for row in range(60)]
    again = train(at(str(table("t.csv", ["weight", "age", "coat", "label"], lines))), first.model)
    assert again.schema == first.schema
    assert "no input for some in 'coat'" in caplog.text


def test_a_regression_model_keeps_its_objective_and_the_scale_of_its_targets():
    run = train(at(prices()), "logistic", objective="regression", **LEARN)
    with Federation(at(prices())) as federation:
        for model in (run, run.model, Run.load(run.folder).model):
            metrics = federation.evaluate(model)
            assert metrics["test_rmse"] == pytest.approx(run.history[-1]["test_rmse"])
        assert federation.check(run.model).ok
    options = {"out": "again", "resume": True, **STILL}
    train(at(prices("shifted", 5)), run, **options)
    again = train(at(prices("shifted", 5)), Run.load(run.folder), rounds=2, **options)
    assert again.schema == run.schema
    assert "test_rmse" in again.history[1]


def test_a_named_objective_outranks_the_models_own(caplog):
    lines = [[row % 2 + row / 100, row % 2] for row in range(60)]
    data = str(table("t.csv", ["x", "label"], lines))
    run = train(at(data), "logistic", objective="regression")
    again = train(at(data), run.model, objective="classification")
    assert "test_accuracy" in again.history[0]
    assert "target_mean" not in again.schema
    assert "other targets" in caplog.text


def test_a_lost_objective_is_asked_for():
    run = train(at(prices()), "logistic", objective=nn.L1Loss())
    with pytest.raises(FedspanError, match="Pass it again, as objective="):
        train(at(prices()), Run.load(run.folder))


def test_a_run_that_began_as_classification_resumes_as_that():
    run = train(at(blobs(30)), "logistic", objective=lambda x, y: functional.cross_entropy(x, y))
    train(at(blobs(30)), run.model, objective="classification", out="next")
    assert len(train(at(blobs(30)), run.model, rounds=2, out="next", resume=True).history) == 2


def test_a_pickled_model_needs_no_fedspan():
    run = train(at(blobs(30)), nn.Linear(4, 3), objective=lambda x, y: x.square().mean())
    pickled = pickle.dumps(run.model)
    assert b"orchestrator" not in pickled
    assert b"endpoint_functions" not in pickled


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(1, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        steps, self.hidden = self.lstm(x[..., None])
        self.seen = {"steps": [steps]}
        return self.out(steps[:, -1])


def test_a_model_that_has_been_called_trains_like_a_fresh_one():
    called = Recurrent()
    fresh = copy.deepcopy(called)
    called(torch.ones(2, 4))
    assert_same_bits(train(at(blobs(30)), called).model, train(at(blobs(30)), fresh).model)
    assert called.hidden[0].grad_fn is not None


def test_a_fresh_model_takes_buffers_that_were_sized_on_first_use():
    def build():
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model.train())

    with warnings.catch_warnings(action="ignore"):
        warm = build()
        warm(torch.ones(2, 4))
        run = train(at(blobs(30)), warm)
        assert_same_bits(Run.load(run.folder, model=build()).model, run.model)


def test_evaluate_refuses_classes_that_the_model_lacks(first):
    lines = [[row, row % 7, "red", ["owl", "dog"][row % 2]] for row in range(60)]
    data = table("t.csv", ["weight", "age", "coat", "label"], lines)
    with Federation(at(data)) as federation, pytest.raises(FedspanError, match="classes are not"):
        federation.evaluate(first)


def test_an_objective_of_ones_own_follows_the_model_and_its_copies():
    run = train(at(prices()), "logistic", objective=nn.L1Loss(), **LEARN)
    loss = pytest.approx(run.history[-1]["test_loss"])
    assert train(at(prices()), copy.deepcopy(run.model), **STILL).history[0]["test_loss"] == loss
    with Federation(at(prices())) as federation:
        assert federation.evaluate(run)["test_loss"] == loss


class Cloze(Masked):
    pass


def test_a_language_model_with_an_objective_of_ones_own_is_built_for_that():
    model, data = Model("gpt", width=8, layers=1, heads=2), Data(stories("s", 9), window=16)
    run = train(at(data), model, objective=Cloze())
    assert Run.load(run.folder).model.causal is False


def test_the_model_of_a_run_travels_by_name_until_it_is_changed(first, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.training.setup.pack", None)  # so nothing can be pickled
        again = train(at(animals.rows("two", TWO)), first, **STILL)
    assert_same_bits(Run.load(again.folder).model, first.model)
    first.model.append(nn.Tanh())
    changed = train(at(animals.rows("two", TWO)), first)
    assert isinstance(changed.model[-1], nn.Tanh)
    with pytest.raises(FedspanError, match="model of your own"):
        _ = Run.load(changed.folder).model


def test_a_column_that_the_new_sites_leave_blank_changes_nothing(first, caplog):
    lines = [[10 + 10 * (row % 2), row % 7, "", TWO[row % 2]] for row in range(60)]
    again = train(at(table("t.csv", ["weight", "age", "coat", "label"], lines)), first)
    assert again.schema == first.schema
    assert "anew" not in caplog.text


@pytest.mark.slow
def test_images_keep_the_models_size_unless_another_is_asked_for(caplog):
    pooling = nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    animals.pictures("all")
    run = train(at(Data("all", size=4)), pooling)
    assert train(at("all"), run).schema == train(at(Data("all", size=4)), run).schema == run.schema
    assert "anew" not in caplog.text
    assert train(at(Data("all", size=6)), run).schema["shape"] == [3, 6, 6]
    assert "the size that Data asks for" in caplog.text


def test_a_language_model_keeps_its_vocabulary_of_words():
    Path("more.txt").write_text("the owl hunts cars . the dog hunts mice .\n" * 60)
    options = {"window": 8, "tokenizer": "words"}
    model = Model("gpt", width=8, layers=1, heads=2)
    run = train(at(Data(stories("s", 60), **options)), model, objective="causal_lm")
    again = train(at(Data("more.txt", **options)), run)
    assert again.schema == run.schema
    assert "test_perplexity" in again.history[0]
