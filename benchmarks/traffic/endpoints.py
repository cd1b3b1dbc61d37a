"""Two sites on real endpoints, on loopback, and what the service saw of each round."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from orchestrator import Federation, Run, Site
from tests.services import Service, hosted_service, started_endpoints
from tests.services.machine import environment

SITES = 2


@contextmanager
def running(scratch: Path, count: int = SITES) -> Iterator[tuple[Service, list[str]]]:
    names = [f"endpoint{number}" for number in range(count)]
    with (
        environment(FEDSPAN_HOME=scratch / "home"),
        hosted_service(scratch) as service,
        started_endpoints(service, *names) as endpoints,
    ):
        yield service, [endpoint.id for endpoint in endpoints]


def train(
    service: Service, sites: list[Site], model: Any, **options: Any
) -> tuple[Run, list[Counter[str]]]:
    totals = [service.traffic()]
    with Federation(sites) as federation:
        run = federation.train(
            model, on_round=lambda _: totals.append(service.traffic()), **options
        )
    return run, [after - before for before, after in pairwise(totals)]
