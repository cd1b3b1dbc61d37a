"""The heart study at epsilon 3 over four locked sites, with a secure sum and noised evaluations.

    python -m benchmarks.locked_heart FOLDER REPEATS [--endpoints]

FOLDER is as for `benchmarks.heart`, whose rows and split this uses. The sites are real gates in
this process, or with --endpoints real endpoints on loopback. Each repeat has another seed, and is
approved for other patients so that it has a whole budget.
"""

import json
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest.mock import patch

import pandas

from benchmarks.common import print_table
from benchmarks.privacy_heart import ROUNDS, TRAINING, hospital
from orchestrator import Data, Federation, Privacy, federation
from tests.helpers import site
from tests.locked.clinics import Clinic, fedspan, write_experiment
from tests.locked.hospitals import Hospital
from tests.services import hosted_service, isolate, started_endpoints

TERMS = 'model = "logistic"\nsecure_sum = true\nprivacy = { epsilon = 3 }'
DATA = 'label = "disease", classes = ["0", "1"], categorical = ["cp", "restecg"]'


def locked_sites(names, stack):
    if "--endpoints" in sys.argv:
        service = stack.enter_context(hosted_service(Path.cwd()))
        started = stack.enter_context(started_endpoints(service, *names, options=["--locked"]))
        return [Hospital(endpoint, f"{endpoint.name}.csv") for endpoint in started]
    clinics = {clinic.key: clinic for clinic in (Clinic(name, rows=1) for name in names)}
    stack.enter_context(patch.object(federation, "open_channel", channel_among(clinics)))
    return list(clinics.values())


def channel_among(clinics, usual=federation.open_channel):
    return lambda spec, size: clinics.get(spec.public_key) or usual(spec, size)


def repeat(sites, seed):
    """The AUROC on the true held-out rows, and the one that the run reports with its interval."""
    for one in sites:
        own = ["--path", f"test={one.name}-test.csv", "--other-patients", f"repeat-{seed}"]
        one.approve("heart.study", *own)
    with Federation.from_study("heart.study") as locked:
        options = {"secure_sum": True, "privacy": Privacy(epsilon=3), "seed": seed}
        run = locked.train("logistic", rounds=ROUNDS, training=TRAINING, **options)
    held_out = Data("held-out.csv", label="disease", categorical=["cp", "restecg"])
    with Federation([site("all", held_out)]) as everything:
        true = everything.evaluate(run, on="all")["test_auroc"]
    return true, run.history[-1]["test_auroc"], *run.history[-1]["test_auroc_interval"]


def main(folder, repeats):
    if "--endpoints" in sys.argv:
        isolate()
    split = json.loads((folder / "test-rows.json").read_text())
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), ExitStack() as stack:
        os.environ["FEDSPAN_HOME"] = str(Path("home").absolute())
        sites, held = locked_sites(list(split), stack), []
        for name, rows in split.items():
            tables = hospital(folder / f"processed.{name}.data", rows)
            train, test = (table.astype({"disease": int}) for table in tables)
            train.to_csv(f"{name}.csv", index=False)
            test.to_csv(f"{name}-test.csv", index=False)
            held.append(test)
        pandas.concat(held).to_csv("held-out.csv", index=False)
        fedspan("study", "write", write_experiment(sites, TERMS, DATA))
        found = [repeat(sites, seed) for seed in range(repeats)]
    true, reported, lows, highs = zip(*found, strict=True)
    row = [f"{statistics.mean(own):.3f} ± {statistics.stdev(own):.3f}" for own in (true, reported)]
    row += [f"{min(true):.3f}", f"{statistics.mean(highs) - statistics.mean(lows):.3f}"]
    row += [f"{sum(low <= auroc <= high for auroc, _, low, high in found)} of {repeats}"]
    print_table(["True AUROC", "Reported", "Least true", "Interval's width", "Covered"], [row])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]))
