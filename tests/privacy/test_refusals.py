"""What cannot be private is refused: before round 1, and by the site if it is asked anyway."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from endpoint_functions.models.batch_norm import in_form
from endpoint_functions.train.private.refusals import refuse_model
from orchestrator import Algorithm, Federation, FedspanError, Learner, Privacy, Run, Training
from orchestrator import algorithms as a
from orchestrator.schedules import Sync
from orchestrator.session.session import Session
from orchestrator.training import preparation
from orchestrator.training.config import RunConfig
from tests.cli.commands import experiment
from tests.faults import Scripted, is_training, kind_of
from tests.helpers import blobs, site, small_net, train
from tests.locked.clinics import fedspan

pytestmark = pytest.mark.slow  # importing Opacus alone takes seconds


def loop(model, batches, optimizer):
    pass


BY_THE_SITE_TOO = [
    ("sample", {"training": Training(loop=loop)}, "your own loop.*Leave out loop"),
    ("sample", {"training": Training(seconds=1)}, "seconds.*Give steps or epochs"),
    ("sample", {"training": Training(precision="fp16")}, "fp16.*Use 'bf16'"),
    ("sample", {"training": Training(max_samples=1)}, "max_samples.*Give steps"),
    ("sample", {"training": Training(shuffle=False)}, "shuffle=False"),
    ("sample", {"training": Training(compile=True)}, "compile"),
    ("sample", {"training": Training(optimizer="lbfgs")}, "LBFGS.*Use 'sgd'"),
    ("sample", {"training": Training(processes=2)}, "processes or nodes"),
    ("sample", {"model": small_net(batch_norm=True)}, "'1' is a BatchNorm1d.*nn.GroupNorm"),
    ("sample", {"algorithm": a.QFedAvg()}, "training (loss|samples).*FedAvg"),
    ("sample", {"algorithm": a.Pooled()}, "[Pp]ool.*FedAvg"),
    ("group", {}, "group='patient'"),
    ("client", {"training": Training(seconds=1)}, "seconds"),
    ("client", {"training": Training(evaluate_local=True)}, "evaluate_local"),
    ("client", {"model": small_net(batch_norm=True)}, "BatchNorm1d"),
    ("client", {"algorithm": a.Scaffold()}, "send something else"),
    ("client", {"algorithm": a.Ditto()}, "own model has no noise"),
    ("client", {"algorithm": a.KeepLocal()}, "own model has no noise"),
]
EARLY_ONLY = [
    ("sample", {"objective": "survival"}, "ranks each sample against the others.*unit='client'"),
    ("sample", {"objective": "dqn"}, "makes its own batches"),
    ("sample", {"algorithm": a.CoBo()}, "CoBo"),
    ("sample", {"schedule": Sync(selection="oort")}, "selection='uniform'"),
    ("sample", {"patience": 2, "evaluate_every": None}, "Set evaluate_every"),
    ("sample", {"privacy": 3}, r"Privacy\(epsilon=3\)"),
]


def attempt(unit, options, script=None, data=None):
    executor, options = Scripted(script), {"privacy": Privacy(3, unit=unit), **options}
    sites = [site("a", data or [(blobs(20), blobs(5))] * 2, executor=executor)]
    with pytest.raises(FedspanError) as refusal:
        train(sites, options.pop("model", small_net()), **options)
    return refusal, executor


@pytest.mark.parametrize(("unit", "options", "message"), BY_THE_SITE_TOO + EARLY_ONLY)
def test_it_is_refused_before_any_training(unit, options, message):
    refusal, executor = attempt(unit, options)
    assert refusal.match(message) and not executor.count("train")


@pytest.mark.parametrize(("unit", "options", "message"), BY_THE_SITE_TOO)
def test_a_site_refuses_it_when_the_orchestrator_does_not(unit, options, message, monkeypatch):
    monkeypatch.setattr(RunConfig, "_check_privacy", lambda config: None)
    monkeypatch.setattr(preparation, "suited_job", lambda _, __, schema, make: make(schema))
    answers = []

    def script(request, run):
        answers.append(run(request))
        return answers[-1]

    refusal, _ = attempt(unit, options, script)
    assert refusal.match(message)
    assert not any(answer["reply"]["blobs"] for answer in answers if "reply" in answer)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(blobs(20))


def contrastive(output, target):
    return nn.functional.cross_entropy(output @ output.t(), torch.arange(len(output)))


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, lambda: DataLoader(blobs(20), 4), "a Dataset that can be indexed"),
        ({}, Stream(), "a Dataset that can be indexed"),
        ({"objective": contrastive}, None, "does not couple samples"),
        ({"model": nn.Linear(4, 3, dtype=torch.cfloat)}, None, "complex"),
    ],
)
def test_what_only_a_site_can_see_is_refused_there_and_costs_nothing(options, data, message):
    refusal, _ = attempt("sample", options | {"out": "run"}, data=data)
    assert refusal.match(message)
    assert not any(row["epsilon"] for row in Run.load("run").privacy)


def test_a_learner_cannot_go_round_the_private_step():
    class Slipping(Learner):
        def train(self, client):
            client.training = replace(client.training, loop=loop)
            return super().train(client)

    algorithm = Algorithm()
    algorithm.learner = Slipping()
    assert attempt("sample", {"algorithm": algorithm})[0].match("your own loop")


def test_what_a_clients_own_code_reports_stays_at_the_site():
    class Telling(Learner):
        def train(self, client):
            client.loss = client.scalars["first"] = 0.4321
            return super().train(client)

    def script(request, run):
        answers.append(run(request))
        return answers[-1]

    algorithm, answers = Algorithm(), []
    algorithm.learner = Telling()
    training = Training(loop=lambda model, batches, optimizer: {"loss": 0.4321, "more": 0.4321})
    sites = [site("a", blobs(20), executor=Scripted(script))]
    privacy = Privacy(3, unit="client")
    train(sites, small_net(), algorithm=algorithm, training=training, privacy=privacy)
    for reply in (answer["reply"] for answer in answers if "reply" in answer):
        assert all(not header["scalars"] for header in reply["updates"])
        assert all(one["loss"] is None and not one["metrics"] for one in reply["clients"])


def as_kind(kind, **changes):
    return lambda task: task.update(kind=kind, **changes)


@pytest.mark.parametrize(
    ("unit", "spoil", "message"),
    [
        ("sample", as_kind("evaluate", sends={}, arguments={"parts": {"test": "all"}}), "held-out"),
        ("sample", as_kind("call"), "would not be private"),
        ("sample", lambda task: task.update(shares=[[-1]]), "client that it does not have"),
        ("client", as_kind("personalize"), "would not be private"),
        ("client", as_kind("ask", arguments={"method": "train"}), "would not be private"),
        ("client", as_kind("check"), "sends only its model"),
        ("client", lambda task: task.update(sends={"gradient": "weights"}), "only its model"),
        ("client", lambda task: task.update(shares=[[0, 0]]), "counts once"),
    ],
)
def test_a_site_refuses_a_task_that_would_go_round_the_noise(unit, spoil, message):
    def script(request, run):
        if is_training(request):
            spoil(request["task"])
        return run(request)

    assert attempt(unit, {}, script)[0].match(message)


@pytest.mark.parametrize("unit", ["sample", "client"])
def test_weights_that_an_earlier_turn_left_cannot_be_drawn_out(unit, monkeypatch):
    send = Session.send

    def without_a_weight(session, site, task, *work, **options):
        if task.kind == "evaluate":
            model = session.store.open(task.groups["model"])
            part = session.store.put(
                "0000001-part", {name: model[name] for name in list(model)[1:]}
            )
            task = replace(task, groups={"model": part.name})
        return send(session, site, task, *work, **options)

    monkeypatch.setattr(Session, "send", without_a_weight)
    assert attempt(unit, {})[0].match("must be sent a whole model")


@pytest.mark.parametrize("unit", ["sample", "client"])
def test_a_check_tells_nothing_of_the_loss_and_measures_the_weights_it_was_sent(unit):
    class Watched(nn.Linear):
        def forward(self, inputs):
            if not self.training:
                print("measured with", float(self.bias.sum()))
            return super().forward(inputs)

    def script(request, run):
        answer = run(request)
        if kind_of(request) == "check":
            values.append(answer["reply"]["entries"])
        return answer

    model, values = Watched(4, 3), []
    nn.init.ones_(model.bias)
    with Federation([site("a", (blobs(20), blobs(5)), executor=Scripted(script))]) as federation:
        training = Training(lr=1, weight_decay=0.5)
        found = federation.check(model, training=training, privacy=Privacy(3, unit=unit))
    assert found.ok and "loss" not in values[0]
    assert set(found.rows[0]["output"].splitlines()) == {"measured with 3.0"}


def test_eval_is_not_offered_for_a_batch_norm_that_it_would_not_help():
    with pytest.raises(FedspanError, match=r"by its batch\. Use nn\.GroupNorm$"):
        refuse_model(nn.BatchNorm1d(4, track_running_stats=False).eval())


def test_a_pretrained_models_batch_norm_is_frozen():
    model = in_form(small_net(batch_norm=True), "frozen")
    refuse_model(model)
    assert isinstance(model[1], nn.BatchNorm1d) and not model[1].weight.requires_grad


def test_the_command_takes_privacy_from_a_file_and_shows_what_was_spent():
    file = experiment('data = "digits"\nmodel = "logistic"\nrounds = 2\nprivacy = { epsilon = 3 }')
    assert "In 2 rounds, it reaches an epsilon of 3.00" in " ".join(fedspan("check", file).split())
    fedspan("run", file, "--out", "run", "--set", "privacy.clip=0.5")
    assert "epsilon 3.00 of 3 for each sample" in " ".join(fedspan("status", "run").split())
    [row] = json.loads(fedspan("status", "run", "--json"))["privacy"]
    assert 2.97 < row["epsilon"] <= 3 and row["not_covered"]
    for text, message in [
        ("privacy = { epsilom = 3 }", "unknown key privacy.epsilom. Did you mean 'epsilon'"),
        ("privacy = {}", "privacy: Privacy needs a budget"),
        ("privacy = 3", "privacy must be a table"),
        ("epsilon = 3", r"belongs under \[privacy\]"),
    ]:
        with pytest.raises(FedspanError, match=message):
            fedspan("run", experiment(f'data = "digits"\n{text}'))
