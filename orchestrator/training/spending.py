"""Following what a private run's clients spend, and ending the run when one can spend no more."""

import secrets
from collections.abc import Iterable

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.privacy.settings import HAS_LEDGER, Plan
from endpoint_functions.wire.messages import Json, Task
from orchestrator.session.exchange import Exchange
from orchestrator.session.roster import SiteSession
from orchestrator.session.session import Session
from orchestrator.storage.folder import RunFolder
from orchestrator.support.formatting import first_few
from orchestrator.support.privacy_text import rounded_up
from orchestrator.support.progress import log
from orchestrator.training.config import RunConfig
from orchestrator.training.privacy import budget_advice, has_groups, not_covered
from orchestrator.training.round import OpenRound


class Spending:
    """The orchestrator's copy of the sites' ledgers during one launch. The ledgers decide.

    Making one gives the session its privacy. It owns the entries of run.json that `Run.privacy`
    reads, and for a run without privacy it does nothing.
    """

    def __init__(self, config: RunConfig, session: Session, folder: RunFolder) -> None:
        self._config, self._session, self._folder = config, session, folder
        self._privacy = session.privacy = config.privacy
        self._rows: dict[tuple[str, str], Json] = {
            (row["site"], row["client"]): row for row in folder.info.get("privacy", ())
        }
        # A copy of the folder gets a new id, but what the original has spent stays spent.
        self._ledger: str = folder.info.get("privacy_ledger") or folder.info["id"]
        self._with_ledger: set[SiteSession] = set()
        if config.privacy:
            session.privacy_plan = Plan(self._ledger, config.planned_fits)

    def refuse_lost_ledgers(self) -> None:
        """Once the surveys are in: an open site that has forgotten its charges would overspend."""
        for site in (one for one in self._session.sites if one.survey and not one.spec.public_key):
            for row in self._rows_at(site):
                known = self._rows.get((row["site"], row["client"]), row)
                same_terms = known["delta"] == row["delta"] or not row["epsilon"]
                if same_terms and row["epsilon"] < 0.999 * known["epsilon"]:
                    raise FedspanError(
                        f"{site.label} had spent an epsilon of {rounded_up(known['epsilon'])}, and "
                        "its ledger now shows less. Restore the folder 'ledgers' in its workspace, "
                        "or start a new run, which spends a budget of its own"
                    )

    def collect(self, current: OpenRound) -> str | None:
        """`current.collect()`. If a budget is spent, the round must not count, and this says so."""
        try:
            current.collect()
        except FedspanError:
            if not _spent_clients(current.ended):
                raise
        finally:
            self.save()
        if not (spent := _spent_clients(current.ended)):
            return None
        because = f"the privacy budget of {first_few(spent, 3, separator='; ')} is spent"
        if current.round == 1:
            locked = any(site.spec.public_key for site in self._session.sites)
            raise FedspanError(f"{because}, or too small for one round. {budget_advice(locked)}")
        return because

    def add_to(self, record: Json) -> None:
        if self._privacy is None:
            return
        most: dict[str, float] = {}
        for row in self._rows.values():
            most[row["site"]] = max(row["epsilon"], most.get(row["site"], 0.0))
        record["epsilon"] = max(most.values())
        for row in record["sites"]:
            row["epsilon"] = most.get(row["site"])

    def settle(self) -> None:
        """At the end, ask for the charges of work that came too late or was never read."""
        if self._privacy is None:
            return
        session, deadline = self._session, self._config.schedule.deadline
        arguments = {"nonce": secrets.token_hex(8)}  # or it would get a remembered answer
        asked = []
        for site in (site for site in session.sites if site.spec.trains and site.hello):
            wait = session.brief_wait(deadline) if site.maybe_busy else deadline
            task = Task(kind="ledger", arguments=arguments, deadline=wait)
            asked.append(session.send(site, task, offline_seconds=0))
        for exchange in session.as_ended(asked):
            if exchange.error:
                log.warning("%s may have spent more than run.privacy shows", exchange.site.label)
        self.save()

    def save(self) -> None:
        if self._privacy is None:
            return
        for site in self._session.sites:
            for row in self._rows_at(site):
                key = row["site"], row["client"]
                if row["epsilon"] or key not in self._rows:  # else its site has not answered yet
                    self._rows[key] = row
                if site.survey or self._rows[key]["epsilon"]:
                    self._expect_ledger(site)
        locked = all(site.spec.public_key for site in self._session.sites)
        self._folder.update_info(
            privacy=list(self._rows.values()),
            privacy_settings=self._privacy.to_json(),
            privacy_not_covered=not_covered(self._privacy, locked=locked),
            privacy_ledger=self._ledger,
        )

    def _expect_ledger(self, site: SiteSession) -> None:
        """After a purge, an open site would begin a new one. A locked site never does."""
        if site not in self._with_ledger and not site.spec.public_key:
            self._with_ledger.add(site)
            blob = self._session.store.put_bytes(HAS_LEDGER, b"{}")
            self._session.install(site, {HAS_LEDGER: blob})

    def _rows_at(self, site: SiteSession) -> list[Json]:
        if self._privacy is None or not site.spec.trains:
            return []
        unit = self._privacy.unit
        if unit == "sample" and site.spec.public_key and has_groups(site.spec):
            unit = "group"  # a locked site protects its patients, whatever the study says
        return [
            {
                "site": site.name,
                "client": site.client_name(client),
                "unit": unit,
                "epsilon": site.spent.get(client, 0.0),
                "delta": self._privacy.delta,
            }
            for client in site.clients
        ]


def _spent_clients(exchanges: Iterable[Exchange]) -> list[str]:
    """In the clients' order, whichever answered first."""
    sites = {client: one.site for one in exchanges for client in one.spent_clients}
    return [sites[client].client_label(client) for client in sorted(sites)]
