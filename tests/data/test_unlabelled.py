"""A source without labels gives the inputs that the same samples gave in training."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, Preprocessor
from endpoint_functions.data.unlabelled.openers import open_unlabelled
from tests.data.opening import picture, read, write
from tests.data.test_hdf5 import X, Y, save
from tests.workloads import samples


def check(found, sources, split="train"):
    expected, preprocessor = found.whole(0, split)[0], Preprocessor(found.schema)
    for source in sources:
        opened = open_unlabelled(source, preprocessor)
        [batch] = opened.batches(100)
        torch.testing.assert_close(batch, expected, rtol=0, atol=1e-6)
    return opened


def test_images_in_folders_lists_tables_and_arrays():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 7, 8, 3), np.uint8)
    paths = [picture(Path(f"data/{n // 3}/{n}.png"), pixels[n]) for n in range(6)]
    for path in paths:
        shutil.copy(path, samples.folder("flat"))
    write(Path("flat/notes.txt"), "a note")
    table = samples.table("list.csv", ["id", "image"], enumerate(paths))
    np.save("pixels.npy", pixels)
    data = Data("data", holdout=0, size=4, classes=["0", "1"])
    sources = [data, "data", table, pixels, "pixels.npy", paths, ["data/0", "data/1"], Path("flat")]
    opened = check(read(data), sources)
    assert opened.names == [f"flat/{n}.png" for n in range(6)]
    assert [len(batch) for batch in opened.batches(4)] == [4, 2]


def test_arrays_in_each_format():
    np.savez("train.npz", x=X, y=Y)
    np.save("x.npy", X), np.save("with_label.npy", np.c_[X, Y])
    write(Path("leaf.json"), json.dumps({"user_data": {"u": {"x": X.tolist()}}}))
    files = ["train.npz", "x.npy", "with_label.npy", save("a.h5", {"x": X}), "leaf.json"]
    opened = check(read(Data("train.npz", holdout=0)), [*files, X, X.tolist(), torch.tensor(X)])
    assert (len(opened), opened.names) == (len(X), ())


def test_bytes_are_not_taken_for_pixels_by_a_model_of_larger_numbers():
    x = np.random.default_rng(0).integers(0, 256, (6, 7, 8, 3))
    np.savez("a.npz", x=x.astype(float), y=Y[:6])
    check(read(Data("a.npz", holdout=0)), [x.astype(np.uint8), x])


@pytest.mark.parametrize("options", [{}, {"tokenizer": "words"}, {"tokenizer": "bytes"}])
def test_texts_in_lists_and_tables(options):
    data = Data(samples.reviews("a.csv", 30), text="text", holdout=0, **options)
    texts = [row["text"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())]
    renamed = Data(samples.table("b.csv", ["body"], zip(texts)), text="body")
    check(read(data), [data, "a.csv", texts, np.array(texts), renamed])


def test_word_vectors_must_be_named_again():
    vectors = samples.word_vectors("vectors.txt")
    data = Data(samples.reviews("a.csv", 30), text="text", holdout=0, embeddings=vectors)
    found = read(data)
    check(found, [data])
    with pytest.raises(FedspanError, match=r"Data\(embeddings="):
        next(open_unlabelled("a.csv", Preprocessor(found.schema)).batches(1))


def test_clips_and_utterances():
    found = read(samples.speech_commands("words", 1, 2))
    check(found, [[f"words/{w}/speaker0_nohash_0.wav" for w in ("no", "stop", "yes")]], "test")
    found = read(samples.common_voice("voice", 8), objective="speech_recognition")
    table = samples.table("voice/new.tsv", ["path"], [["6.mp3"], ["7.mp3"]])
    check(found, ["voice/test.tsv", table, ["voice/clips/6.mp3", "voice/clips/7.mp3"]], "test")


def test_scenes_for_a_detector_and_a_segmenter():
    found = read(samples.coco("coco", 8), objective="detection")
    check(found, ["coco/val2017", "coco/annotations/instances_val2017.json"], "test")
    check(read(samples.voc("voc", 8), objective="segmentation"), ["coco/val2017"], "test")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nowhere.npy", "no file or folder at nowhere.npy"),
        (X[:, :2], r"shape \[2\], not \[4\]"),
        (X[0], r"one sample"),
        ([], "not empty"),
        (["a", "b"], "real numbers"),
        ([[1, 2], [3]], "same shape"),
        ("splits.npz", "several splits"),
        (Data("train.npz", text="a"), "text=...\\) does not apply"),
        (Data("train.npz").split(2)[0], "predicted whole"),
    ],
)
def test_what_cannot_be_predicted_is_named(source, message):
    np.savez("train.npz", x=X, y=Y), np.savez("splits.npz", x_train=X, x_test=X)
    with pytest.raises(FedspanError, match=message):
        open_unlabelled(source, Preprocessor(read("train.npz").schema))


def test_a_language_model_is_sent_to_generate():
    found = read(samples.stories("stories"), objective="causal_lm")
    with pytest.raises(FedspanError, match="generate"):
        open_unlabelled(["the cat"], Preprocessor(found.schema))
