"""What crosses between orchestrator and sites, counted by the sites' executor."""

import logging
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from endpoint_functions.wire import chunks
from orchestrator import Site, Training
from orchestrator.transport.carriers import chunks as chunk_carrier
from tests.helpers import assert_same_bits, blobs, site, train
from tests.wire.traffic.tap import Call, Tap, tensor_bytes, up

pytestmark = pytest.mark.thorough

COMPRESSIONS = [None, "fp16", "bf16", "int16", "int8", "int4", "topk:0.01"]
WIDTH = 128
MODEL_BYTES = 4 * WIDTH**2  # its largest tensor, which is nine tenths of it


def net(batch_norm=False):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(WIDTH) if batch_norm else nn.Tanh()
    return nn.Sequential(nn.Linear(4, WIDTH), middle, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3))


def held(workspace, call):
    """The model that a site started a task from."""
    blob = call.task["groups"]["model"]
    return load_file(workspace / f"run-{call.request['run']}" / "blobs" / blob)


def test_traffic_grows_with_sites_and_not_with_clients_or_workers(tapped):
    tap = Tap(3)
    crowded = Site("a", [blobs(20, seed) for seed in range(6)], executor=tap, workers=3)
    run, rounds = tapped(tap, [crowded], net(), rounds=3)
    assert MODEL_BYTES < tensor_bytes(rounds[0]) < 1.5 * MODEL_BYTES
    for record, calls in zip(run.history, rounds, strict=True):
        assert sum(call.task.get("kind") == "train" for call in calls) == 3
        assert record["bytes_up"] < up(calls) < 1.1 * MODEL_BYTES
    for record, calls in zip(run.history[1:], rounds[1:], strict=True):
        assert 0 < record["bytes_down"] == tensor_bytes(calls) < MODEL_BYTES


def test_evaluation_sends_no_second_copy_of_the_model(tapped):
    tap = Tap()
    tested = Site("a", (blobs(20), blobs(20, 1)), executor=tap)
    _, rounds = tapped(tap, [tested], net(), rounds=3)
    for calls in rounds[1:]:
        assert [call.task["kind"] for call in calls] == ["train", "evaluate"]
        assert 0 < tensor_bytes(calls) < MODEL_BYTES


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_both_sides_hold_the_same_bits_after_one_task_a_site(tapped, tmp_path, compression):
    seen = {}

    def look(request, answer):
        if request.get("task", {}).get("kind") == "evaluate":
            seen[request["run"]] = held(tmp_path / "workspace", Call(request, answer))

    tap = Tap(after=look)
    sites = [
        Site(name, (blobs(20, n), blobs(5)), executor=tap, workspace=tmp_path / "workspace")
        for n, name in enumerate("ab")
    ]
    options = {"rounds": 3, "evaluate_every": 3, "compression": compression}
    run, rounds = tapped(tap, sites, net(batch_norm=True), **options)
    assert len(rounds[1]) == len(seen) == 2
    for weights in seen.values():
        assert_same_bits(weights, run.model)
    assert not torch.equal(run.model[2].weight, net()[2].weight)
    assert run.events == []


@pytest.mark.parametrize(
    ("compression", "bits_down", "bits_up"),
    [("fp16", 16, 16), ("int16", 16, 16), ("int8", 8, 8), ("int4", 4, 4), ("topk:0.01", 8, 0.4)],
)
def test_a_codec_shrinks_both_directions(compression, bits_down, bits_up):
    run = train([site("a", blobs(20))], net(), rounds=2, compression=compression)
    values = sum(each.numel() for each in run.model.parameters())
    assert run.history[1]["bytes_down"] < values * bits_down / 8
    assert run.history[1]["bytes_up"] < values * bits_up / 8


@pytest.mark.slow
def test_buffers_stay_exact_under_the_coarsest_codecs():
    def buffers(compression):
        sites = [site("a", blobs(20)), site("b", blobs(30, 1))]
        return train(sites, net(batch_norm=True), compression=compression).model[1]._buffers

    assert buffers(None)["num_batches_tracked"] == 1
    for compression in ("int4", "topk:0.01"):
        assert_same_bits(buffers(compression), buffers(None))


@pytest.mark.parametrize(
    ("compression", "small", "owed"), [("int4", 0.04, 2 / 14), ("topk:0.01", 0.3, 1.5)]
)
def test_error_feedback_delivers_small_changes_in_the_end(compression, small, owed):
    def drift(model, batches, optimizer):
        model.weight.data[0, :2] += model.weight.new_tensor([1.0, small])

    model = nn.Linear(4, 3, bias=False)
    nn.init.zeros_(model.weight)
    options = {"rounds": 15, "training": Training(loop=drift), "compression": compression}
    run = train([site("a", blobs(4))], model, **options)
    assert run.model.weight[0, :2].tolist() == pytest.approx([15, 15 * small], abs=owed)


@pytest.mark.slow
def test_error_feedback_also_works_toward_the_sites():
    """Each site's change is one-hot and so arrives whole. Only their mean is rounded."""

    def pushing(place, size):
        def push(model, batches, optimizer):
            model.weight.data[0, place] += size

        return site(f"site{place}", blobs(4), training={"loop": push})

    model = nn.Linear(4, 3, bias=False)
    nn.init.zeros_(model.weight)
    run = train([pushing(0, 2.0), pushing(1, 0.08)], model, rounds=12, compression="int4")
    assert run.model.weight[0, :2].tolist() == pytest.approx([12, 0.48], abs=1 / 14)


@pytest.mark.parametrize("compression", [None, "int4"])
def test_a_site_that_lost_its_version_gets_the_whole(tapped, tmp_path, compression):
    def purge(record):
        if record["round"] == 2:
            for path in (tmp_path / "workspace").glob("*/blobs/0*"):
                path.unlink()

    tap, options = Tap(), {"rounds": 4, "compression": compression}
    forgetful = Site("a", blobs(20), executor=tap, workspace=tmp_path / "workspace")
    run, rounds = tapped(tap, [forgetful], net(), on_round=purge, **options)
    whole = [tensor_bytes(calls) > MODEL_BYTES for calls in rounds]
    assert whole == [True, False, True, False]
    assert_same_bits(run.model, train([site("a", blobs(20))], net(), **options).model)


@pytest.mark.parametrize("compression", ["int4", "topk:0.01"])
@pytest.mark.slow
def test_a_resumed_compressed_run_has_the_bits_of_an_unbroken_one(tmp_path, compression):
    def run(rounds, **options):
        tap = Tap()
        sites = [
            site("a", [blobs(9), blobs(7, 1)], executor=tap),
            site("b", blobs(8), executor=tap),
        ]
        return train(sites, net(), rounds=rounds, compression=compression, **options)

    run(2, out=tmp_path / "run")
    assert_same_bits(run(4, out=tmp_path / "run", resume=True).model, run(4).model)


def test_frozen_weights_travel_once(tapped):
    model = net()
    model[2].requires_grad_(False)
    tap = Tap()
    run, rounds = tapped(tap, [Site("a", blobs(20), executor=tap)], model, rounds=3)
    trainable = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    assert MODEL_BYTES < tensor_bytes(rounds[0]) < 1.5 * MODEL_BYTES
    assert all(tensor_bytes(calls) < 1.1 * trainable for calls in rounds[1:])
    assert all(record["bytes_up"] < 1.1 * trainable for record in run.history)
    assert_same_bits(run.model[2], model[2])
    assert not torch.equal(run.model[0].weight, model[0].weight)


@pytest.mark.slow
def test_chunks_to_and_from_different_sites_overlap():
    """Each site holds its first chunk in each direction until the other has one too."""
    meetings = {step: threading.Barrier(2, timeout=30) for step in ("put", "get")}
    met = set()

    def waiting(name):
        def wait(request):
            if (step := request.get("step")) in meetings and (name, step) not in met:
                meetings[step].wait()
                met.add((name, step))

        return site(name, blobs(8), executor=Tap(before=wait))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1700), nn.Linear(1700, 1700), nn.Linear(1700, 3))
    assert model[1].weight.nbytes > chunks.REQUEST_BYTES
    run = train([waiting("a"), waiting("b")], model, training=Training(weight_decay=10.0))
    assert len(met) == 4
    assert run.events == []


def test_a_large_transfer_in_chunks_warns_once_and_points_to_a_store(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(chunk_carrier, "LARGE_BYTES", MODEL_BYTES // 10)
    sites = [site("chunked", blobs(8)), site("stored", blobs(8), store=tmp_path / "store")]
    with caplog.at_level(logging.WARNING, "fedspan"):
        train(sites, net(), rounds=2)
    [warning] = caplog.messages
    assert "'chunked'" in warning
    assert "store=" in warning
