"""One client on several nodes. They are all this machine, under a real Slurm or mpiexec."""

import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from endpoint_functions.train.distributed import batch_job
from orchestrator import Federation, FedspanError, Site, Training
from tests.endpoints.jobs import write_program
from tests.faults import Scripted, kind_of
from tests.helpers import site, train
from tests.services import started_endpoints
from tests.services.fixtures import needs_isolated
from tests.services.machine import wait_for
from tests.services.slurm import NODES, slurm_says
from tests.shipping.cases import assert_weights, points
from tests.train.spread import (
    CLIENTS,
    KEEPING,
    TRAINING,
    DiesOnce,
    Pulled,
    Witness,
    addresses_until_killed,
    compare,
)


@pytest.fixture(autouse=True)
def no_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_JOB_", "SLURM_STEP_", "SLURMD_", "PBS_")):
            monkeypatch.delenv(name)
    # This machine's name may stand for an address that the tests' own network lacks.
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


class Located(DiesOnce):
    """Each rank also writes down the node that it is on."""

    def loss(self, model, batch):
        if torch.distributed.is_initialized():
            node = os.environ.get("SLURMD_NODENAME") or os.environ.get("HOST_OF_TEST", "first")
            self.marker.with_name(f"rank{torch.distributed.get_rank()}").write_text(node)
        return super().loss(model, batch)


def nodes_by_rank(folder):
    return [path.read_text() for path in sorted(folder.glob("rank?"))]


@pytest.mark.services
def test_two_slurm_nodes_take_the_steps_of_one_process_though_a_rank_is_lost(
    slurm, service, tmp_path
):
    options = ["--scheduler=slurm", "--interface=lo", "--nodes=2", "--one-worker"]
    options.append("--setup=export MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo")
    objective = Located(tmp_path / "died")
    with (
        started_endpoints(service, "cluster", options=options) as (cluster,),
        Federation([Site("cluster", partial(points, 21), endpoint=cluster.id)]) as federation,
    ):
        spread = {"nodes": 2, "processes": 2}
        compare(federation, tmp_path / "log", KEEPING, spread, objective=objective)
        assert slurm_says("squeue", "--noheader", "--format=%T %D") == "RUNNING 2"
        wait_for(lambda: "python" not in slurm_says("squeue", "--steps"), "the ranks to end", 30)
    assert objective.marker.exists()
    assert nodes_by_rank(tmp_path) == [NODES[0], NODES[0], NODES[1], NODES[1]]
    wait_for(lambda: not slurm_says("squeue", "--noheader"), "stop to end the job", 30)


@pytest.mark.services
def test_shards_on_two_slurm_nodes_equal_one_process_and_resume(slurm, service, tmp_path):
    options = ["--scheduler=slurm", "--interface=lo", "--nodes=2", "--one-worker"]
    options.append("--setup=export MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo")
    sharded, objective = replace(KEEPING, nodes=2, shard=True), Located(tmp_path / "died")
    with (
        started_endpoints(service, "cluster", options=options) as (cluster,),
        Federation([Site("cluster", partial(points, 21), endpoint=cluster.id)]) as federation,
    ):
        go = partial(federation.train, Witness(tmp_path / "log"), objective=objective)
        alone = go(rounds=2, training=KEEPING)
        go(rounds=1, training=sharded, out="run")
        resumed = go(rounds=2, training=sharded, out="run", resume=True)
    assert_weights(resumed.model, alone.model.state_dict(), tolerance=1e-4)
    assert objective.marker.exists()
    assert nodes_by_rank(tmp_path) == list(NODES[:2])
    wait_for(lambda: not slurm_says("squeue", "--noheader"), "stop to end the job", 30)


def in_pbs_job(monkeypatch, *hosts):
    Path("nodefile").write_text("".join(f"{host}\n{host}\n" for host in hosts))
    monkeypatch.setenv("PBS_NODEFILE", str(Path("nodefile").absolute()))


def put_on_path(monkeypatch, program):
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")


@pytest.mark.services
@pytest.mark.parametrize(("package", "kind"), [("mpich", "mpich"), ("openmpi-bin", "openmpi")])
def test_three_nodes_under_mpiexec_take_the_steps_of_one_process(
    package, kind, monkeypatch, tmp_path
):
    needs_isolated(package)
    mpiexec = shutil.which(f"mpiexec.{kind}")
    put_on_path(monkeypatch, write_program(Path("bin/mpiexec"), f'exec {mpiexec} "$@"'))
    # Like ssh, it starts a command without the caller's environment.
    ssh = write_program(
        Path("bin/ssh"),
        'while [[ $1 == -* ]]; do shift; done\nexec env -i PATH=/usr/bin:/bin HOST_OF_TEST="$1" '
        f'HOME={tmp_path} TMPDIR="$(mktemp -d)" bash -c "${{*:2}}"',
    )
    monkeypatch.setenv("HYDRA_LAUNCHER_EXEC", str(ssh))
    monkeypatch.setenv("HYDRA_IFACE", "lo")
    monkeypatch.setenv("OMPI_MCA_plm_rsh_agent", str(ssh))
    monkeypatch.setenv("OMPI_MCA_oob_tcp_if_include", "lo")
    in_pbs_job(monkeypatch, "first", "127.0.0.3", "127.0.0.4", "unused")
    objective = Located(tmp_path / "died")
    with Federation([site("a", CLIENTS, device="cpu")]) as federation:
        options = {"objective": objective, "algorithm": Pulled()}
        compare(federation, tmp_path / "log", TRAINING, {"nodes": 3}, **options)
    assert objective.marker.exists()
    assert sorted(nodes_by_rank(tmp_path)) == ["127.0.0.3", "127.0.0.4", "first"]


@pytest.mark.services
def test_a_launcher_that_fails_is_named_and_not_tried_again(monkeypatch):
    needs_isolated()
    in_pbs_job(monkeypatch, "first", "second")
    put_on_path(monkeypatch, write_program(Path("bin/mpiexec"), "echo >> calls; exit 3"))
    with pytest.raises(FedspanError, match=r"`mpiexec -n 1 -host second .*status 3.*endpoint logs"):
        train([site("a", CLIENTS[0], device="cpu")], nn.Linear(4, 3), training=Training(nodes=2))
    assert Path("calls").read_text() == "\n"


@pytest.mark.services
def test_the_store_has_one_address_and_other_nodes_end_with_the_worker(monkeypatch, tmp_path):
    needs_isolated()
    in_pbs_job(monkeypatch, "first", "second")
    put_on_path(monkeypatch, write_program(Path("bin/mpiexec"), 'exec "${@:7}"'))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.2")
    assert addresses_until_killed(tmp_path, "nodes=2") == {"127.0.0.1", "127.0.0.2"}


def test_crays_mpiexec_is_given_its_own_options(monkeypatch):
    in_pbs_job(monkeypatch, "x1", "x2", "x3")
    put_on_path(monkeypatch, write_program(Path("pals/1.3/bin/mpiexec"), "true"))
    expected = f"mpiexec -n 2 --hosts x2,x3 --ppn 1 --cpu-bind none --depth={os.cpu_count()}"
    assert batch_job.launcher(3) == expected.split()


IN_SLURM_JOB = {"SLURMD_NODENAME": "first", "SLURM_JOB_NUM_NODES": "2"}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "its worker has none.* --nodes 2 --one-worker"),
        ({"SLURM_JOB_NUM_NODES": "2"}, "its worker has none"),
        (IN_SLURM_JOB | {"SLURM_JOB_NUM_NODES": "1"}, "its job has 1.* --nodes 2 --one-worker"),
        (IN_SLURM_JOB | {"SLURM_STEP_NUM_NODES": "2"}, "no workers of their own.* --one-worker"),
        (IN_SLURM_JOB | {"PATH": "/nowhere"}, "needs srun.* --setup"),
    ],
)
def test_a_site_without_such_a_job_refuses_before_round_1(variables, message, monkeypatch):
    def noting(request, run):
        kinds.append(kind_of(request))
        return run(request)

    kinds = []
    for name, value in {**variables, "FEDSPAN_PRIVATE_ERRORS": "1"}.items():
        monkeypatch.setenv(name, value)
    sites = [site("a", CLIENTS[0], device="cpu", executor=Scripted(noting))]
    with pytest.raises(FedspanError, match=f"'a'.*nodes=2 .*{message}"):
        train(sites, nn.Linear(4, 3), training=Training(nodes=2))
    assert "survey" in kinds and "train" not in kinds
