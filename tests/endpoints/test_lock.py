"""Registering a locked endpoint, without the service."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.keys import read_key
from orchestrator.cli.endpoint import app
from orchestrator.endpoints import daemon, endpoint_address, locked_folder
from orchestrator.endpoints.options import Options
from orchestrator.endpoints.records import RECORDS
from orchestrator.endpoints.registration import configure
from orchestrator.endpoints.template import TEMPLATE
from tests.endpoints.test_commands import ID, endpoint


@pytest.fixture
def offline(monkeypatch):
    """`register` writes its files and gets an id, and nothing starts."""

    def register(name, options):
        record = replace(configure(name, options), id=ID)
        record.save()
        daemon.describe_to_gate(record)
        return record

    monkeypatch.setattr("orchestrator.endpoints.registration.register", register)
    monkeypatch.setattr(daemon, "run_program", lambda *_: None)


def listed():
    return json.loads(endpoint("list", "--json"))[0]


def test_registering_prints_the_address_and_only_removing_changes_it(offline, tmp_path):
    printed = endpoint("register", "clinic", "--locked")
    folder = locked_folder("clinic")
    address = f"{ID}:{read_key(folder / 'key.pem').public}"
    assert f'endpoint = "{address}"' in printed
    assert folder.stat().st_mode & 0o777 == 0o700
    assert json.loads((folder / "site.json").read_text()) == {
        "format": 2,
        "endpoint": ID,
        "name": "clinic",
        "workspace": str(tmp_path / "fedspan/workspace"),
        "proof": str(tmp_path / "globus/clinic/lock_proof.json"),
    }
    assert endpoint("list").splitlines()[1].split()[-2:] == ["yes", address]

    endpoint("register", "clinic", "--workspace", "scratch")
    assert json.loads((folder / "site.json").read_text())["workspace"] == str(tmp_path / "scratch")
    (folder / "audit").write_text("kept")
    endpoint("remove", "clinic")
    endpoint("register", "clinic")
    assert listed()["address"] != address and listed()["private_errors"]
    address = listed()["address"]

    unlocked = CliRunner().invoke(app, ["register", "clinic", "--no-locked"])
    assert "'clinic' is not locked" in unlocked.stderr
    assert (listed()["address"], listed()["locked"]) == (ID, False)
    assert not (tmp_path / "globus/clinic/config.py").exists()
    endpoint("register", "clinic", "--locked")
    assert listed()["address"] == address
    assert (folder / "audit").read_text() == "kept"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--workspace .", "inside the workspace"),
        ("--workspace link", "inside the workspace"),
        ("--no-private-errors", "keeps its errors private"),
        (f"--id {ID}:{'a' * 64}", "leave out --locked"),
        (f"--id {ID} --gpus 1", "Leave out"),
        ("--id 12", "not a UUID"),
    ],
)
def test_what_would_weaken_the_lock_is_refused(offline, arguments, words, tmp_path):
    Path("link").symlink_to(tmp_path / "fedspan")
    with pytest.raises(FedspanError, match=words):
        endpoint("register", "clinic", "--locked", *arguments.split())
    assert not RECORDS.names() and not (tmp_path / "fedspan/locked").exists()


def test_a_lost_or_swapped_key_is_never_replaced(offline):
    for name in ("clinic", "other"):
        endpoint("register", name, "--locked")
    key = locked_folder("clinic") / "key.pem"
    key.unlink()
    assert listed()["status"] == "key lost"
    for command in ("register", "start"):
        with pytest.raises(FedspanError, match="is gone"):
            endpoint(command, "clinic")
    shutil.copy(locked_folder("other") / "key.pem", key)
    with pytest.raises(FedspanError, match="not the key in the address"):
        endpoint("start", "clinic")


def test_an_endpoint_does_not_start_without_its_test(offline, tmp_path):
    endpoint("register", "clinic", "--locked")
    (tmp_path / "globus/clinic/config.py").unlink()
    with pytest.raises(FedspanError, match="endpoint register clinic"):
        endpoint("start", "clinic")
    endpoint("register", "clinic")
    assert (tmp_path / "globus/clinic/config.py").exists()


def test_an_account_on_a_facilitys_endpoint_gets_a_key_of_its_own():
    printed = endpoint("register", "facility", "--id", ID, "--locked")
    folder = locked_folder("facility")
    assert endpoint_address("facility") == (ID, read_key(folder / "key.pem").public)
    assert json.loads((folder / "site.json").read_text())["endpoint"] == ID
    assert endpoint("register", "facility", "--id", ID, "--locked") == printed


@pytest.mark.parametrize("scheduler", ["local", "slurm", "pbs"])
def test_workers_find_the_folder_whatever_the_setup_lines_do(scheduler, tmp_path):
    options = Options(str(tmp_path / "w"), scheduler=scheduler, locked=True)
    record = configure("clinic", replace(options, setup=["unset FEDSPAN_LOCKED"]))
    template = (Path(record.folder) / TEMPLATE).read_text().rpartition("-%}")[2]
    script = yaml.safe_load(template)["engine"]["provider"]["worker_init"]
    subprocess.run(["bash", "-c", f"{script}\nenv > seen"], check=True)
    seen = Path("seen").read_text().splitlines()
    assert {f"FEDSPAN_LOCKED={locked_folder('clinic')}", "FEDSPAN_PRIVATE_ERRORS=1"} <= set(seen)
