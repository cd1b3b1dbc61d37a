"""A run folder's JSON files: what each must hold, and reading them without torch or a lock."""

import functools
import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError

from endpoint_functions.common.errors import FedspanError

FORMAT = 3
"""Each only adds to the last. What an older folder lacks counts as none, and "rules" as 1."""
RUN = "run.json"
HISTORY = "history.jsonl"
OUTLINE = "outline.json"
CLIENTS = "clients.json"
CHECKPOINT = "checkpoint.json"
BLOBS = "checkpoint"
MODEL = "model.safetensors"
EXPERIMENT = "experiment.json"
MODELS = "models"
ROUNDS = "rounds.json"
LOGS = "logs"
LOCK = ".lock"
Numeral = Annotated[str, Field(pattern="^-?[0-9]+$")]


class _Shape(BaseModel, strict=True, defer_build=True):
    pass


class _Site(_Shape):
    name: str
    endpoint: str | None
    workspace: str | None
    local: bool


class _BegunSite(_Site):
    clients: int
    workers: int


class _NamedModel(_Shape):
    name: str
    options: dict[str, Any]


class _Settings(_Shape):
    seed: str


class _Event(_Shape):
    kind: str
    site: str | None
    message: str


class _Ending(_Shape):
    round: int
    status: str
    events: list[_Event]


class Info(_Shape):
    """run.json."""

    id: str
    status: str
    folder: str = ""
    rounds: int = 0
    sites: list[_Site] = []
    ending: list[_Event] = []
    resumed_after: list[_Ending] = []


class BegunInfo(Info):
    """run.json, once there is a checkpoint."""

    settings: _Settings
    facts: dict[str, Any]
    agreed: dict[str, Any] = Field(alias="schema")  # pydantic has its own use for that name
    model: _NamedModel | None
    objective: str | None
    aliases: dict[str, str]
    whole: bool
    personal: bool
    sites: list[_BegunSite]  # type: ignore[assignment]


class Checkpoint(_Shape):
    """checkpoint.json. `State` explains the fields."""

    round: NonNegativeInt
    lineage: str
    model: str
    frozen: str
    previous: str | None
    residual: str | None
    best: str | None
    best_round: int
    best_loss: float | None
    best_metric: str | None = None
    since_best: int
    groups: dict[str, str]
    on_disk: list[str]
    pointers: dict[Numeral, str]
    schedule: dict[str, Any]


class Record(_Shape):
    """A line of history.jsonl."""

    round: int
    train_loss: float | None
    seconds: float
    bytes_down: int
    bytes_up: int
    sites: list[dict[str, Any]]
    events: list[dict[str, Any]]


class ClientRow(_Shape):
    """An item of clients.json."""

    client: str
    site: str


@functools.cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def check_shape(value: object, shape: Any, path: Path) -> None:
    try:
        _adapter(shape).validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its content"
        fault = "is missing" if first["type"] == "missing" else "is not what fedspan wrote"
        raise FedspanError(f"{path} is damaged: {where} {fault}. Restore it from a copy") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise FedspanError(f"{path} is damaged ({error}). Restore it from a copy") from error


def _read_shaped(path: Path, shape: Any, absent: Any) -> Any:
    if not path.exists():
        return absent
    check_shape(value := read_json(path), shape, path)
    return value


def swept(folder: Path) -> list[Path]:
    """The runs of a sweep's folder."""
    return sorted(path.parent for path in folder.glob(f"*/seed-*/{RUN}"))


def read_info(folder: Path) -> dict[str, Any]:
    if not (folder / RUN).is_file():
        inner = [path.parent for path in folder.glob(f"*/{RUN}")] or swept(folder)
        advice = f"It holds runs, such as {max(inner)}" if inner else "Check the path"
        raise FedspanError(f"{folder} is not a run folder: it has no {RUN}. {advice}")
    begun = (folder / CHECKPOINT).exists()  # first, as run.json is completed before that appears
    info = read_json(folder / RUN)
    if not isinstance(info, dict) or not isinstance(info.get("format"), int):
        raise FedspanError(f"{folder / RUN} was not written by fedspan. Choose another folder")
    if info["format"] > FORMAT:
        raise FedspanError(
            f"{folder} has format {info['format']}, and this fedspan reads up to {FORMAT}. "
            "Upgrade fedspan"
        )
    check_shape(info, BegunInfo if begun else Info, folder / RUN)
    return info


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """The checkpoint's index, which is empty if the run never began."""
    return dict(_read_shaped(folder / CHECKPOINT, Checkpoint, {}))


def read_clients(folder: Path) -> list[dict[str, Any]]:
    return list(_read_shaped(folder / CLIENTS, list[ClientRow], []))


def read_model_rounds(folder: Path) -> dict[str, int]:
    """By client number, the round of each personal model that has been fetched."""
    return dict(_read_shaped(folder / MODELS / ROUNDS, dict[Numeral, int], {}))
