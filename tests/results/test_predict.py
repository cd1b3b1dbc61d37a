"""`predict` on held-out files gives the figures that the run reported."""

import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from rapidfuzz.distance import Levenshtein
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from orchestrator import Data, FedspanError, Model, Objective, Run, Training
from orchestrator.algorithms import Alone
from tests.helpers import blobs, site, train
from tests.results import animals
from tests.workloads import networks, samples

ADAM = Training(optimizer="adam", lr=0.03, batch_size=8)


def trained(data, model="logistic", **options):
    run = train([site("a", data)], model, **{"training": ADAM, "rounds": 2} | options)
    return run, run.history[-1]


def assert_scores_as_reported(predictions, labels, record):
    pairs = list(zip(predictions, labels, strict=True))
    accuracy = np.mean([row["prediction"] == label for row, label in pairs])
    assert 0.4 < accuracy < 1
    assert accuracy == pytest.approx(record["test_accuracy"])
    loss = -np.mean([np.log(row["probabilities"][label]) for row, label in pairs])
    assert loss == pytest.approx(record["test_loss"], rel=1e-3)


def mislabel(folder):
    """So that no model scores 100%."""
    for file in sorted(Path(folder, "cat").iterdir())[:3]:
        file.rename(Path(folder, "fox", file.name))


def read_rows(file):
    with Path(file).open(newline="") as lines:
        return list(csv.DictReader(lines))


def patients(path, count, seed):
    draw, lines = random.Random(seed), []
    for _ in range(count):
        age, ward = draw.gauss(60, 15), draw.choice(["north", "south", "NA"])
        ill = age + 20 * (ward == "north") + draw.gauss(0, 12) > 66
        lab = draw.choice(["", "?", round(draw.gauss(5, 1), 2)])
        lines.append([round(age), lab, ward, "ill" if ill else "well"])
    return samples.table(path, ["age", "lab", "ward", "label"], lines)


@pytest.mark.parametrize("model", ["logistic", Model("mlp", outputs=1)])
def test_a_table_with_gaps_in_another_order_and_without_its_label(model):
    data = Data(patients("a.csv", 200, 0), test=patients("b.csv", 70, 1), missing="mean")
    run, record = trained(data, model)
    rows = read_rows("b.csv")
    predictions = Run.load(run.folder).predict("b.csv")
    assert_scores_as_reported(predictions, [row["label"] for row in rows], record)
    lines = [[row["ward"].upper(), row["lab"], row["age"]] for row in rows]
    other = samples.table("c.tsv", ["Ward", "Lab", "Age"], lines, delimiter="\t")
    assert run.predict(other) == predictions


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (nn.Linear(5, 1), nn.BCEWithLogitsLoss()),
        (nn.Sequential(nn.Linear(5, 1), nn.Sigmoid()), nn.BCELoss()),
        (nn.Sequential(nn.Linear(5, 2), nn.LogSoftmax(1)), nn.NLLLoss()),
        (nn.Linear(5, 2), lambda output, target: functional.cross_entropy(output, target)),
    ],
)
def test_a_loss_of_ones_own(model, loss):
    data = Data(patients("a.csv", 200, 0), test=patients("b.csv", 70, 1), missing="mean")
    run, record = trained(data, model, objective=loss)
    labels = [row["label"] for row in read_rows("b.csv")]
    assert_scores_as_reported(Run.load(run.folder, model).predict("b.csv"), labels, record)


@pytest.mark.slow
def test_fractions_under_a_binary_loss_are_predicted_as_probabilities():
    file = samples.table("a.csv", ["x", "label"], [[-1, 0.1], [1, 0.7]] * 40)
    run, _ = trained(file, nn.Linear(1, 1), objective=nn.BCEWithLogitsLoss(), rounds=20)
    found = [row["probabilities"]["1"] for row in run.predict(file)[:2]]
    assert found == pytest.approx([0.1, 0.7], abs=0.03)


def test_survival_gives_risks_in_the_order_that_the_run_scored():
    draw = np.random.default_rng(0)
    for name in ("a.csv", "b.csv"):
        lines = [
            [x, draw.exponential(np.exp(-x)), int(draw.random() < 0.8)]
            for x in draw.normal(size=60)
        ]
        samples.table(name, ["x", "days", "died"], lines)
    data = Data("a.csv", test="b.csv", time="days", event="died")
    run, record = trained(data, objective="survival")
    risks = np.array([row["prediction"] for row in run.predict("b.csv")])
    _, days, died = np.array(lines).T
    comparable = (days[:, None] < days) & (died[:, None] == 1)
    assert (risks[:, None] > risks)[comparable].mean() == pytest.approx(record["test_c_index"])


@pytest.mark.slow
def test_an_agent_gives_its_best_action():
    data = Data("CartPole-v1", episodes=1)
    run, _ = trained(data, objective="dqn", training=Training(steps=2))
    seen = torch.randn(9, 4)
    assert [row["prediction"] for row in run.predict(seen)] == run.model(seen).argmax(1).tolist()


def test_a_row_is_scaled_by_the_training_data_and_an_unseen_category_marks_nothing():
    run, _ = trained(Data(patients("a.csv", 100, 0), holdout=0, missing="mean"))
    ages = np.array([float(row["age"]) for row in read_rows("a.csv")])
    [found] = run.predict(samples.table("new.csv", ["age", "lab", "ward"], [[90, "", "west"]]))
    inputs = torch.zeros(1, *run.schema["shape"])
    inputs[0, 0] = (90 - ages.mean()) / ages.std()
    expected = dict(zip(["ill", "well"], run.model(inputs).softmax(1)[0].tolist(), strict=True))
    assert found["probabilities"] == pytest.approx(expected, abs=1e-5)


def test_a_table_that_lacks_a_column_is_refused():
    run, _ = trained(Data(patients("a.csv", 60, 0), missing="mean"))
    with pytest.raises(FedspanError, match="'lab'"):
        run.predict(samples.table("new.csv", ["age", "ward"], [[90, "north"]]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [animals.pictures, animals.clips])
def test_folders_of_images_and_clips(kind):
    kind("train")
    kind("test", seed=1)
    mislabel("test")
    run, record = trained(Data("train", test="test"), training=Training(lr=0.003, batch_size=8))
    predictions = run.predict("test")
    labels = [Path(row["sample"]).parent.name for row in predictions]
    assert_scores_as_reported(predictions, labels, record)


def test_texts():
    animals.texts("train")
    animals.texts("test", seed=1)
    file = Path("test.jsonl")
    file.write_text(file.read_text().replace('"cat"', '"fox"', 4))
    run, record = trained(Data("train.jsonl", test=file, text="text"))
    rows = list(map(json.loads, file.read_text().splitlines()))
    predictions = run.predict(file)
    assert_scores_as_reported(predictions, [row["label"] for row in rows], record)
    assert run.predict([row["text"] for row in rows]) == predictions


@pytest.mark.parametrize("shape", [(4,), (1, 2, 2)])
def test_arrays(shape):
    for name, seed in (("train", 0), ("test", 1)):
        x, y = blobs(90, seed).tensors
        y[:9] = 0
        np.savez(name, x=50 + 9 * x.view(-1, *shape).numpy(), y=y.numpy())
    run, record = trained(Data("train.npz", test="test.npz"))
    assert_scores_as_reported(run.predict("test.npz"), map(str, y.tolist()), record)


def test_datasets_and_tensors():
    x, y = blobs(90, 1).tensors
    y[:9] = 0
    run, record = trained((blobs(90), TensorDataset(x, y)))
    assert_scores_as_reported(run.predict(x), map(str, y.tolist()), record)
    assert run.predict(TensorDataset(x, y)) == run.predict(TensorDataset(x)) == run.predict(x)
    with pytest.raises(FedspanError, match="not trained on files"):
        run.predict("new.csv")
    with pytest.raises(FedspanError, match="one sample"):
        run.predict(x[0])


def test_regression_is_in_the_targets_own_units():
    draw = np.random.default_rng(0)
    for name in ("a.csv", "b.csv"):
        lines = [[x, 5000 + 300 * x + draw.normal(0, 50)] for x in draw.uniform(0, 9, 60)]
        samples.table(name, ["size", "price"], lines)
    run, record = trained(Data("a.csv", test="b.csv"), objective="regression")
    errors = [
        row["prediction"] - y for row, (_, y) in zip(run.predict("b.csv"), lines, strict=True)
    ]
    assert np.abs(errors).mean() == pytest.approx(record["test_mae"], rel=1e-4)


def test_tags():
    data = Data(samples.findings("a", 90), test=samples.findings("b", 30), group="patient")
    run, record = trained(data, objective="multilabel", training=Training(lr=0.01), rounds=1)
    guessed = [set(row["prediction"]) for row in run.predict(Data("b/findings.csv"))]
    actual = [set(row["findings"].split("|")) - {""} for row in read_rows("b/findings.csv")]
    right = sum(len(one & other) for one, other in zip(guessed, actual, strict=True))
    assert 0 < 2 * right / sum(map(len, guessed + actual)) == pytest.approx(record["test_f1"])


def test_masks():
    run, record = trained(samples.voc("v", 24), networks.small_segmenter, objective="segmentation")
    predictions = run.predict([f"v/JPEGImages/{row:03}.jpg" for row in range(18, 24)])
    guessed = np.stack([row["prediction"] for row in predictions])
    actual = np.stack([Image.open(f"v/SegmentationClass/{row:03}.png") for row in range(18, 24)])
    assert (guessed == actual)[actual != 255].mean() == pytest.approx(record["test_accuracy"])
    areas = np.bincount(guessed[0].ravel(), minlength=3) / 32**2
    assert list(predictions[0]["areas"].values()) == areas.tolist()


@pytest.mark.slow
def test_boxes_have_their_classes_names():
    run, _ = trained(samples.voc("v", 24), networks.small_faster_rcnn, objective="detection")
    pixels = np.array(Image.open("v/JPEGImages/020.jpg"))
    [expected] = run.model([torch.from_numpy(pixels).permute(2, 0, 1) / 255])
    [found] = run.predict("v/JPEGImages/020.jpg")
    boxes = torch.tensor([box["box"] for box in found["prediction"]])
    torch.testing.assert_close(boxes, expected["boxes"])
    names = [[None, "blue", "red"][label] for label in expected["labels"]]
    assert [box["class"] for box in found["prediction"]] == names != []


@pytest.mark.slow
def test_transcripts():
    model, options = Model("deepspeech", width=8, layers=1), {"training": Training(lr=0.0)}
    run, record = trained(
        samples.common_voice("v", 24), model, objective="speech_recognition", **options
    )
    lines = Path("v/test.tsv").read_text().splitlines()[1:]
    said = [line.split("\t")[2].lower().rstrip(".") for line in lines]
    heard = [row["prediction"] for row in run.predict("v/test.tsv")]
    assert any(heard)
    errors = sum(Levenshtein.distance(*pair) for pair in zip(heard, said, strict=True))
    assert errors / len("".join(said)) == pytest.approx(record["test_cer"])


def test_a_language_model_is_refused():
    model = Model("gpt", width=8, layers=1, heads=2)
    run, _ = trained(Data(samples.stories("s", 9), window=16), model, objective="causal_lm")
    with pytest.raises(FedspanError, match="language model has no one prediction"):
        run.predict("s")


class Reconstruction(Objective):
    def loss(self, model, batch):
        return functional.mse_loss(model(batch[0]), batch[0])


def test_an_objective_of_ones_own_gives_the_models_outputs():
    run, _ = trained(blobs(30), nn.Linear(4, 4), objective=Reconstruction())
    inputs = torch.ones(1, 4)
    assert run.predict(inputs) == [{"sample": "1", "prediction": run.model(inputs)[0].tolist()}]


def test_a_model_left_in_training_mode_predicts_without_dropout():
    run, _ = trained(blobs(30), nn.Sequential(nn.Dropout(), nn.Linear(4, 3)))
    expected = run.predict(torch.ones(9, 4))
    run.model.train()
    assert run.predict(torch.ones(9, 4)) == expected
    assert run.model[0].training


def test_each_client_predicts_with_its_own_model():
    run = train([site("a", blobs(30)), site("b", blobs(30, 1))], "logistic", algorithm=Alone())
    inputs = torch.ones(1, 4)
    [found] = run.predict(inputs, client="b")
    expected = run.models["b"](inputs).softmax(1)[0].tolist()
    assert list(found["probabilities"].values()) == pytest.approx(expected)
    for client, cause in ((None, "each client has its own model"), ("c", "no client is named")):
        with pytest.raises(FedspanError, match=cause):
            run.predict(inputs, client=client)


@pytest.mark.parametrize(
    ("case", "source"),
    [("table", "visits.csv"), ("own-loss", None), ("images", "pictures")],
)
def test_a_run_of_the_first_release_predicts(case, source):
    stored = Path(__file__).parents[1] / "storage/stored/release-0.1"
    run = Run.load(shutil.copytree(stored / "stopped" / case / "run", "run"))
    first = run.predict(stored / source if source else torch.ones(1, 4))[0]
    assert list(first["probabilities"]) == run.schema["classes"]
    assert sum(first["probabilities"].values()) == pytest.approx(1)


@pytest.mark.slow
def test_a_lightning_module_predicts_through_forward():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def forward(self, x):
            return self.layer(x)

        def training_step(self, batch, index):
            return functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    run, inputs = train([site("a", blobs(30))], Module()), torch.ones(1, 4)
    expected = run.model(inputs).softmax(1)[0].tolist()
    assert list(run.predict(inputs)[0]["probabilities"].values()) == pytest.approx(expected)
    exported = torch.export.load(run.export("export") / "model.pt2").module()
    torch.testing.assert_close(exported(inputs), run.model(inputs))


def test_what_a_file_leaves_open_is_read_as_in_training():
    rows = "1.250\tSüd\tnein\n980\tNord\tnein\n12.400\tSüd\tja\n9.900\tNord\tja\n" * 10
    Path("old.tsv").write_text(rows, "cp1252")
    options = {"decimal": ",", "encoding": "cp1252", "header": ["cost", "ward", "label"]}
    run = Run.load(trained(Data("old.tsv", **options))[0].folder)
    expected = run.predict([{"cost": 12400, "ward": "Süd"}] * 2)
    Path("alike.tsv").write_text("12.400\tSüd\t?\n" * 2, "cp1252")
    Path("other.csv").write_text("ward,cost\n" + "Süd,12400.0\n" * 2, "utf-8")
    assert run.predict("alike.tsv") == run.predict("other.csv") == expected
    Path("either.csv").write_text("ward,cost\nNord,12.400\n")
    with pytest.raises(FedspanError, match="decimal="):
        run.predict("either.csv")


def test_an_input_that_is_lost_is_named_and_no_cell(caplog):
    Path("old.csv").write_text("age,ward,label\n" + "30,north,a\n60,south,b\n" * 10)
    run, _ = trained("old.csv")
    caplog.clear()
    run.predict([{"age": None, "ward": "North"}, {"age": 41, "ward": "south"}])
    assert not caplog.text
    run.predict([{"age": "NA", "ward": "SECRET"}])
    assert "every cell of 'age' is missing" in caplog.text
    assert "some values of 'ward' are none of the categories" in caplog.text
    assert "secret" not in caplog.text.lower()


def test_prepare_is_not_skipped_without_a_word(caplog):
    def in_years(frame):
        return frame.assign(age=frame.age / 12)

    Path("months.csv").write_text("age,label\n" + "360,a\n720,b\n" * 10)
    Path("years.csv").write_text("age\n" + "30\n60\n" * 10)
    run, _ = trained(Data("months.csv", prepare=in_years))
    with pytest.raises(FedspanError, match=r"Data\(path, prepare=\.\.\.\), or prepare=False"):
        run.predict("months.csv")
    expected = run.predict(Data("months.csv", prepare=in_years))
    assert run.predict(Data("years.csv", prepare=False)) == expected
    assert "went through prepare" not in caplog.text
    assert run.predict([{"age": 30}, {"age": 60}] * 10) == expected
    assert "went through prepare" in caplog.text
