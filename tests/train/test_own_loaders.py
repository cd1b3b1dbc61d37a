"""A user's DataLoaders and collation, seen through the batches that reach the model."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from orchestrator import Data, Federation, FedspanError, Objective, Training
from tests.helpers import assert_same_bits, blobs, site, small_net, train
from tests.train.test_nothing_ignored import notices

NUMBERS = TensorDataset(torch.arange(20.0)[:, None], torch.arange(20) % 2)
SEEN = {True: [], False: []}


class Witness(Objective):
    """Notes each batch's inputs, by whether the model trains. The loss is their mean."""

    def loss(self, model, batch):
        SEEN[model.training].append(batch[0].flatten().tolist())
        return batch[0].mean() + 0 * model.weight.sum()


def watch(data, rounds=1, **settings):
    """The run, and its training and evaluation batches."""
    SEEN.update({True: [], False: []})
    options = {"objective": Witness(), "training": Training(**settings), "rounds": rounds}
    return train([site("a", data)], nn.Linear(1, 1), **options), SEEN[True], SEEN[False]


def negated(samples):
    return -torch.stack([sample[0] for sample in samples]), None


def test_samplers_of_one_dataset_keep_training_and_test_apart():
    def loaders():
        return (
            DataLoader(NUMBERS, 4, sampler=SubsetRandomSampler(range(10)), drop_last=True),
            DataLoader(NUMBERS, batch_sampler=[[19], [15, 16, 17]], collate_fn=negated),
        )

    run, trained, tested = watch(loaders, epochs=2)
    assert [len(batch) for batch in trained] == [4] * 4
    assert max(map(max, trained)) < 10
    assert trained[:2] != trained[2:]
    assert tested == [[-19], [-15, -16, -17]]
    record = run.history[0]
    assert (record["samples"], record["test_samples"], record["test_loss"]) == (8, 4, -16.75)


def test_a_weighted_sampler_draws_by_its_weights():
    weights = [9.0, 1.0] + [0.0] * 18
    run, trained, _ = watch(
        lambda: DataLoader(NUMBERS, 500, sampler=WeightedRandomSampler(weights, 2000))
    )
    assert np.mean(trained) == pytest.approx(0.1, abs=0.025)
    assert (run.history[0]["samples"], run.history[0]["steps"]) == (2000, 4)


def test_steps_accumulation_and_max_samples_count_the_loaders_batches():
    run, trained, _ = watch(
        lambda: DataLoader(NUMBERS, 2), steps=3, accumulate=2, max_samples=5, batch_size=7
    )
    assert trained == [[0, 1], [2, 3], [4], [0, 1], [2, 3]]
    assert "its DataLoader makes the batches" in notices(run)


class Shuffling:
    def __iter__(self):
        return iter(random.sample(range(10), 5) + np.random.permutation(10)[:5].tolist())


@pytest.mark.parametrize(
    "options",
    [lambda: {"shuffle": True, "generator": torch.Generator()}, lambda: {"sampler": Shuffling()}],
)
def test_a_round_gets_the_same_batches_whatever_the_worker_did_before(options, tmp_path):
    def loader():
        return DataLoader(blobs(20), 4, **options())

    straight = train([site("a", loader)], small_net(), rounds=2)
    train([site("a", loader)], small_net(), out=tmp_path / "run")
    resumed = train([site("a", loader)], small_net(), rounds=2, out=tmp_path / "run", resume=True)
    assert_same_bits(resumed.model, straight.model)


class ByWorker(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        worker = torch.utils.data.get_worker_info()
        return torch.tensor([worker.dataset.offset if worker else -1.0]), 0


def set_offset(number):
    torch.utils.data.get_worker_info().dataset.offset = 10.0 + number


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_loaders_workers_start_as_it_says():
    options = {"num_workers": 2, "worker_init_fn": set_offset, "persistent_workers": True}
    _, trained, _ = watch(lambda: DataLoader(ByWorker(), 2, **options), rounds=2)
    assert trained == [[10, 10], [11, 11]] * 2


class Stream(IterableDataset):
    def __iter__(self):
        return (NUMBERS[row] for row in range(5))


def test_a_loader_of_a_stream_keeps_its_batches():
    def loaders():
        return DataLoader(Stream(), 2, collate_fn=negated, drop_last=True), DataLoader(Stream(), 3)

    run, trained, tested = watch(loaders, epochs=2)
    assert trained == [[0, -1], [-2, -3]] * 2
    assert tested == [[0, 1, 2], [3, 4]]
    assert run.history[0]["samples"] == 4


def test_check_takes_loaders():
    with Federation([site("a", lambda: [DataLoader(blobs(n), 4) for n in (9, 6)])]) as federation:
        assert federation.check("mlp").ok


@pytest.mark.slow
def test_processes_share_a_loaders_batches():
    def trained(processes):
        sites = [site("a", lambda: DataLoader(blobs(22), 6, shuffle=True))]
        return train(sites, small_net(), rounds=2, training=Training(processes=processes)).model

    torch.testing.assert_close(trained(2).state_dict(), trained(1).state_dict())


class Pixels(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([255.0]), index % 2

    def collate_fn(self, samples):
        return torch.stack([sample[0] for sample in samples]) / 255, None


def tensors_with_collate():
    dataset = TensorDataset(-torch.ones(4, 1), torch.zeros(4))
    dataset.collate_fn = negated
    return dataset


@pytest.mark.parametrize(
    "make",
    [
        lambda: random_split(Pixels(), [3, 1]),
        lambda: Subset(ConcatDataset([Pixels(), Subset(Pixels(), [0])]), [0, 4]),
        tensors_with_collate,
    ],
)
def test_collate_fn_is_found_through_wrappers(make):
    _, trained, tested = watch(make)
    assert {value for batch in trained + tested for value in batch} == {1}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ConcatDataset([Pixels(), NUMBERS]), "no collate_fn in common"),
        (Data(lambda: DataLoader(NUMBERS)).split(2), "cannot be split"),
        (Data(lambda: DataLoader(NUMBERS), relabel=1), "relabel does not reach"),
        (Data(lambda: DataLoader(NUMBERS), validation=0.2), "cannot be split"),
        (Data(lambda: DataLoader(NUMBERS)).fold(0), "cannot be split"),
        (lambda: DataLoader(NUMBERS, None), "batch_size=None"),
        (lambda: DataLoader({"a": 1}, sampler=["a"]), "whole numbers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(data, message):
    with pytest.raises(FedspanError, match=message):
        watch(data)


@pytest.mark.slow
def test_a_bare_monai_dataset_is_collated_as_its_loader_does():
    monai = pytest.importorskip("monai")

    class Same(Objective):
        def loss(self, model, batch):
            return (model(batch["image"]) - batch["label"]).square().mean()

    volumes = [{"image": torch.rand(1, 4, 4), "label": torch.rand(1, 4, 4)} for _ in range(6)]
    crops = monai.transforms.RandSpatialCropSamplesd(["image", "label"], (4, 4), num_samples=3)
    dataset, model = monai.data.Dataset(volumes, crops), torch.nn.Conv2d(1, 1, 1)
    options = {"objective": Same(), "training": Training(shuffle=False, batch_size=2)}
    bare = train([site("a", dataset)], model, **options)
    loaded = train(
        [site("a", lambda: monai.data.DataLoader(dataset, batch_size=2))], model, objective=Same()
    )
    torch.testing.assert_close(bare.model.state_dict(), loaded.model.state_dict())
