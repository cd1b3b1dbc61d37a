"""The program that left the runs in `stopped/` after round 2, and those in `unbroken/` after 4."""

from concurrent.futures import ThreadPoolExecutor

import own_parts

from orchestrator import Data, Federation, Model, Privacy, Site, Training
from orchestrator.algorithms import Scaffold

VISITS = {"label": "outcome", "categorical": ["clinic"], "missing": "mean"}
SMALL = Model("mlp", hidden=[4])

CASES = {
    "private": (Data("visits.csv", **VISITS), SMALL, {"privacy": Privacy(epsilon=3)}),
    "secure-sum": (
        Data("visits.csv", **VISITS),
        SMALL,
        {"secure_sum": True, "algorithm": Scaffold()},
    ),
    "adapter": (
        Data("reviews.csv", text="text", label="mood"),
        Model("tiny-bert", pretrained=True, lora=2),
        {},
    ),
    "own-class": (Data(own_parts.points), own_parts.Net, {"objective": own_parts.Smoothed()}),
    "validation": (Data("visits.csv", holdout=0.2, validation=0.2, **VISITS), SMALL, {}),
    "folds": (Data("visits.csv", **VISITS).fold(1, of=4), SMALL, {}),
}


def train(case, folder, stop_after=None):
    data, model, options = CASES[case]
    sites = [
        Site(name, own, executor=ThreadPoolExecutor(1), device="cpu", workspace=f"{folder}/workspace")
        for name, own in zip(("north", "south", "east"), data.split(3), strict=True)
    ]
    with Federation(sites) as federation:
        return federation.train(
            model,
            rounds=4,
            seed=3,
            training=Training(lr=0.1, batch_size=16),
            out=f"{folder}/run",
            resume=True,
            on_round=lambda record: record["round"] == stop_after,
            **options,
        )
