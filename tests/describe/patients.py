"""Made-up patients at sites in this process."""

from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator import Data, Federation
from tests.helpers import site
from tests.secure.traffic import watched_sites


def patients(rows, seed, baseline=0.0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.normal(55 + seed, 9, rows).round(),
            "year": random.integers(2015, 2025, rows),
            "sex": random.choice(["Female", "Male"], rows),
            "pain": random.choice(["none", "mild", "Very bad"], rows),
        }
    )
    risk = (frame.age - 55) / 15 + 0.5 * (frame.sex == "Male") + 0.8 * (frame.pain == "Very bad")
    risk += baseline + 0.1 * seed
    ends, lost = random.exponential(400 * np.exp(-risk)), random.uniform(0, 900, rows)
    return frame.assign(
        pressure=(130 + 8 * risk + random.normal(0, 12, rows)).round(1),
        ill=np.where(random.logistic(risk - 0.5) > 0, "yes", "no"),
        visits=random.poisson(np.exp(risk)),
        days=np.ceil(np.minimum(ends, lost) / 7) * 7,
        died=(ends < lost).astype(int),
    )


def saved(frames, **options):
    for number, frame in enumerate(frames):
        frame.to_csv(f"s{number}.csv", index=False)
    return [Data(str(Path(f"s{n}.csv").absolute()), **options) for n in range(len(frames))]


def federation(frames, **options):
    return Federation([site(f"s{n}", own) for n, own in enumerate(saved(frames, **options))])


def watched(frames, **options):
    sites, executors = watched_sites(saved(frames, **options))
    return Federation(sites), executors


def replies(executor):
    return [answer["reply"] for answer in executor.answers if "reply" in answer]


def pooled(frames):
    return pd.concat([own.assign(site=f"s{n}") for n, own in enumerate(frames)], ignore_index=True)
