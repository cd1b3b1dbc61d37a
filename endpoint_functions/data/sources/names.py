"""Names of columns, classes and groups: how they are spelled, sorted and stored."""

import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from endpoint_functions.data.samples import Rows

# The spellings of a missing value, in any letter case. docs/reference/data.md lists them.
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?"})
# These are fair names for a category or a class, as in none, mild and severe.
MISSING_NUMBER = MISSING | {"none", "-", "."}
# A file has words where a DataFrame has numbers.
FLAGS = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}
TRUTH = {"false": "0", "true": "1"}
TRUTH_TWINS = TRUTH | {digit: word for word, digit in TRUTH.items()}
_STAMP = re.compile(r"(\d{4}-\d\d-\d\d)([Tt_ ])(\d\d:\d\d:\d\d)(\.\d+)?([Zz]|[-+]\d\d:\d\d)?")
_LONG_FRACTION = re.compile(r"-?[0-9]{1,8}\.[0-9]{5,25}(e-[0-9]{2})?")


def normalize_name(name: str) -> str:
    """The spelling under which names match, whatever their letter case, spacing and full stop."""
    plain = unicodedata.normalize("NFKC", name).strip().rstrip(".").casefold()
    return plain if plain.isalnum() else re.sub(r"[\s_]+", "_", plain)


def natural_order(name: str) -> tuple[bool, float, str]:
    """A sorting key that puts 2 before 10."""
    number = re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name)
    return not number, float(name) if number else 0.0, normalize_name(name)


def as_written(value: object) -> str:
    """A label or category without the traces of its saving: 1.0 and " 1,00" are 1."""
    text = " ".join(str(value).strip().strip("\0").split())
    whole = re.fullmatch(r"\+?(-?[0-9]{1,18})(?:[.,]0+)?", text)
    if whole is None:
        return unicodedata.normalize("NFC", text)
    return "0" if whole[1] == "-0" else whole[1]


def class_name(value: object) -> str:
    """One spelling for a label, so that 1, 1.0 and 01 name the same class."""
    text = as_written(value)
    return str(int(text)) if re.fullmatch(r"-?[0-9]{1,18}", text) else text


def plain_form(name: str) -> str:
    """Without what some formats add: a date's midnight, T or zeros, and a float32's last digits.

    The name may be as written, or normalized.
    """
    if stamp := _STAMP.fullmatch(name):
        day, gap, time, fraction, zone = stamp.groups("")
        time += fraction.rstrip("0").rstrip(".") + ("+00:00" if zone in ("Z", "z") else zone)
        return day if time == "00:00:00" else f"{day}{'_' if gap in 't_' else ' '}{time}"
    if _LONG_FRACTION.fullmatch(name) and float(short := np.float32(name)) == float(name):
        return repr(float(str(short)))
    return name


@dataclass(frozen=True)
class Categorical:
    """One name for each sample, stored as positions in `names`."""

    codes: Rows
    names: Sequence[str]

    @classmethod
    def of(cls, values: Iterable[str]) -> "Categorical":
        seen: dict[str, int] = {}
        codes = np.fromiter((seen.setdefault(value, len(seen)) for value in values), np.int64)
        return cls(codes, list(seen)).sorted()

    def sorted(self) -> "Categorical":
        """The same values, numbered in the order of their names."""
        names = sorted(self.names, key=lambda name: (natural_order(name), name))
        position = {name: code for code, name in enumerate(names)}
        return Categorical(
            np.array([position[name] for name in self.names], np.int64)[self.codes], names
        )

    def take(self, rows: Rows | slice) -> "Categorical":
        return Categorical(self.codes[rows], self.names)

    def numbered(self, number_of: Callable[[str], int]) -> Rows:
        """Each sample's number, asking once for each name that occurs."""
        used = np.flatnonzero(np.bincount(self.codes))
        numbers = np.zeros(len(self.names), np.int64)
        numbers[used] = [number_of(self.names[code]) for code in used.tolist()]
        return numbers[self.codes]


class CategoricalBuilder:
    """A growing `Categorical`."""

    def __init__(self) -> None:
        self.codes = array("q")
        self.seen: dict[str, int] = {}

    def extend(self, values: Iterable[str]) -> None:
        self.codes.extend(self.seen.setdefault(value, len(self.seen)) for value in values)

    def add(self, values: Categorical) -> None:
        codes = values.numbered(lambda name: self.seen.setdefault(name, len(self.seen)))
        self.codes.frombytes(codes.tobytes())

    def build(self) -> Categorical:
        return Categorical(np.frombuffer(self.codes, np.int64), list(self.seen)).sorted()
