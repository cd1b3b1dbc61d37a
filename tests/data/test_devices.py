"""A forked loader may not touch the device, so only resident samples lie on it."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from endpoint_functions.data import Data
from endpoint_functions.data.arrays import field as arrays
from endpoint_functions.data.targets import fields as targets
from tests.data.opening import read
from tests.workloads import samples

META = torch.device("meta")


def large_arrays(path, monkeypatch):
    monkeypatch.setattr(arrays, "RESIDENT_BYTES", 0)
    np.savez(path / "a.npz", x=np.eye(20), y=np.arange(20) % 2)
    return path / "a.npz"


def large_tags(path, monkeypatch):
    monkeypatch.setattr(targets, "RESIDENT_BYTES", 0)
    np.savez(path / "a.npz", x=np.eye(20), y=np.eye(20))
    return path / "a.npz"


def pairs():
    return [(torch.ones(2), number % 2) for number in range(8)]


CASES = {
    "augmented": ("classification", lambda *_: Data("digits", transform=torch.clone)),
    "relabelled": ("classification", lambda *_: Data("digits", transform=torch.clone, relabel=1)),
    "dataset": ("classification", lambda *_: Data(pairs, relabel=[1, 0])),
    "classes": ("classification", large_arrays),
    "values": ("regression", large_arrays),
    "tags": ("multilabel", large_tags),
    "clips": ("classification", lambda path, _: samples.speech_commands(path, 2, 2)),
    "speech": ("speech_recognition", lambda path, _: samples.common_voice(path, 8)),
    "boxes": ("detection", lambda path, _: samples.voc(path, 8)),
    "passages": ("causal_lm", lambda path, _: samples.stories(path)),
    "tokens": ("causal_lm", lambda path, _: samples.token_files(path)),
    "episodes": ("dqn", lambda *_: "CartPole-v1"),
}


def devices(found):
    batch = found.take(torch.arange(2))
    return {leaf.device.type for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)}


@pytest.mark.parametrize("case", CASES)
def test_samples_that_are_not_resident_stay_on_the_cpu(case, tmp_path, monkeypatch):
    objective, make = CASES[case]
    [train] = read(make(tmp_path, monkeypatch), objective=objective, device=META).train
    assert not train.resident
    assert devices(train) == {"cpu"}


def test_tokenized_documents_stay_on_the_cpu(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "good,1\nbad,0\n" * 5)
    [train] = read(Data(tmp_path / "a.csv", text="text", tokenizer="bytes"), device=META).train
    assert devices(train) == {"cpu"}


@pytest.mark.parametrize("relabel", [0, 1])
def test_resident_samples_lie_on_the_device(relabel):
    [train] = read(Data("digits", relabel=relabel), device=META).train
    assert train.resident
    assert devices(train) == {"meta"}
