"""Whatever a task asks, a site with `secure_sum` lets nothing of its own leave without masks."""

import copy
import json

import numpy as np
import pandas as pd
import pytest

from orchestrator import Data, Federation, FedspanError, Training
from tests.faults import is_training, kind_of
from tests.helpers import blobs, small_net, train
from tests.secure.traffic import watched_sites


def variants(request):
    """Altered copies of a real training task, each with what the site must say to it."""
    task = request["task"]
    terms, shares = task["terms"], task["shares"]
    own = next(key for key, samples in terms["samples"].items() if samples == 40)

    def with_samples(samples):
        return {"terms": terms | {"samples": samples}}

    alone = {"client": 0, "turn": 0, "groups": {"model": task["groups"]["model"]}}
    yield {"terms": None}, "to train on its own"
    yield {"single": True}, "single or compressed"
    yield {"compression": "int8"}, "single or compressed"
    yield {"kind": "ask", "arguments": {"method": "train"}}, "the kind 'ask'"
    yield {"kind": "personalize"}, "the kind 'personalize'"
    yield {"kind": "call"}, "the kind 'call'"
    yield {"kind": "check"}, "tensors that are not its update"
    yield {"shares": [shares[0][:1]]}, "only some of its clients"
    yield {"shares": [shares[0] * 2]}, "only some of its clients"
    yield {"shares": [[alone, 1]]}, "differs from client to client"
    evaluating = {"kind": "evaluate", "sends": {}, "arguments": {"parts": {"test": "all"}}}
    evaluating["terms"] = None
    yield evaluating, "to evaluate on its own"
    yield with_samples({own: 40}), "no other site"
    yield with_samples(dict.fromkeys(terms["samples"], 0) | {own: 40}), "at two sites or more"
    yield with_samples(terms["samples"] | {own: 1}), "was planned for 1"
    yield with_samples(terms["samples"] | {own: 10**9}), "was planned for 1,000,000,000"


def test_a_site_refuses_every_task_that_would_single_it_out():
    refusals = []

    def try_all(request, run):
        answer = run(request)
        for number, (changes, cause) in enumerate(
            variants(request) if is_training(request) else ()
        ):
            altered = copy.deepcopy(request)
            altered["task"] |= changes | {"id": f"0000001-altered{number}"}
            refusals.append((cause, run(altered)))
        return answer

    data = [[blobs(20, 0), blobs(20, 1)], blobs(30, 2), blobs(50, 3)]
    train(watched_sites(data, [try_all])[0], small_net(), secure_sum=True)
    assert len(refusals) == 15
    for cause, answer in refusals:
        assert answer.keys() == {"error"}
        assert cause in answer["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("change", ["peers", "weights", "options"])
def test_masks_do_not_cancel_if_one_site_was_told_something_else(change):
    def alter(request, run):
        if is_training(request):
            samples = request["task"]["terms"]["samples"]
            other = next(key for key in samples if samples[key] == 50)
            if change == "peers":
                del samples[other]
            elif change == "weights":
                samples[other] = 1
            else:
                request["task"]["options"] = {"gamma": 0}
        return run(request)

    members, _ = watched_sites([blobs(40), blobs(30), blobs(50)], [alter])
    with pytest.raises(FedspanError, match="the masks did not cancel"):
        train(members, small_net(), secure_sum=True)


def fails_at_client_1(model, batches, optimizer, client):
    if client.index == 1:
        raise ValueError("no luck")


def test_a_site_with_a_failed_client_sends_no_sum_of_the_others():
    members, executors = watched_sites([[blobs(20, 0), blobs(20, 1)], blobs(30), blobs(50)])
    with pytest.raises(FedspanError, match=r"(?s)needs every client.*'s0/1'.*no luck"):
        train(members, small_net(), training=Training(loop=fails_at_client_1), secure_sum=True)
    assert [file for file in executors[0].files() if "mean/loss" in file] == []


def telling(model, batches, optimizer):
    print("my loss is 0.7654321")
    return {"loss": 0.7654321, "extra": 0.3456789}


def numbers_in(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(item)
    elif isinstance(value, int | float):
        yield value


@pytest.mark.slow
@pytest.mark.parametrize("on", [False, True])
def test_no_figure_of_a_site_is_in_its_answers(on):
    """Without the secure sum, the same search finds each of them."""
    for number in range(3):
        table = {"x": 987_505 + np.arange(300.0), "label": ["ill"] * 113 + ["well"] * 187}
        pd.DataFrame(table).to_csv(f"{number}.csv", index=False)
    data = [Data(f"{number}.csv", holdout=0) for number in range(3)]
    members, executors = watched_sites(data)
    with Federation(members) as federation:
        run = federation.train("logistic", rounds=1, training=Training(loop=telling), secure_sum=on)
        federation.evaluate(run, on="all", secure_sum=on)
        federation.describe(secure_sum=on)
        checked = federation.check("logistic", secure_sum=on)
    assert checked.ok
    assert any("each client's counts" in text for text in checked.rows[0]["leaves"]) != on
    assert run.history[0]["train_extra"] == pytest.approx(0.3456789, abs=1e-12)
    replies = [answer["reply"] for answer in executors[0].answers if "reply" in answer]
    entries = [reply["entries"] for reply in replies]
    described = list(numbers_in([own.get("columns") for own in entries]))
    found = {
        "mean": 987_654.5 in numbers_in(replies),
        "class count": 113 in numbers_in([own.get("labels") for own in entries]),
        "loss": 0.7654321 in numbers_in(replies),
        "metric": 0.3456789 in numbers_in(replies),
        "printed": "my loss" in json.dumps(replies),
        "counts": any(own.get("test") for own in entries if "train" not in own),
        "described": 113 in described or 987_654.5 in described,
        "update": any(reply["updates"] for reply in replies),
    }
    assert found == dict.fromkeys(found, not on)
    assert not any("loss" in own for own in entries)
    assert {kind_of(request) for request in executors[0].requests} >= {"check", "describe"}


@pytest.mark.slow
def test_a_reply_without_its_entries_is_refused():
    def lose_the_result(request, run):
        answer = run(request)
        if is_training(request):
            answer["outbound"] = {"sizes": {}, "manifests": {}, "pieces": []}
        return answer

    members, _ = watched_sites([blobs(40), blobs(30), blobs(50)], [lose_the_result])
    with pytest.raises(
        FedspanError, match=r"'s0' sent a reply that was refused.*entries of the secure"
    ):
        train(members, small_net(), secure_sum=True)


def test_a_failed_evaluation_leaves_its_round_without_metrics():
    def fail_once(request, run):
        answer = run(request)
        if kind_of(request) == "evaluate" and request["task"]["round"] == 1:
            return {"error": {"type": "OSError", "message": "no disk"}}
        return answer

    members, _ = watched_sites([(blobs(30, n), blobs(20)) for n in range(3)], [fail_once])
    run = train(members, small_net(), rounds=2, secure_sum=True)
    assert [record.get("test_samples") for record in run.history] == [None, 60]
    assert [event["kind"] for event in run.events] == ["failure"]
