"""What a site's operator is shown of its data at approval. No more of it leaves without noise."""

from typing import Any, Literal

from endpoint_functions.study.terms import Closed

PARTS = ("train", "validation", "test")


class Size(Closed, frozen=True):
    samples: int
    patients: int
    """The groups where the data has them, and otherwise the samples."""


class Profile(Closed, frozen=True):
    """It stays as it is while few patients change, so that no two profiles tell of one of them.

    Its sizes therefore stand for the data's own wherever those would show.
    """

    format: Literal[1] = 1
    id: str
    """Random. The researcher has it in place of the data's fingerprint."""
    reading: str
    """A hash of all in a study that decides which rows are read, and which are held out."""
    min_count: int
    min_rows: int
    """So many rows are those of at least `min_count` patients."""
    sizes: dict[str, Size]
    """A part that is too small to be measured has none."""
    columns: dict[str, str]
    """A table's inputs, each with its kind."""
    categories: dict[str, list[str]]
    classes: list[str]
    words: list[str]
    answers: dict[str, dict[str, Any]]
    """By kind of task, the entries of its reply."""
    notices: list[str]
    """Those of the survey."""

    def samples_in(self, part: str) -> int:
        return sum(size.samples for name, size in self.sizes.items() if part in (name, "all"))
