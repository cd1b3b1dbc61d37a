"""The entries of analyses: a model's outline, survival curves, groups, and a function's sum."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import Tensor

from endpoint_functions.common.errors import FedspanError, RefusalError
from endpoint_functions.entries import Entry, Peers
from endpoint_functions.entries.columns import (
    Columns,
    Described,
    categories_in,
    check_named,
    tallied,
)
from endpoint_functions.entries.sums import Sums
from endpoint_functions.secure.masks import under
from endpoint_functions.statistics.figures import SiteFigures
from endpoint_functions.statistics.survival import FollowUp
from endpoint_functions.statistics.variables import joined, place_among
from endpoint_functions.wire.messages import Json, parse
from endpoint_functions.wire.replies import Text
from endpoint_functions.wire.tensors import Tensors

_SUMS, _COLUMNS = Sums(""), Columns("")
_Grids = dict[Text, list[Annotated[float, Field(ge=0, le=1e39)]]]


@dataclass(frozen=True)
class Curves:
    """As the orchestrator has them. An outline has no sums."""

    grids: _Grids
    sits_out: bool = False
    sums: Any = None


class LifeTables(Entry):
    """Its value at a site is a `FollowUp`.

    A group's grid is that of the one site that can cut it finest, which vouches for it. So however
    little the others add, no interval of the total has only a few events.
    """

    is_summed = True

    def write(self, value: FollowUp) -> Json:
        return self.outline(value) | {"sums": value.grids and _SUMS.write(value.sums(value.grids))}

    def read(self, sent: Any) -> Curves:
        curves = parse(Curves, sent)
        return replace(curves, sums=_SUMS.read(curves.sums or {}))

    def outline(self, value: FollowUp) -> Json:
        return {"grids": value.grids, "sits_out": value.sits_out}

    def wanted(self, outlines: Mapping[str, Curves]) -> list[Any] | None:
        groups, finest = joined(list(own.grids) for own in outlines.values()), {}
        offers = [(key, *offer) for key, own in outlines.items() for offer in own.grids.items()]
        for key, name, grid in sorted(offers, key=lambda offer: (len(offer[2]), offer[2][-1:])):
            finest[groups[place_among(groups, name)]] = [key, grid]
        return [[name, *finest[name]] for name in groups] or None

    def encode(self, value: FollowUp, wanted: list[Any], peers: Peers) -> dict[str, Tensor]:
        offered = [*value.grids.values(), None]
        for name, key, grid in wanted:
            is_own = offered[place_among(list(value.grids), name)] == grid
            if key not in peers.all or (key == peers.own and not is_own):
                raise RefusalError("it was asked to count at times that no site has offered")
        return _SUMS.encode(value.sums({name: grid for name, _, grid in wanted}), None, peers)

    def decode(self, totals: Tensors, wanted: list[Any]) -> Curves:
        return Curves({name: grid for name, _, grid in wanted}, sums=_SUMS.decode(totals, None))


class ColumnsByGroup(Entry):
    """Its value at a site is a column's name and a `Described`. It leaves as figures by group.

    Groups and categories are named by whole sites, so one that is small here still adds to the
    total. The outline is the whole site's, under the column's name.
    """

    is_summed = True

    def write(self, value: tuple[str, Described]) -> Json:
        by, whole = value
        groups = list(self.outline(value)[by]["columns"][by]["categories"])
        parts = {group: whole.store.where(by, group, groups) for group in groups}
        return {group: _COLUMNS.write(replace(whole, store=parts[group])) for group in groups}

    def read(self, sent: Any) -> dict[str, SiteFigures]:
        return {name: _COLUMNS.read(own) for name, own in parse(dict[Text, Any], sent).items()}

    def outline(self, value: tuple[str, Described]) -> Json:
        return {value[0]: _COLUMNS.outline(value[1])}

    def wanted(self, outlines: Mapping[str, Json]) -> Json | None:
        (by,) = {name for own in outlines.values() for name in own}
        whole = _COLUMNS.wanted({key: own[by] for key, own in outlines.items()})
        groups = categories_in(whole, by) if whole else []
        return {**(whole or {}), "groups": {group: {} for group in groups}} if groups else None

    def encode(self, value: tuple[str, Described], wanted: Json, peers: Peers) -> dict[str, Tensor]:
        by, whole = value
        check_named(whole, wanted, peers)
        integers: dict[str, Tensor] = {}
        groups = categories_in(wanted, by)
        for prefix, group, own in _by_group(wanted):
            if group not in groups:
                raise RefusalError("it was asked to describe a group that no site has named")
            tallies = tallied(whole.store.where(by, group, groups), own)
            integers |= {prefix + name: tensor for name, tensor in tallies.items()}
        return integers

    def decode(self, totals: Tensors, wanted: Json) -> dict[str, SiteFigures]:
        return {
            g: _COLUMNS.decode(under(prefix, totals), own) for prefix, g, own in _by_group(wanted)
        }

    def finer(self, totals: Tensors, wanted: Json) -> Json | None:
        grids = {
            group: (_COLUMNS.finer(under(prefix, totals), own) or own)["grids"]
            for prefix, group, own in _by_group(wanted)
        }
        return None if grids == wanted["groups"] else wanted | {"groups": grids}


def _by_group(wanted: Json) -> Iterator[tuple[str, str, Json]]:
    for number, (group, grids) in enumerate(wanted["groups"].items()):
        yield f"{number}/", group, wanted | {"grids": grids}


def leaves(value: Any, path: Sequence[Any] = ()) -> dict[str, Any]:
    """What a function returned, for a `Sums` entry: each number or array under its place."""
    value = value.to_dict() if hasattr(value, "to_dict") else value  # from pandas
    if isinstance(value, dict | list | tuple):
        kind = next(kind.__name__ for kind in (dict, list, tuple) if isinstance(value, kind))
        found: dict[str, Any] = {}
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            found |= leaves(item, [*path, [kind, _plain(key)]])
        return found
    numbers = np.array(
        value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value
    )
    if numbers.dtype.kind not in "biuf":
        raise FedspanError(
            f"the result holds a {type(value).__name__}, which cannot be added up. Under "
            "secure_sum, return numbers, arrays and tensors, or lists and dicts of them"
        )
    return {json.dumps([*path, isinstance(value, Tensor)]): numbers.astype(float)}


def _plain(key: Any) -> Any:
    if isinstance(key, tuple):  # as from a groupby of several columns
        return list(map(_plain, key))
    plain = key.item() if isinstance(key, np.generic) else key
    if not isinstance(plain, str | int | float):
        raise FedspanError(
            f"under secure_sum, a result's keys are texts, numbers or tuples of them, and one is "
            f"of the type {type(key).__name__}. Make it text, as with astype(str)"
        )
    return int(plain) if isinstance(plain, float) and plain.is_integer() else plain


def assembled(totals: Mapping[str, Tensor]) -> Any:
    """The reverse of `leaves`."""

    def built(items: list[tuple[list[Any], Tensor]]) -> Any:
        if all(len(path) == 1 for path, _ in items):
            (([is_tensor], total),) = items
            return total if is_tensor else total.numpy() if total.ndim else float(total)
        (kind,), parts = {path[0][0] for path, _ in items}, dict[Any, Any]()
        for ((_, key), *rest), total in items:
            parts.setdefault(tuple(key) if isinstance(key, list) else key, []).append((rest, total))
        if kind == "dict":
            return {key: built(own) for key, own in parts.items()}
        return (tuple if kind == "tuple" else list)(built(parts[key]) for key in sorted(parts))

    try:
        return (
            built([(json.loads(name), total) for name, total in totals.items()]) if totals else {}
        )
    except (LookupError, RecursionError, TypeError, ValueError):
        raise FedspanError(
            "the sites' results differ in form, so they cannot be added up. Return the same "
            "kinds of value at every site"
        ) from None
