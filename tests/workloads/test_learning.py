"""Every workload gets 90% of what pooled training gains over a constant predictor.

Where the data can be predicted without error, the test asks for 90% of the way to a perfect score.
Pooled training cannot beat that, so it need not be run. Each `constant` is then at least as good as
the best constant predictor, which only raises the bar.
"""

import math
from collections import Counter

import numpy as np
import pytest

from orchestrator import Data, Model, Run, Training
from tests.helpers import train
from tests.workloads import networks, samples
from tests.workloads.sites import taking_turns

pytestmark = pytest.mark.slow

ALBERT = {"embedding_size": 16, "hidden_size": 32, "intermediate_size": 32}
ALBERT |= {"initializer_range": 0.2}
ALBERT |= {"num_attention_heads": 2, "num_hidden_layers": 1}
DISTILBERT = {"dim": 16, "hidden_dim": 16, "n_heads": 2, "n_layers": 1, "initializer_range": 0.2}
GPT = Model("gpt", width=32, layers=1, heads=2)


def adam(lr, **options):
    return Training(optimizer="adam", lr=lr, **options)


def trained(parts, model, rounds, **options):
    return train(taking_turns(parts), model, rounds=rounds, evaluate_every=rounds, **options)


def assert_gains(run, metric, constant, best=1.0):
    share = (run.history[-1][f"test_{metric}"] - constant) / (best - constant)
    assert share >= 0.9


def assert_matches_pooled(data, by, model, tokens, **options):
    """The best constant prediction of a token is the tokens' frequencies."""
    constant = -sum(n / len(tokens) * math.log(n / len(tokens)) for n in Counter(tokens).values())
    pooled = trained([data], model, **options).history[-1]["test_loss"]
    assert pooled < 0.5 * constant
    run = trained(data.split(2, by), model, **options)
    assert_gains(run, "loss", constant, pooled)
    assert run.history[-1]["test_perplexity"] == pytest.approx(
        math.exp(run.history[-1]["test_loss"])
    )
    return run


def test_causal_language_model_on_text_by_author():
    path = samples.stories("stories")
    data = Data(path, tokenizer="words", window=16)
    options = {"rounds": 4, "training": adam(0.01, batch_size=8), "objective": "causal_lm"}
    tokens = (path / "author0.txt").read_text().split()
    assert_matches_pooled(data, "column:file", GPT, tokens, **options)


def test_hugging_face_causal_model_on_token_files_and_its_run_loads():
    path = samples.token_files("tokens")
    model = Model("transformers/gpt2", n_embd=32, n_layer=1, n_head=2, n_positions=16)
    options = {"rounds": 4, "training": adam(0.01, batch_size=16), "objective": "causal_lm"}
    tokens = np.fromfile(path / "val.bin", "uint16").tolist()
    run = assert_matches_pooled(Data(path, window=16), "iid", model, tokens, **options)
    loaded = Run.load(run.folder).model
    assert type(loaded).__name__ == "GPT2LMHeadModel"
    assert loaded.lm_head.weight.equal(run.model.transformer.wte.weight)


@pytest.mark.parametrize("model", [GPT, Model("transformers/albert", **ALBERT)], ids=repr)
def test_masked_language_model(model):
    draw = samples.random.Random(0)
    rows = [[row % 2, samples.sentence(draw)] for row in range(1200)]
    data = Data(
        samples.table("posts.csv", ["author", "text"], rows), tokenizer="words", holdout=0.2
    )
    options = {"rounds": 6, "training": adam(0.005, batch_size=20), "objective": "masked_lm"}
    tokens = " ".join(text for _, text in rows).split()
    assert_matches_pooled(data, "column:author", model, tokens, **options)


@pytest.mark.parametrize(
    ("model", "options", "lr"),
    [
        ("logistic", {}, 0.1),
        ("logistic", {"embeddings": "vectors.txt"}, 0.1),
        (Model("transformers/distilbert", **DISTILBERT), {"tokenizer": "words"}, 0.01),
    ],
    ids=["hashed", "embeddings", "distilbert"],
)
def test_text_classification(model, options, lr):
    samples.word_vectors("vectors.txt")
    data = Data(samples.reviews("reviews.csv"), text="text", holdout=0.2, **options)
    run = trained(data.split(2, "column:author"), model, 4, training=adam(lr, batch_size=8))
    assert_gains(run, "accuracy", constant=0.4)


def test_tagging_text():
    data = Data(samples.questions("questions.jsonl"), text=["title", "body"], holdout=0.2)
    options = {"training": adam(0.1, batch_size=8), "objective": "multilabel"}
    run = trained(data.split(2, "column:author"), "logistic", 4, **options)
    assert_gains(run, "f1", constant=0.7)  # guessing every tag gives about 2/3


def test_detection():
    parts = Data(samples.coco("coco")).split(2, "column:author")
    options = {
        "training": adam(0.01, batch_size=3, epochs=2, lr_decay=0.8),
        "objective": "detection",
    }
    assert_gains(trained(parts, networks.small_faster_rcnn, 8, **options), "map50", constant=0.2)


def test_segmentation():
    options = {"training": adam(0.02, batch_size=3), "objective": "segmentation"}
    run = trained(Data(samples.voc("voc")).split(2), networks.small_segmenter, 5, **options)
    assert_gains(run, "mean_iou", constant=1 / 3)


def test_keyword_spotting():
    parts = Data(samples.speech_commands("commands")).split(2, "column:speaker")
    run = trained(parts, "lenet", 4, training=adam(0.003, batch_size=4))
    assert_gains(run, "accuracy", constant=1 / 3)


def test_speech_recognition():
    parts = Data(samples.common_voice("voice")).split(2, "column:client_id")
    options = {"training": adam(0.01, batch_size=4), "objective": "speech_recognition"}
    run = trained(parts, Model("deepspeech", width=24, layers=1), 8, **options)
    assert_gains(run, "cer", constant=0.4, best=0)


def test_reinforcement_learning():
    """Only a policy that plans its way round the holes of the lake ever reaches the goal."""
    lake = {"desc": ["SFF", "HHF", "GFF"], "is_slippery": False, "max_episode_steps": 40}
    data = Data("FrozenLake-v1", environment=lake, discount=0.8, steps_per_update=8, explore=20_000)
    options = {"training": adam(0.02, steps=40, batch_size=128), "objective": "dqn"}
    run = trained([data, data], "logistic", 12, **options)
    assert_gains(run, "return", constant=0)
