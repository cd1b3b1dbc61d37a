"""Sharding on gloo, checkpointing, and the optimizer that stays on the device."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from endpoint_functions.train.blocks import blocks_of, checkpoint_blocks
from endpoint_functions.wire.tensors import TensorFile
from orchestrator import Data, Federation, FedspanError, Model, Objective, Privacy, Training
from orchestrator.algorithms import DiLoCo, FedProx
from tests.helpers import assert_same_bits, blobs, site, small_net, train
from tests.shipping.cases import assert_weights
from tests.train.spread import CLIENTS, KEEPING, TRAINING, compare
from tests.workloads.test_instructions import COLUMNS, pairs, saved

SHARDED = {"processes": 2, "shard": True}


class Counting(Objective):
    """Each rank writes down how many weights it holds while it computes the first layer."""

    def __init__(self, log):
        self.log = log

    def loss(self, model, batch):
        def note(*_):
            held = (getattr(own, "_local_tensor", own).numel() for own in model.parameters())
            with self.log.open("a") as file:
                print(sum(held), file=file)

        with model[0].register_forward_pre_hook(note):
            return nn.functional.cross_entropy(model(batch[0]), batch[1])


def sums():
    rows = [(f"What follows {n}?", f" It is {n + 1}.") for n in range(16)]
    return Data(pairs(rows), **COLUMNS | {"holdout": 0.25})


def assert_same_history(one, other, tolerance=1e-4):
    for ours, theirs in zip(one.history, other.history, strict=True):
        for key in ("train_loss", "test_loss"):
            assert ours[key] == pytest.approx(theirs[key], abs=tolerance)


@pytest.mark.slow
def test_shards_take_the_steps_of_one_process(tmp_path):
    with Federation([site("a", CLIENTS, device="cpu")]) as federation:
        seen = compare(federation, tmp_path / "log", TRAINING, SHARDED)
    assert len(seen) == 2


@pytest.mark.slow
def test_a_rank_holds_its_shards_and_one_whole_block(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), *(nn.Linear(8, 8) for _ in range(3)))
    training, objective = Training(steps=1, **SHARDED), Counting(tmp_path / "log")
    train([site("a", blobs(8), device="cpu")], model, training=training, objective=objective)
    assert objective.log.read_text().split() == [str(40 + 3 * 72 // 2)] * 2


@pytest.mark.slow
def test_a_sharded_language_model_resumes_exactly_and_equals_one_process():
    model = Model("gpt", width=16, layers=2, heads=2)
    sites = [site("a", sums(), device="cpu")]
    alone = replace(KEEPING, lr=0.01, optimizer_options={"eps": 1e-4}, evaluate_local=True)
    sharded = replace(alone, checkpointing=True, **SHARDED)
    with Federation(sites) as federation:
        tune = partial(federation.train, model, objective="causal_lm", algorithm=DiLoCo())
        expected, whole = tune(rounds=3, training=alone), tune(rounds=2, training=sharded)
        tune(rounds=1, training=sharded, out="run")
        resumed = tune(rounds=2, training=sharded, out="run", resume=True)
        assert_same_bits(resumed.model, whole.model)
        moved = tune(rounds=3, training=alone, out="run", resume=True, accept_changes=True)
    assert_weights(moved.model, expected.model.state_dict(), tolerance=1e-4)
    assert_same_history(moved, expected)


@pytest.mark.slow
def test_an_adapter_on_a_sharded_half_precision_base_is_checked_and_trained_with_a_codec():
    saved("lm")[0].bfloat16().save_pretrained("lm")
    config = json.loads(Path("lm/config.json").read_text())
    still = {key: 0.0 for key in config if key.endswith("_pdrop")}
    model = Model("lm", pretrained=True, lora=2, **still)
    sites = [site("a", sums(), device="cpu")]
    alone = Training(optimizer="adam", lr=0.02, steps=5, batch_size=4, generate=3)
    sharded = replace(alone, **SHARDED)
    with Federation(sites) as federation:
        assert federation.check(model, objective="causal_lm", training=sharded).ok
        tune = partial(federation.train, model, objective="causal_lm", compression="int8", rounds=2)
        expected, run = tune(training=alone), tune(training=sharded)
    assert run.history[1]["test_loss"] < run.history[0]["test_loss"]
    assert_same_history(run, expected, tolerance=0.02)
    assert run.history[1]["test_exact_match"] == expected.history[1]["test_exact_match"]


@pytest.mark.parametrize(
    ("training", "options", "message"),
    [
        ({"shard": True}, {}, "needs several processes"),
        (SHARDED | {"precision": "fp16"}, {}, "works in 'fp32' and 'bf16'"),
        (SHARDED | {"optimizer": "adafactor"}, {}, "steps each weight alone"),
        (SHARDED, {"algorithm": FedProx()}, "does not work with FedProx"),
        (SHARDED, {"objective": "survival"}, "does not work with survival"),
        ({"checkpointing": True}, {"privacy": Privacy(epsilon=8)}, "cannot use checkpointing"),
    ],
)
def test_what_cannot_work_is_refused_before_round_1(training, options, message):
    with pytest.raises(FedspanError, match=message):
        train([site("a", blobs(8))], small_net(), training=Training(**training), **options)


def stacked():
    torch.manual_seed(0)

    def block():
        return nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 4))

    return nn.Sequential(block(), block(), nn.Linear(4, 3))


def test_checkpointing_changes_no_bit_with_dropout_and_batch_norm():
    plain, saving = (
        train([site("a", blobs(40))], stacked(), training=Training(batch_size=8, checkpointing=on))
        for on in (False, True)
    )
    assert_same_bits(saving.model, plain.model)


def test_checkpointing_keeps_only_the_inputs_of_blocks():
    model, kept = stacked(), []
    checkpoint_blocks(model)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        model(torch.ones(8, 4))
    assert [t.shape for t in kept if t.numel()] == [(8, 4)] * 3


def test_blocks_that_share_a_weight_stay_with_the_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2), nn.Linear(2, 2))
    model[3].weight = model[0].weight
    assert blocks_of(model) == [model[2]]


def test_a_kept_optimizer_is_read_from_disk_only_after_a_resume(monkeypatch):
    read, look_up = [], TensorFile.__getitem__

    def noting(file, name):
        read.append(name)
        return look_up(file, name)

    monkeypatch.setattr(TensorFile, "__getitem__", noting)
    go = partial(train, [site("a", blobs(16), device="cpu")], small_net(), training=KEEPING)
    whole = go(rounds=3)
    go(rounds=2, out="run")
    assert not any(name.startswith("_optimizer") for name in read)
    assert_same_bits(go(rounds=3, out="run", resume=True).model, whole.model)
    assert any(name.startswith("_optimizer") for name in read)
