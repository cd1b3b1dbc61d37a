"""The manual's systemd unit."""

import configparser
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.locked.clinics import agree_on, write_patients
from tests.locked.hospitals import Hospital
from tests.locked.test_runs import locked_run
from tests.services import Endpoint, wait_for
from tests.services.endpoints import FEDSPAN
from tests.services.machine import ROOT


def unit():
    """With this environment's command."""
    page = (ROOT / "docs/how-to/locked-site.md").read_text()
    text = re.search(r"```ini\n(.*?)```", page, re.DOTALL)[1]
    return text.replace("/home/fedspan/.venv/bin/fedspan", str(FEDSPAN))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_it():
    Path("fedspan-north.service").write_text(unit())
    command = ["systemd-analyze", "verify", "./fedspan-north.service"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "fedspan-north" not in done.stderr, done.stderr


@pytest.mark.services
@pytest.mark.slow
def test_its_command_serves_a_study_and_ends_cleanly_on_a_signal(service):
    settings = configparser.ConfigParser()
    settings.read_string(unit())
    command, umask = (settings["Service"][key] for key in ("ExecStart", "UMask"))
    site = Endpoint(service, "north")
    site.register("--locked")
    assert "running already" in site.fedspan(*command.split()[1:], check=False).stderr
    site.stop()
    site.shorten_waits()
    options = {"env": os.environ | site.environment, "umask": int(umask, 8), "cwd": "/"}
    with subprocess.Popen(command.split(), stdin=subprocess.DEVNULL, **options) as process:
        try:
            wait_for((site.folder / "daemon.pid").exists, "the endpoint to start")
            wait_for(lambda: service.status(site.id) == "online", "the endpoint to be online")
            assert int((site.folder / "daemon.pid").read_text()) == process.pid
            agree_on([Hospital(site, write_patients("north.csv", 100, seed=0))])
            assert locked_run(rounds=1).history
        finally:
            process.terminate()
    assert process.returncode == 0
    assert "stopped" in site.fedspan("endpoint", "list").stdout
