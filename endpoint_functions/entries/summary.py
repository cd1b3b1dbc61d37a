"""A survey's summary as an entry. `data/survey/summaries.py` describes its sections.

Its names leave by site. Its numbers are those under "add" and "moments", and each is found by its
*path*: its side, its section, and its names there.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.entries import Entry, Peers, SmallCells
from endpoint_functions.secure.fixed_point import TALLIES, from_powers, from_wide, powers, to_wide
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.tensors import Tensors

Path = tuple[str, ...]
_NOTHING: dict[str, Any] = {"add": 0, "moments": [0, 0.0, 0.0]}
_STAND_INS = _NOTHING | {"add": 10**6}
"""In an outline. A name is there as it is common enough, so a schema must not find it rare."""
_REFUSED = (
    "has labels that cannot be used, for a reason whose text stays at a locked site. Ask its "
    "operator to read it with `fedspan endpoint logs NAME`"
)


class Summary(Entry):
    is_summed = True

    def limited(self, value: Json, limit: SmallCells) -> Json:
        """Rare categories and classes are not in it: their fields knew the limit."""
        summary = copy.deepcopy(value)
        for side in summary.values():
            if "refused" in side:
                limit.keep_back(list(side["refused"]))
                side["refused"] = {_REFUSED: 1}
            if "add" in side:
                side["add"] = _without_rare(side["add"], limit.min_count)
        for path, (count, _, _) in _numbers(summary, "moments"):
            if count < limit.min_count:
                _put(summary, path, _NOTHING["moments"])
        return summary

    def outline(self, value: Json) -> Json:
        """Names are sorted, as any other order could rank them. Settings keep theirs."""
        blank = {
            side: {name: part if name == "same" else _sorted(part) for name, part in own.items()}
            for side, own in value.items()
        }
        for section, stand_in in _STAND_INS.items():
            for path, _ in _numbers(blank, section):
                _put(blank, path, stand_in)
        return blank

    def wanted(self, outlines: Mapping[str, Json]) -> Json | None:
        """By section, the paths that any site has."""
        paths = {
            section: sorted({p for own in outlines.values() for p, _ in _numbers(own, section)})
            for section in _NOTHING
        }
        return paths if any(paths.values()) else None

    def encode(self, value: Json, wanted: Json, peers: Peers) -> dict[str, Tensor]:
        own: dict[Path, Any] = dict(_numbers(value, "add") + _numbers(value, "moments"))
        added = [own.get(tuple(path), 0) for path in wanted["add"]]
        triples = [own.get(tuple(path), (0, 0, 0)) for path in wanted["moments"]]
        counts, sums = torch.tensor(added, dtype=torch.float64), (powers(*t) for t in triples)
        return {
            "add": TALLIES.addend(counts, len(peers.all), "a count of its data"),
            "moments": to_wide(
                (n for three in sums for n in three), "a sum of squares of its data"
            ),
        }

    def decode(self, totals: Tensors, wanted: Json) -> Json:
        """A summary that has only numbers."""
        sums, total = from_wide(totals["moments"]), dict[str, Any]()
        for path, count in zip(wanted["add"], TALLIES.decode(totals["add"]).tolist(), strict=True):
            _put(total, path, count)
        for place, path in enumerate(wanted["moments"]):
            _put(total, path, from_powers(*sums[3 * place : 3 * place + 3]))
        return total


def with_total(summaries: Sequence[Json], total: Json) -> list[Json]:
    """Summaries that merge to `total`, and still say which site has which names."""
    summaries = copy.deepcopy(list(summaries))
    for section, nothing in _NOTHING.items():
        numbers = dict(_numbers(total, section))
        for summary in summaries:
            for path, _ in _numbers(summary, section):
                _put(summary, path, numbers.pop(path, nothing))
    return summaries


def _without_rare(added: Json, min_count: int) -> Json:
    """Words and images' sizes. The commonest size stays even so, as the model needs one."""
    sizes = {name: count for name, count in added.items() if re.fullmatch(r"\d+x\d+", name)}
    rest = {name: value for name, value in added.items() if name not in sizes}
    if "words" in rest:
        rest["words"] = {word: n for word, n in rest["words"].items() if n >= min_count}
    common = {size: count for size, count in sizes.items() if count >= min_count}
    if sizes and not common:
        common = {max(sizes, key=lambda size: sizes[size]): min_count}
    return rest | common


def _numbers(summary: Json, section: str) -> list[tuple[Path, Any]]:
    def walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if not isinstance(value, dict):
            yield path, value
            return
        for name, inner in value.items():
            yield from walk(inner, (*path, name))

    sides = summary.items()
    return [leaf for side, own in sides for leaf in walk(own.get(section, {}), (side, section))]


def _put(summary: Json, path: Sequence[str], value: Any) -> None:
    for name in path[:-1]:
        summary = summary.setdefault(name, {})
    summary[path[-1]] = copy.copy(value)


def _sorted(value: Any) -> Any:
    return {n: _sorted(value[n]) for n in sorted(value)} if isinstance(value, dict) else value
