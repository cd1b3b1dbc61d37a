"""A site's `Data` as part of its job's JSON, and back."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.description import (
    Data,
    Recipe,
    assembled,
    checked_relabelling,
    parts_of,
    recipe_of,
    relabelling_of,
)
from endpoint_functions.data.preprocessor import Json
from endpoint_functions.data.sources.request import RULES
from endpoint_functions.data.splits.split import MOST_PARTS, Fold, Split


def data_to_json(clients: Sequence[Data], encode: Callable[[Any], Any]) -> Json:
    """Each recipe and split once, and neighbouring parts of one split as one entry.

    `encode` turns a source, a test source or an option's value into JSON.
    """
    recipes = {recipe_of(data).key: recipe_of(data) for data in clients}
    recipe_numbers = {key: number for number, key in enumerate(recipes)}
    split_numbers: dict[Split, int] = {}

    def family(data: Data) -> tuple[object, ...]:
        if not parts_of(data):
            return (object(),)  # unsplit data is always an entry of its own
        return recipe_of(data).key, relabelling_of(data), parts_of(data)[:-1], parts_of(data)[-1][0]

    entries = []
    for _, group in groupby(clients, family):
        siblings = list(group)
        first = siblings[0]
        relabel, splits = relabelling_of(first), [split for split, _ in parts_of(first)]
        entry: Json = {
            "recipe": recipe_numbers[recipe_of(first).key],
            "relabel": relabel if isinstance(relabel, int) else list(relabel),
            "splits": [split_numbers.setdefault(split, len(split_numbers)) for split in splits],
        }
        if splits:
            entry["outer"] = [index for _, index in parts_of(first)[:-1]]
            entry["parts"] = _as_range([parts_of(data)[-1][1] for data in siblings])
        entries.append(entry)
    return {
        "recipes": [_recipe_to_json(recipe, encode) for recipe in recipes.values()],
        "splits": [[split.n, split.by, split.seed] for split in split_numbers],
        "clients": entries,
    }


def data_from_json(value: Json, decode: Callable[[Any], Any]) -> list[Data]:
    """What `data_to_json` was given, checked as `Data` and `Data.split` check their arguments."""
    try:
        splits = dict(enumerate(Split.parse(*split) for split in value["splits"]))
        recipes = dict(enumerate(_recipe_from_json(recipe, decode) for recipe in value["recipes"]))
        clients: list[Data] = []
        for entry in value["clients"]:
            recipe, relabel = recipes[entry["recipe"]], checked_relabelling(entry["relabel"])
            if not entry["splits"]:
                clients.append(assembled(recipe, (), relabel))
                continue
            *outer_splits, last = (splits[number] for number in entry["splits"])
            outer = tuple(_part(*pair) for pair in zip(outer_splits, entry["outer"], strict=True))
            parts = entry["parts"]
            indices = range(*parts["range"]) if isinstance(parts, dict) else parts
            if len(clients) + len(indices) > MOST_PARTS:
                raise ValueError(f"there are over {MOST_PARTS:,} clients")
            clients += [assembled(recipe, (*outer, _part(last, i)), relabel) for i in indices]
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise FedspanError(
            f"the description of the data is malformed ({error!r}). Use the same version of "
            "fedspan on both sides."
        ) from error
    return clients


def _recipe_to_json(recipe: Recipe, encode: Callable[[Any], Any]) -> Json:
    optional = {
        "validation": recipe.validation,
        "fold": recipe.fold,
        "renames": encode(recipe.renames),
        "seed": recipe.seed,
        "rules": recipe.rules != RULES and recipe.rules,
    }
    return {
        "source": encode(recipe.source),
        "root": recipe.root,
        "test": encode(recipe.test),
        "holdout": recipe.holdout,
        "group": recipe.group,
        "options": {name: encode(value) for name, value in recipe.options.items()},
        "token": recipe.token,
    } | {name: value for name, value in optional.items() if value}


def _recipe_from_json(value: Json, decode: Callable[[Any], Any]) -> Recipe:
    root, group, token = value["root"], value["group"], value["token"]
    if not (isinstance(root, str | None) and isinstance(group, str | None)):
        raise TypeError("root and group must be text")
    if not isinstance(token, str):
        raise TypeError("a recipe's token must be text")
    checked = Data(
        decode(value["source"]),
        root=root,
        test=decode(value["test"]),
        holdout=value["holdout"],
        validation=value.get("validation", 0.0),
        relabel=decode(value.get("renames")) or 0,
        group=group,
        **{name: decode(option) for name, option in value["options"].items()},
    )
    fold = Fold.parse(*value["fold"]) if "fold" in value else None
    seed, rules = int(value.get("seed", 0)), value.get("rules", RULES)
    if rules not in range(1, RULES + 1):
        raise ValueError("its rules for reading are unknown")
    return replace(recipe_of(checked), token=token, fold=fold, seed=seed, rules=rules)


def _as_range(indices: list[int]) -> list[int] | Json:
    """Evenly spaced numbers as the arguments of `range`, and others as they are."""
    if len(indices) > 2 and indices[1] != indices[0]:
        step = indices[1] - indices[0]
        spaced = range(indices[0], indices[0] + step * len(indices), step)
        if indices == list(spaced):
            return {"range": [spaced.start, spaced.stop, step]}
    return indices


def _part(split: Split, index: object) -> tuple[Split, int]:
    if type(index) is not int or not 0 <= index < split.n:
        raise ValueError(f"{split} has no part {index!r}")
    return split, index
