"""Every file and option of images, text, sound and arrays is used, refused or remarked on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from endpoint_functions.data import load
from endpoint_functions.objectives import as_objective
from orchestrator import Data, FedspanError, Model
from tests.data.opening import CPU, picture, read, write
from tests.workloads import samples
from tests.workloads.test_what_leaves import sent

X, Y = np.arange(12.0).reshape(6, 2), np.arange(6) % 2


def reviews():
    return samples.reviews("reviews.csv", 30)


def tokens():
    np.save("tokens.npy", np.arange(40, dtype=np.int32))
    return "tokens.npy"


def images():
    for number in range(6):
        picture(Path(f"images/{number % 2}/{number}.png"), (9, 0, 0), mode="RGB")
    return "images"


@pytest.mark.parametrize(
    ("make", "options", "objective", "model", "message"),
    [
        (reviews, {"text": "text", "window": 8}, "classification", None, "window="),
        (
            reviews,
            {"text": "text", "buckets": 8},
            "classification",
            torch.nn.Identity(),
            "reads tokens. Leave out Data.buckets=",
        ),
        (tokens, {"dtype": "uint16"}, "causal_lm", None, "holds int32. Leave out Data.dtype="),
        (lambda: samples.coco("coco", 4), {"channels": 1}, "detection", None, "channels=1"),
        (
            lambda: samples.speech_commands("words", 1, 2),
            {"normalize": False},
            "classification",
            None,
            "normalize=False",
        ),
        (
            lambda: samples.common_voice("voice", 4),
            {"text": ["sentence", "up_votes"]},
            "speech_recognition",
            None,
            "one transcript",
        ),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(make, options, objective, model, message):
    if model is not None:
        model.config = type("Config", (), {"vocab_size": 300})
    with pytest.raises(FedspanError, match=message):
        read(Data(make(), **options), objective=objective, model=model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "model", "message"),
    [
        ({"size": 64}, Model("vit_b_16", pretrained=True), "only images of 224 x 224"),
        ({"channels": 1}, Model("resnet18"), "channels=1"),
        ({"normalize": False}, Model("resnet18", pretrained=True), "normalize=False"),
    ],
)
def test_an_option_that_the_model_would_overrule_is_refused(options, model, message):
    with pytest.raises(FedspanError, match=message):
        read(Data(images(), **options), model=model)


def test_a_trained_model_refuses_another_tokenizer_or_other_vectors():
    def open_for(trained, **options):
        schema = read(Data(reviews(), text="text", **trained)).schema
        load(
            Data("reviews.csv", text="text", **options), schema, as_objective("classification"), CPU
        )

    with pytest.raises(FedspanError, match="not trained with the tokenizer bytes"):
        open_for({"tokenizer": "words"}, tokenizer="bytes")
    with pytest.raises(FedspanError, match="reads hashed words"):
        open_for({}, embeddings=samples.word_vectors("a.txt"))
    with pytest.raises(FedspanError, match="vectors of 8 numbers"):
        open_for({"embeddings": "a.txt"}, embeddings=write(Path("b.txt"), "the 1 2\n"))


def test_arrays_and_splits_that_are_left_over_are_remarked_on():
    np.savez("a.npz", x=X, y=Y, age=Y)
    assert "only the arrays 'x' and 'y' are used, of 3" in sent(Data("a.npz"))["guesses"][0]
    assert not sent(Data("a.npz", group="age", holdout=0, normalize=False))["guesses"]
    np.savez("b.npz", x_train=X, y_train=Y, x_val=X, y_val=Y, x_test=X, y_test=Y)
    assert "the val arrays are not used" in sent(Data("b.npz"))["guesses"][0]


def test_the_label_of_an_unnamed_pair_can_be_the_first():
    np.savez("a.npz", Y, X)
    inputs, labels = read(Data("a.npz", label="arr_0", holdout=0, normalize=False)).whole()
    assert (inputs.tolist(), labels.tolist()) == (X.tolist(), Y.tolist())


def test_files_that_are_passed_over_are_remarked_on():
    write(samples.speech_commands("words", 1, 2) / "yes/other.sph", "sound")
    assert "1 of the files among the clips" in sent(Data("words"))["guesses"][0]
    write(samples.stories("stories") / "more.jsonl", '{"text": "a"}')
    assert "tables among the text files" in sent(Data("stories"), "causal_lm")["guesses"][0]


def test_what_would_replace_another_is_refused():
    np.savez("a.npz", x=X, X=X, y=Y)
    masks = samples.voc("voc", 4) / "SegmentationClass"
    shutil.copy(masks / "000.png", masks / "000_mask.png")
    file = samples.coco("coco", 4) / "annotations/instances_train2017.json"
    content = json.loads(file.read_text())
    file.write_text(json.dumps(content | {"categories": [{"id": 7, "name": n} for n in "ab"]}))
    write(Path("leaf/a.json"), json.dumps({"user_data": {"u": {"x": [[1]], "y": [0]}}}))
    write(Path("leaf/b.json"), "[]")
    for source, objective, message in [
        ("a.npz", "classification", "differ only in case"),
        ("voc", "segmentation", "masks of one image"),
        ("coco", "detection", "two categories have the same id"),
        ("leaf", "classification", "b.json is a list of records among LEAF files"),
    ]:
        with pytest.raises(FedspanError, match=message):
            read(source, objective=objective)
    file.write_text(json.dumps(content | {"categories": [{"id": n, "name": "a"} for n in (3, 7)]}))
    assert "count as one class" in sent(Data("coco"), "detection")["guesses"][0]


def test_a_missing_image_is_not_replaced_by_another_persons():
    picture(Path("ann/1.png"), 0), picture(Path("bob/2.png"), 255)
    rows = [["D:/export/1.png", "a"], ["bob/2.png", "b"]]
    found = read(Data(samples.table("a.csv", ["image", "label"], rows), holdout=0, normalize=False))
    assert found.whole()[0].mean((1, 2, 3)).tolist() == [0, 1]
    with pytest.raises(FedspanError, match=r"row 4.*no image has this name"):
        read(samples.table("a.csv", ["image", "label"], [*rows, ["bob/1.png", "b"]]))


def _running_text():
    return write(Path("a.txt"), "café crème"), "causal_lm"


def _coco():
    file = samples.coco("data", 4) / "annotations/instances_train2017.json"
    return write(file, file.read_text().replace("red", "rosé")), "detection"


def _voc():
    for file in (samples.voc("data", 4) / "Annotations").iterdir():
        write(file, file.read_text().replace("red", "rosé"))
    return Path("data"), "detection"


def _masks():
    for file in samples.voc("data", 4).glob("*/000.*"):
        file.rename(file.with_stem("é"))
    write(Path("data/ImageSets/Segmentation/train.txt"), "é\n001\n002\n")
    return Path("data"), "segmentation"


def _clips():
    (samples.speech_commands("data", 1, 2) / "yes").rename("data/sí")
    write(Path("data/testing_list.txt"), "sí/speaker0_nohash_0.wav\n")
    return Path("data"), "classification"


def _transcripts():
    table = samples.common_voice("data", 4) / "train.tsv"
    return write(table, table.read_text().replace(".\t", "é\t")), "speech_recognition"


def _leaf():
    users = {"u": {"x": [[1], [2]], "y": ["é", "a"]}}
    content = json.dumps({"user_data": users}, ensure_ascii=False)
    return write(Path("a.json"), content), "classification"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("make", [_running_text, _coco, _voc, _masks, _clips, _transcripts, _leaf])
def test_every_text_file_is_opened_in_the_given_encoding(make, encoding):
    source, objective = make()
    clean = read(Data(source, holdout=0), objective=objective)
    for file in Path().rglob("*"):
        if file.suffix in (".txt", ".json", ".xml", ".tsv"):
            file.write_bytes(file.read_bytes().decode().encode(encoding))
    found = read(Data(source, holdout=0, encoding=encoding), objective=objective)
    assert found.schema == clean.schema
    assert (len(found.train[0]), len(found.test[0])) == (len(clean.train[0]), len(clean.test[0]))
    if make is _running_text:
        assert bytes(n - 4 for n in found.whole()["input_ids"][0, 1:]).decode() == "café crème"
    if encoding == "cp1252":
        with pytest.raises(FedspanError, match="encoding="):
            read(source, objective=objective)


def test_padding_on_the_left_does_not_change_a_language_models_counts():
    torch.manual_seed(0)
    model, objective = torch.nn.Embedding(9, 9), as_objective("causal_lm")
    tokens = torch.tensor([[0, 0, 3, 4], [5, 6, 7, 8]])
    counts = objective.measure(model, {"input_ids": tokens, "attention_mask": tokens.sign()})
    pairs = [(3, 4), (5, 6), (6, 7), (7, 8)]
    expected = -sum(model.weight[first].log_softmax(0)[second] for first, second in pairs)
    assert counts["count"] == 4
    torch.testing.assert_close(counts["loss"], expected)
