"""A job is JSON, and only what the user wrote travels as code."""

import hashlib
import json
import pickle

import pytest
import torch

from endpoint_functions.job.description import read_site, site_to_json
from endpoint_functions.job.parts import SiteSetup
from endpoint_functions.objectives import OBJECTIVES, as_objective
from orchestrator import Data, Federation, FedspanError, Learner, Model, Training
from orchestrator.algorithms import ALGORITHMS, FedProx, Scaffold
from tests.faults import Scripted, is_training
from tests.helpers import blobs, site, small_net, train


def setup_with(**parts):
    plain = {"training": Training(), "objective": as_objective("regression"), "learner": Learner()}
    return SiteSetup(**plain | parts, clients=Data("digits").split(2), first_client=0, device=None)


def through_json(setup):
    description, code = site_to_json(setup)
    assert code == []
    return read_site(json.loads(json.dumps(description)), load_code=None)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_built_in_learner_travels_by_name(name):
    learner = ALGORITHMS[name]().learner
    arrived = through_json(setup_with(learner=learner)).learner
    assert (type(arrived), vars(arrived)) == (type(learner), vars(learner))


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_built_in_objective_travels_by_name(name):
    arrived = through_json(setup_with(objective=as_objective(name))).objective
    assert repr(arrived) == repr(as_objective(name))


def test_training_and_data_arrive_equal():
    training = Training(optimizer="adam", optimizer_options={"betas": (0.8, 0.9)}, steps=3)
    arrived = through_json(setup_with(training=training))
    assert (arrived.training, arrived.clients) == (training, Data("digits").split(2))


def test_a_built_in_part_that_the_user_has_changed_is_code():
    learner = Learner()
    learner.personal = True
    assert site_to_json(setup_with(learner=learner))[1] == [learner]


@pytest.mark.slow
def test_built_in_parts_unpickle_nothing_at_the_site(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("something was unpickled")

    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, refuse)
    executor = Scripted()
    with Federation([site("a", Data("digits").split(2), executor=executor)]) as federation:
        run = federation.train(Model("mlp"), rounds=2, algorithm=Scaffold(), compression="int8")
        assert federation.check("cnn").ok
    assert run.history[1]["test_loss"] < run.history[0]["test_loss"]
    parts = {part for each in executor.requests for part in each.get("task", {}).get("setup", ())}
    assert parts == {"site", "job", "frozen", "fingerprints"}


def test_the_users_code_is_named_by_its_sha256(tmp_path):
    seen = {}

    def look(request, run):
        answer = run(request)
        if is_training(request):
            seen.update(
                {path.name: path.read_bytes() for path in tmp_path.glob("w/*/blobs/code-*")}
            )
        return answer

    sites = [site("a", blobs(20), executor=Scripted(look), workspace=tmp_path / "w")]
    train(sites, small_net(), algorithm=FedProx())
    assert len(seen) == 2  # the data, and the model
    assert list(seen) == [f"code-{hashlib.sha256(code).hexdigest()}" for code in seen.values()]


def test_a_named_model_that_a_site_builds_differently_is_refused(monkeypatch):
    monkeypatch.setattr(
        "endpoint_functions.job.description.build_model", lambda *_: torch.nn.Linear(64, 10)
    )
    with pytest.raises(FedspanError, match=r"the mlp that it builds differs.*same version"):
        train([site("a", "digits")], "mlp")


SCRIPT = """
from torch import nn
from orchestrator import Learner

calls = []

class Net(nn.Linear):
    def forward(self, inputs):
        calls.append("model")
        return super().forward(inputs)

def loop(model, batches, optimizer):
    calls.append("loop")
    model(next(iter(batches))[0])

class Counting(Learner):
    def train(self, client):
        groups = super().train(client)
        assert calls == ["loop", "model"], calls
        return groups
"""


def test_a_scripts_global_is_one_object_for_its_loop_learner_and_model():
    script = {"__name__": "__main__"}
    exec(SCRIPT, script)
    algorithm = FedProx(mu=0)
    algorithm.learner = script["Counting"]()
    training = Training(loop=script["loop"])
    run = train([site("a", blobs(8))], script["Net"](4, 3), algorithm=algorithm, training=training)
    assert run.events == []
