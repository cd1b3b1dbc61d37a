"""The manual's MOON and FedProto, against loops written from the papers."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from orchestrator import Algorithm, FedspanError, Learner, Privacy, Site, Training
from tests.cli.commands import write
from tests.helpers import blobs, site, train
from tests.locked.clinics import agree_on
from tests.locked.conftest import open_clinics  # noqa: F401
from tests.locked.test_runs import locked_run
from tests.secure.traffic import watched_sites

PAGE = Path(__file__).parents[2] / "docs/how-to/own-algorithm.md"
DATA = [blobs(size, seed, classes=10) for seed, size in enumerate((24, 36, 12))]
ROUNDS, RATE, BATCH = 3, 0.2, 12


@pytest.fixture
def manual():
    names = {"Algorithm": Algorithm, "Learner": Learner, "__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[2:]:
        exec(block.partition("with Federation")[0], names)
    return names


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 10))


def training(**options):
    return Training(**{"lr": RATE, "batch_size": BATCH, "shuffle": False, **options})


def steps(model, data, loss):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for inputs, labels in torch.utils.data.DataLoader(data, BATCH):
        optimizer.zero_grad()
        features = model[1](model[0](inputs))
        (
            functional.cross_entropy(model[2](features), labels) + loss(inputs, labels, features)
        ).backward()
        optimizer.step()


def moon_by_hand():
    shared = network()
    previous = [shared] * len(DATA)
    for _ in range(ROUNDS):
        trained = [copy.deepcopy(shared) for _ in DATA]
        for own, last, data in zip(trained, previous, DATA, strict=True):

            def contrast(inputs, labels, features, others=(shared, last)):
                near, far = (
                    (functional.cosine_similarity(features, m[:2](inputs).detach()) / 0.5).exp()
                    for m in others
                )
                return -(near / (near + far)).log().mean()

            steps(own, data, contrast)
        previous, shared = trained, network()
        pairs = list(zip(trained, DATA, strict=True))
        shared.load_state_dict(
            {n: sum(m.state_dict()[n] * len(d) / 72 for m, d in pairs) for n in shared.state_dict()}
        )
    return shared.state_dict()


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-5),
        ({"batch_size": 4, "accumulate": 3}, 1e-5),
        ({"precision": "bf16"}, 2e-2),
        pytest.param({"processes": 2}, 1e-5, marks=pytest.mark.slow),
    ],
)
def test_moon(manual, options, tolerance):
    here = Site("a", DATA, workers=1) if "processes" in options else site("a", DATA)
    run = train(
        [here], network(), rounds=ROUNDS, algorithm=manual["Moon"](), training=training(**options)
    )
    torch.testing.assert_close(run.model.state_dict(), moon_by_hand(), rtol=0, atol=tolerance)
    plain = train([site("a", DATA)], network(), rounds=ROUNDS, training=training())
    assert (plain.model[0].weight - run.model[0].weight).abs().max() > 1e-3


def test_fedproto(manual):
    models, means = [network() for _ in DATA], None
    for _ in range(ROUNDS):
        seen = []

        def pull(inputs, labels, features, means=means, seen=seen):
            seen += zip(labels.tolist(), features.detach(), strict=True)
            return 0 if means is None else functional.mse_loss(features, means[labels])

        for model, data in zip(models, DATA, strict=True):
            steps(model, data, pull)
        means = torch.stack(
            [torch.stack([f for c, f in seen if c == n]).mean(0) for n in range(10)]
        )
    options = {"rounds": ROUNDS, "training": training(batch_size=6, accumulate=2)}
    run = train([site("a", DATA)], network(), algorithm=manual["FedProto"](), **options)
    for found, expected in zip(run.models.values(), models, strict=True):
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


TALLY = """
import torch
from orchestrator import Algorithm, Learner

class Tally(Learner):
    sends = {"model": "weights", "tally": {"sizes": (2, 500)}}
    summed = {"tally"}

    def train(self, client):
        sizes = torch.rand(2, 500, dtype=torch.float64)
        sizes[0, 0] = client.samples
        return super().train(client) | {"tally": {"sizes": sizes}}

class Rule(Algorithm):
    learner = Tally()

    def step(self, round, update):
        round.notes["total"] = float(update.tensors["tally"]["sizes"][0, 0])
        return update.tensors["model"]
"""


def rule():
    exec(TALLY, names := {"__name__": "__main__"})
    return names["Rule"]()


@pytest.mark.parametrize("options", [{}, {"secure_sum": True}, {"compression": "int4"}])
def test_a_message_is_summed_masked_and_counted(options):
    sites, executors = watched_sites(DATA)
    record = train(sites, network(), algorithm=rule(), **options).history[0]
    plain = train(watched_sites(DATA)[0], network(), **options).history[0]
    assert record["total"] == 72
    assert record["bytes_up"] - plain["bytes_up"] > 3 * 3000
    if "secure_sum" in options:
        assert abs(executors[0].files()[-1]["update/tally/sizes"]).mean() > 2**55


def test_a_locked_site_sends_the_message_that_its_approved_learner_declares(open_clinics):  # noqa: F811
    write("tally.py", TALLY)
    agree_on(open_clinics(300, 200), 'model = "logistic"\nalgorithm = "tally.py:Rule"')
    from tally import Rule

    record = locked_run(algorithm=Rule(), rounds=1).history[0]
    assert record["total"] == record["samples"]


def test_a_message_of_another_shape_is_its_clients_failure():
    algorithm = rule()
    algorithm.learner.sends = {"model": "weights", "tally": {"sizes": (500,)}}
    with pytest.raises(FedspanError, match=r"'sizes' is .* \[2, 500\] but must be .* \[500\]"):
        train([site("a", DATA)], network(), algorithm=algorithm)


def test_scalars_count_in_the_bytes():
    class Numbers(Learner):
        def train(self, client):
            client.scalars |= {f"p{i}": i / 7 for i in range(500)}
            return super().train(client)

    algorithm = Algorithm()
    algorithm.learner = Numbers()
    plain, more = (
        train([site("a", DATA)], network(), algorithm=a) for a in (Algorithm(), algorithm)
    )
    assert more.history[0]["bytes_up"] - plain.history[0]["bytes_up"] == 8 * 500


@pytest.mark.parametrize("sends", [{}, {"a": {}}, {"a": {"b": 3}}, {"model": {"b": (3,)}}])
def test_a_wrong_declaration_is_refused(sends):
    algorithm = rule()
    algorithm.learner.sends = sends
    with pytest.raises(FedspanError, match=r"learner sends .*\(10, 16\)"):
        train([site("a", DATA)], network(), algorithm=algorithm)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"privacy": Privacy(epsilon=3)}, "would have no noise"),
        ({"training": Training(loop=lambda model, batches, optimizer: 0)}, "never be called"),
        ({"training": Training(accumulate=2), "objective": "survival"}, "only a part"),
    ],
)
def test_a_loss_that_could_not_hold_is_refused_before_round_1(manual, options, words):
    sites, executors = watched_sites(DATA)
    with pytest.raises(FedspanError, match=words):
        train(sites, network(), algorithm=manual["Moon"](), **options)
    assert not executors[0].requests


@pytest.mark.parametrize("message", [torch.ones(3), {"a": [1.0, 2, 3]}])
def test_a_message_that_is_not_tensors_by_name_is_named(message):
    class Loose(Learner):
        sends = {"m": {"a": (3,)}}  # noqa: RUF012

        def train(self, client):
            return {"m": message}

    algorithm = Algorithm()
    algorithm.learner = Loose()
    with pytest.raises(FedspanError, match="'m' must be a dict of tensors by name"):
        train([site("a", DATA)], network(), algorithm=algorithm)
