"""Whole runs on files: federated training gains what pooled training does."""

import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Data, Model, Training
from orchestrator.cli.invocation import Invocation
from orchestrator.cli.options import Flags
from tests.data.opening import picture, write
from tests.helpers import site, train
from tests.workloads import samples

pytestmark = pytest.mark.slow


def final(clients, model, metric, objective="classification", rounds=5, **training):
    sites = [site(f"s{i}", clients[i::2]) for i in range(min(2, len(clients)))]
    options = {"objective": objective, "rounds": rounds, "evaluate_every": rounds}
    return train(sites, model, training=Training(**training), **options).history[-1][
        f"test_{metric}"
    ]


def assert_gains_like_pooled(data, by, constant, margin, *arguments, **options):
    """Pooled training must gain `margin`, so that the comparison means something."""
    pooled = final([data], *arguments, **options) - constant
    federated = final(data.split(4, by), *arguments, **options) - constant
    assert pooled / margin >= 1
    assert federated / pooled >= 0.9


def save_tumours(path, part=slice(None)):
    """As a German spreadsheet saves them."""
    tumours = load_breast_cancer()
    with write(path, "").open("w", encoding="utf-8-sig", newline="") as file:
        rows = csv.writer(file, delimiter=";")
        rows.writerows([["Biopsies"], [], [*tumours.feature_names, "Diagnosis"]])
        for x, y in zip(tumours.data[part], tumours.target[part], strict=True):
            rows.writerow([*(str(value).replace(".", ",") for value in x), tumours.target_names[y]])
    return max(tumours.target.mean(), 1 - tumours.target.mean())


@pytest.mark.parametrize("model", ["logistic", "svm", "mlp"])
def test_classification_from_a_csv(tmp_path, model):
    constant = save_tumours(tmp_path / "a.csv")
    data = Data(tmp_path / "a.csv", holdout=0.3)
    assert_gains_like_pooled(data, "dirichlet:1", constant, 0.3, model, "accuracy", lr=0.1)


@pytest.mark.parametrize("suffix", ["", ".npz", ".pt"])
def test_classification_from_images(tmp_path, suffix):
    digits, path = load_digits(), tmp_path / f"scans{suffix}"
    images, labels = (digits.images[:600] * 15).astype(np.uint8), digits.target[:600]
    if suffix == ".npz":
        np.savez(path, images=images, labels=labels)
    elif suffix == ".pt":
        torch.save((torch.tensor(images), torch.tensor(labels)), path)
    else:
        for i, (image, label) in enumerate(zip(images, labels, strict=True)):
            picture(path / str(label) / f"{i}.png", image)
    model = Model("mlp", hidden=32)
    assert_gains_like_pooled(
        Data(path, holdout=0.3),
        "dirichlet:1",
        0.1,
        0.8,
        model,
        "accuracy",
        rounds=8,
        epochs=2,
        lr=0.3,
    )


def save_progression(folder):
    folder.mkdir(exist_ok=True)
    patients = load_diabetes(scaled=False)
    columns = dict(zip(patients.feature_names, patients.data.T, strict=True))
    table = pa.table({"target": patients.target, **columns})
    pq.write_table(table[:300], folder / "train.parquet")
    pq.write_table(table[300:], folder / "test.parquet")
    return np.sqrt(np.mean((patients.target[300:] - patients.target[:300].mean()) ** 2))


@pytest.mark.parametrize("model", ["logistic", "svm"])
def test_regression_from_parquet(tmp_path, model):
    constant = save_progression(tmp_path)
    arguments = model, "rmse", "regression"
    assert_gains_like_pooled(
        Data(tmp_path), "quantity:2", constant, -15, *arguments, epochs=3, lr=0.05
    )


def test_multilabel_from_images_with_a_csv_of_findings(tmp_path):
    data = Data(samples.findings(tmp_path), group="patient", holdout=0.3)
    always = 2 * 0.35 / 1.35  # the best constant F1: claim every finding
    assert_gains_like_pooled(
        data, "iid", always, 0.4, "logistic", "f1", "multilabel", epochs=2, lr=0.1
    )


def test_multilabel_with_a_torchvision_model(tmp_path):
    data = Data(samples.findings(tmp_path, 200), group="patient", holdout=0.3)
    small = Model("mobilenet_v2", inverted_residual_setting=[[1, 8, 1, 2]])
    arguments = small, "auroc", "multilabel"
    assert_gains_like_pooled(data, "iid", 0.5, 0.45, *arguments, epochs=2, batch_size=12, lr=0.1)


def test_a_users_model_and_loss_on_dict_samples():
    class Net(nn.Linear):
        def forward(self, left, right):
            return super().forward(torch.cat([left, right], 1))[:, 0]

    torch.manual_seed(0)
    x = torch.randn(80, 2)
    records = [{"left": a[:1], "right": a[1:], "target": a[0] - 2 * a[1]} for a in x]
    plain = TensorDataset(x, x[:, 0] - 2 * x[:, 1])
    for data, model in (
        (records, Net(2, 1)),
        (plain, nn.Sequential(nn.Linear(2, 1), nn.Flatten(0))),
    ):
        run = train(
            [site("a", Data(data))],
            model,
            objective=nn.MSELoss(),
            training=Training(epochs=20, lr=0.1),
        )
        assert next(run.model.parameters()).flatten().tolist() == pytest.approx([1, -2], abs=0.01)


def run_experiment(name, folder):
    """The file in the docs, with its sites in this process."""
    text = (Path(__file__).parents[2] / "docs/experiments" / name).read_text()
    with Invocation.of(Flags(write(folder / name, text))).opened() as (_, plan):
        settings = {key: value for key, value in vars(plan).items() if key != "sites"}
        return train([site(each.name, each.data) for each in plan.sites], **settings).history[-1]


def test_the_classification_experiment(tmp_path):
    save_tumours(tmp_path / "north/biopsies.csv", slice(300))
    save_tumours(tmp_path / "south/biopsies.csv", slice(300, None))
    assert run_experiment("classification.toml", tmp_path)["test_accuracy"] > 0.9


def test_the_regression_experiment(tmp_path):
    constant = save_progression(tmp_path / "progression")
    assert run_experiment("regression.toml", tmp_path)["test_rmse"] < 0.8 * constant


def test_the_multilabel_experiment(tmp_path):
    samples.findings(tmp_path / "xrays")
    assert run_experiment("multilabel.toml", tmp_path)["test_f1"] > 0.9
