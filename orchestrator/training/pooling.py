"""How a run with `Pooled` arranges its sites. Nothing else in the loop knows of it."""

from collections.abc import Sequence
from dataclasses import replace

from endpoint_functions.common.errors import FedspanError
from orchestrator.algorithms import Algorithm
from orchestrator.algorithms.pooled import Pooled
from orchestrator.schedules.base import Schedule
from orchestrator.session.roster import Roster
from orchestrator.support.progress import log
from orchestrator.transport.channel import Channel
from orchestrator.transport.site_spec import SiteSpec

NAME = "pooled data"


def check(algorithm: Algorithm, sites: Sequence[SiteSpec]) -> None:
    if not isinstance(algorithm, Pooled):
        return
    for site in sites:
        if site.role == "train" and (site.endpoint_id or site.login):
            raise FedspanError(
                f"Pooled would bring all the data to one place, and site {site.name!r} is "
                f"{'an endpoint' if site.endpoint_id else 'another machine'}, whose data never "
                "travels. Use it in a simulation on this machine"
            )
        if site.name == NAME:
            raise FedspanError(f"Pooled names a site {NAME!r} itself. Give yours another name")


def check_schedule(algorithm: Algorithm, schedule: Schedule) -> None:
    if isinstance(algorithm, Pooled):
        try:
            schedule.check(1)
        except FedspanError as error:
            raise FedspanError(f"Pooled trains one client: {error}") from None


def arranged(
    algorithm: Algorithm, sites: Sequence[tuple[SiteSpec, Channel]]
) -> Sequence[tuple[SiteSpec, Channel]]:
    """Add a site whose one client has all the training samples. The others then only evaluate."""
    if not isinstance(algorithm, Pooled):
        return sites
    training = [(site, channel) for site, channel in sites if site.role == "train"]
    if any(site.training for site, _ in training):
        log.warning("Pooled trains one client, so no site's own training settings apply")
    host, channel = training[0]
    clients = [data for site, _ in training for data in site.clients]
    pool = replace(
        host, name=NAME, clients=clients, role="pool", numbers_clients=False, training=None
    )
    others = [
        (replace(site, role="evaluate") if site.role == "train" else site, own)
        for site, own in sites
    ]
    return [*others, (pool, channel)]


def check_same_data(sites: Roster) -> None:
    """Executors may be other machines, where the same path holds other data."""
    pool = next((site for site in sites if site.spec.role == "pool"), None)
    if pool is None or pool.survey is None:
        return
    in_pool = set(pool.survey.fingerprints.values())
    for site in sites:
        own = site.survey.fingerprints.values() if site.survey else ()
        if site.spec.role == "evaluate" and not in_pool.issuperset(own):
            raise FedspanError(
                f"Pooled opens all the data in one place, and finds other samples there than "
                f"{site.label} has. Use it in a simulation on this machine"
            )
