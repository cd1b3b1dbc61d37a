"""What a site answers. The site builds these, and the orchestrator checks what arrives by them.

JSON that would outgrow a request travels as a blob, which the carrier cuts into chunks: a request
or result also has room for 7 MB of those, so little is left for the JSON itself.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from endpoint_functions.common.text import printable
from endpoint_functions.wire.messages import Count, Key, closed

LONGEST_TEXT = 20_000
MOST_NOTICES = 20
MOST_OUTPUTS = 200
MOST_REPLY_BYTES = 400_000
LARGEST_REPLY_BYTES = 512 << 20
"""Of a reply's JSON as a blob."""


def _harmless(text: object) -> object:
    """Control characters from a site could drive the user's terminal."""
    return printable(text, LONGEST_TEXT) if isinstance(text, str) else text


Text = Annotated[str, BeforeValidator(_harmless)]
Samples = Annotated[int, Field(ge=0, le=10**12, strict=True)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def overflow_blob(task: str) -> str:
    """For a long reply. It is named as an update's blob is, at a position that no update has."""
    return f"{task}.999999999.json"


class ReplyModel(BaseModel, frozen=True):
    """A part of an answer that only one reader needs."""


@dataclass(frozen=True)
class Hello:
    """The answer to the first greeting."""

    python: Text
    torch: Text
    host: Text
    workspace: Text
    free_bytes: Count
    held: list[str]
    """Blobs of this run that are there already."""
    device: Text
    name: Text
    gpus: Annotated[int, Field(ge=0, le=1024)]
    problem: Text | None
    gpu_bytes: Count = 0


@dataclass(frozen=True)
class RemoteError:
    """An exception, as `bootstrap.describe_error` lets it leave."""

    type: Text
    message: Text
    traceback: Text = ""
    ours: bool = False
    """Whether fedspan raised it on purpose, so that its message already names the fix."""
    output: Text = ""
    """What the failed client or task had printed."""


@dataclass(frozen=True)
class UpdateHeader:
    """An update without its tensors, which are blobs."""

    position: Count
    """Its client's place in the task. A mean over clients has 0."""
    clients: list[Count]
    samples: Samples
    scalars: dict[Text, Finite]
    groups: list[Text]
    """All that the task declares, or none where no client had a sample."""


@dataclass(frozen=True)
class ClientResult:
    client: Count
    samples: Samples = 0
    loss: Finite | None = None
    steps: Count = 0
    seconds: Seconds = 0
    metrics: dict[Text, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ClientFailure:
    client: Count
    error: RemoteError

    def without_output(self) -> "ClientFailure":
        return replace(self, error=replace(self.error, output=""))


@dataclass(frozen=True)
class Spent:
    """What a private site's ledger shows for one client. No sample has a bearing on it."""

    client: Count
    epsilon: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    noise: Finite
    """The multiplier of its latest charge."""


@dataclass(frozen=True)
class Output:
    """A stretch of what the user's code printed, logged and warned."""

    client: Count | None
    """None outside any client's turn."""
    text: Text


@dataclass(frozen=True)
class Member:
    """A site's place in a secure sum."""

    key: Key
    peers: list[Key] | None = None
    """The keys that a locked site's study names. It ignores any others."""
    min_count: Count = 1


@closed
@dataclass
class Reply:
    """The answer to a task. Each worker fills in one for its share, and the last merges them."""

    task: str
    device: Text = ""
    threads: Count = 0
    loading: Seconds = 0.0
    training: Seconds = 0.0
    updates: list[UpdateHeader] = field(default_factory=list)
    blobs: list[str] = field(default_factory=list)
    clients: list[ClientResult] = field(default_factory=list)
    stateful: list[int] = field(default_factory=list)
    """The clients, and the site itself, for which this task wrote state."""
    failures: list[ClientFailure] = field(default_factory=list)
    notices: Annotated[list[Text], Field(max_length=MOST_NOTICES)] = field(default_factory=list)
    output: Annotated[list[Output], Field(max_length=MOST_OUTPUTS)] = field(default_factory=list)
    entries: dict[str, Any] = field(default_factory=dict)
    """What is particular to the task's kind, which declares the type of each."""
    spent: list[Spent] = field(default_factory=list)
    member: Member | None = None
    """From a site of a secure sum, until it is given terms."""
    masks_used: bool = False
    """In place of a result: these masks have covered other numbers before."""
