"""A stored schema alone turns raw samples into a model's inputs."""

import numpy as np
import pytest
import torch

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data, Preprocessor, load_test
from endpoint_functions.data.loading import opened
from endpoint_functions.data.sources.names import Categorical
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.tables.chunks import chunks
from endpoint_functions.data.tables.encoders import TableRows, category_name
from endpoint_functions.data.tables.numbers import Numbers
from endpoint_functions.objectives import as_objective
from tests.data.opening import CPU, picture, read, write
from tests.workloads import samples

VISITS = "ward,bmi,age,label\n" + "north,30,70,ill\nsouth,20,30,well\n" * 3


def test_an_unlabelled_table_with_gaps_new_categories_and_another_order(tmp_path):
    schema = read(Data(write(tmp_path / "a.csv", VISITS), holdout=0)).schema
    encoder = Preprocessor(schema).inputs
    [chunk] = chunks(write(tmp_path / "new.csv", "BMI,Ward,age\n35,South,\n25,east,10\n"))
    names = ["bmi", "age"]
    numbers = np.stack([Numbers(names, Request(None)).read(chunk, name) for name in names], axis=1)
    wards = Categorical.of(map(category_name, chunk.column("ward")))
    inputs = encoder.encode(TableRows(names, numbers, {"ward": wards}))
    # Age is 50 ± 20 and BMI 25 ± 5; then come north and south.
    assert inputs.tolist() == [[0, 2, 0, 1], [-2, 0, 0, 0]]
    with pytest.raises(FedspanError, match="differ in the column 'ward'"):
        encoder.encode(TableRows(names, numbers, {}))


def test_new_data_keeps_the_models_classes_and_scaling(tmp_path):
    schema = read(Data(write(tmp_path / "a.csv", VISITS), holdout=0)).schema
    new = Data(write(tmp_path / "b.csv", "ward,bmi,age,label\nsouth,35,90,Well\n"))
    found = load_test(new, schema, as_objective("classification"), CPU)
    inputs, targets = found.take(torch.arange(1))
    assert (inputs.tolist(), targets.tolist()) == ([[2, 2, 0, 1]], [1])


def test_images_of_any_size_and_colour():
    encoder = Preprocessor({"shape": [1, 2, 2], "mean": [0.5], "std": [0.25]}).inputs
    red = torch.tensor([1.0, 0, 0]).view(3, 1, 1).expand(3, 6, 4)
    inputs = encoder.encode([torch.ones(1, 2, 2), red])
    expected = torch.tensor([2, (0.299 - 0.5) / 0.25]).view(2, 1, 1, 1).expand(2, 1, 2, 2)
    torch.testing.assert_close(inputs, expected)


def test_data_of_another_kind_is_refused(tmp_path):
    table = Data(write(tmp_path / "a.csv", VISITS))
    with pytest.raises(FedspanError, match="kind that the model was trained on"):
        load_test(table, read("digits").schema, as_objective("classification"), CPU)


def test_word_vectors_are_not_replaced_by_hashes():
    encoder = Preprocessor({"shape": [4], "text": "embeddings"}).inputs
    with pytest.raises(FedspanError, match=r"Data\(embeddings="):
        encoder.encode(["a text"])


def arrays(path):
    np.savez(path / "a.npz", x=np.arange(40.0).reshape(10, 4), y=np.eye(10))
    return path / "a.npz"


def masks(path):
    for number in range(4):
        picture(path / "images" / f"{number}.png", 50 * number)
        picture(path / "masks" / f"{number}.png", number % 2)
    return path


SOURCES = {
    "images classes": ("classification", lambda path: "digits"),
    "table classes": ("classification", lambda path: write(path / "a.csv", VISITS)),
    "arrays values": ("regression", arrays),
    "arrays tags": ("multilabel", arrays),
    "images masks": ("segmentation", masks),
    "scenes boxes": ("detection", lambda path: samples.voc(path, 8)),
    "clips classes": ("classification", lambda path: samples.speech_commands(path, 2, 2)),
    "utterances transcripts": ("speech_recognition", lambda path: samples.common_voice(path, 8)),
    "documents classes": ("classification", lambda path: samples.reviews(path / "a.csv")),
    "passages": ("causal_lm", samples.stories),
    "tokens": ("causal_lm", samples.token_files),
    "episodes": ("dqn", lambda path: "CartPole-v1"),
    "given": ("classification", lambda path: [(torch.ones(2), 0), (torch.ones(2), 1)]),
}


@pytest.mark.parametrize("kinds", SOURCES)
def test_every_schema_names_its_encoders_and_is_given_back_by_them(kinds, tmp_path):
    objective, make = SOURCES[kinds]
    options = {"text": "text"} if kinds.startswith("documents") else {}
    data = Data(make(tmp_path), **options)
    schema = read(data, objective=objective).schema
    preprocessor = Preprocessor(schema)
    encoders = [side for side in (preprocessor.inputs, preprocessor.targets) if side]
    assert [encoder.kind for encoder in encoders] == kinds.split()
    assert {k: v for encoder in encoders for k, v in encoder.to_schema().items()} == schema
    field = opened(data, as_objective(objective)).train.inputs
    assert field.encoder(preprocessor) == preprocessor.inputs
