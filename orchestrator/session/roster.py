"""The sites of a run, and its clients, numbered across all of them."""

import bisect
import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.train.settings import Training
from endpoint_functions.wire.messages import Assignment
from endpoint_functions.wire.replies import Hello, Member, ReplyModel, Samples, Spent, Text
from orchestrator.support.progress import SiteStatus
from orchestrator.transport.site_spec import SiteSpec
from orchestrator.transport.transport import Transport


class Survey(ReplyModel, frozen=True):
    train: list[Samples]
    test: list[Samples]
    summary: dict[str, Any]
    labels: list[dict[Text, Samples]]
    guesses: list[str]
    validation: list[Samples] = Field(default_factory=list)
    fingerprints: dict[
        Annotated[str, Field(pattern=r"^\d{1,9}$")],
        Annotated[str, Field(pattern=r"^\w+:\w{16}(/\w{1,16}/\w{1,16})?$")],
    ] = Field(default_factory=dict)
    """Of each source, by the position of the first client that reads it."""

    def check_lists(self, clients: int) -> None:
        optional = {len(self.labels), len(self.validation)}
        if not (len(self.train) == len(self.test) == clients and optional <= {0, clients}):
            raise BadReplyError("its survey does not list its clients")


@dataclass(eq=False)
class SiteSession:
    """One site during one session: how it is reached, and what it has said of itself.

    Only the `Session` changes it.
    """

    spec: SiteSpec
    training: Training
    transport: Transport
    status: SiteStatus
    workers: int
    """Between how many workers a task is shared. It decides the last bits of a mean."""
    survey: Survey | None = None
    """None until it has answered the survey, which a site that joins late never does."""
    member: Member | None = None
    """Its place in a secure sum, from its first reply."""
    maybe_busy: bool = False
    """Whether it may still be at a task that was given up."""
    spent: dict[int, float] = field(default_factory=dict)
    """At a private site, the largest epsilon that a reply has shown for each client."""
    _holders: dict[str, list[int]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def index(self) -> int:
        return self.spec.index

    @cached_property
    def clients(self) -> range:
        return range(self.spec.first_client, self.spec.first_client + self.spec.client_count)

    @property
    def label(self) -> str:
        return f"site {self.name!r}"

    @property
    def hello(self) -> Hello | None:
        return self.transport.hello

    @property
    def owner(self) -> int:
        """The number under which the site's own state is kept, beside its clients'."""
        return -1 - self.index

    @cached_property
    def training_clients(self) -> Sequence[int]:
        """Those that train and have samples, or may have."""
        if not self.spec.trains:
            return ()
        return self._with_samples(self.survey.train) if self.survey else self.clients

    def clients_with(self, part: str) -> Sequence[int]:
        """Those that have "test" or "validation" samples, or for "all" any. Unsurveyed, all may."""
        if self.survey is None:
            return self.clients
        if part not in self._holders:
            survey = self.survey
            validation = survey.validation or [0] * len(self.clients)
            every = map(sum, zip(survey.train, validation, survey.test, strict=True))
            sizes = {"test": survey.test, "validation": validation, "all": every}[part]
            self._holders[part] = self._with_samples(sizes)
        return self._holders[part]

    def _with_samples(self, sizes: Iterable[int]) -> list[int]:
        return [client for client, size in zip(self.clients, sizes, strict=True) if size]

    def note_spent(self, entries: Iterable[Spent]) -> None:
        """A remembered or late reply may show less than an earlier one did."""
        for entry in entries:
            if entry.client in self.clients:
                self.spent[entry.client] = max(entry.epsilon, self.spent.get(entry.client, 0.0))

    def size(self, client: int) -> int | None:
        """A client's training samples, or None without a survey."""
        return self.survey.train[client - self.clients.start] if self.survey else None

    def client_name(self, client: int) -> str:
        return self.spec.client_name(client - self.clients.start)

    def client_label(self, client: int) -> str:
        name = self.client_name(client)
        return self.label if name == self.name else f"{self.label}, client {name!r}"

    def share_out(self, work: Sequence[Assignment]) -> tuple[tuple[Assignment, ...], ...]:
        """A share for each worker: the largest client first, to whichever worker has least."""
        if not work:
            return ((),)
        if self.workers == 1:
            return (tuple(work),)
        costs = [1] * len(work)
        if self.survey and not (self.training.steps or self.training.seconds):
            sizes, first = self.survey.train, self.clients.start
            costs = [sizes[assignment.client - first] + 1 for assignment in work]
        loads = [(0, worker) for worker in range(min(self.workers, len(work)))]
        shares: list[list[int]] = [[] for _ in loads]
        for position in sorted(range(len(work)), key=costs.__getitem__, reverse=True):
            load, worker = loads[0]
            heapq.heapreplace(loads, (load + costs[position], worker))
            shares[worker].append(position)
        return tuple(tuple(work[position] for position in sorted(share)) for share in shares)


class Roster:
    """A session's sites in the user's order, and which of them hosts each client."""

    def __init__(self, sites: Sequence[SiteSession]) -> None:
        self._sites = sites
        self._by_number = sorted(sites, key=lambda site: site.clients.start)
        self._starts = [site.clients.start for site in self._by_number]
        self.numbers = [n for site in self._by_number if site.spec.trains for n in site.clients]
        """The clients of the sites that train. A site that has left the run leaves a gap."""
        self.clients = len(self.numbers)

    def __iter__(self) -> Iterator[SiteSession]:
        return iter(self._sites)

    def site_of(self, client: int) -> SiteSession:
        return self._by_number[bisect.bisect_right(self._starts, client) - 1]

    def size(self, client: int) -> int | None:
        return self.site_of(client).size(client)

    def by_site(self, work: Iterable[Assignment]) -> dict[SiteSession, list[Assignment]]:
        grouped: dict[SiteSession, list[Assignment]] = {}
        for assignment in work:
            grouped.setdefault(self.site_of(assignment.client), []).append(assignment)
        return {site: grouped[site] for site in sorted(grouped, key=lambda site: site.index)}
