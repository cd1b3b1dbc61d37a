"""Data that is not resident goes through forked loaders, which must not use the device."""

import copyreg
import multiprocessing
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from tblib import pickling_support
from torch import nn
from torchvision.transforms import v2

from endpoint_functions.data.arrays import field as arrays
from endpoint_functions.data.samples import OnDemand
from endpoint_functions.data.targets import fields as targets
from endpoint_functions.data.text import documents
from orchestrator import Data, FedspanError, Training
from tests.helpers import blobs, site, small_net, train
from tests.workloads import samples


@pytest.fixture
def readers(monkeypatch):
    """A function that gives the processes that have read a batch since it was last called."""
    log, take = Path("readers").absolute(), OnDemand.take

    def noting(self, indices):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        return take(self, indices)

    def since_last():
        found = set(map(int, log.read_text().split()))
        log.unlink()
        return found

    monkeypatch.setattr(OnDemand, "take", noting)
    return since_last


def image_folder(transform):
    for row, (image, colour, *_) in enumerate(samples.scenes(48, side=16)):
        image.save(samples.folder(f"pictures/{colour}") / f"{row}.png")
    return Data("pictures", transform=transform, holdout=0.25)


@pytest.mark.slow
def test_an_augmented_image_folder_trains_through_forked_loaders(other_device, readers):
    data = image_folder(v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(16, padding=1)]))
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    )
    training = Training(lr=0.3, batch_size=6, epochs=4)
    run = train([site("a", data, device=other_device)], model, training=training)
    assert len(readers() - {os.getpid()}) >= 2
    assert run.history[-1]["test_accuracy"] == 1
    assert not run.events


def keywords(monkeypatch):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 3))
    return Data(samples.speech_commands("commands", 2, 3)), model, "classification"


class MeanOfWords(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.words = nn.Embedding(256, outputs)

    def forward(self, tokens):
        return self.words(tokens.long()).mean(1)


def tokenized_text(monkeypatch):
    monkeypatch.setattr(documents, "RESIDENT_BYTES", 0)
    data = Data(samples.reviews("reviews.csv", 40), text="text", holdout=0.2)
    return data, MeanOfWords(3), "classification"


def large_arrays(monkeypatch):
    monkeypatch.setattr(arrays, "RESIDENT_BYTES", 0)
    inputs, labels = blobs(40).tensors
    np.savez("points.npz", x=inputs.numpy(), y=labels.numpy())
    return Data("points.npz", holdout=0.2), small_net(), "classification"


def large_multilabel_targets(monkeypatch):
    monkeypatch.setattr(targets, "RESIDENT_BYTES", 0)
    data = Data(samples.questions("questions.jsonl", 40), text=["title", "body"], holdout=0.2)
    return data, MeanOfWords(3), "multilabel"


@pytest.mark.slow
@pytest.mark.parametrize("case", [keywords, tokenized_text, large_arrays, large_multilabel_targets])
def test_loaders_give_the_device_what_the_cpu_reads_itself(
    case, other_device, readers, monkeypatch
):
    data, model, objective = case(monkeypatch)
    options = {"objective": objective, "training": Training(lr=0.1, batch_size=8)}
    here = train([site("a", data, device="cpu")], model, **options)
    assert readers() == {os.getpid()}
    there = train([site("a", data, device=other_device)], model, **options)
    assert len(readers() - {os.getpid()}) >= 2
    torch.testing.assert_close(there.model.state_dict(), here.model.state_dict(), atol=1e-4, rtol=0)
    assert there.history[0]["test_loss"] == pytest.approx(here.history[0]["test_loss"], abs=1e-4)


class Points(torch.utils.data.Dataset):
    def __init__(self, change):
        self.plain, self.change = blobs(16), change

    def __len__(self):
        return 16

    def __getitem__(self, index):
        inputs, label = self.plain[index]
        return self.change(inputs), label


@pytest.mark.slow
def test_data_that_uses_the_device_in_a_loader_is_refused_with_the_way_out(other_device):
    sites = [site("a", Points(lambda x: x.to(other_device).cpu()), device=other_device)]
    with pytest.raises(FedspanError, match=r"in a loader process.*loader_workers=0"):
        train(sites, small_net())
    assert train(sites, small_net(), training=Training(loader_workers=0)).history[0]["samples"]


def test_an_error_in_a_loader_keeps_its_own_words(other_device):
    def unreadable(inputs):
        if torch.utils.data.get_worker_info():
            raise FedspanError("scan 7 is cut short")
        return inputs

    with pytest.raises(FedspanError, match="scan 7 is cut short") as caught:
        train([site("a", Points(unreadable), device=other_device)], small_net())
    assert "DataLoader worker" not in str(caught.value)


def test_loaders_that_an_executors_thread_forked_exit_cleanly(monkeypatch):
    def noting(process):
        loaders.append(process)
        start(process)

    loaders, start = [], multiprocessing.context.ForkProcess.start
    monkeypatch.setattr(multiprocessing.context.ForkProcess, "start", noting)
    train([site("a", Points(lambda x: x))], small_net(), training=Training(loader_workers=2))
    assert {process.exitcode for process in loaders} == {0}


def test_loaders_end_with_their_error_where_tracebacks_are_pickled_too():
    def unreadable(inputs):
        if torch.utils.data.get_worker_info():
            raise ValueError("scan 7 is cut short") from OSError("no more bytes")
        return inputs

    sites, before = [site("a", Points(unreadable))], set(multiprocessing.active_children())
    with mock.patch.dict(copyreg.dispatch_table), pytest.raises(FedspanError, match="cut short"):
        pickling_support.install(ValueError, OSError)  # as importing Parsl does
        train(sites, small_net(), training=Training(loader_workers=2))
    assert set(multiprocessing.active_children()) <= before
