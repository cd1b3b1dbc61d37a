"""Tables for sites, and their description."""

import pandas as pd

from endpoint_functions.statistics import small_cells
from orchestrator import Data, Federation
from tests.helpers import site


def written(name, columns, **options):
    pd.DataFrame(columns).to_csv(f"{name}.csv", index=False)
    return site(name, Data(f"{name}.csv", **options))


def describe(sites, **options):
    with Federation(sites) as federation:
        return federation.describe(**options)


def row(found, site, column, of="rows"):
    (only,) = [row for row in getattr(found, of) if (row["site"], row["column"]) == (site, column)]
    return only


def repeated(**counts):
    return [name for name, count in counts.items() for _ in range(count)]


def figures_of(column, min_count):
    return small_cells.figures_of(small_cells.tally_of(column), min_count)
