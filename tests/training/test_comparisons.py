"""Validation, test sites, the pooled baseline, and evaluating several models."""

import json
import math

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import ConcatDataset, TensorDataset

from endpoint_functions.data.loading import opened
from endpoint_functions.objectives import as_objective
from orchestrator import Data, Federation, FedspanError, Site, Training
from orchestrator.algorithms import Algorithm, Alone, FedBN, Learner, Scaffold
from orchestrator.algorithms.pooled import Pooled
from orchestrator.schedules import Buffered, Sync
from tests.faults import Scripted
from tests.helpers import assert_same_bits, blobs, site, small_net, train
from tests.training.toys import Scalar, constant, half_square

pytestmark = pytest.mark.thorough


def loss_on(model, *datasets):
    inputs, labels = (torch.cat(side) for side in zip(*(d.tensors for d in datasets), strict=True))
    return pytest.approx(cross_entropy(model(inputs), labels).item(), rel=1e-5)


def test_validation_metrics_are_those_of_its_rows():
    source = Data((blobs(100), blobs(30, seed=1)), validation=0.2)
    rows = opened(source, as_objective("classification")).parts(source).validation
    with Federation([site("a", source)]) as federation:
        run = federation.train(small_net(), rounds=1)
        again = federation.evaluate(run.model, on="validation")
    record = run.history[0]
    sizes = [record[key] for key in ("samples", "validation_samples", "test_samples")]
    assert sizes == [100 - len(rows), len(rows), 30] and 10 < len(rows) < 30
    expected = loss_on(run.model, TensorDataset(*blobs(100)[rows]))
    for row in (record, record["sites"][0], run.clients[0], again):
        assert row["validation_loss"] == expected
    assert record["test_loss"] == loss_on(run.model, blobs(30, seed=1))


@pytest.mark.parametrize("central", [False, True])
def test_patience_watches_validation_and_never_the_reported_figure(central):
    """The weight moves toward 1, so the validation loss falls while the test loss rises."""
    source = Data((constant(1, 50), constant(-1, 10)), validation=0.2)
    options = {"objective": half_square, "test": constant(-1, 10) if central else None}
    run = train([site("a", source)], Scalar(), rounds=5, patience=1, **options)
    assert len(run.history) == 5
    assert run.history[4]["test_loss"] > run.history[0]["test_loss"]


def two_sites():
    return [site(name, (blobs(20 * n, n), blobs(10, 5 + n))) for n, name in enumerate("ab", 1)]


def test_a_test_site_is_reported_apart_and_changes_nothing():
    outside, executor = (blobs(25, 8), blobs(15, 9)), Scripted()
    options = {"rounds": 2, "algorithm": Scaffold(), "schedule": Sync(quorum=2)}
    plain = train(two_sites(), small_net(), **options)
    sites = [site("far", outside, role="test", executor=executor), *two_sites()]
    run = train(sites, small_net(), **options)
    assert_same_bits(run.model, plain.model)
    assert run.history[1]["test_loss"] == plain.history[1]["test_loss"]
    row = run.site_history[-1]
    assert (row["site"], row["role"], row["samples"], row["test_samples"]) == ("far", "test", 0, 40)
    assert row["test_loss"] == loss_on(run.model, *outside)
    assert (executor.count("train"), run.events) == (0, [])


def test_a_test_site_gets_the_global_model_and_not_one_fitted_to_it():
    class Forgets(Learner):
        def personalize(self, client):
            client.model.apply(lambda part: [p.data.zero_() for p in part.parameters()])

    class Forgetting(Algorithm):
        learner = Forgets()

    outside = blobs(25, 8), blobs(15, 9)
    sites = [*two_sites(), site("far", outside, role="test")]
    run = train(sites, small_net(), algorithm=Forgetting())
    assert run.history[0]["test_loss"] == pytest.approx(math.log(3))
    assert run.site_history[-1]["test_loss"] == loss_on(run.model, *outside)


@pytest.mark.slow
def test_pooled_gets_from_data_functions_what_a_federated_run_gets():
    def drawn(rows):
        return lambda: tuple(
            TensorDataset(torch.randn(n, 4), torch.arange(n) % 3) for n in (rows, 9)
        )

    def loss(**options):
        sites = [site("far", drawn(30), role="test"), site("a", drawn(40)), site("b", drawn(50))]
        run = train(sites, torch.nn.Linear(4, 3), training=Training(lr=1e-30), **options)
        return {row["site"]: row["test_loss"] for row in run.site_history if "test_loss" in row}

    torch.manual_seed(0)
    federated = loss()
    torch.manual_seed(0)
    assert loss(algorithm=Pooled()) == federated and len(federated) == 3


def test_a_test_site_has_no_say_in_the_scaling(tmp_path):
    for name, shift in {"near": 0, "far": 100}.items():
        rows = [f"{row + shift},{row % 2}" for row in range(50)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["dose,label", *rows]))
    alone = train([site("a", "near.csv")], "logistic")
    run = train([site("a", "near.csv"), site("b", "far.csv", role="test")], "logistic")
    assert json.dumps(run.schema) == json.dumps(alone.schema)
    assert run.site_history[1]["test_samples"] == 50


def test_evaluate_scores_all_of_the_data():
    with Federation(two_sites()) as federation:
        found = federation.evaluate(small_net(), on="all")
    every = [blobs(20, 1), blobs(10, 6), blobs(40, 2), blobs(10, 7)]
    assert (found["test_samples"], found["test_loss"]) == (80, loss_on(small_net(), *every))


def test_every_personal_model_is_tried_at_every_site():
    with Federation(two_sites()) as federation:
        run = federation.train(small_net(), rounds=1, algorithm=Alone())
        matrix = federation.evaluate(run.models)
    assert {name: [row["test_loss"] for row in own["sites"]] for name, own in matrix.items()} == {
        name: [loss_on(run.models[name], blobs(10, seed)) for seed in (6, 7)] for name in "ab"
    }


def test_models_that_differ_only_in_frozen_weights_are_told_apart():
    models = {str(seed): small_net(seed) for seed in range(2)}
    for model in models.values():
        model[0].requires_grad_(False)
    with Federation([site("a", (blobs(5), blobs(10, 6)))]) as federation:
        found = federation.evaluate(models)
    assert [own["test_loss"] for own in found.values()] == [
        loss_on(model, blobs(10, 6)) for model in models.values()
    ]


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: ConcatDataset([d])], ids=["held", "read"])
def test_pooled_is_ordinary_training_on_the_union(wrap):
    sites = [
        site(name, (wrap(blobs(20 * n, n)), blobs(10, 5 + n))) for n, name in enumerate("ab", 1)
    ]
    training = Training(lr=0.5, batch_size=60, epochs=3)
    run = train(sites, small_net(), rounds=2, algorithm=Pooled(), training=training)
    model, (inputs, labels) = (
        small_net(),
        map(torch.cat, zip(blobs(20, 1)[:], blobs(40, 2)[:], strict=True)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(6):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())
    record = run.history[1]
    assert (record["clients"], record["samples"], record["steps"]) == (1, 60, 3)
    by_site = {row["site"]: row.get("test_loss") for row in record["sites"]}
    assert by_site == {
        "pooled data": None,
        "a": loss_on(model, blobs(10, 6)),
        "b": loss_on(model, blobs(10, 7)),
    }


@pytest.mark.slow
def test_pooled_resumes_on_local_workers_with_the_federated_runs_schema():
    parts = Data("digits").split(4, "dirichlet:0.5")
    with Federation([Site("a", parts[:2]), Site("b", parts[2:])]) as federation:
        federated = federation.train("mlp", rounds=1)
        unbroken = federation.train("mlp", rounds=2, algorithm=Pooled())
        for rounds in (1, 2):
            run = federation.train("mlp", rounds=rounds, algorithm=Pooled(), out="run", resume=True)
    assert_same_bits(run.model, unbroken.model)
    assert run.schema == federated.schema
    for key in ("samples", "test_samples"):
        assert run.history[1][key] == federated.history[0][key]


@pytest.mark.parametrize(
    ("sites", "options", "message"),
    [
        (lambda: [site("a", blobs(9), role="test")], {}, "none would train"),
        (lambda: [site("a", blobs(9), role="validation")], {}, "role is 'train' or 'test'"),
        (
            lambda: [*two_sites(), site("c", blobs(9), role="test")],
            {"algorithm": Alone()},
            "no one model",
        ),
        (
            lambda: [*two_sites(), site("c", blobs(9), role="test")],
            {"algorithm": FedBN()},
            "at site 'c'",
        ),
        (
            lambda: [Site("a", "digits", endpoint="0" * 32)],
            {"algorithm": Pooled()},
            "is an endpoint",
        ),
        (lambda: [site("a", [blobs(9)]), site("a/0", blobs(9))], {}, "name of a client"),
        (two_sites, {"algorithm": Pooled(), "schedule": Sync(quorum=2)}, "Pooled trains one"),
        (
            lambda: [site(name, Data(blobs(40), validation=0.2)) for name in "ab"],
            {"schedule": Buffered(1), "patience": 2, "test": blobs(9)},
            "no validation=",
        ),
        (two_sites, {"seed": 2**70}, "seed must be below"),
        (two_sites, {"accept_changes": True}, "Add resume=True"),
    ],
)
def test_what_cannot_work_is_refused(sites, options, message):
    with pytest.raises(FedspanError, match=message):
        train(sites(), small_net(batch_norm=True), **options)
