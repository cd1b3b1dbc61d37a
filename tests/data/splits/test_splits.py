import hashlib
import json
import pickle

import numpy as np
import pytest
import torch

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, forget, load, load_test
from endpoint_functions.data.survey.schema import survey
from endpoint_functions.models import agree
from endpoint_functions.objectives import as_objective
from tests.data.opening import CPU, everything, picture, read, write

SCHEMES = ["iid", "dirichlet:0.3", "dirichlet:1e-6", "classes:2", "shards:2", "quantity:0.5"]


@pytest.fixture
def numbered(tmp_path):
    """Each input is its own number, and its last digit is its class."""
    x = np.arange(3000.0)[:, None]
    y = np.arange(3000) % 10
    np.savez(
        tmp_path / "n.npz", x_train=x[:2000], y_train=y[:2000], x_test=x[2000:], y_test=y[2000:]
    )
    return Data(tmp_path / "n.npz", normalize=False)


def numbers(found, split="train"):
    return [everything(each)[0].flatten().long().tolist() for each in getattr(found, split)]


def mix(part):
    return np.bincount(np.array(part, int) % 10, minlength=10)


@pytest.mark.parametrize("by", SCHEMES)
def test_each_sample_lands_in_one_part_and_tests_follow_the_label_mix(numbered, by):
    found = read(*numbered.split(7, by))
    train, test = numbers(found), numbers(found, "test")
    assert sorted(np.concatenate(train)) == list(range(2000))
    assert sorted(np.concatenate(test)) == list(range(2000, 3000))
    for own, held in zip(train, test, strict=True):
        assert np.abs(mix(own) / 2 - mix(held)).max() < 1


def test_schemes_have_their_shapes(numbered):
    def mixes(by):
        return np.array([mix(part) for part in numbers(read(*numbered.split(10, by)))])

    assert mixes("iid").sum(1).tolist() == [200] * 10
    assert (mixes("classes:3") > 0).sum(1).tolist() == [3] * 10
    assert set(mixes("shards:2").flatten()) <= {0, 100, 200}
    assert mixes("shards:2").sum(1).tolist() == [200] * 10
    assert mixes("dirichlet:1000").std() < 2 < 25 < mixes("dirichlet:0.1").std()
    assert mixes("quantity:0.5").sum(1).std() > 100


def test_splits_are_the_same_in_every_release():
    """A changed digest would move samples between the clients of runs being resumed."""
    parts = [Data("digits").split(5, by, seed=3) for by in [*SCHEMES, "draw:30"]]
    labels = [read(*each).whole(1)[1].tolist() for each in parts]
    assert hashlib.sha256(json.dumps(labels).encode()).hexdigest()[:12] == "8ac086a22560"


def test_the_seed_matters_and_parts_split_again(numbered):
    first, other = (numbers(read(numbered.split(4, seed=seed)[0]))[0] for seed in (0, 1))
    assert first != other
    assert sorted(np.concatenate(numbers(read(*numbered.split(4)[0].split(3))))) == first


@pytest.mark.slow
def test_a_hundred_thousand_clients_draw_lazily(numbered):
    parts, objective = numbered.split(100_000, "draw:60"), as_objective("classification")
    assert len(pickle.dumps(parts)) < 30 * len(parts)
    forget()
    report = survey(parts, objective)
    assert (set(report["train"]), sum(report["test"]), report["labels"]) == ({60}, 1000, [])
    schema = agree({"a": report["summary"]}, objective, None)
    drawn = [
        frozenset(everything(load(p, schema, objective, CPU)[0])[0].flatten().tolist())
        for p in parts[-200:]
    ]
    assert {len(each) for each in drawn} == {60}
    assert len(set(drawn)) == 200
    assert len(frozenset().union(*drawn)) > 1950


def test_the_survey_counts_each_clients_classes(numbered):
    parts = numbered.split(4, "classes:3")
    report = survey(parts, as_objective("classification"))
    for counts, part in zip(report["labels"], numbers(read(*parts)), strict=True):
        assert counts == {str(c): int(n) for c, n in enumerate(mix(part)) if n}


def test_the_schema_does_not_depend_on_how_data_is_shared():
    assert read(Data("digits")).schema == read(*Data("digits").split(9, "dirichlet:0.2")).schema


def test_relabelling_shifts_or_permutes_both_splits():
    order = [3, 1, 2, 0, 9, 8, 7, 6, 5, 4]
    found = read(*(Data("digits", relabel=how).split(4)[2] for how in (0, 3, order)))
    for split in ("train", "test"):
        (x, y), (shifted_x, shifted), (_, permuted) = (found.whole(i, split) for i in range(3))
        assert torch.equal(x, shifted_x)
        assert torch.equal(shifted, (y + 3) % 10)
        assert permuted.tolist() == [order[c] for c in y]
    assert found.train[1].resident


def visits(tmp_path, patients=20):
    rows = [f"{i},p{i % patients},{i % 2}" for i in range(200)]
    return write(tmp_path / "visits.csv", "\n".join(["n,Patient ID,label", *rows]))


def test_a_data_set_by_name_holds_out_its_exact_share_of_each_class():
    found = read(Data("digits", holdout=0.25))
    trained, held = (found.whole(0, split)[1].bincount() for split in ("train", "test"))
    assert held.sum() == round(1797 / 4)
    assert (held - (held + trained) / 4).abs().max() < 1


def test_a_group_stays_on_one_side_and_is_no_input(tmp_path):
    found = read(Data(visits(tmp_path), group="patient id", holdout=0.2, normalize=False))
    train, test = ({n % 20 for n in numbers(found, split)[0]} for split in ("train", "test"))
    assert test and sorted([*train, *test]) == list(range(20))
    assert found.schema["shape"] == [1]


@pytest.mark.parametrize("n", [20, 6])
def test_natural_clients_by_column(tmp_path, n):
    found = read(*Data(visits(tmp_path), normalize=False).split(n, "column:Patient ID"))
    both = zip(numbers(found), numbers(found, "test"), strict=True)
    owners = [{i % 20 for i in train + test} for train, test in both]
    assert sorted(owner for each in owners for owner in each) == list(range(20))
    assert {len(each) for each in owners} <= {20 // n, -(-20 // n)}


def test_natural_clients_by_a_fedscale_mapping(tmp_path):
    rows = ["client_id,sample_path,label_name,label_id"]
    for i in range(12):
        picture(tmp_path / "data" / "ab"[i % 2] / f"{i}.png", i, (1, 1))
        rows.append(f"{i // 4},data/{'ab'[i % 2]}/{i}.png,{'ab'[i % 2]},{i % 2}")
    mapping = write(tmp_path / "train.csv", "\n".join(rows))
    options = {"holdout": 0, "normalize": False}
    for parts in (
        Data(tmp_path / "data", **options).split(3, f"mapping:{mapping}"),
        Data(mapping, **options).split(3, "column:client_id"),
    ):
        shades = [
            sorted((everything(s)[0].flatten() * 255).round().tolist()) for s in read(*parts).train
        ]
        assert shades == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    write(mapping, "\n".join(rows[:-1]))
    with pytest.raises(FedspanError, match=r"gives no client for .*11\.png"):
        read(*Data(tmp_path / "data").split(3, f"mapping:{mapping}"))


def test_leaf_users_keep_their_own_test_samples(tmp_path):
    for split, start in (("train", 0), ("test", 100)):
        for file, users in enumerate(([2, 0], [1])):
            data = {
                f"f{u}": {"x": [[start + u] * 784] * (u + 1), "y": [u] * (u + 1)} for u in users
            }
            write(
                tmp_path / split / f"{file}.json",
                json.dumps({"users": list(data), "user_data": data}),
            )
    found = read(*Data(tmp_path, normalize=False).split(3, "column:user"))
    assert found.schema["shape"] == [1, 28, 28]
    assert [set(each) for each in numbers(found)] == [{0}, {1}, {2}]
    assert [set(each) for each in numbers(found, "test")] == [{100}, {101}, {102}]
    assert list(map(len, found.train)) == [1, 2, 3]


def test_data_for_evaluation_is_its_test_split_or_all_of_it(numbered):
    objective = as_objective("classification")
    assert len(load_test(numbered, read(numbered).schema, objective, CPU)) == 1000
    assert len(load_test(Data("digits"), read("digits").schema, objective, CPU)) == 1797


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Data("digits").split(0), "1 to 10,000,000 parts"),
        (lambda: Data("digits").split(10**9), "1 to 10,000,000 parts"),
        (lambda: Data("digits").split(2, "dirichelt:1"), "Did you mean 'dirichlet'"),
        (lambda: Data("digits").split(2, "dirichlet:nan"), "numbers above 0"),
        (lambda: Data("digits").split(2, "classes"), "classes:2"),
        (lambda: read(*Data("digits").split(2, "classes:2")), "from 5 to 10 classes"),
        (lambda: read(*Data("digits").split(2, "shards:5000")), "10000 shards"),
        (lambda: read(*Data("digits").split(2, "draw:5000")), "cannot draw 5000"),
        (lambda: read(*Data("digits").split(2, "column:writer")), "no column 'writer'"),
        (lambda: Data("digits", holdout=10), "below 1"),
        (lambda: Data("digits", size=-1), "positive integer"),
        (lambda: Data("digits", relabel=[0, 0]), "once"),
        (lambda: read(Data("digits", relabel=[1, 0])), "sites have 10"),
        (lambda: read(Data("digits", sise=4)), "Did you mean 'size'"),
        (lambda: read("FashionMNSIT"), "Did you mean 'FashionMNIST'"),
        (lambda: Data(torch.zeros(3)), "not this Tensor"),
    ],
)
def test_bad_descriptions_say_what_to_change(make, message):
    with pytest.raises(FedspanError, match=message):
        make()


def test_descriptions_are_values():
    part = Data("digits", size=16, transform=lambda image: image).split(3, "dirichlet:0.5")[1]
    assert "0x" not in repr(part)
    assert repr(part).endswith(".split(3, 'dirichlet:0.5', seed=0)[1]")
    plain = Data("digits").split(3)
    assert pickle.loads(pickle.dumps(plain)) == Data("digits").split(3)
    assert len(set(plain)) == 3
