"""Runs over a real sshd, which must give what the same run gives on this machine."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn

from orchestrator import Data, Federation, FedspanError, Privacy, Run, Site, Training
from orchestrator.session.cleaning import clean_sites
from orchestrator.transport.ssh.login import LOGINS
from tests.helpers import assert_same_bits, site, train
from tests.services import wait_for
from tests.services.slurm import slurm_says
from tests.services.sshd import PYTHON, Cable

pytestmark = pytest.mark.services

PARTS = Data("digits").split(4, "dirichlet:0.5")
OPTIONS = {"rounds": 3, "training": Training(lr=0.1, batch_size=16)}


def two_sites(north, south, make=Site):
    return [make("north", PARTS[:2], **north), make("south", PARTS[2:], **south)]


@pytest.fixture(scope="module")
def local_weights(tmp_path_factory):
    out = tmp_path_factory.mktemp("local") / "run"
    return train(two_sites({}, {}, site), "mlp", out=out, **OPTIONS).model


@pytest.fixture(scope="module")
def cable(lab):
    with closing(Cable(lab)) as cable:
        yield cable


@pytest.fixture(scope="module")
def federation(network, lab, cable):
    """One site is behind a jump host, and the other has a login script that talks."""
    chatty = network.machine("chatty")
    (chatty.home / ".bashrc").write_text(
        r"echo Welcome; echo 'Quota: 97%' >&2; head -c 100000 /dev/urandom; printf 'no line end'"
    )
    (chatty.home / "json.py").write_text("raise SystemExit('not the standard one')")
    network.machine("gateway")
    hidden = network.alias("hidden", lab, Port=cable.port, ProxyJump="gateway")
    with Federation(two_sites(hidden, chatty.place)) as federation:
        yield federation


def test_two_sites_give_the_local_weights(federation, local_weights, network, lab):
    run = federation.train("mlp", **OPTIONS)
    assert_same_bits(run.model, local_weights)
    assert run.events == []
    assert "Accepted publickey" in (network.folder / "gateway/sshd.log").read_text()
    assert list((lab.workspace / "source").glob("*/endpoint_functions/entry.py"))
    assert not list(lab.workspace.glob("run-*"))


def test_a_stopped_run_is_resumed_or_cleaned(federation, local_weights, lab, tmp_path):
    def interrupt(record):
        raise KeyboardInterrupt

    for name in ("resumed", "cleaned"):
        with pytest.raises(KeyboardInterrupt):
            federation.train("mlp", out=name, on_round=interrupt, **OPTIONS)
    assert_same_bits(
        federation.train("mlp", out="resumed", resume=True, **OPTIONS).model, local_weights
    )
    assert PYTHON not in Path("cleaned/run.json").read_text()
    LOGINS.path(federation.sites[1]._login.key).unlink()  # as if the folder were someone else's
    outcomes = dict(clean_sites(tmp_path / "cleaned", timeout=120))
    assert outcomes["north"] > 0
    assert not list(lab.workspace.glob("run-*"))
    assert "cannot be reached from here" in str(outcomes["south"])


def test_a_secure_sum_and_privacy_work(federation, local_weights):
    summed = federation.train("mlp", secure_sum=True, **OPTIONS)
    torch.testing.assert_close(
        summed.model.state_dict(), local_weights.state_dict(), atol=1e-4, rtol=0
    )
    private = federation.train("mlp", privacy=Privacy(epsilon=5, delta=1e-5), **OPTIONS)
    assert 4.5 < private.history[-1]["epsilon"] <= 5


def test_check_and_logs_work(federation):
    def loop(model, batches, optimizer):
        print("said at the site")
        os.write(1, b"and past Python's streams\n")

    assert federation.check("mlp").ok
    run = federation.train("mlp", rounds=1, training=Training(loop=loop))
    assert "said at the site" in run.logs("north")


@pytest.mark.parametrize(("module", "package"), [("h5py", "h5py"), ("PIL", "pillow")])
def test_a_library_that_only_some_work_needs_is_named(federation, module, package):
    def without_it():
        from unittest.mock import patch

        from endpoint_functions.common.errors import require

        with patch.dict(sys.modules, {module: None}):
            require(module, "hdf5") if module == "h5py" else __import__(module)

    with pytest.raises(FedspanError, match=f"`{sys.executable} -m pip install {package}`"):
        federation.call(without_it)


@pytest.mark.parametrize("direction", ["down", "up"])
def test_a_transfer_that_is_cut_goes_on_where_it_was(federation, cable, direction):
    model = nn.Linear(64, 10)
    model.register_buffer("ballast", torch.randint(-(2**62), 2**62, (4_000_000,)))

    def loop(model, batches, optimizer):
        generator = torch.Generator().manual_seed(1)
        model.ballast.random_(-(2**62), 2**62, generator=generator)

    before = cable.carried[direction]
    cable.cut_at[direction] = before + 24e6
    run = federation.train(model, rounds=1, training=Training(loop=loop), evaluate_every=None)
    loop(model, None, None)
    assert torch.equal(run.model.ballast, model.ballast)
    assert [(each["kind"], each["site"]) for each in run.events] == [("retry", "north")]
    assert "the connection to hidden was cut" in run.events[0]["message"]
    assert 32e6 < cable.carried[direction] - before < 44e6


def test_a_connection_that_is_cut_in_a_task_is_opened_again(federation, cable, tmp_path):
    class Stalling(nn.Linear):
        def forward(self, batch, marker=str(tmp_path / "pid")):
            import os
            import threading

            if os.environ["HOME"].endswith("lab/home") and not os.path.lexists(marker):
                os.symlink(str(os.getpid()), marker)  # noqa: PTH211
                threading.Event().wait()
            return super().forward(batch)

    model, plain = (nn.Sequential(nn.Flatten(), kind(64, 10)) for kind in (Stalling, nn.Linear))
    plain.load_state_dict(model.state_dict())
    expected = train(two_sites({}, {}, site), plain, **OPTIONS).model
    handle = federation.start(model, **OPTIONS)
    wait_for((tmp_path / "pid").is_symlink, "the task to stall")
    cable.cut()
    run = handle.wait()
    assert_same_bits(run.model, expected)
    assert [each["kind"] for each in run.events] == ["retry"]
    assert not Path(f"/proc/{(tmp_path / 'pid').readlink()}").exists()


def test_a_site_runs_in_a_batch_job_and_shows_its_wait(slurm, network, local_weights):
    cluster = network.machine("cluster", SLURM_CONF=os.environ["SLURM_CONF"])
    in_job = {"ssh": "cluster", "python": f"srun --hold --job-name site env {PYTHON}"}

    def job():
        return slurm_says("squeue", "--noheader", "--name=site", "--format=%i", "--states=PD,R")

    def release_when_shown():
        def shown():
            status = handle._progress.sites["north"]
            return status.state == "queued" and f"job {job()} queued" in status.note

        wait_for(shown, "the wait to show")
        slurm_says("scontrol", "release", job())

    def end_the_job(record):
        if record["round"] == 1:
            slurm_says("scancel", job())

    sites = [Site("north", PARTS[:2], **in_job), site("south", PARTS[2:])]
    with Federation(sites[:1]) as federation:
        (row,) = federation.check("mlp", timeout=2).rows
        assert row["state"] == "queued"
        wait_for(job, "the job")
    wait_for(lambda: not job(), "the job to leave the queue")
    with Federation(sites) as federation:
        handle = federation.start("mlp", on_round=end_the_job, **OPTIONS)
        release_when_shown()
        wait_for(lambda: handle.history, "a round")
        release_when_shown()
        assert_same_bits(handle.wait().model, local_weights)
        assert job()
    wait_for(lambda: not job(), "the job to end")
    assert cluster.logins() == 3
    with pytest.raises(FedspanError, match=r"several copies of Python. Give it --ntasks 1"):
        train([Site("a", PARTS, ssh="cluster", python=f"srun -n 2 env {PYTHON}")], "mlp")


def test_one_run_mixes_an_endpoint_and_a_login(endpoints, service, lab, local_weights):
    sites = two_sites({"endpoint": endpoints[0].id}, lab.place)
    assert_same_bits(train(sites, "mlp", **OPTIONS).model, local_weights)


def test_the_command_takes_a_machine(lab):
    command = [sys.executable, "-m", "orchestrator", "run", "--rounds", "1", "--out", "run"]
    subprocess.run([*command, "--ssh", "me@lab", "--python", PYTHON], check=True)
    subprocess.run([*command[:3], "resume", "run", "--rounds", "2"], check=True)
    assert len(Run.load("run").history) == 2
    assert '"ssh me@lab"' in Path("run/run.json").read_text()
