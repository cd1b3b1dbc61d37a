"""The closed lists of what a request to a locked site may hold. Anything else is refused."""

import re
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.study.terms import Closed
from endpoint_functions.wire.messages import WANTED, Count, Key, Name, Task, is_reply_blob, parse

_WHAT = "a locked site takes no such request, which"
_WORD, _ID = re.compile(r"\w{1,64}", re.ASCII), re.compile(r"[0-9]{7}-[A-Za-z0-9]{1,64}")


def _from_the_researcher(name: str) -> str:
    if is_reply_blob(name):
        raise ValueError("only the site may write a blob of that name")
    return name


Blob = Annotated[Name, AfterValidator(_from_the_researcher)]
Device = Annotated[str, Field(pattern=r"^[a-z]{3,4}(:[0-9]{1,3})?$")] | None
Loose = Field(strict=False)
"""Lets a JSON list stand for a tuple."""


class _Manifest(Closed, frozen=True):
    size: Count
    pieces: list[Key]


class _Chunks(Closed, frozen=True):
    carrier: Literal["chunks"]
    manifests: dict[Blob, _Manifest] = Field(default_factory=dict)
    pieces: list[Annotated[tuple[Blob, Count, Key, str], Loose]] = Field(default_factory=list)
    wanted: list[Annotated[tuple[Name, Count], Loose]] = Field(default_factory=list)


class _Store(Closed, frozen=True):
    carrier: Literal["store"]
    store: dict[Literal["kind", "url"], str]
    prefix: Name
    blobs: dict[Blob, Annotated[tuple[Name, dict[str, JsonValue]], Loose]] = Field(
        default_factory=dict
    )
    last_try: bool = False


Inbound = Annotated[_Chunks | _Store, Field(discriminator="carrier")]


class _Request(Closed, frozen=True):
    run: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,100}$")]


class _Hello(_Request, frozen=True):
    op: Literal["hello"]
    device: Device


class _Carry(_Request, frozen=True):
    op: Literal["carry"]
    step: Literal["receive", "put", "get"]
    inbound: Inbound


class _Run(_Request, frozen=True):
    op: Literal["run"]
    task: dict[str, JsonValue]
    inbound: Inbound
    derive: list[Annotated[tuple[Blob, Blob, Blob], Loose]]
    share: Literal[0]
    slot: Count


class _Probe(_Request, frozen=True):
    op: Literal["probe"]
    lock: Name


class _Clear(_Request, frozen=True):
    op: Literal["clear"]
    keep_states: list[str]


class _Message(Closed, frozen=True):
    study: Annotated[str, Field(pattern=r"^[0-9a-f-]{39}$")]
    launch: Annotated[int, Field(ge=0, lt=10**20)]
    """When it began, in nanoseconds on the researcher's clock."""
    expires: float
    request: Annotated[_Hello | _Carry | _Run | _Probe | _Clear, Field(discriminator="op")]


def check_message(message: dict[str, Any]) -> None:
    request = parse(_Message, message, RefusalError, _WHAT).request
    if not isinstance(request, _Run):
        return
    from endpoint_functions.site.tasks import KINDS  # torch is not imported for a stranger

    task = parse(Task, request.task, RefusalError, _WHAT)
    if task.kind not in KINDS:
        raise RefusalError(f"a locked site does no task of the kind {task.kind[:64]!r}")
    parse(KINDS[task.kind].arguments, task.arguments, RefusalError, _WHAT)
    rules = {
        "has all the fields of a task": request.task.keys() == {one.name for one in fields(Task)},
        "has an id and a launch": _ID.fullmatch(task.id) and _WORD.fullmatch(task.launch),
        # The site's data is one client, which no request can divide.
        "has one share, and is not raw": len(task.shares) == 1 and not task.raw,
        "names no code": task.setup.keys() <= {"site", "job", "frozen", "fingerprints", WANTED},
        "names no blob that the site wrote": not any(map(is_reply_blob, task.blobs)),
        "names its groups by words": all(map(_WORD.fullmatch, [*task.groups, *task.sends])),
    }
    for rule, holds in rules.items():
        if not holds:
            raise RefusalError(f"a locked site takes only a task that {rule}")
