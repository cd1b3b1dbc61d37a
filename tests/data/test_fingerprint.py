"""A run knows its data: on resume, and whenever a worker opens the source again."""

import random

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset, random_split

from endpoint_functions import data
from endpoint_functions.data.loading import opened
from endpoint_functions.objectives import as_objective
from orchestrator import Data, Federation, FedspanError, Run, Site
from tests.helpers import assert_same_bits, blobs, site, small_net, train

VALUES = np.random.RandomState(0).randn(60, 4).round(3)
ORDER = list(range(60))
SWAPPED = [2, 1, 0, *ORDER[3:]]  # two rows of one class, so the labels stay as they were


def table(folder, order, ending="\n"):
    rows = [",".join([*map(str, VALUES[row]), "ab"[row % 2]]) for row in order]
    (folder / "t.csv").write_bytes(ending.join(["p,q,r,s,label", *rows]).encode())
    return Data(folder / "t.csv")


def arrays(folder, order):
    np.savez(folder / "a.npz", x=VALUES[order], y=np.array(order) % 2)
    return Data(folder / "a.npz")


def files(folder, order, write):
    for place, row in enumerate(order):
        (own := folder / "files" / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        write(own / f"{place:02}", np.resize(VALUES[row], 400))
    return Data(folder / "files")


def images(folder, order):
    def write(path, values):
        Image.fromarray((values.reshape(20, 20) * 40 + 128).astype(np.uint8)).save(f"{path}.png")

    return files(folder, order, write)


def sounds(folder, order):
    return files(folder, order, lambda path, v: soundfile.write(f"{path}.wav", v / 5, 16000))


def texts(folder, order):
    rows = [f"word {VALUES[row, 0]},{'ab'[row % 2]}" for row in order]
    (folder / "t.csv").write_text("\n".join(["text,label", *rows]))
    return Data(folder / "t.csv", text="text")


def tensors(folder, order):
    return Data(lambda: TensorDataset(torch.tensor(VALUES[order]), torch.tensor(order) % 2))


class Augmenting(Dataset):
    def __init__(self, order):
        self.order = order

    def __len__(self):
        return len(self.order)

    def __getitem__(self, row):
        return np.random.default_rng().normal(size=4), VALUES[self.order[row], 0]


def own_dataset(folder, order):
    return Data(Augmenting(order))


def fingerprint_of(source):
    data.forget()
    return opened(source, as_objective("classification")).fingerprint


@pytest.mark.parametrize("make", [table, arrays, images, sounds, texts, tensors, own_dataset])
def test_the_same_samples_give_the_same_and_two_swapped_rows_another(make, tmp_path):
    first = fingerprint_of(make(tmp_path, ORDER))
    (tmp_path / "moved").mkdir()
    assert fingerprint_of(make(tmp_path / "moved", ORDER)) == first
    assert fingerprint_of(make(tmp_path, SWAPPED)) != first


def test_a_table_that_is_only_saved_another_way_is_the_same(tmp_path):
    assert fingerprint_of(table(tmp_path, ORDER)) == fingerprint_of(table(tmp_path, ORDER, "\r\n"))


def test_a_resume_on_reordered_rows_is_refused_until_it_is_accepted(tmp_path):
    options = {"out": "run", "resume": True}
    train([site("a", table(tmp_path, ORDER))], "mlp", **options)
    sites = [site("a", table(tmp_path, SWAPPED))]
    with pytest.raises(FedspanError, match=r"site 'a' has other samples.*accept_changes=True"):
        train(sites, "mlp", rounds=2, **options)
    run = train(sites, "mlp", rounds=2, accept_changes=True, **options)
    assert [(each["round"], each["kind"]) for each in run.events] == [(2, "failure"), (2, "change")]
    assert train(sites, "mlp", rounds=3, **options).events == run.events


def test_changed_test_data_is_refused_too(tmp_path):
    options = {"out": "run", "resume": True}
    train([site("a", blobs(9))], small_net(), test=blobs(20, seed=1), **options)
    with pytest.raises(FedspanError, match="the data of test= has other samples"):
        train([site("a", blobs(9))], small_net(), rounds=2, test=blobs(20, seed=2), **options)


def test_a_worker_that_opens_a_changed_source_again_refuses_it(tmp_path):
    def export_again(record):
        table(tmp_path, SWAPPED)
        data.forget()  # as when its batch job ends

    with pytest.raises(FedspanError, match="site 'a': its data has changed since the run began"):
        train([site("a", table(tmp_path, ORDER))], "mlp", rounds=2, on_round=export_again)


def unseeded():
    inputs = torch.randn(40, 4) + np.random.randn() + random.random()
    return tuple(random_split(TensorDataset(inputs, inputs[:, :3].argmax(1)), [30, 10]))


@pytest.mark.slow
def test_a_function_that_draws_at_random_gives_one_client_the_same_at_every_call():
    def sites():
        return [site("a", [Data(unseeded), Data(unseeded)])]

    run = train(sites(), small_net(), rounds=2, on_round=lambda record: data.forget())
    assert run.events == []
    assert run.clients[0]["test_loss"] != run.clients[1]["test_loss"]
    train(sites(), small_net(), rounds=1, out="run")
    assert_same_bits(train(sites(), small_net(), rounds=2, out="run", resume=True).model, run.model)


@pytest.mark.slow
def test_worker_processes_agree_on_such_a_function():
    run = train([Site("a", Data(unseeded).split(4), workers=2)], small_net(), rounds=2)
    assert (run.events, run.history[1]["clients"]) == ([], 4)


def exported(rows=300, **columns):
    random = np.random.RandomState(0)
    frame = pd.DataFrame(random.randn(400, 2).round(3), columns=["p", "q"])
    frame = frame.assign(label=frame.p > 0, stamp=1, who=frame.index)[:rows]
    frame.assign(**columns).to_csv("t.csv", index=False)
    ignore = sorted({"stamp", *columns})
    return lambda **options: [site("a", Data("t.csv", **{"ignore": [*ignore, "who"]} | options))]


@pytest.mark.parametrize(
    ("export", "options"),
    [
        ({"note": "new", "rows": 400}, {}),
        ({"stamp": 2}, {}),
        ({}, {"holdout": 0.3}),
        ({"rows": 400}, {"group": "who", "ignore": "stamp"}),
    ],
)
def test_a_model_is_never_tested_on_its_training_rows_once_others_are_held_out(export, options):
    train(exported()(), "logistic", out="run")
    run, sites = Run.load("run"), exported(**export)(**options)
    for ask in (
        lambda: Federation(sites).evaluate(run),
        lambda: train(sites, run),
        lambda: train(sites, "logistic", rounds=2, out="run", resume=True, accept_changes=True),
    ):
        with pytest.raises(FedspanError, match="site 'a' holds out other rows"):
            ask()
    assert Federation(sites).evaluate(run, on="all")["test_samples"] == export.get("rows", 300)


def test_more_rows_keep_the_holdout_and_so_do_other_columns_beside_a_group():
    for options, export in [({}, {}), ({"group": "who", "ignore": "stamp"}, {"stamp": 2})]:
        run = train(exported()(**options), "logistic")
        found = Federation(exported(400, **export)(**options)).evaluate(run)
        assert found["test_samples"] > run.history[-1]["test_samples"]
