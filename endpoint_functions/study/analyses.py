"""An analysis: what a researcher asks for, a study names, and a site compares with its study."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

Name = Annotated[str, Field(min_length=1, max_length=200)]
Family = Literal["linear", "logistic", "poisson", "cox"]
MOST_COEFFICIENTS = 200
MOST_ANSWERS = 100
"""Of a locked site, for each analysis. A regression takes about eight."""
NOT_PRIVATE = (
    "an analysis gives exact figures, to which no noise can be added, so a study with differential "
    "privacy has none. Write another study for it, without privacy"
)


class Analysis(BaseModel, extra="forbid", strict=True, frozen=True):
    method: Literal["regress", "survival", "describe", "evaluate"]
    family: Family | None = None
    terms: Annotated[list[Name], Field(max_length=MOST_COEFFICIENTS)] | None = None
    reference: dict[Name, Name] = {}
    by: Name | None = None

    def __str__(self) -> str:
        if self.method != "regress":
            subjects = {"survival": "survival curves", "describe": "a description"}
            subject = subjects.get(self.method, "an evaluation of the model")
            return f"{subject} for each value of {self.by!r}" if self.by else subject
        terms = "every column" if self.terms is None else ", ".join(map(repr, self.terms))
        levels = [f"{level!r} for {name!r}" for name, level in self.reference.items()]
        against = f", with the reference {' and '.join(levels)}" if levels else ""
        family = {"cox": "Cox", "poisson": "Poisson"}.get(self.family or "", self.family)
        return f"a {family} regression on {terms or 'no column'}{against}"
