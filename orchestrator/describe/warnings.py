"""Signs that a column does not mean the same at every site."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from endpoint_functions.data.sources.names import normalize_name
from orchestrator.describe.distribution import Distribution, total
from orchestrator.describe.summary import ColumnAtSites, Summary
from orchestrator.support.formatting import first_few

MOST_NAMED = 5
MOST_OF_A_KIND = 10
OTHER_UNITS = 2.0
"""The least factor between typical values. Pounds and kilograms differ by 2.2."""
OTHER_SPREAD = 10.0
STAND_INS = (0, -1, -9, -99, -999, -9999, 99, 999, 9999)
"""What people write in place of a missing number."""


def warnings_of(columns: Sequence[ColumnAtSites], *, label_codes: bool = True) -> list[str]:
    """Without `label_codes`, classes that a site lacks are left for the caller to name."""
    coded = [column for column in columns if (label_codes if column.is_label else column.in_table)]
    kinds = {
        "other columns": _lacking(columns),
        "other types": filter(None, map(_types, columns)),
        "other units": filter(None, map(_units, columns)),
        "other codes": filter(None, map(_codes, coded)),
        "stand-ins for missing values": filter(None, map(_stand_ins, columns)),
        "missing values": _mostly_missing(columns),
    }
    warnings = []
    for kind, found in kinds.items():
        texts = list(found)
        warnings += texts[:MOST_OF_A_KIND]
        if len(texts) > MOST_OF_A_KIND:
            warnings.append(f"there are {len(texts) - MOST_OF_A_KIND:,} more warnings of {kind}")
    return warnings


def _lacking(columns: Sequence[ColumnAtSites]) -> Iterator[str]:
    lacking = {column.name: column.lacking for column in columns if column.in_table}
    for sites, names in _by_sites(lacking).items():
        yield (
            f"columns differ: there is no {_listed(names)} at {_listed(sites)}. Add or rename "
            "columns with Data(prepare=...), or leave them out elsewhere with Data(ignore=[...])"
        )


def _mostly_missing(columns: Sequence[ColumnAtSites]) -> Iterator[str]:
    sparse = {
        column.name: [
            site
            for site, own in column.sites.items()
            if own.missing.least > own.count.most and site not in column.lacking
        ]
        for column in columns
        if column.in_table
    }
    if listed := [f"{name!r} at {_listed(sites)}" for name, sites in sparse.items() if sites]:
        yield (
            f"most values are missing of {first_few(listed, MOST_OF_A_KIND, '; ')}. Consider "
            "Data(ignore=[...]) at every site"
        )


def _types(column: ColumnAtSites) -> str | None:
    numbers = [site for site, own in column.sites.items() if own.is_numeric]
    texts = [site for site, own in column.sites.items() if own.kinds and not own.is_numeric]
    if not (numbers and texts) or "numbers" not in column.pooled.kinds:  # else `_codes` says more
        return None
    return (
        f"{column.name!r} holds numbers at {_listed(numbers)} and text at {_listed(texts)}. Make "
        "them alike with Data(prepare=...)"
    )


class _Middle(NamedTuple):
    """The middle half of a site's values."""

    low: float
    typical: float
    high: float


def _middle(summary: Summary) -> _Middle | None:
    found = [summary.quantiles[share] for share in (0.25, 0.5, 0.75)]
    if len(known := [estimate.value for estimate in found if estimate]) == 3:
        return _Middle(*known)
    if summary.mean is None or summary.std is None:  # a small site has few bins
        return None
    mean, std = summary.mean.value, summary.std.value
    return _Middle(mean - std, mean, mean + std)


def _units(column: ColumnAtSites) -> str | None:
    if "numbers" not in column.pooled.kinds:
        return None
    found = {site: _middle(own) for site, own in column.sites.items() if own.is_numeric}
    varied = {site: middle for site, middle in found.items() if middle and middle.low < middle.high}
    order = sorted(varied, key=lambda site: max(map(abs, varied[site])))
    if len(order) < 2:
        return None
    least, most = varied[order[0]], varied[order[-1]]
    apart = least.low > 0 and least.high < most.low and most.typical >= OTHER_UNITS * least.typical
    wider = most.high - most.low >= OTHER_SPREAD * (least.high - least.low)
    if not (apart or wider):
        return None
    small, large = (
        f"{middle.low:.3g} to {middle.high:.3g} at {site!r}"
        for middle, site in ((least, order[0]), (most, order[-1]))
    )
    return (
        f"{column.name!r} may be in other units: its middle values are about {small}, and "
        f"{large}. If so, convert it {_how(column)}"
    )


def _codes(column: ColumnAtSites) -> str | None:
    """A category that is common at one site, and all but absent where it should have shown."""
    if not column.pooled.has_categories:
        return None
    sites = {site: own for site, own in column.sites.items() if own.categories}
    spellings: dict[str, list[str]] = {}
    for name in column.pooled.categories:
        spellings.setdefault(normalize_name(name), []).append(name)
    named_by = {site: set(map(normalize_name, own.categories)) for site, own in sites.items()}
    everywhere = set.intersection(*named_by.values())
    absent: dict[str, list[str]] = {}
    for spelling, names in spellings.items():
        counts = {site: total(map(own.category, names)) for site, own in sites.items()}
        share = max(counts[site].least / max(own.count.most, 1) for site, own in sites.items())
        for site, own in sites.items():
            expected, most = share * own.count.least, counts[site].most
            only_rare = most > 0 and named_by[site] == everywhere  # it has no code of its own
            if spelling not in named_by[site] and not only_rare and expected >= max(5, 10 * most):
                absent.setdefault(names[0], []).append(site)
    if not absent:
        return None
    gaps = [f"{_listed(names)} at {_listed(where)}" for where, names in _by_sites(absent).items()]
    return (
        f"the categories of {column.name!r} differ: there is no or hardly any "
        f"{first_few(gaps, MOST_NAMED, '; nor ')}. If these are other codes for the same thing, "
        f"rename them {_how(column)}"
    )


def _stand_ins(column: ColumnAtSites) -> str | None:
    """A round value that many share, far from the rest of the pool's values."""
    bins = column.pooled.distribution.bins
    if "numbers" not in column.pooled.kinds:
        return None
    for value in sorted({low for low, high, _ in bins if low == high and low in STAND_INS}):
        rest = Distribution(item for item in bins if (item.low, item.high) != (value, value))
        low, high = rest.quantile(0.25), rest.quantile(0.75)
        if low is None or high is None or low.value == high.value:
            continue
        if max(low.value - value, value - high.value) > 2.5 * (high.value - low.value):
            sites = [
                site
                for site, own in column.sites.items()
                if any(item[:2] == (value, value) for item in own.distribution.bins)
            ]
            return (
                f"{column.name!r} is often {value:g} at {_listed(sites)}, while its other values "
                f"are mostly {low.value:.3g} to {high.value:.3g}. If {value:g} means missing, make "
                f"it NaN {_how(column)}"
            )
    return None


def _how(column: ColumnAtSites) -> str:
    return "with Data(prepare=...)" if column.in_table else "at the site"


def _by_sites(sites_of: Mapping[str, Sequence[str]]) -> dict[tuple[str, ...], list[str]]:
    grouped: dict[tuple[str, ...], list[str]] = {}
    for name, sites in sites_of.items():
        if sites:
            grouped.setdefault(tuple(sites), []).append(name)
    return grouped


def _listed(names: Iterable[str]) -> str:
    return first_few(map(repr, names), MOST_NAMED)
