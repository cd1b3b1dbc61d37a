import gzip
import json
import math
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from endpoint_functions.data.sources import spill
from endpoint_functions.data.survey.schema import survey
from endpoint_functions.data.text.tokenizers import words
from endpoint_functions.objectives import as_objective
from orchestrator import Data, FedspanError
from tests.data.opening import read, write
from tests.workloads import samples


def spelled(batch):
    """The text of a batch of byte tokens."""
    return bytes(n - 4 for n in batch["input_ids"].flatten().tolist() if n >= 4).decode()


def running_text(*sources, **options):
    return read(*(Data(each, holdout=0, **options) for each in sources), objective="causal_lm")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("plain.txt", str.encode),
        ("windows.TXT", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("packed.txt.gz", lambda text: gzip.compress(text.encode())),
        ("wiki.train.raw", lambda text: (text + "\n\n").encode()),
    ],
)
def test_every_character_of_a_text_reaches_the_model_once(name, save):
    text = "Grüße aus Zürich,\n東京 and " * 40 + "x" * 100
    found = running_text(write(Path(name), save(text)), window=8)
    assert spelled(found.whole()) == text
    assert found.whole()["input_ids"].shape[1] == 8


def test_stray_files_and_notes_are_not_text_and_files_are_clients():
    for name in ("a.txt", "b.md", "README.md", ".DS_Store", "a.txt~", "__MACOSX/._a.txt"):
        write(Path("texts", name), f"from {name}")
    found = read(*Data("texts", holdout=0).split(2, "column:file"), objective="causal_lm")
    assert [spelled(found.whole(n)) for n in (0, 1)] == ["from a.txt", "from b.md"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_refused_by_name(encoding):
    with pytest.raises(FedspanError, match=r"old\.txt is not UTF-8"):
        running_text(write(Path("old.txt"), "café au lait".encode(encoding)))


def test_a_long_post_stays_with_its_author():
    rows = [["ann", "aaa " * 30], ["bo", "bbb"], ["bo", ""], ["ann", "a"]]
    data = Data(samples.table("posts.csv", ["Author", "Text"], rows), holdout=0, window=8)
    found = read(*data.split(2, "column:author"), objective="causal_lm")
    assert [spelled(found.whole(n)) for n in (0, 1)] == [("aaa " * 30).strip() + "a", "bbb"]


def test_text_larger_than_memory_allows_is_mapped(monkeypatch):
    monkeypatch.setattr(spill, "SPILL_BYTES", 1000)
    text = "".join(f"line {n}\n" for n in range(120_000)).strip()
    found = running_text(write(Path("long.txt"), text)).train[0]
    assert text.endswith(spelled(found.take(torch.arange(len(found) - 3, len(found)))))


def test_sites_agree_on_words_and_rare_ones_stay_at_home():
    first = samples.table("a.csv", ["text"], [["zebra cat"]] * 3 + [["Secretname secretname cat"]])
    second = samples.table("b.csv", ["text"], [["CAT dog"]] * 5)
    objective = as_objective("causal_lm")
    said = json.dumps(survey([Data(first, holdout=0, tokenizer="words")], objective))
    assert "secretname" not in said.lower()
    assert said.index("cat") < said.index("zebra")  # not in the order of a row
    assert "cat" not in json.dumps(survey([Data(first)], objective))
    found = running_text(first, second, tokenizer="words")
    assert found.schema["tokenizer"]["words"] == ["cat", "dog", "zebra"]
    assert found.whole(0)["input_ids"][[0, 3]].tolist() == [[3, 6, 4, 0], [3, 2, 2, 4]]
    assert found.whole(1)["input_ids"][0].tolist() == [3, 4, 5]


def test_sites_with_different_tokenizers_are_refused():
    path = write(Path("a.txt"), "some text")
    with pytest.raises(FedspanError, match="differ in tokenizer"):
        read(Data(path, tokenizer="bytes"), Data(path, tokenizer="words"), objective="causal_lm")


def test_words_in_several_scripts():
    assert words("Don\u2019t! Cafe\u0301 東京 हिन्दी") == ["don't", "!", "café", "東", "京", "हिन्दी"]


def test_token_windows_start_anywhere_but_stay_within_the_clients_training_rows():
    np.arange(1003, dtype="uint16").tofile("tokens.bin")
    found = read(*Data("tokens.bin", window=10).split(2), objective="causal_lm")

    def tokens(client, split):
        batch = found.whole(client, split)
        return set(batch["input_ids"][batch["attention_mask"] == 1].tolist())

    torch.manual_seed(0)
    seen = [set().union(*(tokens(n, "train") for _ in range(200))) for n in (0, 1)]
    seen += [tokens(n, "test") for n in (0, 1)]
    assert sorted(token for each in seen for token in each) == list(range(1003))
    assert (found.whole()["input_ids"][:, 0] % 10).any()


def test_token_files_of_every_width_give_the_same_tokens():
    tokens = np.arange(100, 164)
    tokens.astype("uint16").tofile("narrow.bin")
    tokens.astype("uint32").tofile("wide.bin")
    np.save("tokens.npy", tokens)
    for name, options in (
        ("narrow.bin", {}),
        ("wide.bin", {"dtype": "uint32"}),
        ("tokens.npy", {}),
    ):
        assert running_text(name, **options).whole()["input_ids"].tolist() == [tokens.tolist()]
    with pytest.raises(FedspanError, match="wider than uint16"):
        running_text("wide.bin")


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.ones(9), "float64"), (np.array([1, -1]), "outside 0"), (np.array([1, 10**9]), "limit")],
)
def test_what_is_not_tokens_is_refused(array, message):
    np.save("tokens.npy", array)
    with pytest.raises(FedspanError, match=message):
        running_text("tokens.npy")


REVIEWS = {
    "plain.csv": 'text,stars\n"Good, good\nfood",5\nbad,1\n',
    "excel.csv": '\ufeffYelp;\r\n;\r\n STARS ;Text\r\n5,0;"Good, good\r\nfood"\r\n;\r\n1;bad\r\n',
    "lines.jsonl": '{"stars":5.0,"text":"Good, good\\nfood","x":1}\n\n{"text":"bad","stars":1}',
}


@pytest.mark.parametrize("name", REVIEWS)
def test_hashed_words_however_the_table_was_saved(name):
    data = Data(write(Path(name), REVIEWS[name]), text="text", label="stars", buckets=64, holdout=0)
    found, expected = read(data), torch.zeros(64)
    for word, weight in {"good": 1 + math.log(2), ",": 1, "food": 1}.items():
        expected[zlib.crc32(word.encode()) % 64] += weight
    torch.testing.assert_close(found.whole()[0][0], expected / expected.norm())
    assert found.names() == ["5", "1"]


def test_leaf_text_by_user():
    tweet = ["1", "Mon", "NO_QUERY", "ann", "so happy"]
    users = {"ann": {"x": [tweet], "y": [1]}, "bo": {"x": ["sad"], "y": [0]}}
    path = write(Path("sent140.json"), json.dumps({"user_data": users}))
    found = read(*Data(path, text="x", tokenizer="bytes", holdout=0).split(2, "column:user"))
    assert [spelled(found.whole(n)[0]) for n in (0, 1)] == ["so happy", "sad"]
    assert found.names(0) + found.names(1) == ["1", "0"]


def test_a_document_keeps_its_first_tokens():
    path = samples.table("a.csv", ["text", "label"], [["abcdefghij", "x"], ["", "y"], ["k", "y"]])
    found = read(Data(path, text="text", tokenizer="bytes", window=5, holdout=0))
    assert spelled(found.whole()[0]) == "abcdk"
    assert found.whole()[0]["attention_mask"].sum(1).tolist() == [5, 1, 2]


def embedded(vectors, name="vectors.txt"):
    path = samples.table("a.csv", ["text", "label"], [["Good food here", "x"], ["what", "y"]])
    return Data(path, text="text", embeddings=write(Path(name), vectors), holdout=0)


def test_embeddings_are_averaged_and_must_be_the_same_at_every_site():
    glove = embedded("good 6 0\n. . . 1 1\nfood 0 8\n")
    word2vec = embedded("\ufeff3 2\r\ngood 6 0 \r\n. . . 1 1\r\nfood 0 8 \r\n", "other.vec")
    found = read(glove, word2vec)
    for client in (0, 1):
        torch.testing.assert_close(found.whole(client)[0], torch.tensor([[0.6, 0.8], [0, 0]]))
    with pytest.raises(FedspanError, match="differ in embeddings"):
        read(glove, embedded("good 6 0\nfood 0 9\n", "third.txt"))


@pytest.mark.parametrize("line", ["food 1", "food 1 2 3", "food 0,5 1", "food nan 1"])
def test_a_broken_vector_names_its_line(line):
    with pytest.raises(FedspanError, match=r"vectors\.txt, line 2"):
        read(embedded(f"good 6 0\n{line}\n"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "txet"}, "Did you mean 'text'"),
        ({"text": "text", "label": "text"}, "both the text and the label"),
        ({"text": "text", "buckets": 0}, "buckets"),
        ({"text": "text", "embeddings": "absent.txt"}, "absent.txt"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(FedspanError, match=message):
        read(Data(samples.reviews("reviews.csv", 9), **options))


def test_a_missing_library_gives_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(FedspanError, match=r'pip install "\.\[text\]"'):
        running_text(write(Path("a.txt"), "text"), tokenizer="distilbert/distilgpt2")


@pytest.mark.parametrize(("rows", "line"), [(",-\ngood,5\nbad,1", 2), ("good,5\nbad,1\n,6", 4)])
def test_a_row_of_units_or_totals_does_not_become_a_class(rows, line):
    with pytest.raises(FedspanError, match=f"row {line}, column 'text'.*units or totals"):
        read(Data(write(Path("a.csv"), f"text,stars\n{rows}"), text="text"))
