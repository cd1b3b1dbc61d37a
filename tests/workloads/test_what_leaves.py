"""What the survey of images, text, sound and arrays says about people, and what it keeps."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from endpoint_functions.data import forget
from endpoint_functions.data.survey.schema import survey
from endpoint_functions.objectives import as_objective
from orchestrator import Data, FedspanError
from tests.data.opening import picture, read, write
from tests.workloads import samples

PEOPLE = [f"zq{letter}{letter}" for letter in "abcdefghijkl"]


def sent(data, objective="classification"):
    forget()
    return survey([data], as_objective(objective))


def image_folders(each):
    for person in PEOPLE:
        for number in range(each):
            picture(Path(f"data/{person}/{number}.png"), number, size=(2, 2))
    return "data", {}, "classification"


def clip_folders(each):
    for person in PEOPLE:
        for number in range(each):
            soundfile.write(samples.folder(f"data/{person}") / f"{number}.wav", np.ones(400), 16000)
    return "data", {}, "classification"


def listed_images(each):
    picture(Path("a.png"))
    rows = [["a.png", person] for person in PEOPLE * each]
    return samples.table("list.csv", ["image", "patient"], rows), {}, "classification"


def labelled_texts(each):
    rows = [["a cough", person] for person in PEOPLE * each]
    return samples.table("a.csv", ["note", "patient"], rows), {"text": "note"}, "classification"


def array_labels(each):
    np.savez("a.npz", x=np.arange(len(PEOPLE) * each), y=PEOPLE * each)
    return "a.npz", {}, "classification"


def leaf_labels(each):
    users = {person: {"x": [[1.0]] * each, "y": [person] * each} for person in PEOPLE}
    return write(Path("a.json"), json.dumps({"user_data": users})), {}, "classification"


def coco_boxes(each):
    """Each person has many boxes in few images."""
    picture(Path("a.png"))
    owners = list(enumerate(list(range(len(PEOPLE))) * each))
    images = [{"id": number, "file_name": "a.png"} for number, _ in owners]
    boxes = [{"image_id": n, "category_id": owner, "bbox": [1, 1, 4, 4]} for n, owner in owners]
    categories = [{"id": number, "name": person} for number, person in enumerate(PEOPLE)]
    content = {"images": images, "annotations": boxes * 15, "categories": categories}
    return write(Path("a.json"), json.dumps(content)), {}, "detection"


def voc_boxes(each):
    corners = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    for number, person in enumerate(PEOPLE * each):
        picture(Path(f"data/{number}.png"))
        boxes = f"<object><name>{person}</name>{corners}</object>" * 15
        write(Path(f"data/{number}.xml"), f"<annotation>{boxes}</annotation>")
    return "data", {}, "detection"


LABELS = [image_folders, clip_folders, listed_images, labelled_texts, array_labels, leaf_labels]
LABELS += [coco_boxes, voc_boxes]


@pytest.mark.parametrize("each", [2, 3, 10])
@pytest.mark.parametrize("make", LABELS)
def test_people_as_labels_stay_until_they_are_declared(make, each):
    source, options, objective = make(each)
    assert "zq" not in json.dumps(sent(Data(source, **options), objective))
    with pytest.raises(FedspanError, match=r"classes=True") as caught:
        read(Data(source, **options), objective=objective)
    assert "zq" not in str(caught.value)
    declared = read(Data(source, classes=True, **options), objective=objective)
    assert declared.schema["classes"][-12:] == PEOPLE


def test_full_folders_are_classes_unless_a_table_lies_beside_them():
    image_folders(12)
    assert read("data").schema["classes"] == PEOPLE
    samples.table("data/labels.csv", ["patient", "label"], [[name, "ill"] for name in PEOPLE])
    told = json.dumps(sent(Data("data")))
    assert "zq" not in told
    assert "the table beside them is not used" in told
    assert read(Data("data", classes=True)).schema["classes"] == PEOPLE


@pytest.mark.parametrize("objective", ["classification", "causal_lm"])
@pytest.mark.parametrize("each", [2, 3, 10])
def test_names_in_notes_stay_out_of_the_vocabulary(each, objective):
    rows = [[f"{name}{kin} coughs", kin] for name in PEOPLE for kin in "xy"] * each
    options = {"text": "note", "tokenizer": "words", "holdout": 0}
    table = samples.table("a.csv", ["note", "label"], rows)
    told = sent(Data(table, **options), objective)
    assert told["summary"]["inputs"]["add"]["words"] == {"coughs": 24 * each}
    assert "min_count=" in told["guesses"][0]
    declared = sent(Data(table, min_count=each, **options), objective)
    assert len(declared["summary"]["inputs"]["add"]["words"]) == 25


def test_errors_quote_no_name_from_inside_a_file():
    np.savez("a.npz", **dict.fromkeys(PEOPLE, np.ones((2, 2))))
    write(samples.voc("voc", 4) / "ImageSets/Main/train.txt", "000\nzqaa\n")
    for source, objective, message in [
        ("a.npz", "classification", "among its 12 arrays"),
        ("voc", "detection", "entry 2 of .*train.txt has no image"),
    ]:
        with pytest.raises(FedspanError, match=message) as caught:
            read(source, objective=objective)
        assert "zq" not in str(caught.value)


@pytest.mark.parametrize("count", [1, 4, 5])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3,), float), ((9, 9), float), ((2, 9, 9), float), ((9, 9), np.uint8)]
)
def test_no_mean_of_fewer_than_five_arrays_leaves(count, shape, dtype):
    np.savez("a.npz", x=np.full((count, *shape), 51, dtype), y=np.zeros(count, int))
    told = sent(Data("a.npz", holdout=0))
    means = {mean for _, mean, _ in told["summary"]["inputs"]["moments"].values()}
    assert means == {0 if count < 5 else 51 if dtype is float else 0.2}
    assert any("fewer than 5" in notice for notice in told["guesses"]) == (count < 5)


def test_an_image_that_stands_for_many_gives_no_mean(monkeypatch):
    monkeypatch.setattr("endpoint_functions.data.images.decoding.SURVEYED", 2)
    for number in range(20):
        picture(Path(f"data/{number % 2}/{number}.png"), 51)
    moments = sent(Data("data", holdout=0))["summary"]["inputs"]["moments"]
    assert list(moments.values()) == [[0, 0, 0]] * 3


def test_arrays_that_are_not_scaled_send_no_statistics():
    np.savez("a.npz", x=np.full((9, 1), 51.0), y=np.arange(9) % 2)
    assert "51" not in json.dumps(sent(Data("a.npz", normalize=False)))
