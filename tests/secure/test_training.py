"""A run with a secure sum gives what the plain mean gives, and shows no site's own figures."""

import logging
from collections import Counter

import pytest
import torch
from torch import nn

from orchestrator import Data, Federation, FedspanError, Training
from orchestrator import algorithms as alg
from orchestrator.schedules import Buffered, Sync
from tests.faults import Scripted, kind_of
from tests.helpers import assert_same_bits, blobs, site, small_net, train

SIZES = (30, 200, 90)


def sites(sizes=SIZES, **options):
    return [
        site(f"s{n}", lambda size=size, n=n: (blobs(size, n), blobs(40, 10 + n)), **options)
        for n, size in enumerate(sizes)
    ]


def both(make_sites=sites, model=None, **options):
    model = model or small_net(batch_norm=True)
    options.setdefault("training", Training(lr=0.05))
    return [train(make_sites(), model, secure_sum=on, **options) for on in (False, True)]


def assert_close(plain, secure):
    torch.testing.assert_close(
        secure.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-6
    )


ADAM = Training(optimizer="adamw", lr=1e-3, steps=5, keep_optimizer=True)
CASES = {
    "FedAvg": {},
    "FedProx": {"algorithm": alg.FedProx(0.1)},
    "Scaffold": {"algorithm": alg.Scaffold()},
    "FedAvgM": {"algorithm": alg.FedAvgM()},
    "FedAdam": {"algorithm": alg.FedAdam()},
    "FedYogi": {"algorithm": alg.FedYogi()},
    "FedAdagrad": {"algorithm": alg.FedAdagrad()},
    "DiLoCo": {"algorithm": alg.DiLoCo(), "training": ADAM},
    "FedNova": {"algorithm": alg.FedNova()},
    "FedSGD": {"algorithm": alg.FedSGD()},
    "QFedAvg": {"algorithm": alg.QFedAvg()},
    "LOSP": {"algorithm": alg.LOSP()},
    "max_samples": {"training": Training(lr=0.05, max_samples=50)},
}


def without_dead_bias():
    """Before BatchNorm a bias has a gradient of pure rounding, which Adam would blow up."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [pytest.param(name, marks=() if name == "Scaffold" else pytest.mark.slow) for name in CASES],
)
def test_it_equals_the_plain_mean(case):
    plain, secure = both(model=without_dead_bias(), rounds=2, evaluate_every=None, **CASES[case])
    assert_close(plain, secure)
    losses = [[record["train_loss"] for record in run.history] for run in (plain, secure)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", list(CASES)[:8])
def test_sites_of_30_and_of_60_000_samples(case):
    training = Training(**{**vars(CASES[case].get("training", Training(lr=0.05))), "steps": 8})
    options = CASES[case] | {"training": training, "evaluate_every": None}
    assert_close(*both(lambda: sites((30, 60_000, 60_000)), without_dead_bias(), **options))


@pytest.mark.slow
def test_the_mean_is_the_one_worked_out_by_hand():
    def shift(model, batches, optimizer, client):
        with torch.no_grad():
            model[0].weight += (20.0, -3e-4, 1.0)[client.index]
        return float(client.index)

    model, sizes = small_net(), (30, 60_000, 500)
    run = train(sites(sizes), model, training=Training(loop=shift), secure_sum=True)
    change = (30 * 20.0 - 60_000 * 3e-4 + 500) / sum(sizes)
    torch.testing.assert_close(run.model[0].weight, model[0].weight + change, rtol=0, atol=1e-7)
    assert_same_bits(run.model[2], model[2])
    assert run.history[0]["train_loss"] == pytest.approx((60_000 + 2 * 500) / sum(sizes), abs=1e-12)


@pytest.mark.slow
def test_tensors_of_every_type():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.single, self.double_ = nn.Linear(4, 3), nn.Parameter(torch.ones(()).double())
            self.complex = nn.Parameter(torch.ones(3, dtype=torch.complex64))
            self.half_ = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
            self.register_buffer("counter", torch.tensor(2**60))
            self.register_buffer("flag", torch.tensor([False, True]))
            self.register_buffer("large", torch.zeros(2))
            self.register_buffer("empty", torch.zeros(0))

        def forward(self, x):
            self.counter += 1
            self.flag[0], self.large[0] = True, 1e8
            return (self.single(x) * self.complex.abs() * self.double_ + self.half_).float()

    plain, secure = both(model=Mixed(), training=Training(lr=0.05, steps=2))
    one, other = plain.model.state_dict(), secure.model.state_dict()
    torch.testing.assert_close(other.pop("half_"), one.pop("half_"))
    torch.testing.assert_close(other, one, rtol=0, atol=1e-6)
    assert secure.model.counter == 2**60 + 2


@pytest.mark.slow
def test_metrics_are_pooled_and_no_site_has_its_own():
    training = Training(lr=0.05, evaluate_local=True)
    plain, secure = both(rounds=2, training=training)
    ours, theirs = secure.history[-1], plain.history[-1]
    assert ours.keys() == theirs.keys()
    for key in ("train_loss", "test_loss", "test_accuracy", "test_brier", "local_loss", "steps"):
        assert ours[key] == pytest.approx(theirs[key], abs=1e-6)
    assert ours["test_confusion"] == theirs["test_confusion"]
    assert ours["test_auroc"] == pytest.approx(theirs["test_auroc"], abs=1e-3)
    for row in ours["sites"]:
        assert row["train_loss"] is None
        assert [key for key in row if key.startswith(("test_", "local_"))] == []
    for row in secure.clients:
        assert row.keys() == {"client", "site", "samples", "test_samples", "labels"}
        assert row["labels"] == {}


@pytest.mark.slow
def test_a_round_has_no_extra_exchange():
    calls = {}
    for on in (False, True):
        executors = [Scripted() for _ in SIZES]
        members = [
            site(s.name, s.data, executor=e) for s, e in zip(sites(), executors, strict=True)
        ]
        train(members, small_net(), rounds=3, secure_sum=on)
        kinds = [kind_of(request) for request in executors[0].requests]
        calls[on] = sorted(kinds[kinds.index("train") :])
    assert calls[True] == calls[False] == ["clear", *["evaluate"] * 3, *["train"] * 3]


@pytest.mark.slow
def test_many_clients_at_several_workers():
    def members():
        clients = Data("digits").split(9, "dirichlet:0.5")
        return [
            site(f"s{n}", clients[3 * n : 3 * n + 3], workers=2, executor=Scripted(workers=2))
            for n in range(3)
        ]

    plain, secure = both(members, "logistic", algorithm=alg.Scaffold(), rounds=2)
    assert_close(plain, secure)
    assert secure.history[-1]["test_loss"] == pytest.approx(
        plain.history[-1]["test_loss"], abs=1e-6
    )


@pytest.mark.slow
def test_a_site_without_test_data_is_asked_again_alone_and_a_test_site_reports_alone(sent):
    def members():
        return [*sites()[:2], site("bare", blobs(50, 7)), site("apart", blobs(60, 8), role="test")]

    plain, secure = both(members, rounds=3, patience=5)
    for ours, theirs in zip(secure.history, plain.history, strict=True):
        assert ours["test_loss"] == pytest.approx(theirs["test_loss"], abs=1e-6)
        assert ours["sites"][3]["test_loss"] == pytest.approx(
            theirs["sites"][3]["test_loss"], abs=1e-5
        )
    asked = Counter(name for name, task in sent if task.kind == "evaluate" and task.terms)
    assert sorted(asked.values()) == [3, 3, 4] and asked["bare"] == 4
    assert not secure.events
    assert_close(plain, secure)


@pytest.mark.slow
def test_only_the_way_down_is_compressed():
    plain, _ = both(rounds=3)
    secure = train(
        sites(), small_net(batch_norm=True), rounds=3, training=Training(lr=0.05),
        secure_sum=True, compression="int8",
    )  # fmt: skip
    torch.testing.assert_close(
        secure.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0.01
    )
    assert not torch.equal(secure.model[0].weight, plain.model[0].weight)


def test_a_change_out_of_range_is_an_error():
    def leap(model, batches, optimizer):
        model[0].bias.data[0] += 31

    with pytest.raises(
        FedspanError, match=r"the change of 0\.bias is beyond 30.*Lower the learning"
    ):
        train(sites(), small_net(), training=Training(loop=leap), secure_sum=True)


@pytest.mark.slow
def test_a_loss_that_is_no_number_is_none_as_without_it():
    def members():
        broken = blobs(10)
        broken.tensors[0][0] = torch.nan
        return [*sites()[:2], site("nan", lambda: (blobs(30), broken))]

    plain, secure = both(members)
    assert secure.history[0]["test_loss"] is plain.history[0]["test_loss"] is None
    assert secure.history[0]["test_accuracy"] == plain.history[0]["test_accuracy"]


class Asking(alg.FedAvg):
    def step(self, round, update):
        round.ask("train", [(0, {})], {"model": "weights"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *[({"algorithm": kind()}, "each client's own update") for kind in (alg.Median, alg.Krum)],
        *[({"algorithm": kind()}, "each client's own update") for kind in (alg.NormClip, alg.CoBo)],
        *[
            ({"algorithm": kind()}, "a model for each")
            for kind in (alg.Ditto, alg.FedBN, alg.Alone)
        ],
        ({"algorithm": alg.KeepLocal()}, "a model for each client"),
        ({"algorithm": alg.Pooled()}, "all the data to one place"),
        ({"schedule": Buffered(2)}, "whichever have answered"),
        ({"schedule": Sync(extra=0.3)}, "over-selection"),
        ({"schedule": Sync(selection="oort")}, "selects clients by how they did"),
        ({"schedule": Sync(0.5)}, "fraction="),
        ({"schedule": Sync(quorum=2)}, "quorum="),
        ({"compression": "topk:0.1"}, "leaves values out"),
        ({"compression": "ternary:0.1"}, "leaves values out"),
        ({"secure_sum": "no"}, "secure_sum must be something like True"),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(options, cause):
    executor = Scripted()
    with pytest.raises(FedspanError, match=cause):
        train(sites(executor=executor), small_net(), **{"secure_sum": True, **options})
    assert executor.requests == []


def test_one_site_is_refused_and_two_are_warned_of(caplog):
    with pytest.raises(FedspanError, match="needs two sites"):
        train(sites([30]), small_net(), secure_sum=True)
    with pytest.raises(FedspanError, match="needs two sites with training samples"):
        train(sites([30, 0, 0]), small_net(), secure_sum=True)
    with caplog.at_level(logging.WARNING), pytest.raises(FedspanError, match=r"round\.ask brings"):
        train(sites([30, 40]), small_net(), algorithm=Asking(), secure_sum=True)
    assert "with two sites in a secure sum" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("on", [False, True])
def test_a_resume_compares_the_setting(on):
    options = {"out": "run", "resume": True, "rounds": 2}
    train(sites(), small_net(), out="run", secure_sum=on)
    for accepted in (False, True):
        with pytest.raises(FedspanError, match="secure_sum was"):
            train(sites(), small_net(), secure_sum=not on, accept_changes=accepted, **options)
    resumed = train(sites(), small_net(), secure_sum=on, **options)
    assert_same_bits(resumed.model, train(sites(), small_net(), rounds=2, secure_sum=on).model)


@pytest.mark.slow
def test_evaluate_and_check():
    with Federation([*sites(), site("apart", blobs(60, 8), role="test")]) as federation:
        model = small_net()
        plain, secure = (federation.evaluate(model, secure_sum=on) for on in (False, True))
        assert federation.check(model, secure_sum=True).ok
    assert secure["test_loss"] == pytest.approx(plain["test_loss"], abs=1e-9)
    assert secure["test_samples"] == 120
    assert secure["sites"] == plain["sites"][3:]
