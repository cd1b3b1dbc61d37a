"""The last part of a check: whether the sites' data means the same."""

from collections.abc import Mapping
from typing import Any

from orchestrator.check.differences import differences, other_categories
from orchestrator.check.table import Findings
from orchestrator.describe.queries import describing, figures_by_site, limit_for
from orchestrator.describe.summary import by_column
from orchestrator.describe.warnings import MOST_OF_A_KIND, warnings_of
from orchestrator.session.session import Session
from orchestrator.support.formatting import printable

MOST_SAMPLES = 500
"""Of each source that is not a table. A check should not decode every image."""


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
