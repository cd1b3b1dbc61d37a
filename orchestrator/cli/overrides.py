"""Laying the command's flags over an experiment's table."""

import copy
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.named import lookup as named
from orchestrator.cli.options import Flags
from orchestrator.endpoints.records import RECORDS
from orchestrator.experiment.schema import as_sources, as_table, parse
from orchestrator.shipping import is_reference

DEMO = {"data": "digits", "rounds": 15, "training": {"lr": 0.1, "batch_size": 8}}
CLIENTS_WITHOUT_A_FILE = 10
LOCAL_SITE = "local"


def apply(flags: Flags, file: dict[str, Any] | None, directory: Path) -> dict[str, Any]:
    """`file` is the table of an experiment file in `directory`, if there is one."""
    table: dict[str, Any] = {}
    if file is not None:
        table = copy.deepcopy(file)
    elif not flags.data:
        table = copy.deepcopy(DEMO)
    table.setdefault("sites", [{"name": LOCAL_SITE}])
    parse(table)  # so that what follows can trust its shape
    if flags.endpoints or flags.ssh:
        table["sites"] = [
            *_sites_at("endpoint", flags.endpoints or (), table["sites"]),
            *_sites_at("ssh", flags.ssh or (), table["sites"]),
        ]
    logins = [site for site in table["sites"] if "ssh" in site]
    if flags.python is not None and not logins:
        raise FedspanError("--python is the command on another machine. Add --ssh")
    for site in logins:
        site |= _given(flags, "python")
    local = not (logins or any(site.get("endpoint") for site in table["sites"]))
    _apply_data(flags, table, directory, local=local)
    if file is None and len(table["data"]) == 1:
        shared = table["data"][0]
        # A path at each machine is that site's own data, and a share of it would waste the rest.
        if local or named.knows(shared["source"]):
            shared.setdefault("clients", max(CLIENTS_WITHOUT_A_FILE, len(table["sites"])))
    for key in ("model", "objective", "algorithm"):
        if (name := getattr(flags, key)) is not None:
            name = _from_here(name, directory, is_path=False)
            if as_table(table.get(key, ""), "name")["name"].casefold() != name.casefold():
                table[key] = name  # the old name's options go with it
    table |= _given(flags, "rounds", "compression", "secure_sum", "seed")
    training = table.setdefault("training", {})
    training |= _given(flags, "epochs", "batch_size", "lr")
    if flags.epochs is not None:
        training.pop("steps", None)
        training.pop("seconds", None)
    for assignment in flags.assignments or ():
        assign(table, assignment)
    return table


def _given(flags: Flags, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(flags, name)) is not None}


def _sites_at(
    way: str, places: Sequence[str], described: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """`way` is "endpoint" or "ssh". A place that the file describes keeps its settings."""
    known = {site[key]: site for site in described if way in site for key in ("name", way)}
    sites = []
    for place in places:
        site = {"name": place, way: place}
        is_registered = way == "endpoint" and place in RECORDS.names()
        options = RECORDS.read(place).options if is_registered else None
        if options and options.identity:
            site["identity"] = options.identity
        sites.append(known.get(place, site))
    return sites


def _apply_data(flags: Flags, table: dict[str, Any], directory: Path, *, local: bool) -> None:
    holders = [holder for holder in (table, *table["sites"]) if "data" in holder]
    for holder in holders:
        holder["data"] = as_sources(holder["data"])
    if flags.data:
        _check_pairing(len(flags.data), len(table["sites"]))
        shared = table.get("data", [])
        options = shared[0] if len(shared) == 1 else {}
        paths = (_from_here(s, directory, is_path=local and not named.knows(s)) for s in flags.data)
        table["data"] = [{**options, "source": path} for path in paths]
        for site in table["sites"]:
            site.pop("data", None)
        holders = [table]
    everywhere = _given(flags, "label")
    if flags.root:
        root, *others = dict.fromkeys(flags.root)
        if others:
            raise FedspanError(
                "--root is one folder for all sites. Give each site its own with `fedspan endpoint "
                "register NAME --data-root DIR`, or under [[sites]] in an experiment file"
            )
        everywhere["root"] = str(Path(root).expanduser().absolute()) if local else root
    for holder in holders:
        for source in holder["data"]:
            source |= everywhere
    if split := _given(flags, "clients", "partition"):
        if len(table.get("data", ())) != 1:
            flag = next(iter(split))
            raise FedspanError(
                f"--{flag} divides one [data] table, and this experiment has not just "
                f"one. Add --data, or set {flag} in each site's data"
            )
        scheme, _, file = split.get("partition", "").partition(":")
        if scheme == "mapping":
            split["partition"] = f"mapping:{_from_here(file, directory, is_path=local)}"
        table["data"][0] |= split


def _check_pairing(sources: int, sites: int) -> None:
    if sources > 1 and sites > 1 and sources != sites:
        raise FedspanError(
            f"--data is given {sources} times for {sites} sites. Give it once for all of them, "
            "or once for each, in their order"
        )


def _from_here(value: str, directory: Path, *, is_path: bool) -> str:
    """A path in a flag starts where it was typed, not where the experiment file is."""
    if directory == Path.cwd():
        return value
    if is_reference(value) or (is_path and Path(value).exists()):
        return str(Path(value).expanduser().absolute())
    return value


def assign(table: dict[str, Any], assignment: str) -> None:
    """Carry out `--set training.momentum=0.9`. A value that is not TOML is text."""
    path, equals, text = (part.strip() for part in assignment.partition("="))
    if not (path and equals):
        raise FedspanError(
            f"--set takes KEY=VALUE, such as training.momentum=0.9, not {assignment!r}"
        )
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    *parents, last = path.split(".")
    place: Any = table
    for step in parents:
        place, key = _locate(place, step, path)
        inner = place[key] if isinstance(key, int) else place.get(key, {})
        short_for = "source" if isinstance(key, int) or key in ("data", "test") else "name"
        place[key] = as_table(inner, short_for)
        place = place[key]
    place, key = _locate(place, last, path)
    place[key] = value


def _locate(place: Any, step: str, path: str) -> tuple[Any, int | str]:
    """A list's entries go by number or by name, and the only entry of a list needs neither."""
    if isinstance(place, dict):
        return place, step
    if isinstance(place, list):
        for index, entry in enumerate(place):
            if step == str(index) or (isinstance(entry, dict) and entry.get("name") == step):
                return place, index
        if len(place) == 1 and isinstance(place[0], dict) and not step.isdigit():
            return place[0], step
    raise FedspanError(
        f"--set {path}: there is no {step!r} at that place. A site goes by its name, or by its "
        "number from 0, as in sites.0.workers"
    )
