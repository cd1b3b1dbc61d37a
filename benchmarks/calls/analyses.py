"""Questions and runs on two hospitals' untidy tables. The size is their rows together."""

import itertools
from functools import cache
from pathlib import Path

import lifelines
import numpy as np
import pandas as pd
import statsmodels.api as sm
import torch
from lifelines.statistics import multivariate_logrank_test
from sklearn import metrics
from torch.nn.functional import cross_entropy

from benchmarks.calls import case
from benchmarks.ratios import site
from endpoint_functions.data.loading import forget, opened
from endpoint_functions.objectives import as_objective
from orchestrator import Data, Federation, Training

SIZES = 600, 60_000
SITES = "north", "south"
FORM = {"sep": ";", "decimal": ","}
UNUSED = ["patient", "admitted", "days", "died", "label"]
TERMS = ["age", "sex", "stage", "lab0", "lab1", "lab2"]
BATCH = 256
random = np.random.default_rng(1)


def patients(rows):
    labs = pd.DataFrame(random.gamma(9, 2, (rows, 12)).round(3)).add_prefix("lab")
    age = random.integers(18, 95, rows)
    return labs.mask(random.random(labs.shape) < 0.03).assign(
        patient=[f"MRN-{number:08}" for number in random.choice(10**8, rows, replace=False)],
        admitted=np.datetime64("2019-01-01") + random.integers(1500, size=rows),
        age=age,
        sex=random.choice(["F", "M"], rows),
        stage=random.choice(["I", "II", "III", "IV", "NA"], rows),
        days=random.exponential(9e4 / age).round() + 1,
        died=random.integers(2, size=rows),
        label=(random.logistic(age / 20 - 3) > 0).astype(int),
    )


@cache
def tables(rows):
    """With semicolons, decimal commas, `NA`, identifiers, dates and Windows' line ends."""
    paths = [Path(f"{name}-{rows}.csv").absolute() for name in SITES]
    for path in paths:
        patients(rows // 2).to_csv(path, index=False, na_rep="NA", lineterminator="\r\n", **FORM)
    return paths


def hospitals(rows, **options):
    ignore = [name for name in UNUSED if name not in (options or {"": "label"}).values()]
    data = (Data(path, ignore=ignore, missing="mean", **options) for path in tables(rows))
    return Federation(map(site, SITES, data))


def pooled(rows):
    frames = (pd.read_csv(path, **FORM) for path in tables(rows))
    return pd.concat(frames, keys=SITES, names=["site"]).reset_index(0).reset_index(drop=True)


def tensors(frame):
    table = pd.get_dummies(frame.drop(columns=["site", *UNUSED]), dtype=float)
    inputs = ((table - table.mean()) / table.std()).fillna(0).to_numpy("float32")
    return torch.from_numpy(inputs), torch.tensor(frame.label.to_numpy())


def scores(model, inputs, labels):
    with torch.no_grad():
        outputs = model(inputs)
    chance = outputs.softmax(1)[:, 1]
    of_chance = metrics.roc_auc_score, metrics.average_precision_score, metrics.brier_score_loss
    figures = [metric(labels, chance) for metric in of_chance]
    return cross_entropy(outputs, labels), metrics.confusion_matrix(labels, chance > 0.5), figures


def plain_run(inputs, labels, epochs, lr=0.01, steps=None):
    """It is measured on a tenth, and saved, after each epoch."""
    model, held = torch.nn.Linear(inputs.shape[1], 2), len(labels) // 10
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(epochs):
        for batch in (held + torch.randperm(len(labels) - held)).split(BATCH)[:steps]:
            optimizer.zero_grad()
            cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
        scores(model, inputs[:held], labels[:held])
        torch.save(model.state_dict(), "plain.pt")


def train(federation, rounds, **options):
    return federation.train(
        "logistic", rounds=rounds, training=Training(batch_size=BATCH), **options
    )


@cache
def trained():
    return train(hospitals(SIZES[0]), 2)


@case("`describe`", *SIZES)
def describe(rows):
    def theirs():
        frame = pooled(rows).drop(columns=UNUSED[:-1])
        return frame.describe(include="all"), frame.groupby("site").describe(include="all")

    return hospitals(rows).describe, theirs


@case("`describe(by=)`", *SIZES)
def describe_by(rows):
    def theirs():
        frame = pooled(rows).drop(columns=UNUSED[:-1])
        return frame.describe(include="all"), frame.groupby("stage").describe(include="all")

    return lambda: hospitals(rows).describe(by="stage"), theirs


@case("`survival(by=)`", *SIZES)
def survival(rows):
    def theirs():
        frame = pooled(rows).dropna(subset="stage")
        for _, own in frame.groupby("stage"):
            lifelines.KaplanMeierFitter().fit(own.days, own.died)
        multivariate_logrank_test(frame.days, frame.stage, frame.died)

    return lambda: hospitals(rows, time="days", event="died").survival(by="stage"), theirs


def design(rows, *outcome):
    frame = pooled(rows)[[*TERMS, *outcome]].dropna()
    return pd.get_dummies(frame[TERMS], drop_first=True, dtype=float), frame


@case("`regress`, logistic", *SIZES)
def logistic(rows):
    def theirs():
        terms, frame = design(rows, "label")
        sm.Logit(frame.label, sm.add_constant(terms)).fit(disp=0).conf_int()

    return lambda: hospitals(rows).regress("logistic", TERMS), theirs


@case("`regress`, Cox", *SIZES)
def cox(rows):
    def theirs():
        terms, frame = design(rows, "days", "died", "site")
        table = terms.join(frame[["days", "died", "site"]])
        lifelines.CoxPHFitter().fit(table, "days", "died", strata="site")

    return lambda: hospitals(rows, time="days", event="died").regress("cox", TERMS), theirs


@case("`call(data=True)`", *SIZES)
def call(rows):
    return lambda: hospitals(rows).call(len, data=True), lambda: len(pooled(rows))


@case("`check`", *SIZES)
def check(rows):
    def theirs():
        frame = pooled(rows)
        frame.groupby("site").describe()
        plain_run(*tensors(frame), 1, steps=1)

    return lambda: hospitals(rows).check("logistic"), theirs


@case("`evaluate`", *SIZES)
def evaluate(rows, by=None):
    run = trained()

    def theirs():
        frame = pooled(rows)
        inputs, labels = tensors(frame)
        model = torch.nn.Linear(inputs.shape[1], 2)
        groups = [own for name in filter(None, ["site", by]) for _, own in frame.groupby(name)]
        return [scores(model, inputs[own.index], labels[own.index]) for own in (frame, *groups)]

    return lambda: hospitals(rows).evaluate(run, on="all", by=by), theirs


case("`evaluate(by=)`", *SIZES)(lambda rows: evaluate(rows, "stage"))


@case("`train`, 3 rounds", *SIZES)
def three_rounds(rows):
    return lambda: train(hospitals(rows), 3), lambda: plain_run(*tensors(pooled(rows)), 3)


@case("`train(resume=True)`, 1 round more", *SIZES)
def resume(rows):
    folder, rounds = train(hospitals(rows), 1).folder, itertools.count(2)
    return (
        lambda: train(hospitals(rows), next(rounds), out=folder, resume=True),
        lambda: plain_run(*tensors(pooled(rows)), 1),
    )


@case("`sweep`, 4 runs of 2 rounds", *SIZES)
def sweep(rows):
    over = {"lr": [0.01, 0.03, 0.1, 0.3], "batch_size": [BATCH]}

    def theirs():
        samples = tensors(pooled(rows))
        return [plain_run(*samples, 2, lr) for lr in over["lr"]]

    return lambda: hospitals(rows).sweep("logistic", over=over, rounds=2), theirs


@case("`Data.split` into 100, by Dirichlet and by a column", *SIZES)
def split(rows):
    path = tables(2 * rows)[0]
    data = Data(path, ignore=UNUSED[:-1], missing="mean")

    def ours():
        forget()
        for part in (*data.split(100, "dirichlet:0.5"), *data.split(100, "column:admitted")):
            opened(part, as_objective("classification")).rows(part)

    def theirs():
        frame = pd.read_csv(path, **FORM)
        for own in frame.groupby("label").indices.values():
            ends = random.dirichlet([0.5] * 100).cumsum() * len(own)
            np.split(random.permutation(own), ends.astype(int))
        return pd.read_csv(path, **FORM).groupby("admitted").indices

    return ours, theirs


@case("`predict` for a DataFrame", *SIZES)
def predict(rows):
    run, frame = trained(), pooled(rows)

    def theirs():
        inputs, _ = tensors(frame)
        chances = torch.nn.Linear(inputs.shape[1], 2)(inputs).softmax(1).detach()
        return pd.DataFrame(chances).assign(prediction=chances.argmax(1)).to_dict("records")

    return lambda: run.predict(frame), theirs
