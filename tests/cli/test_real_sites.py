"""The command and the pre-flight, against real endpoints and real Slurm."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator import Federation, Site
from orchestrator.session import session as connection
from orchestrator.storage.history import read_history
from tests.cli.commands import write
from tests.services import Endpoint, wait_for
from tests.services.slurm import slurm_says

pytestmark = [pytest.mark.services, pytest.mark.slow]


def test_run_check_and_clean_over_two_endpoints(service, endpoints, fedspan):
    flags = [f"--endpoint={each.id}" for each in endpoints]
    flags += ["--clients=3", "--model=logistic", "--algorithm=scaffold", "--rounds=1"]
    assert "Ready to train" in fedspan("check", *flags).out
    before = [set(each.workspace.glob("run-*")) for each in endpoints]
    fedspan("run", *flags, "--out=run")
    assert [site["clients"] for site in read_history(Path("run"))[0]["sites"]] == [1, 2]
    assert fedspan("clean", "run").out.count("freed") == 2
    assert [set(each.workspace.glob("run-*")) for each in endpoints] == before


def test_five_troubles_have_five_messages(service, endpoints, slurm, monkeypatch):
    monkeypatch.setattr(connection, "OFFLINE_SECONDS", 1)
    slurm_says("scontrol", "create", "PartitionName=closed", "Nodes=ALL", "AllowAccounts=physics")
    hiding = write("hiding/sitecustomize.py", "import sys; sys.modules['torch'] = None")
    batch = ["--scheduler=slurm", "--interface=lo"]
    options = {
        "account": [*batch, "--partition=closed", "--account=poetry"],
        "queue": [*batch, "--directive=--begin=now+1hour"],
        "torch": [f"--setup=export PYTHONPATH={hiding.parent.absolute()}"],
        "offline": [],
    }
    made = {name: Endpoint(service, name) for name in options}
    with ThreadPoolExecutor(len(made)) as pool:
        try:
            list(pool.map(lambda name: made[name].register(*options[name]), made))
            made["offline"].stop()
            wait_for(lambda: service.status(made["offline"].id) == "offline", "the stop")
            service.reset()  # registering used up the rate, and this check waits for only 1 s
            sites = {name: Site(name, "digits", endpoint=each.id) for name, each in made.items()}
            sites["data"] = Site("data", "/nowhere", endpoint=endpoints[0].id)
            # A check ends once every site has failed, but waits out its timeout for a queue.
            with Federation(sites.pop("queue")) as queued, Federation(sites.values()) as failing:
                queued.check("mlp", timeout=3)
                rows = failing.check("mlp", timeout=300).rows
                wait_for(lambda: "BeginTime" in slurm_says("squeue"), "the job to be queued")
                rows += queued.check("mlp", timeout=3).rows
        finally:
            list(pool.map(Endpoint.stop, [each for each in made.values() if each.id]))
    expected = {
        "account": ("failed", "Invalid account", "--account"),
        "queue": ("queued", "still queued", "squeue"),
        "torch": ("failed", "has no torch", "pip install torch"),
        "offline": ("failed", "is offline", "fedspan endpoint start"),
        "data": ("failed", "no file or folder at /nowhere", "as the site sees it"),
    }
    for row in rows:
        state, cause, next_step = expected[row["site"]]
        (problem,) = row["problems"]
        assert row["state"] == state and cause in problem and next_step in problem, problem
        assert sum(cause in each["problems"][0] for each in rows) == 1
