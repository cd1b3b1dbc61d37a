"""A setting is used, or refused before any site is asked."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

from orchestrator import Data, FedspanError, Privacy, Training
from orchestrator.algorithms import FedNova, FedSGD, Scaffold
from tests.faults import Scripted
from tests.helpers import blobs, site, small_net, train

STEPWISE = partial(lr_scheduler.StepLR, step_size=5)
UNSTEADY = [
    ({"scheduler": STEPWISE}, "scheduler"),
    ({"parameter_groups": {"0": {"lr": 0.5}}}, "group"),
    ({"momentum": 0.9, "keep_optimizer": True}, "keep_optimizer"),
    ({"optimizer_options": {"momentum": 0.9}, "keep_optimizer": True}, "keep_optimizer"),
]


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [(kind, *each) for kind in (FedNova, Scaffold) for each in UNSTEADY]
    + [(FedSGD, *each) for each in UNSTEADY[:2]],
)
def test_what_an_algorithm_cannot_follow_is_refused_at_once(algorithm, settings, cause):
    executor = Scripted()
    sites = [site("a", blobs(9), executor=executor, training=settings)]
    with pytest.raises(FedspanError, match=cause):
        train(sites, small_net(), algorithm=algorithm())
    assert not executor.requests


def chained(optimizer, gamma):
    parts = [lr_scheduler.ExponentialLR(optimizer, gamma), STEPWISE(optimizer)]
    return lr_scheduler.ChainedScheduler(parts)


def loop(model, batches, optimizer):
    rates = {}
    for place, _ in enumerate(batches):
        rates[f"rate{place}"] = optimizer.param_groups[0]["lr"]
        optimizer.step()
    return rates


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        (lr_scheduler.ExponentialLR, (0.1, 0.9), (0.001, 0.9)),
        (lr_scheduler.ExponentialLR, (0.1, 0.9), (0.1, 0.5)),
        (lr_scheduler.CosineAnnealingLR, (0.1, 8), (0.2, 20)),
        (chained, (0.1, 0.9), (0.3, 0.8)),
    ],
)
def test_a_resume_goes_on_along_the_new_schedule(kind, before, after, keep):
    def go(rounds, lr, option):
        training = Training(
            lr=lr,
            scheduler=lambda own: kind(own, option),
            loop=loop,
            batch_size=3,
            keep_optimizer=keep,
        )
        options = {"out": "out", "resume": True, "accept_changes": True, "training": training}
        return train([site("a", blobs(9), workspace="w")], small_net(), rounds=rounds, **options)

    go(2, *before)
    found = [record[f"train_rate{n}"] for record in go(4, *after).history[2:] for n in range(3)]
    optimizer = torch.optim.SGD(small_net().parameters(), lr=after[0])
    scheduler, expected = kind(optimizer, after[1]), []
    for _ in range(12):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert found == pytest.approx(expected[6:])


@pytest.mark.parametrize("secure_sum", [False, True])
def test_under_privacy_a_gap_is_filled_with_a_mean_or_refused(secure_sum):
    rows = [f"{'' if n % 5 == 0 else 50 + n % 21},{n % 2}" for n in range(200)]
    Path("ages.csv").write_text("\n".join(["age,label", *rows]))

    def fill(**options):
        sites = [
            site(f"s{n}", Data("ages.csv", missing="mean", normalize=False, **{"holdout": 0} | own))
            for n, own in enumerate(
                [options, *[{k: v for k, v in options.items() if k == "scale"}] * 2]
            )
        ]
        return train(sites, "logistic", privacy=Privacy(3), secure_sum=secure_sum).schema["fill"]

    with pytest.raises(FedspanError, match=r"a missing 'age'.*scale="):
        fill()
    assert fill(scale={"age": [58, 6]}) == [58]
    assert fill(holdout=0.5) == [pytest.approx(60, abs=3)]
