"""What a study looks at: predictions, repeats, validation, test sites and changes."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import metrics as reference

from orchestrator import Data, FedspanError, Run, Training
from orchestrator.storage.contents import Results
from orchestrator.support.formatting import main_metric
from orchestrator.views.plots import compare, plot
from orchestrator.views.report import write_report
from tests.helpers import blobs, site, train


def noisy(seed):
    inputs, labels = blobs(80, seed, classes=2).tensors
    return torch.utils.data.TensorDataset(
        inputs + 4 * blobs(80, seed + 50).tensors[0].sin(), labels
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two rounds with validation and a test site, and a third at another rate."""
    folder = tmp_path_factory.mktemp("study")

    def run(lr, **options):
        sites = [
            site("north", Data((noisy(1), noisy(2)), validation=0.25), workspace=folder / "a"),
            site("abroad", noisy(3), role="test", workspace=folder / "b"),
        ]
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2)
        return train(sites, model, training=Training(lr=lr), out=folder / "run", **options)

    run(0.02, rounds=2)
    return run(0.05, rounds=3, resume=True, accept_changes=True)


def test_predictions_are_drawn_from_the_pooled_test_data(study):
    inputs, y = noisy(2).tensors
    chances = study.model(inputs).softmax(1)[:, 1].detach()
    (axes,) = study.plot("roc").axes
    area = reference.roc_auc_score(y, chances)
    assert reference.auc(*axes.lines[1].get_data()) == pytest.approx(area, abs=0.01)
    assert f"AUROC {area:.3f} (95%" in axes.get_legend().get_texts()[0].get_text()
    written = [int(text.get_text()) for text in study.plot("confusion").axes[0].texts]
    assert written == reference.confusion_matrix(y, chances > 0.5).flatten().tolist()
    drawn = study.plot("calibration").axes[0].lines[1].get_xydata()
    assert drawn.tolist() == [row[:2] for row in study.history[-1]["test_calibration"]]


@pytest.mark.parametrize("kind", ["roc", "calibration", "confusion"])
def test_a_run_without_classes_says_what_a_plot_needs(study, kind):
    results = replace(Results.read(study.folder), history=[{"round": 1, "test_loss": 1.0}])
    with pytest.raises(FedspanError, match="needs held-out data with"):
        plot(results, kind)


@pytest.mark.slow
def test_validation_test_sites_and_changes_are_shown(study):
    legend = study.plot().axes[1].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["validation", "test"]
    card = study._repr_html_()
    assert f"validation <b>{study.history[-1]['validation_accuracy']:.1%}</b>" in card
    assert card.count("test only") == 1
    page = write_report(study.folder, csv=True)[0].read_text()
    changes, faults = page.partition("<h2>Changes</h2>")[2].split("<h2>Faults</h2>")
    assert "0.05" in changes
    assert 'id="faults"' not in faults
    assert page.count("test only, outside the totals") == 1


def test_validation_stands_in_where_nothing_is_tested():
    row = {"validation_loss": 1.0, "validation_mae": 2.0, "validation_samples": 9}
    assert main_metric([row]) == "validation_mae"


def test_repeats_give_their_mean_and_the_deviation_between_them(study):
    results = Results.read(study.folder)

    def repeat(accuracies):
        history = copy.deepcopy(results.history[: len(accuracies)])
        for row, accuracy in zip(history, accuracies, strict=True):
            row["test_accuracy"] = accuracy
        return replace(results, history=history)

    runs = [repeat([0.5, 0.6, 0.9]), repeat([0.3, 0.7, 0.8]), repeat([0.4, 0.4])]
    figure = compare([runs, runs[:1]], ["three", "one"], "test_accuracy", "round")
    (axes,) = figure.axes
    assert axes.lines[0].get_ydata() == pytest.approx([0.4, np.mean([0.6, 0.7, 0.4])])
    band = axes.collections[0].get_paths()[0].vertices
    assert sorted(set(band[band[:, 0] == 1, 1])) == pytest.approx([0.3, 0.5])
    spread = pytest.approx(np.std([0.9, 0.8, 0.4], ddof=1))
    assert [row.pop("personal") for row in figure.table] == [False, False]
    assert all(row.pop("sites") for row in figure.table)
    assert figure.table == [
        {
            "name": "three",
            "metric": "test_accuracy",
            "runs": 3,
            "mean": pytest.approx(0.7),
            "std": spread,
            "rounds": [3, 3, 2],
        },
        {
            "name": "one",
            "metric": "test_accuracy",
            "runs": 1,
            "mean": 0.9,
            "std": None,
            "rounds": [3],
        },
    ]
    listed = {row["metric"] for row in compare([runs], None, None, "bytes").table}
    assert {"train_loss", "validation_loss", "test_auroc"} < listed
    assert Run.compare({"twice": [study, study], "once": study}).table[0]["runs"] == 2
