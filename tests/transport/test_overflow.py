"""No request or answer grows past the service's limit with the number of clients or classes."""

import json

import pytest
import torch
from torch.utils.data import TensorDataset

from endpoint_functions.site import outbound
from orchestrator import Data, Site
from orchestrator.algorithms import Scaffold
from orchestrator.schedules import Sync
from orchestrator.session import session
from tests.faults import Scripted
from tests.helpers import assert_same_bits, blobs, site, small_net, train


@pytest.mark.slow
def test_tasks_and_replies_that_travel_as_blobs_give_the_same_run(monkeypatch):
    def go(executor):
        clients = Data((blobs(60), blobs(30, seed=1))).split(6)
        sites = [site("a", clients, executor=executor, workers=2)]
        return train(sites, small_net(), rounds=2, algorithm=Scaffold())

    def note_sizes(request, run):
        answer = run(request)
        if "reply" in answer:
            seen.append((request["task"]["shares"], answer["reply"]["clients"]))
        return answer

    plain, seen = go(Scripted()), []
    monkeypatch.setattr(session, "MOST_ASSIGNMENTS", 1)
    monkeypatch.setattr(outbound, "MOST_REPLY_BYTES", 0)
    spilled = go(Scripted(note_sizes))
    assert seen[1:] == [([], [])] * 4
    assert_same_bits(spilled.model, plain.model)
    assert (spilled.clients, spilled.events) == (plain.clients, [])


def many_classes():
    """Each of 1,000 clients will hold nearly all of 1,000 classes."""
    labels = torch.arange(3_000_000) % 1000
    return TensorDataset(labels[:, None].float(), labels)


def many_clients():
    inputs = torch.arange(300_000.0)[:, None] % 2
    return (TensorDataset(inputs, inputs[:, 0].long()),) * 2


@pytest.mark.services
@pytest.mark.slow
@pytest.mark.parametrize(("source", "clients"), [(many_classes, 1000), (many_clients, 150_000)])
def test_huge_surveys_and_evaluations_pass_a_real_endpoint(source, clients, endpoints, service):
    sites = [Site("a", Data(source).split(clients), endpoint=endpoints[0].id)]
    run = train(sites, "logistic", schedule=Sync(4 / clients))
    assert (run.events, service.traffic()["size_refusals"]) == ([], 0)
    if source is many_clients:
        assert run.history[0]["test_samples"] == 300_000
    else:
        assert len(json.dumps([row["labels"] for row in run.clients])) > 9_000_000
