"""What differs between two studies, or between a request and its study, in words."""

from collections.abc import Mapping
from typing import Any

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.common.text import printable
from endpoint_functions.study.terms import Study
from endpoint_functions.study.values import shown

ASK_FOR_APPROVAL = (
    "Keep to the approved study, or make a new one with `fedspan study write` and ask the site to "
    "approve it"
)
MOST_LISTED = 10


def differences(approved: Mapping[str, Any], asked: Mapping[str, Any]) -> list[str]:
    """A term that one side lacks is at its default there."""

    if isinstance(approved.get("privacy"), dict) and isinstance(asked.get("privacy"), dict):
        approved, asked = _by_field(approved, "privacy"), _by_field(asked, "privacy")

    def said(terms: Mapping[str, Any], name: str) -> str:
        return printable(shown(terms[name]), 300) if name in terms else "not set"

    return [
        f"{printable(name, 200)} is {said(asked, name)}, and was approved as {said(approved, name)}"
        for name in {**approved, **asked}
        if approved.get(name) != asked.get(name)
    ]


def _by_field(terms: Mapping[str, Any], table: str) -> dict[str, Any]:
    fields = {f"{table}.{name}": value for name, value in terms[table].items()}
    return {name: value for name, value in terms.items() if name != table} | fields


def between_studies(approved: Study, other: Study) -> list[str]:
    found = differences(_terms(approved), _terms(other))
    for path in sorted({*approved.files, *other.files}):
        if path not in approved.files:
            found.append(f"the file {path} is new")
        elif path not in other.files:
            found.append(f"the file {path} is gone")
        elif approved.files[path] != other.files[path]:
            found.append(f"the file {path} was edited")
    if not found and approved.code != other.code:
        found.append("a number is written in another way, as 3.0 for 3")
    return found


def refusal_of(found: list[str], code: str) -> RefusalError:
    listed = "; ".join(found[:MOST_LISTED])
    if len(found) > MOST_LISTED:
        listed += f"; and {len(found) - MOST_LISTED} more"
    return RefusalError(
        f"it refuses what differs from its approved study {code}: {listed}. {ASK_FOR_APPROVAL}"
    )


def _terms(study: Study) -> dict[str, Any]:
    terms = study.model_dump(exclude={"files", "sites", "training", "architecture"})
    terms |= {f"training.{name}": value for name, value in study.training.items()}
    terms |= {f"the model's {name}": value for name, value in study.architecture.items()}
    terms |= {"analyses": list(map(str, study.analyses)), "has_model": study.has_model}
    terms["sites"] = [site.name for site in study.sites]
    for site in study.sites:
        own = site.model_dump(exclude={"name", "data", "training"})
        own |= {f"data.{name}": value for name, value in site.data.items()}
        own |= {f"training.{name}": value for name, value in site.training.items()}
        terms |= {f"{name} at {site.name!r}": value for name, value in own.items()}
    return terms
