import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data
from endpoint_functions.data.arrays import field as arrays
from tests.data.opening import read, write
from tests.helpers import assert_same_bits, site, train
from tests.memory import TRIES, traced

DRAW = np.random.default_rng(0)
X, Y = DRAW.normal(3, 2, (12, 4)), np.arange(12) % 3


def save(path, named, **options):
    with h5py.File(path, "w") as file:
        for name, array in named.items():
            file.create_dataset(name, data=array, **options)
    return path


@pytest.mark.parametrize(
    "named",
    [
        {"x": X, "y": Y},
        {"X": X.astype(">f4"), "labels": np.eye(3)[Y], "version": 2},
        {"study/waves": X, "label": Y},
        {"table": np.c_[X, Y]},
        {"x": X, "y": [str(label) for label in Y]},
        {"x": X, "y": Y.astype("S1")},
    ],
    ids=list(range(6)),
)
def test_every_layout_gives_the_scaled_samples(named):
    inputs, targets = read(Data(save("a.h5", named), holdout=0)).whole()
    np.testing.assert_allclose(inputs, (X - X.mean(0)) / X.std(0), atol=1e-5)
    assert targets.tolist() == Y.tolist()


def test_groups_are_splits_and_a_column_gives_clients():
    pixels = DRAW.integers(0, 256, (12, 5, 6, 3), np.uint8)
    named = {"train/images": pixels, "train/labels": Y, "train/who": ["é", "b"] * 6}
    named |= {"test/images": pixels[:2], "test/labels": Y[:2], "test/who": ["é", "b"]}
    data = Data(save("a.hdf5", named, compression="gzip"), normalize=False)
    found = read(*data.split(2, "column:who"))
    np.testing.assert_allclose(found.whole(1)[0].permute(0, 2, 3, 1), pixels[::2] / 255, 1e-6)
    np.testing.assert_allclose(found.whole(0, "test")[0][0].permute(1, 2, 0), pixels[1] / 255, 1e-6)


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(arrays, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(arrays, "_CHUNK_VALUES", 2**12)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_loaders_read_any_rows_in_any_order(on_disk):
    path = save("a.h5", {"x": X, "y": Y}, compression="gzip", chunks=True)
    [samples] = read(Data(path, holdout=0, normalize=False)).train
    plan = torch.from_numpy(DRAW.integers(0, 12, (40, 7)))
    samples.take(plan[0])
    loader = DataLoader(
        plan, None, collate_fn=samples.take, num_workers=2, multiprocessing_context="fork"
    )
    inputs = torch.stack([inputs for inputs, _ in loader])
    assert inputs.equal(torch.from_numpy(X).float()[plan])


def test_a_large_file_is_never_in_memory(on_disk):
    x = DRAW.normal(size=(500, 40, 50))
    read(save("warm.h5", {"x": X, "y": Y}))

    def peak(name):
        path = save(name, {"x": x, "y": np.arange(500) % 2})
        with traced() as memory:
            [samples] = read(Data(path, holdout=0, normalize=False)).train
            batches = samples.batches(torch.randperm(500).split(10))
            total = sum(inputs.double().sum() for inputs, _ in batches)
        assert total.item() == pytest.approx(x.sum(), abs=1e-3)
        return memory.peak

    assert any(peak(f"{attempt}.h5") < x.nbytes / 4 for attempt in TRIES)


@pytest.mark.slow
def test_a_run_on_hdf5_has_the_bits_of_one_on_npz(on_disk):
    np.savez("a.npz", x=X, y=Y)
    files = ["a.npz", save("a.h5", {"x": X, "y": Y})]
    assert_same_bits(*(train([site("a", file)], "mlp", rounds=2).model for file in files))


def test_faults_are_named(on_disk, tmp_path):
    with pytest.raises(FedspanError, match=r"a\.h5: it is damaged, is not HDF5"):
        read(write(tmp_path / "a.h5", "not arrays"))
    with pytest.raises(FedspanError, match="real numbers"):
        read(save("a.h5", {"x": np.zeros(12, "f4,i4"), "y": Y}))
    [samples] = read(save("a.h5", {"x": X, "y": Y})).train
    save("a.h5", {"x": X[:3], "y": Y[:3]})
    with pytest.raises(FedspanError, match="changed while it was in use"):
        samples.take(torch.arange(2))
