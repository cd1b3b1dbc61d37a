import math
import threading
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import FedspanError, Training
from orchestrator.schedules import Buffered, Sync, buffered
from orchestrator.session.session import Session
from tests.clocks import spend, stop_the_sites_clocks
from tests.faults import Scripted, is_training
from tests.helpers import assert_same_bits, blobs, site, small_net, train
from tests.training.toys import Counting, Scalar, constant, half_square


def scalar_run(sites, **options):
    return train(sites, Scalar(), objective=half_square, training=Training(lr=0.5), **options)


@pytest.mark.slow
def test_a_fraction_is_drawn_anew_each_round_from_the_seed():
    def chosen(seed):
        sites = [site("a", [constant(1, 2)] * 12), site("b", [constant(1, 2)] * 8)]
        run = scalar_run(sites, rounds=4, schedule=Sync(0.25), algorithm=Counting(), seed=seed)
        return [tuple(record["who"]) for record in run.history]

    first = chosen(0)
    assert [len(set(each)) for each in first] == [5] * 4 and len(set(first)) == 4
    assert first == chosen(0) != chosen(1)


def test_over_selection_closes_without_the_slowest():
    silent = site("slow", constant(100, 2), executor=Scripted(swallow=is_training))
    sites = [site("a", constant(2, 2)), silent, site("c", constant(6, 2))]
    run = scalar_run(sites, schedule=Sync(2 / 3, extra=0.5))
    assert run.model.w.item() == 2
    assert [(event["kind"], event["site"]) for event in run.events] == [("dropped", "slow")]


@pytest.mark.slow
def test_the_order_of_replies_changes_no_bit(in_order):
    def run_with(order, first_share):
        executors = in_order(order * 2, first_share)
        sites = [
            site(
                f"s{i}",
                [blobs(20 + 7 * i + j, 3 * i + j) for j in range(3)],
                executor=executors[f"s{i}"],
                workers=2,
            )
            for i in range(3)
        ]
        return train(sites, small_net(batch_norm=True), rounds=2, algorithm=Counting())

    one, other = run_with(["s0", "s1", "s2"], 0), run_with(["s2", "s1", "s0"], 1)
    assert_same_bits(one.model, other.model)
    assert [r["train_loss"] for r in one.history] == [r["train_loss"] for r in other.history]


@pytest.mark.slow
def test_oort_explores_everyone_and_then_prefers_high_loss_and_speed(monkeypatch):
    stop_the_sites_clocks(monkeypatch)

    def loss(output, target):  # the target's first column is the loss, the second a delay
        spend(target[0, 1].item())
        return (0 * output + target[:, 0]).mean()

    def client(loss, delay):
        return TensorDataset(torch.zeros(2, 1), torch.tensor([[loss, delay]] * 2))

    clients = [client(9, 0.01)] * 2 + [client(9, 0.2)] * 2 + [client(0.1, 0.01)] * 6
    schedule = Sync(0.2, selection="oort")
    run = train(
        [site("a", clients)],
        Scalar(),
        rounds=25,
        objective=loss,
        schedule=schedule,
        algorithm=Counting(),
    )
    turns = Counter(client for record in run.history for client in record["who"])
    assert len(turns) == 10
    assert turns[0] + turns[1] > 2 * max(turns[2] + turns[3], turns[4] + turns[5])


@pytest.fixture
def in_order(monkeypatch):
    """Executors whose training replies are released in this order, each after the last is read.

    With `first_share`, each has two workers, and that one's share is done before the other's.
    """
    order, turn, next_ended = [], threading.Condition(), Session.next_ended

    def reading(session, among, timeout=math.inf):
        exchange = next_ended(session, among, timeout)
        if exchange and exchange.task.kind == "train":
            with turn:
                del order[:1]
                turn.notify_all()
        return exchange

    def executor(name, first_share):
        first_is_done = threading.Semaphore(0)

        def script(request, run):
            if is_training(request) and first_share not in (None, request["share"]):
                assert first_is_done.acquire(timeout=120)
            answer = run(request)
            if is_training(request) and request["share"] == first_share:
                first_is_done.release()
            elif is_training(request):
                with turn:
                    assert turn.wait_for(lambda: not order or order[0] == name, timeout=120)
            return answer

        return Scripted(script, workers=1 if first_share is None else 2)

    def executors(names, first_share=None):
        order[:] = names
        return {name: executor(name, first_share) for name in set(names)}

    monkeypatch.setattr(Session, "next_ended", reading)
    return executors


@pytest.fixture
def two_sites(in_order):
    def sites(order):
        executors = in_order(order)
        return [
            site(name, constant(target, count), executor=executors[name])
            for name, target, count in [("a", 4, 10), ("b", 8, 30)]
        ]

    return sites


def test_fedbuff_discounts_a_stale_change(two_sites):
    run = scalar_run(two_sites("aaba"), rounds=2, schedule=Buffered(2))
    # Round 1: a twice from 0, to 2. Round 2: b from 0 to 4, one round stale, and a from 2 to 3.
    assert run.model.w.item() == pytest.approx(2 + 0.75 * 4 / 2**0.5 + 0.25 * 1)
    assert [(r["site"], r["staleness"]) for r in run.site_history] == [("a", 0), ("a", 0), ("b", 1)]


def test_fedasync_mixes_toward_each_clients_model(two_sites):
    run = scalar_run(two_sites("aab"), rounds=3, schedule=Buffered(1, mixing=0.5))
    w = 0.5 * 2
    w += 0.5 * ((w + 4) / 2 - w)
    w += 0.5 / 3**0.5 * (4 - w)
    assert run.model.w.item() == pytest.approx(w)


def test_an_update_past_the_staleness_bound_is_dropped_with_its_state(two_sites):
    schedule = Buffered(1, max_staleness=1)
    run = scalar_run(two_sites("aabba"), rounds=3, schedule=schedule, algorithm=Counting())
    assert [(r["who"], r["turns"]) for r in run.history] == [([0], 1), ([0], 2), ([1], 1)]
    assert [(event["kind"], event["site"]) for event in run.events] == [("stale", "b")]


def test_stale_updates_cannot_make_a_variance_negative(in_order):
    executors = in_order("aabbab")
    still = TensorDataset(torch.zeros(8, 1), torch.zeros(8).long())
    sites = [site(name, still, executor=executors[name]) for name in "ab"]
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 2))
    assert train(sites, model, rounds=3, schedule=Buffered(2)).model[0].running_var.item() == 0


@pytest.mark.slow
def test_buffered_goes_on_without_a_silent_site_and_evaluates_the_others():
    silent = site(
        "silent",
        (blobs(9), blobs(5)),
        executor=Scripted(swallow=lambda r: "task" in r and r["task"]["round"] > 0),
    )
    run = train(
        [silent, site("b", (blobs(9), blobs(7)))], small_net(), rounds=3, schedule=Buffered(2)
    )
    assert [(r["clients"], r["test_samples"]) for r in run.history] == [(2, 7)] * 3


def test_buffered_stops_when_nobody_can_train():
    with pytest.raises(FedspanError, match="NaN"):
        scalar_run([site("a", constant("nan", 2))], schedule=Buffered(2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sync(1.5), "at most 1"),
        (lambda: Sync(quorum=0.5), "a count of clients"),
        (lambda: Sync(deadline=0), "deadline must be"),
        (lambda: Sync(selection="ort"), "Did you mean 'oort'"),
        (lambda: Buffered(0), "size must be"),
        (lambda: scalar_run([site("a", constant(1, 2))], schedule=Sync(quorum=2)), "never be met"),
    ],
)
def test_impossible_schedules_are_refused(make, message):
    with pytest.raises(FedspanError, match=message):
        make()


@pytest.mark.parametrize(
    "schedule", [Sync(0.5, extra=1), Buffered(1)], ids=["over-selection", "buffered"]
)
def test_a_straggler_does_not_hold_up_the_evaluation(schedule):
    silent = Scripted(swallow=lambda request: "task" in request and request["task"]["round"] > 0)
    sites = [
        site("a", (blobs(9), blobs(5)), executor=silent, workers=2),
        site("b", (blobs(9), blobs(7))),
    ]
    run = train(sites, small_net(), rounds=9, schedule=schedule, on_round=lambda r: r["round"] == 2)
    assert [record["test_samples"] for record in run.history] == [7, 7]


def test_buffered_passes_over_clients_without_samples():
    run = scalar_run(
        [site("a", [constant(1, 0), constant(1, 2)]), site("b", constant(1, 0))],
        rounds=6,
        schedule=Buffered(1),
    )
    assert [record["samples"] for record in run.history] == [2] * 6


def test_patience_under_buffered_needs_one_test_set():
    with pytest.raises(FedspanError, match="Add test="):
        scalar_run([site("a", constant(1, 2))], schedule=Buffered(1), patience=2)


def test_an_evaluation_that_fails_ends_the_run_only_if_it_fails_everywhere(in_order):
    def run_with(*widths):
        executors = in_order("ab")  # so that each has its turn to be evaluated
        sites = [
            site(name, (blobs(9), blobs(5, features=width)), executor=executors[name])
            for name, width in zip("ab", widths, strict=True)
        ]
        return train(sites, small_net(), rounds=6, schedule=Buffered(1))

    assert run_with(4, 3).status == "finished"
    with pytest.raises(FedspanError, match=r"the evaluation of round \d failed"):
        run_with(3, 3)


@pytest.mark.parametrize("selection", ["uniform", "oort"])
def test_a_round_never_consists_of_empty_clients_alone(selection):
    clients = [constant(1, 2), *[constant(1, 0)] * 9]
    run = scalar_run([site("a", clients)], rounds=4, schedule=Sync(0.1, selection=selection))
    assert [record["samples"] for record in run.history] == [2] * 4


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_buffered_begins_without_a_site_that_is_still_queued(monkeypatch, caplog):
    monkeypatch.setattr(buffered, "GRACE_SECONDS", 0)
    queued = site("queued", constant(1, 2), executor=Scripted(swallow=lambda request: True))
    run = scalar_run([queued, site("b", constant(1, 2))], rounds=2, schedule=Buffered(1))
    assert [record["samples"] for record in run.history] == [2, 2]
    assert "begins without" in caplog.text
