"""Labels that are names of folders or boxes, and say that the label is missing."""

from typing import Any

from endpoint_functions.data.sources.names import MISSING
from endpoint_functions.data.sources.request import Request
from endpoint_functions.data.targets.fields import NamedTargets


def refuse_missing(labels: NamedTargets[Any], whose: str, request: Request) -> None:
    """A script that sorts samples by their label makes such names for those that have none."""
    undeclared = set(labels.names.names) - set(request.listed("classes"))
    if found := MISSING.intersection(name.lower() for name in undeclared):
        labels.refusal = (
            f"{whose} name is {min(found)!r}, which means that the label is missing. Label or "
            "remove those samples. If that word is a class, list the classes in "
            "Data(classes=[...])."
        )
