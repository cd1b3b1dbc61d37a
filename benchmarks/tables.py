"""Tables and texts beside the obvious pandas, PyTorch or scikit-learn way.

python -m benchmarks.tables [--rows 150000] [--only WORD]

A figure is the median of three, in processor seconds on one core. To open a table is to read it
and hold rows out. Its survey, fingerprint and scaling follow, and "a run" includes them.
"""

import argparse
import runpy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import HashingVectorizer

from benchmarks.common import print_table
from benchmarks.ratios import COLUMNS, Work, measured, scratch, site
from endpoint_functions.data.loading import forget, opened
from endpoint_functions.data.text.encoders import hashed_words
from endpoint_functions.objectives import as_objective
from orchestrator import Data, Federation, Training

Row = tuple[str, Work, Work]
random = np.random.default_rng(0)


def numbers(rows: int, columns: int) -> pd.DataFrame:
    frame = pd.DataFrame(random.normal(50, 10, (rows, columns)).round(2)).add_prefix("x")
    return frame.assign(label=random.integers(2, size=rows))


def clinical(rows: int) -> pd.DataFrame:
    """30 numbers with 5% gaps, and 5 categories."""
    frame = numbers(rows, 30)
    label = frame.pop("label")
    wards = {f"c{n}": random.choice(["north", "south", "east", "west"], rows) for n in range(5)}
    return frame.mask(random.random(frame.shape) < 0.05).assign(**wards, label=label)


def opening(source: Any, **options: Any) -> Work:
    data = Data(source, missing="mean", **options)
    return lambda: (forget(), opened(data, as_objective("classification")))


def formats(frame: pd.DataFrame) -> Iterator[Row]:
    def dummies(read: Callable[[], pd.DataFrame]) -> Work:
        return lambda: pd.get_dummies(read())

    def from_csv() -> pd.DataFrame:
        return pd.read_csv("gaps.csv")

    yield "open a CSV with gaps", opening("gaps.csv"), dummies(from_csv)
    numbers(len(frame) // 3, 100).to_csv("plain.csv", index=False)
    yield "open a CSV of plain numbers", opening("plain.csv"), lambda: pd.read_csv("plain.csv")
    frame.to_parquet("a.parquet")
    yield "open Parquet", opening("a.parquet"), dummies(lambda: pd.read_parquet("a.parquet"))
    yield "open a DataFrame that a function reads", opening(from_csv), dummies(from_csv)
    yield (
        "open a CSV through `prepare`",
        opening("gaps.csv", prepare=pd.DataFrame.copy),
        dummies(from_csv),
    )
    form = {"sep": ";", "decimal": ","}
    named = frame.assign(patient=[f"P{row:07}" for row in range(len(frame))])
    named.to_csv("untidy.csv", index=False, na_rep="NA", quoting=1, lineterminator="\r\n", **form)
    yield (
        "open a CSV with quotes, decimal commas, `NA` and identifiers",
        opening("untidy.csv", ignore="patient"),
        dummies(lambda: pd.read_csv("untidy.csv", **form).drop(columns="patient")),
    )
    numbers(len(frame) // 200, 5000).to_csv("wide.csv", index=False)
    yield "open a CSV of 5,000 columns", opening("wide.csv"), lambda: pd.read_csv("wide.csv")
    frame[: len(frame) // 5].to_json("a.jsonl", orient="records", lines=True)
    yield (
        "open JSON Lines",
        opening("a.jsonl"),
        dummies(lambda: pd.read_json("a.jsonl", lines=True)),
    )
    frame[: len(frame) // 100].to_excel("a.xlsx", index=False)
    yield "open a spreadsheet", opening("a.xlsx"), dummies(lambda: pd.read_excel("a.xlsx"))


def calls(frame: pd.DataFrame, federation: Federation) -> Iterator[Row]:
    def inputs() -> torch.Tensor:
        table = pd.get_dummies(pd.read_csv("gaps.csv").drop(columns="label"), dtype=float)
        scaled = (table - table.mean()) / table.std()
        return torch.from_numpy(scaled.fillna(0).to_numpy("float32"))

    def train() -> Any:
        return federation.train(
            "logistic", rounds=1, training=Training(steps=1), evaluate_every=None
        )

    yield "`describe`", federation.describe, lambda: pd.read_csv("gaps.csv").describe(include="all")
    yield "a run of one step", train, inputs
    run = train()
    yield (
        "`predict`",
        lambda: run.predict("gaps.csv"),
        lambda: run.model(inputs()).softmax(1).tolist(),
    )
    predict = runpy.run_path(str(run.export("export") / "predict.py"))["predict"]
    rows = frame[: 2 * len(frame) // 3].to_dict("records")
    yield (
        "an export's `predict.py`, beside `run.predict`",
        lambda: predict(rows),
        lambda: run.predict(rows),
    )


def texts(count: int) -> Iterator[Row]:
    words = np.array([f"word{n}" for n in range(20_000)], object)
    notes = [" ".join(row) + "." for row in words[random.zipf(1.2, (count, 90)) % len(words)]]
    batches = [notes[start : start + 64] for start in range(0, count, 64)]
    theirs = HashingVectorizer(n_features=2**14, dtype=np.float32)
    yield (
        "hash texts",
        lambda: [len(hashed_words(batch, 2**14)) for batch in batches],
        lambda: [len(theirs.transform(batch).toarray()) for batch in batches],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=150_000)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    with scratch():
        frame = clinical(options.rows)
        frame.to_csv("gaps.csv", index=False)
        with Federation([site("a", Data("gaps.csv", missing="mean"))]) as federation:
            groups = formats(frame), calls(frame, federation), texts(options.rows // 15)
            rows = [
                [name, *measured(*ways)]
                for group in groups
                for name, *ways in group
                if options.only in name
            ]
    print_table(["Work", *COLUMNS], rows)


if __name__ == "__main__":
    main()
