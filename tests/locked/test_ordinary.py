"""Ordinary studies, each of which must give at locked sites what it gives at open ones."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

from orchestrator import Federation, FedspanError, Run, Training
from orchestrator import algorithms as a
from tests.cli.commands import write
from tests.helpers import assert_same_bits
from tests.locked.clinics import agree_on, fedspan, stepping_as, write_experiment
from tests.locked.test_runs import answer_at, locked_run

LOGISTIC, DISEASE = 'model = "logistic"\n', 'label = "disease"'
GPT = 'model = { name = "gpt", layers = 1, width = 16, heads = 2 }\nobjective = "causal_lm"'


def patients(clinic, random):
    return clinic.data


def scans(clinic, random):
    for number in range(60):
        path = Path(clinic.name, "ab"[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (8, 8), np.uint8)).save(path)
    return Path(clinic.name).absolute()


def notes(clinic, random):
    words = ["good", "bad", "ill", "well", "sore", "head"]
    rows = [f"{' '.join(random.choice(words, 6))},{number % 2}" for number in range(80)]
    return write(clinic.data, "\n".join(["note,disease", *rows]))


STUDIES = {
    "images": (scans, "size = 8", 'model = "mlp"'),
    "text": (notes, DISEASE + ', text = "note"', LOGISTIC),
    "language": (notes, 'text = "note", tokenizer = "words", window = 8', GPT),
    "regression": (patients, 'label = "chol"', LOGISTIC + 'objective = "regression"'),
    "survival": (patients, 'time = "age", event = "disease"', LOGISTIC + 'objective = "survival"'),
    "validation": (patients, DISEASE + ", validation = 0.1", LOGISTIC + "patience = 2"),
    "scale": (patients, DISEASE + ", scale = { age = [55, 9] }", LOGISTIC),
    "low limit": (patients, DISEASE, LOGISTIC + "study = { min_count = 2 }"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_it_is_checked_described_trained_and_evaluated(clinics, name):
    make, options, text = STUDIES[name]
    for seed, clinic in enumerate(clinics):
        clinic.lower_floors(min_count=2)
        clinic.data = make(clinic, np.random.default_rng(seed))
    agree_on(clinics, text, options)
    write("pool.py", "from concurrent.futures import ThreadPoolExecutor as pool")
    for clinic in clinics:
        text += f'\n[[sites]]\nname = "{clinic.name}"\nexecutor = "pool.py:pool"\n'
        text += f'data = {{ source = "{clinic.data}", {options} }}'
    fedspan("check", "heart.toml")
    fedspan("describe", "heart.toml")
    fedspan("run", "heart.toml", "--rounds", 2, "--out", "locked")
    with stepping_as(clinics):
        fedspan("run", write("open.toml", text), "--rounds", 2, "--out", "open")
    run = Run.load("locked")
    assert_same_bits(run.model, Run.load("open").model)
    with Federation.from_study("heart.study") as federation:
        loss = federation.evaluate(run.model)["test_loss"]
    assert loss == pytest.approx(run.history[-1]["test_loss"])
    assert not clinics[0].refusals


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric"), [("images", "accuracy"), ("language", "loss"), ("regression", "loss")]
)
def test_under_privacy_other_data_is_shown_trained_on_and_evaluated_too(clinic, name, metric):
    make, options, text = STUDIES[name]
    clinic.data = make(clinic, np.random.default_rng(0))
    terms = f"{text}\nprivacy = {{ epsilon = 8 }}\ntraining = {{ steps = 2 }}"
    fedspan("study", "write", write_experiment([clinic], terms, f"{options}, holdout = 0.4"))
    shown = clinic.approve()
    assert all(repr(word) in shown for word in (*clinic.profile.words, *clinic.profile.classes))
    fedspan("run", "heart.toml", "--rounds", 1, "--out", "run")
    (record,) = Run.load("run").history
    low, high = record[f"test_{metric}_interval"]
    assert record["test_noised"] and low <= record[f"test_{metric}"] <= high
    assert not (clinic.workspace / "errors.log").exists()  # no sample was left out


def test_the_modules_of_a_run_count_as_its_built_in_model(clinics):
    agree_on(clinics, 'model = "mlp"\nalgorithm = "Ditto"')
    run = locked_run("mlp", algorithm=a.Ditto())
    with Federation.from_study("heart.study") as federation:
        assert federation.evaluate(run.models).keys() == {"north", "south"}
        assert federation.train(run.model, rounds=1, algorithm=a.Ditto()).history
        place = [type(layer) for layer in run.model].index(nn.ReLU)
        run.model[place] = nn.Tanh()
        with pytest.raises(FedspanError, match="model is another Sequential"):
            federation.evaluate(run.model)


@pytest.mark.slow
def test_a_rate_that_is_code_binds_a_run_and_hinders_no_other_question(clinic):
    write("rates.py", "def rate(round):\n    return 0.1 / round\n")
    agree_on([clinic], LOGISTIC + 'training = { lr = "rates.py:rate" }')
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        clinic.service = lambda sealed: worker.submit(answer_at, clinic.folder, sealed).result()
        fedspan("run", "heart.toml", "--rounds", 1, "--out", "run")
        with Federation.from_study("heart.study") as federation:
            assert federation.describe().rows
            assert federation.evaluate(Run.load("run"))["test_samples"] == clinic.samples("test")
        with pytest.raises(FedspanError, match=r"training\.lr is not free"):
            locked_run(training=Training(lr=0.1))
