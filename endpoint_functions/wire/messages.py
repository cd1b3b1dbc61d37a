"""A task: one unit of work for a site, as JSON that names its blobs."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidationError,
    with_config,
)

from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.common.text import printable

Json = dict[str, Any]
Shape = TypeVar("Shape")

closed = with_config(ConfigDict(extra="forbid"))
"""For a dataclass that `parse` gives no keys beyond its fields."""
WANTED = "wanted"
"""The part of a task's setup that says what to add up of each entry in a secure sum."""

_NAME_RULE = "a file's name may hold only letters, digits, '.', '_' and '-'"
_PLAIN_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)
_REPLY_BLOB = re.compile(r"\d{7}-\w+\.\d{1,9}\.\w{1,64}")
_HASHED_BLOB = re.compile(r"[\w-]+-[0-9a-f]{64}")


def plain_name(name: object) -> str:
    """A name from the other side, checked before it becomes part of a path."""
    if not isinstance(name, str) or not _PLAIN_NAME.fullmatch(name):
        raise BadReplyError(_NAME_RULE)
    return name


def _plain(name: str) -> str:
    if not _PLAIN_NAME.fullmatch(name):
        raise ValueError(_NAME_RULE)
    return name


Name = Annotated[str, AfterValidator(_plain)]
Count = Annotated[int, Field(ge=0, le=10**18, strict=True)]
Key = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
"""A public key, or a SHA-256."""

_adapter = cache(TypeAdapter)


def parse(
    shape: type[Shape],
    value: object,
    error: type[FedspanError] = BadReplyError,
    what: str = "its reply",
) -> Shape:
    """Nothing from the other side is used before it has passed this."""
    try:
        parsed: Shape = _adapter(shape).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as invalid:
        first = invalid.errors()[0]
        where = ".".join(map(str, first["loc"]))[:200] or "the top"
        raise error(printable(f"{what} is malformed at {where}: {first['msg']}", 500)) from None
    return parsed


def as_json(message: object) -> Json:
    value: Json = _adapter(type(message)).dump_python(message, warnings=False)  # type: ignore[arg-type]
    return value


def stamped(number: int, label: str) -> str:
    """A name that says which round it belongs to, so that old files can be told from new ones."""
    return f"{number:07d}-{label}"


def round_of(name: str) -> int | None:
    """The round in a stamped name. Other names last as long as their run."""
    return int(name[:7]) if name[:7].isdigit() else None


def is_older(name: str, oldest_needed_round: int) -> bool:
    number = round_of(name)
    return number is not None and number < oldest_needed_round


def is_reply_blob(name: str) -> bool:
    return bool(_REPLY_BLOB.fullmatch(name))


def is_hashed_blob(name: str) -> bool:
    """Blobs of JSON and code are named by their SHA-256. The others hold tensors."""
    return bool(_HASHED_BLOB.fullmatch(name))


def matches_its_hash(path: Path) -> bool:
    with path.open("rb") as file:
        return path.name.endswith(hashlib.file_digest(file, "sha256").hexdigest())


@closed
@dataclass(frozen=True)
class Assignment:
    """One client's part in a task."""

    client: StrictInt
    """Its number in the whole federation."""
    turn: Count = 0
    """How often it was already given work in this round."""
    state: Name | None = None
    """The task that wrote the client state to build on."""
    checkpointed_state: Name | None = None
    """The state that the last checkpoint names, which a resumed run would need."""
    groups: Mapping[str, Name] = field(default_factory=dict)
    """Blobs for this client alone, by group."""

    def to_json(self) -> int | Json:
        """Most of a large task's assignments are only a client's number."""
        is_bare = not (self.turn or self.state or self.checkpointed_state or self.groups)
        return self.client if is_bare else vars(self)


@lru_cache(maxsize=4096)
def bare_assignment(client: int) -> Assignment:
    """An evaluation names the same clients in every round."""
    return Assignment(client)


Assigned = Annotated[
    Assignment, BeforeValidator(lambda sent: bare_assignment(sent) if type(sent) is int else sent)
]
Shares = tuple[tuple[Assigned, ...], ...]


@closed
@dataclass(frozen=True, kw_only=True)
class Terms:
    """Of one secure sum. Masks follow from all of it, and cancel only if all sites had the same."""

    run: Name
    samples: dict[Key, Count]
    """By public key, what each site is to train on. Each checks its own, so no share is a lie."""
    attempt: Annotated[str, Field(pattern=r"^[0-9a-f]{0,32}$")] = ""
    """Another attempt has other masks."""
    layout: dict[str, list[str | Count]] = field(default_factory=dict)
    """Of the numbers that only some sites may have. The others send zeros."""


@closed
@dataclass(frozen=True, kw_only=True)
class Task:
    """What the orchestrator asks of one site. Both sides use this one definition.

    Whoever wants the work done fills in the first group of fields, and `Session.send` the second.
    """

    kind: str
    """A key of `site.tasks.KINDS`, or "clear"."""
    arguments: Json = field(default_factory=dict)
    """What is particular to its kind, such as the learner's method that an "ask" calls."""
    round: Count = 0
    """The round that it was sent for. A reply that counts in a later one is that much stale."""
    groups: Mapping[str, Name] = field(default_factory=dict)
    """Blobs for all its clients, by group."""
    options: Json = field(default_factory=dict)
    """The algorithm's, which clients find in `client.options`."""
    sends: Mapping[str, str | Json] = field(default_factory=dict)
    """The groups of tensors that each update in the reply holds. See `roles.reply_layouts`."""
    result_limit: Count = 0
    """The most bytes of its result: one file of tensors whose shapes only the site knows."""
    single: StrictBool = False
    """Send each client's update on its own, and not their mean."""
    compression: str | None = None
    residual: Assigned | None = None
    """The site's own state: what lossy coding has left out of its means."""
    after: tuple[Name, ...] = ()
    """The shares of pending tasks that must end first: they leave its model or client state."""
    oldest_needed_round: Count = 0
    """The site may remove the files of earlier rounds."""
    deadline: Annotated[float, Field(ge=0, strict=True)] = 600.0

    id: Name = ""
    """Follows from the contents, so a repeated task finds the reply of its first run."""
    launch: str = ""
    """Differs each time that a run is started or resumed. Failures are remembered only for one."""
    setup: Mapping[str, Name] = field(default_factory=dict)
    """Blobs that last for the run: "site", then "job" and "frozen", and any code they name."""
    shares: Shares = ((),)
    """What each worker does. Their results are averaged in this order."""
    raw: StrictBool = False
    """The orchestrator shares this disk, so lossless coding would only cost time."""
    terms: Terms | None = None
    """With these, it is answered only with masks on."""

    @property
    def assignments(self) -> Iterator[Assignment]:
        return (assignment for share in self.shares for assignment in share)

    @cached_property
    def clients(self) -> list[int]:
        return [assignment.client for assignment in self.assignments]

    @property
    def predecessors(self) -> set[str]:
        return {share.partition(".")[0] for share in self.after}

    @cached_property
    def blobs(self) -> frozenset[str]:
        own = (name for assignment in self.assignments for name in assignment.groups.values())
        return frozenset([*self.setup.values(), *self.groups.values(), *own])

    def reply_blob(self, position: int, group: str) -> str:
        """Both sides derive the name, so a reply never gets to choose a path."""
        return f"{self.id}.{position}.{group}"

    def model_of(self, position: int) -> str:
        """The blob of the model that an update started from, against which it is coded."""
        if not self.single:
            return self.groups["model"]
        for share in self.shares:
            if position < len(share):
                return share[position].groups.get("model", self.groups["model"])
            position -= len(share)
        raise IndexError(position)

    def to_json(self) -> Json:
        value = {each.name: getattr(self, each.name) for each in fields(self)}
        value["shares"] = [] if "shares" in self.setup else shares_to_json(self.shares)
        value["terms"] = self.terms and vars(self.terms)
        return value | {"residual": self.residual and self.residual.to_json()}


def shares_to_json(shares: Iterable[Iterable[Assignment]]) -> list[list[int | Json]]:
    return [[assignment.to_json() for assignment in share] for share in shares]
