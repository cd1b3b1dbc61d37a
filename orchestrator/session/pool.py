"""From the sites' replies to totals, for rounds, evaluations, surveys and descriptions alike."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from endpoint_functions.site.tasks import KINDS
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.messages import Assignment, Task
from orchestrator.session.exchange import Exchange
from orchestrator.session.roster import SiteSession
from orchestrator.transport.site_errors import SiteError, failure_of

if TYPE_CHECKING:
    from orchestrator.session.session import Session


@dataclass(eq=False)
class Totals:
    """What the sites that answer as one made of a task: a single site, or those of a secure sum."""

    exchanges: list[Exchange]
    """One for each site."""
    entries: dict[str, Any] = field(default_factory=dict)
    updates: list[Update] = field(default_factory=list)
    means: dict[str, float] = field(default_factory=dict)
    """Of the loss and other reported numbers, where no client's own are known."""
    earlier: list[Exchange] = field(default_factory=list)
    """Those that came before `exchanges` in the same sum."""
    lacking: str = ""
    """Why there is nothing at all, though only some may have failed."""

    @property
    def site(self) -> SiteSession | None:
        """Whose they are, if that is known."""
        return self.exchanges[0].site if len(self.exchanges) == 1 else None

    @property
    def failures(self) -> list[SiteError]:
        errors = (error for one in self.exchanges for error in (one.error, *one.failures.values()))
        return list(dict.fromkeys(filter(None, errors)))


class Pool:
    """The plain one, in which each site answers on its own. `Session.pool` is it."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.members: Sequence[SiteSession] = ()
        """The sites that answer only together."""

    def together_with(self, site: SiteSession) -> Sequence[SiteSession]:
        """Those that must get a task if this one does, itself among them."""
        return self.members if site in self.members else [site]

    def check_sites(self) -> None:
        """Once all have been greeted: refuse sites whose answers could not be added up."""

    def prepared(
        self, site: SiteSession, task: Task, work: Sequence[Assignment]
    ) -> tuple[Task, Sequence[Assignment]]:
        """`Session.send` calls it for every task."""
        return task, work

    def next(self, waiting: Collection[Exchange]) -> Totals | None:
        """The first totals that some of these pending exchanges give. None if there are none."""
        exchange = self._session.next_ended(waiting)
        return _own(exchange) if exchange else None

    def totals(self, exchanges: Iterable[Exchange]) -> list[Totals]:
        """Wait for all of these, which are of one task."""
        exchanges = list(exchanges)
        for _ in self._session.as_ended(exchanges):
            pass
        return list(map(_own, exchanges))

    def add_up(self, task: Task, headline: str) -> dict[str, Any]:
        """The entries of a task, summed over all the sites that train."""
        session, kind = self._session, KINDS[task.kind]
        sites = [site for site in session.sites if site.spec.trains]
        found = self.totals(
            session.send(site, task, () if kind.opens else list(map(Assignment, site.clients)))
            for site in sites
        )
        if failures := [error for totals in found for error in totals.failures]:
            raise failure_of(headline, failures)
        return {
            name: entry.merge([own.entries[name] for own in found if name in own.entries])
            for name, entry in kind.summed.items()
        }


def _own(exchange: Exchange) -> Totals:
    return Totals([exchange], exchange.entries, list(exchange.updates.values()))
