"""`regress` beside statsmodels on the pooled rows: its speed, and its figures on real data.

    python -m benchmarks.regress [--rows 1000000] [--heart FOLDER]

FOLDER holds the UCI's processed.cleveland.data and its three siblings.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas
import statsmodels.api as sm
import statsmodels.formula.api as smf

from benchmarks.common import print_table
from benchmarks.heart import COLUMNS
from orchestrator import Data, Federation, Site
from orchestrator.session.session import Session

TERMS, SITES, REPEATS = 20, 3, 3


def timed_fit(federation, family, terms=None):
    """The result, how many exchanges it took, and the seconds from the first step on."""
    steps, send = [], Session.send

    def noting(session, site, task, *work, **options):
        if task.kind == "fit" and not site.index:
            steps.append(time.perf_counter())
        return send(session, site, task, *work, **options)

    with patch.object(Session, "send", noting):
        found = federation.regress(family, terms)
    return found, len(steps) + 1, time.perf_counter() - steps[0]


def largest_error(found, estimates, errors):
    ours = [[row["estimate"], row["std_error"]] for row in found]
    return np.abs(ours / np.c_[estimates, errors] - 1).max()


def speed(rows):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(rows, TERMS))
    frame = pandas.DataFrame(inputs).add_prefix("x")
    frame["label"] = (random.logistic(inputs @ np.linspace(-0.5, 0.5, TERMS) - 1) > 0).astype(int)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.parquet") for number in range(SITES)]
        for number, path in enumerate(paths):
            frame[number::SITES].to_parquet(path)
        sites = [Site(path.stem, path, workers=1, device="cpu") for path in paths]
        with Federation(sites) as federation:
            federation.call(time.time)  # the workers have started
            started = time.perf_counter()
            fits = [timed_fit(federation, "logistic") for _ in range(REPEATS)]
            whole = (time.perf_counter() - started) / REPEATS
    design, theirs = sm.add_constant(inputs), []
    for _ in range(REPEATS):
        started = time.perf_counter()
        exact = sm.Logit(frame.label.to_numpy(), design).fit(disp=0)
        error = largest_error(fits[0][0], exact.params, exact.bse)
        theirs.append(time.perf_counter() - started)
    ours = statistics.median(seconds for _, _, seconds in fits)
    print(f"fedspan: {ours:.2f} s once read, {whole:.2f} s with reading, {fits[0][1]} exchanges")
    print(f"statsmodels: {statistics.median(theirs):.2f} s. Largest relative error: {error:.1e}")


def cleaned(table):
    return table.assign(disease=(table.num > 0).astype(int), silent=(table.cp == 4).astype(int))


def heart(folder):
    paths, terms = sorted(folder.glob("processed.*.data")), ["age", "sex", "silent", "oldpeak"]
    pool = pandas.concat(
        cleaned(pandas.read_csv(path, names=COLUMNS, na_values="?")).assign(site=path.name)
        for path in paths
    )
    lines = []
    for family, label, model in [
        ("logistic", "disease", smf.logit),
        ("linear", "thalach", smf.ols),
        ("poisson", "num", smf.poisson),
    ]:
        data = (Data(path, header=COLUMNS, label=label, prepare=cleaned) for path in paths)
        with Federation(map(Site, (path.name for path in paths), data)) as federation:
            found, exchanges, _ = timed_fit(federation, family, ["site", *terms])
        fit = model(f"{label} ~ site + {' + '.join(terms)}", pool).fit
        exact = fit() if family == "linear" else fit(disp=0)
        error = largest_error(found, exact.params, exact.bse)
        lines.append([family, f"{found.used} of {len(pool)}", exchanges, f"{error:.1e}"])
    print_table(["Family", "Rows", "Exchanges", "Largest relative error"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--heart", type=Path)
    options = parser.parse_args()
    heart(options.heart) if options.heart else speed(options.rows)


if __name__ == "__main__":
    main()
