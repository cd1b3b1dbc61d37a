"""Real RabbitMQ, endpoints and Slurm on loopback, around a stand-in for the hosted service.

Tests use the fixtures in `fixtures.py`. A script uses the context managers:

    isolate()                                  # starts the script again inside `isolated`
    with hosted_service(folder) as service, started_endpoints(service, "a", "b") as (a, b):
        Site("a", data, endpoint=a.id)
        service.traffic()                      # requests, submits, tasks, bytes, refusals
"""

from tests.services.endpoints import Endpoint, started_endpoints
from tests.services.machine import isolate, needs, wait_for
from tests.services.service import Service, credentials, hosted_service
from tests.services.slurm import slurm_cluster

__all__ = [
    "Endpoint",
    "Service",
    "credentials",
    "hosted_service",
    "isolate",
    "needs",
    "slurm_cluster",
    "started_endpoints",
    "wait_for",
]
