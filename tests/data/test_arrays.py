import time

import numpy as np
import pytest
import torch

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, loading
from endpoint_functions.data.arrays import field as arrays
from endpoint_functions.data.sources import spill
from endpoint_functions.data.tables import chunk as tables
from endpoint_functions.objectives import as_objective
from tests.data.opening import picture, read, write
from tests.memory import TRIES, traced

X, Y = np.array([[1.0, 10], [3, 10], [5, 40]] * 2), np.array([0, 2, 2] * 2)

SAVERS = {
    "a.npz": lambda path: np.savez(path, X=X, y=Y),
    "unnamed.npz": lambda path: np.savez_compressed(path, X, Y[:, None]),
    "one-hot.npz": lambda path: np.savez(path, features=X.astype(">f4"), labels=np.eye(3)[Y]),
    "last-column.npy": lambda path: np.save(path, np.asfortranarray(np.c_[X, Y])),
    "pair.pt": lambda path: torch.save((torch.tensor(X).bfloat16(), torch.tensor(Y)), path),
    "dict.pt": lambda path: torch.save({"data": torch.tensor(X), "targets": Y.tolist()}, path),
    "folder": lambda path: (path.mkdir(), np.save(path / "x.npy", X), np.save(path / "y.npy", Y)),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_layout_gives_the_same_samples(tmp_path, name):
    SAVERS[name](tmp_path / name)
    inputs, targets = read(Data(tmp_path / name, holdout=0)).whole()
    np.testing.assert_allclose(inputs, (X - X.mean(0)) / X.std(0), atol=1e-5)
    assert targets.tolist() == [0, 2, 2] * 2


def test_medmnist_layout_prefers_its_test_split(tmp_path):
    sizes = {"train": 4, "val": 3, "test": 2}
    saved = {f"{split}_images": np.full((n, 5, 6), 51, np.uint8) for split, n in sizes.items()}
    saved |= {f"{split}_labels": np.ones((n, 3), np.uint8) for split, n in sizes.items()}
    np.savez(tmp_path / "chest.npz", **saved)
    found = read(Data(tmp_path / "chest.npz", normalize=False), objective="multilabel")
    torch.testing.assert_close(
        found.whole(0, "test"), (torch.full((2, 1, 5, 6), 0.2), torch.ones(2, 3))
    )


def test_float_images_get_channels_first_and_a_scale_each(tmp_path):
    x = np.random.default_rng(0).normal([0, 5, 9], [1, 2, 3], (15, 7, 8, 3))
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(15), who=np.arange(15) // 5)
    found = read(
        *Data(tmp_path / "a.npz", holdout=0).split(3, "column:who"), objective="regression"
    )
    expected = (x - x.mean((0, 1, 2))) / x.std((0, 1, 2))
    np.testing.assert_allclose(found.whole(1)[0].permute(0, 2, 3, 1), expected[5:10], atol=1e-5)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"x": X, "y": Y[:2]}, r"shape \(6, 2\), and the labels \(2,\)"),
        ({"x": X * ([[1], [np.nan], [1]] * 2), "y": Y}, "input at index 1 holds NaN"),
        ({"x": X, "y": Y + 0.5}, 'index 0 is a fraction; use objective="regression"'),
        ({"x": X, "y": np.ones((6, 2))}, 'objective="multilabel"'),
        ({"a": X, "b": Y, "c": Y}, "Call them x and y"),
        ({"x": X.astype(object), "y": Y}, "not unpickled"),
        ({"x": X[:0], "y": Y[:0]}, "not empty"),
    ],
)
def test_bad_arrays_are_named(tmp_path, saved, message):
    np.savez(tmp_path / "a.npz", **saved)
    with pytest.raises(FedspanError, match=f"a.npz.*{message}"):
        read(Data(tmp_path / "a.npz", holdout=0))


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt"])
@pytest.mark.parametrize("content", ["", "not arrays at all"])
def test_damaged_files_are_named(tmp_path, name, content):
    with pytest.raises(FedspanError, match=f"{name} is damaged"):
        read(write(tmp_path / name, content))


def test_a_pt_file_of_objects_is_not_unpickled(tmp_path):
    torch.save(torch.utils.data.TensorDataset(torch.ones(2)), tmp_path / "a.pt")
    with pytest.raises(FedspanError, match="not unpickled"):
        read(tmp_path / "a.pt")


def test_the_cache_counts_images_that_are_encoded_only_for_evaluation(tmp_path, monkeypatch):
    for number in range(100):
        picture(tmp_path / "images" / "ab"[number % 2] / f"{number}.png", number, size=(32, 32))
    augmented = Data(tmp_path / "images", transform=torch.fliplr)
    objective, schema = as_objective("classification"), read(augmented).schema
    loading.forget()
    monkeypatch.setattr(loading._cache, "most_bytes", 100 * 32 * 32 * 4)
    loading.opened(Data(write(tmp_path / "a.csv", "x,y\n1,a\n0,b\n")), objective)
    loading.opened(augmented, objective)
    assert len(loading._cache) == 2
    loading.load(augmented, schema, objective, torch.device("cpu"))
    assert len(loading._cache) == 1


def test_the_cache_is_bounded_and_forgetting_shows_edits(tmp_path, monkeypatch):
    monkeypatch.setattr(loading._cache, "most_bytes", 200_000)
    files = [write(tmp_path / f"{i}.csv", f"x,y\n{i},a\n0,b\n") for i in range(10)]
    found = read(*(Data(file, normalize=False) for file in files))
    assert len(loading._cache) <= 3
    assert [found.whole(i)[0][0].item() for i in range(10)] == list(range(10))
    last, objective = Data(files[9], normalize=False), as_objective("classification")
    assert loading.opened(last, objective) is loading.opened(last, objective)
    write(files[9], "x,y\n77,a\n0,b\n")
    assert read(last).whole()[0][0].item() == 77


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "npy", "npz"])
def test_ten_times_the_data_takes_ten_times_the_time_and_no_more_memory(
    tmp_path, monkeypatch, suffix
):
    """With the thresholds lowered, so that a few megabytes count as larger than memory."""
    monkeypatch.setattr(spill, "SPILL_BYTES", 2**16)
    monkeypatch.setattr(arrays, "RESIDENT_BYTES", 2**16)
    monkeypatch.setattr(arrays, "_CHUNK_VALUES", 2**12)
    monkeypatch.setattr(tables, "CHUNK_CELLS", 2**12)

    def cost(rows, attempt):
        table = np.random.default_rng(0).integers(0, 9, (rows, 100)).astype(float)
        path = tmp_path / f"{rows}-{attempt}.{suffix}"
        if suffix == "csv":
            np.savetxt(
                path, table, "%d", ",", header=",".join(f"c{i}" for i in range(100)), comments=""
            )
        else:
            (np.save if suffix == "npy" else np.savez_compressed)(path, table)
        with traced() as memory:
            start = time.thread_time()
            [samples] = read(Data(path, holdout=0, normalize=False)).train
            total = sum(x.sum().item() for x, _ in samples.batches(torch.randperm(rows).split(100)))
            spent = time.thread_time() - start
        assert not samples.resident
        assert total == table[:, :-1].sum()
        return spent, memory.peak

    def grows_as_it_should(attempt):
        (small_time, small_peak), (time_taken, peak) = cost(400, attempt), cost(4000, attempt)
        is_linear = time_taken < 2 * 10 * small_time  # twice, for a busy machine
        return is_linear and peak - small_peak < 3600 * 100  # row numbers and labels; a row is 800

    cost(200, 0)  # imports
    assert any(map(grows_as_it_should, TRIES))
