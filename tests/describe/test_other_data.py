"""Images, text, sound, arrays and Datasets."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from orchestrator import Data
from tests.describe.tables import describe, repeated, row, written
from tests.helpers import blobs, site
from tests.workloads import samples


def test_images_have_sizes_brightness_and_classes():
    for name, count, grey in (("cat", 12, 51), ("dog", 8, 153), ("Jane Doe", 1, 102)):
        Path("a", name).mkdir(parents=True)
        for index in range(count):
            Image.new("L", (20 + 3 * index, 16), grey).save(f"a/{name}/{index}.png")
    found = describe([site("a", "a")])
    assert row(found, "a", "height")["mean"] == 16
    assert row(found, "a", "width")["mean"] == pytest.approx(20 + 3 * (66 + 28) / 21)
    assert row(found, "a", "brightness")["quantiles"][0.25] == pytest.approx(0.2)
    assert row(found, "a", "colour")["categories"] == {"0": 21}
    assert row(found, "a", "label")["categories"] == {"cat": None, "dog": 8}


def test_texts_have_lengths_and_tags():
    texts = [" ".join(["secret"] * count) for count in range(1, 41)]
    columns = {"note": texts, "label": ["a|b"] * 25 + ["b"] * 15}
    found = describe([written("a", columns, text="note")], objective="multilabel")
    assert row(found, "a", "words")["mean"] == 20.5
    assert row(found, "a", "characters")["mean"] == 20.5 * 7 - 1
    assert row(found, "a", "label")["categories"] == {"a": 25, "b": 40}
    assert "secret" not in repr(found)


def test_the_few_without_a_tag_are_withheld():
    columns = {"note": ["x"] * 40, "label": ["a|b"] * 20 + ["b|c"] * 18 + ["c"] * 2}
    found = describe([written("a", columns, text="note")], objective="multilabel")
    assert row(found, "a", "label")["categories"] == {"a": None, "c": 20}


@pytest.mark.parametrize(
    ("make", "data", "objective", "column", "count"),
    [
        (lambda: samples.voc("voc", 12), "voc", "detection", "boxes", 12),
        (lambda: samples.voc("voc", 12), "voc", "segmentation", "brightness", 12),
        (lambda: samples.common_voice("voice", 8), "voice", "speech_recognition", "words", 8),
        (
            lambda: samples.chats("a.jsonl"),
            Data("a.jsonl", messages="messages"),
            "causal_lm",
            "turns",
            20,
        ),
        (
            lambda: np.save("a.npy", np.arange(1280) % 50),
            Data("a.npy", window=64),
            "causal_lm",
            "tokens",
            20,
        ),
    ],
    ids=["boxes", "masks", "speech", "chats", "tokens"],
)
def test_data_that_needs_its_objective(make, data, objective, column, count):
    make()
    assert row(describe([site("a", data)], objective=objective), "a", column)["count"] == count


def test_sound_has_lengths_and_other_classes_are_warned_of():
    for folder, classes in (("a", ["yes", "no"]), ("b", ["ja", "nein"])):
        for number, name in enumerate(repeated(**dict.fromkeys(classes, 12))):
            Path(folder, name).mkdir(parents=True, exist_ok=True)
            soundfile.write(f"{folder}/{name}/{number}.wav", np.zeros(80 * (number + 1)), 8000)
    found = describe([site("a", "a"), site("b", "b")])
    assert row(found, None, "seconds")["mean"] == pytest.approx(0.125)
    (warning,) = found.warnings
    assert "'ja', 'nein' at 'a'" in warning and "prepare" not in warning


def test_arrays_are_described_by_feature_or_as_a_whole():
    random = np.random.default_rng(0)
    short, long, y = random.normal(size=(60, 3)), random.normal(size=(60, 500)), random.random(60)
    short[:7, 0] = np.nan
    np.savez("a.npz", x=short, y=y)
    np.savez("b.npz", x=long, y=y)
    found = describe([site("a", "a.npz"), site("b", "b.npz")])
    assert row(found, "a", "input[2]")["mean"] == pytest.approx(short[:, 2].mean())
    assert row(found, "a", "input[0]")["missing"] == 7
    assert row(found, "b", "input mean")["mean"] == pytest.approx(long.mean())
    assert row(found, None, "label")["mean"] == pytest.approx(y.mean())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(blobs(300))


@pytest.mark.parametrize("data", [blobs(300), Stream(), Data(blobs(300)).split(3)], ids=range(3))
def test_datasets(data):
    inputs, labels = blobs(300).tensors
    found = describe([site("a", data)])
    assert row(found, "a", "input[0]")["mean"] == pytest.approx(inputs[:, 0].double().mean().item())
    assert list(row(found, "a", "label")["categories"].values()) == torch.bincount(labels).tolist()


@pytest.mark.slow
def test_a_site_without_pillow_describes_its_table():
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
sys.modules["PIL"] = None
from orchestrator import Federation, Site
with Federation([Site("a", "a.csv", executor=ThreadPoolExecutor(1))]) as federation:
    assert federation.describe().rows[0]["mean"] == 40
"""
    Path("a.csv").write_text("age,label\n" + "30,yes\n50,no\n" * 20)
    subprocess.run([sys.executable, "-c", script], check=True)
