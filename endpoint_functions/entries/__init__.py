"""The one form of what a task reports: named entries, each of a type that its kind declares.

A type knows how its values merge, become integers for a secure sum, lose their small cells, and are
explained to whoever approves a study. Guards and the orchestrator's pool call only these methods,
so a new statistic needs no change to them. `Entry` itself is a fact that leaves as it is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from endpoint_functions.wire.tensors import Tensors


class SmallCells(NamedTuple):
    """The limit of a locked site, or of a secure sum of such sites."""

    min_count: int
    notice: Callable[[str], None]
    """For a fixed sentence which says that something stayed."""
    keep_back: Callable[[Sequence[str]], None] = lambda texts: None
    """For texts that only the site's operator may read."""


class Peers(NamedTuple):
    """The public keys of a site, and of all in its secure sum."""

    own: str
    all: Sequence[str]


@dataclass(frozen=True)
class Entry:
    tells: str
    """What it shows of a site, as `study show` prints it. It may name {min_count}."""

    is_summed: ClassVar[bool] = False
    """Whether a secure sum hides all but its outline."""
    is_limited_as_total: ClassVar[bool] = False
    """Whether the total of a secure sum loses its small cells, in place of each site's part."""

    def write(self, value: Any) -> Any:
        """As JSON."""
        return value

    def read(self, sent: Any) -> Any:
        """From JSON, which is not to be trusted."""
        return sent

    def merge(self, values: Sequence[Any]) -> Any:
        """Of a site's workers, or of several sites."""
        return values[-1]

    def limited(self, value: Any, limit: SmallCells) -> Any:
        return value

    def outline(self, value: Any) -> Any:
        """What leaves in the clear under a secure sum. `read` takes it."""
        return self.write(value)

    def wanted(self, outlines: Mapping[str, Any]) -> Any:
        """What all are to add up, as JSON, from their outlines by public key. None is nothing."""
        return None

    def encode(self, value: Any, wanted: Any, peers: Peers) -> dict[str, Tensor]:
        """Integers to be masked. `wanted` is None where no outlines came first."""
        return {}

    def decode(self, totals: Tensors, wanted: Any) -> Any:
        raise NotImplementedError

    def finer(self, totals: Tensors, wanted: Any) -> Any:
        """What to add up next, if these totals show that they are too coarse."""
        return None


@dataclass(frozen=True)
class Sizes(Entry):
    """A number of samples for each client. A small one counts as none."""

    if_small: str = ""

    def limited(self, value: list[int], limit: SmallCells) -> list[int]:
        shown = [size if size >= limit.min_count else 0 for size in value]
        if shown != value and self.if_small:
            limit.notice(self.if_small.format(min_count=limit.min_count))
        return shown


class ByClient(Entry):
    """Each client's counts by name. A locked site and a secure sum give none."""

    def outline(self, value: Any) -> Any:
        return []
