"""The last part of a check: what differs between sites without stopping a run."""

import platform
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from orchestrator.check.row import Row
from orchestrator.check.table import Findings
from orchestrator.describe.queries import describing, figures_by_site, limit_for
from orchestrator.describe.summary import by_column
from orchestrator.describe.warnings import MOST_OF_A_KIND, warnings_of
from orchestrator.session.session import Session
from orchestrator.support.formatting import first_few, printable

MOST_SAMPLES = 500
"""Of each source that is not a table. A check should not decode every image."""
MOST_NAMED = 5


def _release(version: str | None) -> str | None:
    return version and ".".join(version.split(".")[:2])


# What is compared, how it is read from a row, and what to do about a difference.
_COMPARED: list[tuple[str, Callable[[Row], str | None], str]] = [
    (
        "torch differs",
        lambda row: _release(row.torch),
        "Weights cross between versions, but a model of your own must work in each",
    ),
    (
        "devices differ",
        lambda row: row.device and row.device.partition(":")[0],
        "A round waits for its slowest site: consider Training(seconds=...) or Buffered",
    ),
]
# A table's shape follows from its categories, which `other_categories` names.
_OF_SHAPES = {
    "images": "Image files are resized to one shape, which Data(size=...) can choose",
    "given": "Your own Dataset is used as it is, so the model must take each",
}


def differences(rows: Sequence[Row], kinds: Collection[str]) -> Iterator[str]:
    """`kinds` are those of the sites' inputs, as their summaries name them."""
    pythons = _grouped(rows, lambda row: _release(row.python))
    pythons.setdefault(str(_release(platform.python_version())), []).append("the orchestrator")
    if len(pythons) > 1:
        yield (
            f"Python differs: {_describe(pythons)}. Keep your own code in .py files, since code "
            "from a cell or a main script needs one version on both sides"
        )
    for what, read, advice in _COMPARED:
        if len(groups := _grouped(rows, read)) > 1:
            yield f"{what}: {_describe(groups)}. {advice}"
    shapes = _grouped(rows, lambda row: "x".join(map(str, row.shape or ())))
    if len(shapes) > 1 and (advice := next(filter(None, map(_OF_SHAPES.get, sorted(kinds))), "")):
        yield f"input shapes differ: {_describe(shapes)}. {advice}"
    classes = dict.fromkeys(name for row in rows for name in row.classes or ())
    for row in rows:
        held = set(row.classes or classes)
        if lacking := [repr(name) for name in classes if name not in held]:
            missing = first_few(lacking, MOST_NAMED)
            yield (
                f"classes differ: site {row.site!r} has no sample of {missing}. If it only "
                "spells them in another way, rename them there"
            )


def other_categories(sites: Mapping[str, Mapping[str, Collection[str]]]) -> dict[str, str]:
    """A warning for each column whose categories differ, from each site's by column."""
    warnings = {}
    for column in dict.fromkeys(column for columns in sites.values() for column in columns):
        held = {site: columns[column] for site, columns in sites.items() if columns.get(column)}
        names = dict.fromkeys(name for own in held.values() for name in own if name)
        lacking: dict[str, list[str]] = {}
        for site, own in held.items():
            if absent := [repr(name) for name in names if name not in own]:
                lacking.setdefault(first_few(absent, MOST_NAMED), []).append(repr(site))
        if lacking:
            warnings[column] = (
                f"the categories of {column!r} differ: there is no or hardly any "
                f"{_describe(lacking)}. The model has an input for every site's categories"
            )
    return warnings


def _grouped(rows: Sequence[Row], read: Callable[[Row], str | None]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for row in rows:
        if value := read(row):
            groups.setdefault(value, []).append(repr(row.site))
    return groups


def _describe(groups: dict[str, list[str]]) -> str:
    return "; ".join(
        f"{value} at {first_few(sites, MOST_NAMED)}" for value, sites in groups.items()
    )


def compare_sites(session: Session, timeout: float, findings: Findings) -> None:
    """It comes after the steps, so that a large table delays none of them."""
    surveys = {site.name: site.survey.summary for site in session.sites if site.survey}
    sides = {site: _part(own, "inputs") or _part(own, "given") for site, own in surveys.items()}
    kinds = {site: str(_part(side, "same").get("kind of data")) for site, side in sides.items()}
    findings.warnings += differences(findings.rows, set(kinds.values()))

    idle = [site for site in session.sites if site.survey and not site.maybe_busy]
    task = describing(limit_for(session), timeout, by_objective=True, most_samples=MOST_SAMPLES)
    figures = figures_by_site(session, idle, task)
    findings.doubts += warnings_of(by_column(figures), label_codes=False)
    for row in findings.rows:
        if row.site in {site.name for site in idle} - figures.keys() and not row.problems:
            row.warnings.append(
                "its values could not be compared with the other sites'. Federation.describe (or "
                "`fedspan describe`) waits longer, and names any cause"
            )

    tables = {site: _part(sides[site], "most") for site, kind in kinds.items() if kind == "table"}
    categories = {site: {name: _part(own, name) for name in own} for site, own in tables.items()}
    unsaid = [
        printable(warning)
        for column, warning in other_categories(categories).items()
        if not any(doubt.startswith(f"the categories of {column!r}") for doubt in findings.doubts)
    ]
    findings.warnings += unsaid[:MOST_OF_A_KIND]


def _part(summary: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """A summary comes from a site, and may have been refused as malformed."""
    part = summary.get(key)
    return part if isinstance(part, dict) else {}
