"""Services as pytest fixtures. Each starts once, when a test first asks for it."""

import tempfile
from pathlib import Path

import pytest

from tests.services import hosted_service, needs, slurm_cluster, started_endpoints
from tests.services.machine import is_isolated, skip
from tests.services.sshd import ssh_network


def needs_isolated(*packages):
    needs("iproute2", *packages)
    if not is_isolated():
        skip("needs its own network: tests/services/isolated pytest -m services")


@pytest.fixture(scope="session")
def hosted(tmp_path_factory):
    needs_isolated("rabbitmq-server")
    with hosted_service(tmp_path_factory.mktemp("hosted")) as service:
        yield service


@pytest.fixture
def service(hosted, tmp_path, monkeypatch):
    """The stand-in with its counts at zero, and an orchestrator that has sent nothing yet."""
    monkeypatch.setenv("FEDSPAN_HOME", str(tmp_path / "fedspan"))
    hosted.reset()
    yield hosted
    hosted.reset()


@pytest.fixture(scope="session")
def endpoints(hosted):
    """Two online endpoints, each with one worker and one torch thread. Leave them running."""
    with started_endpoints(hosted, "first", "second") as started:
        for endpoint in started:
            endpoint.shorten_waits()
        yield started


@pytest.fixture(scope="session")
def slurm():
    needs_isolated("munge", "slurm-client", "slurmctld", "slurmd")
    # Not under pytest's folder: a socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, slurm_cluster(Path(folder)):
        yield


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    """It starts machines that `ssh` reaches."""
    needs_isolated("libnss-wrapper", "openssh-client", "openssh-server")
    with ssh_network(tmp_path_factory.mktemp("ssh")) as network:
        yield network


@pytest.fixture(scope="session")
def lab(network):
    return network.machine("lab")
