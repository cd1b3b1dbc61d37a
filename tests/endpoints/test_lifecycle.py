"""Registering, changing, stopping and removing a real endpoint."""

import json
import os
import signal

import psutil
import pytest

from tests.services import Endpoint, credentials, wait_for
from tests.services.hosted.auth import LOGIN_CODE

pytestmark = [pytest.mark.services, pytest.mark.slow]


def pid_of(site):
    return int((site.folder / "daemon.pid").read_text())


def listed(site):
    (row,) = json.loads(site.fedspan("endpoint", "list", "--json").stdout)
    return row


def test_an_endpoint_from_a_pasted_code_to_its_removal(service):
    site = Endpoint(service, "laptop")
    site.environment |= {"GLOBUS_COMPUTE_CLIENT_ID": "", "GLOBUS_COMPUTE_CLIENT_SECRET": ""}
    refused = site.fedspan("endpoint", "register", "laptop", check=False)
    assert refused.returncode == 1
    assert "fedspan login" in refused.stderr
    assert "Traceback" not in refused.stderr

    printed = site.register("--private-errors", "--data-root", "data", input=LOGIN_CODE).stdout
    assert f'endpoint="{site.id}"' in printed
    first_id, first_pid = site.id, pid_of(site)
    assert os.getsid(first_pid) != os.getsid(0)
    assert site.workspace.stat().st_mode & 0o777 == 0o700

    site.register()
    assert (site.id, pid_of(site)) == (first_id, first_pid)

    site.register("--idle", 5)
    assert site.id == first_id
    assert pid_of(site) != first_pid
    row = listed(site)
    assert (row["status"], row["private_errors"]) == ("running", True)
    assert row["data_root"] == str(site.home / "data")

    crashed = pid_of(site)
    os.kill(crashed, signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(crashed), "the endpoint to die")
    assert listed(site)["status"] == "stopped"
    site.start()
    assert f"Core Endpoint begins: {site.id}" in site.fedspan("endpoint", "logs", "laptop").stdout

    last_pid = pid_of(site)
    site.fedspan("endpoint", "remove", "laptop")
    assert service.status(first_id) is None
    assert not psutil.pid_exists(last_pid)
    assert not site.folder.exists()
    assert site.workspace.exists()


def test_login_saves_only_credentials_that_work(service):
    site = Endpoint(service, "desk")
    client_id, secret = credentials("clinic")
    saved = site.home / "fedspan/identities/clinic.json"
    arguments = ["login", "clinic", "--client-id", client_id]
    refused = site.fedspan(*arguments, input="mistyped", check=False)
    assert refused.returncode == 1
    assert "does not accept" in refused.stderr
    assert "mistyped" not in refused.stderr
    assert not saved.exists()
    assert secret not in site.fedspan(*arguments, input=secret).stdout
    assert saved.stat().st_mode & 0o777 == 0o600

    site.environment |= {"GLOBUS_COMPUTE_CLIENT_ID": "", "GLOBUS_COMPUTE_CLIENT_SECRET": ""}
    assert "did not finish" in site.fedspan("login", input="wrong", check=False).stderr
    assert "logged in" in site.fedspan("login", input=LOGIN_CODE).stdout
