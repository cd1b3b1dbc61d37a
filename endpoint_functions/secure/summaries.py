"""A survey's summary in two parts: an outline that leaves by site, and numbers that are summed.

`data.survey.summaries` has the form. The numbers are those under "add" and "moments", and each
is found by its *path*: its side, its section, and its names there.
"""

import copy
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.secure.fixed_point import TALLIES, OutOfRangeError, from_wide, to_wide
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.tensors import Spec, Tensors

Path = tuple[str, ...]
_STAND_INS: Json = {"add": 1, "moments": [0, 0.0, 0.0]}
_ROUNDING = Fraction(1, 2**230)


def outline(summary: Json, count: int = 1) -> Json:
    """`count` stands for every count. Names are sorted, as any other order could rank them."""
    blank: Json = _sorted(summary)
    for section, stand_in in {**_STAND_INS, "add": count}.items():
        for path, _ in _numbers(blank, section):
            _put(blank, path, copy.copy(stand_in))
    return blank


def paths_in(outlines: Sequence[Json]) -> dict[str, list[Path]]:
    """By section, the paths that any site has."""
    return {
        section: sorted({path for own in outlines for path, _ in _numbers(own, section)})
        for section in _STAND_INS
    }


def layout(paths: Json) -> dict[str, Spec]:
    return {name: Spec(tuple(t.shape), t.dtype) for name, t in encode({}, paths, 1).items()}


def encode(summary: Json, paths: Json, sites: int) -> dict[str, Tensor]:
    """Moments go as exact sums of powers, so that a mean far from zero costs no digits."""
    counts, triples = dict(_numbers(summary, "add")), dict(_numbers(summary, "moments"))
    added = torch.tensor([counts.get(tuple(path), 0) for path in paths["add"]], dtype=torch.float64)
    if not TALLIES.holds(added, sites):
        raise OutOfRangeError("a count of its data", TALLIES.limit / sites, "Use less data")
    powers: list[Fraction] = []
    for path in paths["moments"]:
        weight, mean, variance = map(Fraction, triples.get(tuple(path), (0, 0, 0)))
        powers += [weight, weight * mean, weight * (variance + mean * mean)]
    return {
        "add": TALLIES.encode(added),
        "moments": to_wide(powers, "a sum of squares of its data"),
    }


def with_totals(outlines: Sequence[Json], paths: Json, totals: Tensors) -> list[Json]:
    """Summaries that merge as the true ones would: the first site with a path has its total."""
    powers = from_wide(totals["moments"])
    pooled: dict[Path, Any] = dict(
        zip(paths["add"], TALLIES.decode(totals["add"]).tolist(), strict=True)
    )
    for place, path in enumerate(paths["moments"]):
        pooled[path] = _moments(*powers[3 * place : 3 * place + 3])
    summaries = copy.deepcopy(list(outlines))
    for summary in summaries:
        for section, nothing in (("add", 0), ("moments", _STAND_INS["moments"])):
            for path, _ in _numbers(summary, section):
                _put(summary, path, pooled.pop(path, nothing))
    return summaries


def _moments(weight: Fraction, total: Fraction, squares: Fraction) -> list[float]:
    if weight <= 0:
        return [0, 0.0, 0.0]
    mean = total / weight
    # Each site rounded its sums, which must not pass for the spread of a constant.
    variance = squares / weight - mean * mean
    return [float(weight), float(mean), float(variance) if variance > _ROUNDING else 0.0]


def _numbers(summary: Json, section: str) -> list[tuple[Path, Any]]:
    def walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if not isinstance(value, dict):
            yield path, value
            return
        for name, inner in value.items():
            yield from walk(inner, (*path, name))

    sides = summary.items()
    return [leaf for side, own in sides for leaf in walk(own.get(section, {}), (side, section))]


def _put(summary: Json, path: Path, value: Any) -> None:
    for name in path[:-1]:
        summary = summary[name]
    summary[path[-1]] = value


def _sorted(summary: Json) -> Json:
    """A copy. The sides keep their order, and "same" holds settings, whose order may matter."""

    def ordered(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: ordered(value[name]) for name in sorted(value)}

    return {
        side: {name: part if name == "same" else ordered(part) for name, part in own.items()}
        for side, own in summary.items()
    }
