"""The keys of an experiment and their types. Values are judged by the classes that take them."""

import datetime
import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, ValidationError

from endpoint_functions.common.errors import FedspanError, did_you_mean

FORMAT = 1

Table = dict[str, JsonValue]
Count = Annotated[int, Field(ge=1)]


class Closed(BaseModel, extra="forbid", strict=True):
    """A table that takes no keys beyond its fields."""


class Open(BaseModel, extra="allow", strict=True):
    """A table whose other keys are options for the thing that it names."""

    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.__pydantic_extra__)


class Named(Open):
    """A model, objective, algorithm or schedule."""

    name: str


class DataTable(Open):
    """One source of data, and how it is divided between clients."""

    source: str | None = None
    """A locked site names its own."""
    fold: Annotated[int, Field(ge=0)] | None = None
    folds: Count | None = None
    fold_seed: int | None = None
    clients: Count | None = None
    partition: str | None = None
    partition_seed: int | None = None
    parts: list[Annotated[int, Field(ge=0)]] | None = None


def as_table(value: Any, key: str) -> Any:
    """`model = "mlp"` is short for a table with that one key."""
    return {key: value} if isinstance(value, str) else value


def as_sources(value: Any) -> list[Any]:
    return [as_table(entry, "source") for entry in (value if isinstance(value, list) else [value])]


def _named(default: str | None = None) -> BeforeValidator:
    def complete(value: Any) -> Any:
        value = as_table(value, "name")
        return {"name": default, **value} if default and isinstance(value, dict) else value

    return BeforeValidator(complete)


DataTables = Annotated[list[DataTable], BeforeValidator(as_sources)]


class SiteTable(Closed):
    name: str
    data: DataTables = Field(default_factory=list)
    role: str | None = None
    endpoint: str | None = None
    ssh: str | None = None
    python: str | None = None
    executor: str | None = None
    identity: str | None = None
    device: str | None = None
    workers: Count | None = None
    workspace: str | None = None
    store: str | None = None
    training: Table = Field(default_factory=dict)
    endpoint_config: Table | None = None


def _as_day(value: Any) -> Any:
    return value.isoformat() if type(value) is datetime.date else value


class StudyTable(Closed):
    """What locked sites are asked to approve, beyond the experiment itself."""

    expires: Annotated[str | None, BeforeValidator(_as_day)] = None
    min_samples: Count = 20
    min_count: Count = 5
    calls: list[str] = Field(default_factory=list)


class GroupsTable(Closed):
    by: str


class SurvivalTable(Closed):
    by: str | None = None


class RegressTable(Closed):
    family: str
    terms: list[str] | None = None
    reference: dict[str, str | int | float] | None = None


_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
ANALYSES = ("describe", "regress", "survival", "evaluate")


class Experiment(Closed):
    """A whole experiment file, checked. `parse` makes one, and `building.config_of` reads it."""

    format: Count = FORMAT
    sites: list[SiteTable]
    data: DataTables = Field(default_factory=list)
    test: DataTables = Field(default_factory=list)
    model: Annotated[Named, _named()] = Named(name="mlp")
    objective: Annotated[Named, _named()] = Named(name="classification")
    algorithm: Annotated[Named, _named()] = Named(name="FedAvg")
    schedule: Annotated[Named, _named("Sync")] = Named(name="Sync")
    training: Table = Field(default_factory=dict)
    rounds: Count = 10
    evaluate_every: int = 1
    compression: str | None = None
    secure_sum: bool = False
    privacy: Table | None = None
    study: StudyTable | None = None
    describe: Annotated[list[GroupsTable], _OneOrMore] = Field(default_factory=list)
    regress: Annotated[list[RegressTable], _OneOrMore] = Field(default_factory=list)
    survival: Annotated[list[SurvivalTable], _OneOrMore] = Field(default_factory=list)
    evaluate: Annotated[list[GroupsTable], _OneOrMore] = Field(default_factory=list)
    seed: int = 0
    patience: Count | None = None
    on_round: str | None = None
    out: str | None = None


_EXPECTED = {
    "int_type": "a whole number, without quotes",
    "bool_type": "true or false, without quotes",
    "string_type": "text in quotes",
    "dict_type": "a table",
    "model_type": "a name in quotes or a table",
    "list_type": "a list",
    "invalid-json-value": "text, a number, true, false, a list or a table",
}
# The keys that are most often written in the wrong table, by their right one.
_USUAL_KEYS = {
    "training": ("epochs", "steps", "batch_size", "optimizer", "lr", "momentum", "weight_decay"),
    "privacy": ("epsilon", "delta", "clip", "noise", "unit"),
    "algorithm": ("mu", "server_lr"),
    "data": ("source", "root", "clients", "partition", "holdout", "label", "validation", "fold"),
}


def parse(table: dict[str, Any]) -> Experiment:
    if isinstance(version := table.get("format"), int) and version > FORMAT:
        raise FedspanError(
            f"it has format {version}, and this fedspan reads up to {FORMAT}. Upgrade fedspan"
        )
    try:
        return Experiment.model_validate(table)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and the misspelling says more.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    place = first["loc"]
    *parents, last = place
    key, value = _spell(place, table), first["input"]
    if first["type"] == "extra_forbidden":
        raise unknown_key(_spell(parents, table), str(last), _keys_at(parents))
    if first["type"] == "missing":
        raise FedspanError(f'{key} is missing. Add {last} = "..." there')
    if place == ("sites",):
        raise FedspanError("sites must be a list of tables. Begin each site with [[sites]]")
    if expected := _EXPECTED.get(first["type"]):
        raise FedspanError(f"{key} must be {expected}, not {value!r:.80}")
    raise FedspanError(f"{key} {first['msg'].replace('Input should', 'must')}, not {value!r:.80}")


def unknown_key(table: str, key: str, known: Collection[str]) -> FedspanError:
    path = f"{table}.{key}" if table else key
    return FedspanError(f"unknown key {path}.{_hint(table, key, known)}")


def _hint(table: str, key: str, known: Collection[str]) -> str:
    if table and key in Experiment.model_fields:
        return f" Move {key} to the top of the file, above the first [table]."
    home = next((name for name, keys in _USUAL_KEYS.items() if key in keys and name != table), None)
    if home is None:
        return did_you_mean(key, known) or f" The keys here are: {', '.join(known) or 'none'}."
    if home in SiteTable.model_fields and re.fullmatch(r"sites\.\d+", table):
        source = 'source = "...", ' if home == "data" and key != "source" else ""
        return f" It belongs in the site's {home}, as in {home} = {{ {source}{key} = ... }}."
    return f" It belongs under [{home}]. After --set, that is {home}.{key}."


def _keys_at(place: Sequence[int | str]) -> Collection[str]:
    shape: Any = Experiment
    for step in place:
        if isinstance(step, str):
            shape, *_ = get_args(shape.model_fields[step].annotation)
    return list(shape.model_fields)


def _spell(place: Sequence[int | str], value: Any) -> str:
    """The key as the file has it, as in sites.0.data.clients, without what parsing added."""
    steps = []
    for step in place:
        if isinstance(step, int) and isinstance(value, list):
            value = value[step]
        elif isinstance(step, str) and isinstance(value, dict):
            value = value.get(step)
        else:
            continue
        steps.append(str(step))
    return ".".join(steps)
