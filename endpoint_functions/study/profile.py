"""What a site's operator is shown of its data at approval. No more of it leaves without noise."""

from typing import Literal

from pydantic import JsonValue

from endpoint_functions.study.terms import Closed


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
    sizes: dict[str, Size]
    """Of "train", "validation" and "test". A part that is too small to be measured has none."""
    columns: dict[str, str]
    """A table's inputs, each with its kind."""
    categories: dict[str, list[str]]
    classes: list[str]
    words: list[str]
    answers: dict[str, JsonValue]
    """By kind of task, what the site says of its data."""
