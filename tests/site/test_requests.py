"""What a site accepts in a request, and what it lets out."""

import base64
import hashlib
from dataclasses import replace

import pytest
import torch

from endpoint_functions import bootstrap, entry
from endpoint_functions.site import guards, tasks
from endpoint_functions.site.guards.base import Guard
from endpoint_functions.site.kind import Kind
from endpoint_functions.wire.mean import Update
from orchestrator import Algorithm, FedspanError
from orchestrator.training.round import OpenRound
from tests.faults import Scripted, is_training
from tests.helpers import blobs, site, small_net, train
from tests.lowest import lowest_versions


def chunk_named(name):
    chunk = [name, 0, hashlib.sha256(b"x").hexdigest(), base64.b64encode(b"x").decode()]
    return lambda request: request["inbound"].update(pieces=[chunk])


SPOILED = {
    "run": lambda request: request.update(run="../out"),
    "package": lambda request: request.update(package="../out"),
    "operation": lambda request: request.update(op="__class__"),
    "kind": lambda request: request["task"].update(kind="run_share"),
    "task": lambda request: request["task"].update(id="../../../out"),
    "group": lambda request: request["task"]["groups"].update(model="../../../out"),
    "setup": lambda request: request["task"]["setup"].update(site="../../../out"),
    "after": lambda request: request["task"].update(after=["../../../out"]),
    "state": lambda request: request["task"].update(
        shares=[[{"client": 0, "state": "../../../../out"}]]
    ),
    "patch": lambda request: request.update(derive=[["a", "b", "../../../out"]]),
    "lock": lambda request: request.update(op="probe", lock="../../../out"),
    "carrier": lambda request: request["inbound"].update(carrier="__init__"),
    "step": lambda request: request.update(op="carry", step="Workspace"),
    "chunk": chunk_named("../../../out"),
    "manifest": lambda request: request["inbound"].update(manifests={"../../../out": {}}),
    "prefix": lambda request: request.update(inbound={"carrier": "store", "prefix": "../../out"}),
    "method": lambda request: request["task"].update(kind="ask", arguments={"method": "__init__"}),
}


@pytest.mark.parametrize("spoil", SPOILED.values(), ids=SPOILED)
def test_a_name_is_checked_before_it_becomes_a_path_or_an_attribute(spoil, tmp_path):
    def script(request, run):
        if is_training(request):
            spoil(request)
        return run(request)

    sites = [site("a", blobs(8), executor=Scripted(script), workspace=tmp_path / "site/w")]
    refusal = "may hold only letters|there is no|is not the id|names no version|has no method"
    with pytest.raises(FedspanError, match=refusal):
        train(sites, small_net(), out="run")
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["w"]


def test_only_a_replys_blobs_can_be_fetched():
    fetched = []

    def script(request, run):
        answer = run(request)
        if is_training(request):
            wanted = [[request["task"]["setup"]["site"], 0], [answer["reply"]["blobs"][0], 0]]
            inbound = {"carrier": "chunks", "wanted": wanted}
            chunks = run({**request, "op": "carry", "step": "get", "inbound": inbound})["pieces"]
            fetched.extend(chunk[0] == wanted[1][0] for chunk in chunks)
        return answer

    train([site("a", blobs(8), executor=Scripted(script))], small_net())
    assert fetched == [True]


def test_an_answer_with_an_unlisted_field_does_not_leave(monkeypatch):
    hello = entry._OPERATIONS["hello"]
    monkeypatch.setitem(entry._OPERATIONS, "hello", lambda *given: hello(*given) | {"rows": [1]})
    with pytest.raises(FedspanError, match="the answer to 'hello' may not hold 'rows'"):
        train([site("a", blobs(8))], small_net())


def with_guard(monkeypatch, guard):
    usual = guards.guards_of
    monkeypatch.setattr(guards, "guards_of", lambda worker: [*usual(worker), guard])


def test_each_clients_update_and_their_mean_pass_through_the_guards(monkeypatch):
    seen = []

    class Zero(Guard):
        def from_client(self, update, state):
            seen.append(update.clients)
            return update

        def from_site(self, update):
            seen.append(update.clients)
            zeros = {name: 0 * tensor for name, tensor in update.tensors["model"].items()}
            return replace(update, tensors={"model": zeros})

    with_guard(monkeypatch, Zero)
    run = train([site("a", [blobs(8), blobs(9)])], small_net())
    assert seen == [(0,), (1,), (0, 1)]
    assert not any(tensor.any() for tensor in run.model.state_dict().values())


def test_a_new_guard_sees_each_client_even_of_many_alike(monkeypatch):
    seen = []

    class Note(Guard):
        def from_client(self, update, state):
            seen.append(update.clients)
            return update

    with_guard(monkeypatch, Note)
    train([site("a", [blobs(8, seed) for seed in range(20)])], small_net())
    assert seen == [(client,) for client in range(20)]


def test_an_entry_that_its_kind_does_not_declare_does_not_leave(monkeypatch):
    def telling(worker, share):
        worker.reply.entries["rows"] = [1]

    monkeypatch.setitem(tasks.KINDS, "survey", replace(tasks.KINDS["survey"], run=telling))
    with pytest.raises(FedspanError, match="of the kind 'survey' may not send 'rows'"):
        train([site("a", blobs(8))], small_net())


def test_a_reply_need_not_be_shaped_like_the_model(monkeypatch):
    def histogram(worker, share):
        (assignment,) = worker.task.shares[share]
        samples = worker.samples(assignment.client)[0]
        counts = samples.take(torch.arange(len(samples)))[1].bincount(minlength=3)
        update = Update((assignment.client,), len(samples), {"labels": {"counts": counts}})
        worker.reply.clients.append(tasks.train.ClientResult(assignment.client, len(samples)))
        return worker.guards.from_client(update, {})

    def step(self):
        session = self._session
        task = self.task("histogram", {}, deadline=60)
        task = replace(task, sends={"labels": {"counts": ["torch.int64", 3]}})
        (exchange,) = session.exchange([(self.roster.site_of(0), task, [self.assign(0)])])
        found.append(exchange.updates[0].tensors["labels"]["counts"].tolist())
        return ordinary_step(self)

    found, ordinary_step = [], OpenRound.step
    monkeypatch.setitem(
        tasks.KINDS, "histogram", Kind(name="histogram", run=histogram, occasion="")
    )
    monkeypatch.setattr(OpenRound, "step", step)
    train([site("a", blobs(20))], small_net(), algorithm=Algorithm())
    assert found == [blobs(20).tensors[1].bincount().tolist()]


def test_too_old_a_torch_is_named_at_the_greeting(monkeypatch, tmp_path):
    assert ".".join(map(str, bootstrap.OLDEST_TORCH)) == lowest_versions()["torch"]
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2.5.1a0+git12")
    answer = bootstrap.run({"package": "0" * 32, "workspace": str(tmp_path / "w"), "op": "hello"})
    assert "has torch 2.5.1a0+git12, and fedspan needs 2.6" in answer["error"]["message"]
