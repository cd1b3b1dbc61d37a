"""Templates go through the endpoint's own renderer and parser, and job scripts through bash."""

import os
import pwd
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from globus_compute_endpoint.endpoint.config.utils import (
    get_config,
    load_config_yaml,
    render_config_user_template,
)
from globus_compute_endpoint.endpoint.identity_mapper import MappedPosixIdentity

from orchestrator.endpoints.options import Options
from orchestrator.endpoints.registration import configure
from orchestrator.endpoints.template import TEMPLATE

AWKWARD = "a: {{ 7*7 }} {% endraw %} {# '\" $(touch pwned) `touch pwned`; é #"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The parsed configuration. Slurm and PBS are scripts that keep what they are given."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    keep = 'printf "%s\\n" "$@" > arguments; cp "${@: -1}" job; echo Submitted batch job 1'
    for name, body in {"sacct": "true", "sbatch": keep, "qsub": keep}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(
        "parsl.executors.high_throughput.executor.get_all_addresses",
        lambda: pytest.fail("Parsl would look its address up outside"),
    )

    def load(**options):
        if options.get("scheduler"):
            options.setdefault("interface", "lo")
        options.setdefault("workspace", str(tmp_path / "workspace"))
        folder = Path(configure("site", Options(**options)).folder)
        core = get_config(folder)
        user = MappedPosixIdentity(
            local_user_record=pwd.getpwuid(os.getuid()),
            matched_identity=uuid.uuid4(),
            globus_identity_candidates=[],
        )
        template = folder / TEMPLATE
        config = load_config_yaml(
            render_config_user_template(core, template.read_text(), template, user)
        )
        assert core.amqp_port == config.amqp_port == 443
        return config

    return load


def job_script(config):
    provider = config.engine.executor.provider
    provider.script_dir = str(Path.cwd())
    provider.submit("true", 1)
    return Path("job").read_text()


def worker_environment(config, **inherited):
    script = config.engine.executor.provider.worker_init + "\nenv -0 > environment"
    subprocess.run(["bash", "-c", script], env=os.environ | inherited, check=True)
    return dict(line.split("=", 1) for line in Path("environment").read_text().split("\0")[:-1])


def test_a_laptop_stays_on_loopback_and_keeps_its_workers_for_the_idle_time(load):
    config = load()
    assert config.engine.executor.address == "127.0.0.1"
    assert config.engine._job_status_kwargs["max_idletime"] == 15 * 60
    config = load(idle=120)
    assert config.engine._job_status_kwargs["max_idletime"] == 7200
    assert config.idle_heartbeats_soft * config.heartbeat_period > 7200


def test_a_slurm_job_asks_for_what_was_chosen_and_no_whole_node(load):
    config = load(
        scheduler="slurm",
        account="m123",
        partition="gpu",
        walltime="1-02:00:00",
        nodes=2,
        gpus=4,
        directives=["--qos=long"],
    )
    script = job_script(config)
    wanted = ["account=m123", "partition=gpu", "time=1560", "nodes=2", "gpus-per-node=4"]
    for flag in [*wanted, "cpus-per-task=16", "qos=long"]:
        assert f"#SBATCH --{flag}" in script.splitlines()
    assert "exclusive" not in script
    assert config.engine.executor.available_accelerators == ["0", "1", "2", "3"]
    assert config.engine.executor.workers_per_node == 4
    assert "#SBATCH --exclusive" in job_script(load(scheduler="slurm", exclusive=True))


@pytest.mark.parametrize("nodes", [1, 3])
def test_pbs_templates_load_in_the_endpoints_parser(load, nodes):
    config = load(
        scheduler="pbs",
        account="Project",
        partition="debug",
        walltime="2:00:00",
        nodes=nodes,
        gpus=4,
        cores=32,
        directives=["-l filesystems=home:eagle"],
    )
    script = job_script(config)
    for line in ["walltime=02:00:00", f"select={nodes}:ncpus=32:ngpus=4", "filesystems=home:eagle"]:
        assert f"#PBS -l {line}" in script.splitlines()
    assert "excl" not in script
    assert ("mpiexec" in script) == (nodes > 1)
    assert Path("arguments").read_text().split()[:4] == ["-q", "debug", "-A", "Project"]


def test_one_worker_can_hold_every_gpu(load):
    executor = load(gpus=4, workers=1).engine.executor
    assert (executor.workers_per_node, executor.available_accelerators) == (1, [])


def test_what_the_user_types_stays_text(load, tmp_path):
    workspace = str(tmp_path / AWKWARD)
    config = load(
        scheduler="pbs",
        account=AWKWARD,
        workspace=workspace,
        data_root=AWKWARD,
        private_errors=True,
        setup=["export BRACES='{{ 7*7 }}'\nexport SECOND=\"${BRACES}: x\""],
    )
    job_script(config)
    assert Path("arguments").read_text().splitlines()[:2] == ["-A", AWKWARD]
    variables = worker_environment(config)
    assert (variables["FEDSPAN_WORKSPACE"], variables["FEDSPAN_DATA"]) == (workspace, AWKWARD)
    assert variables["SECOND"] == "{{ 7*7 }}: x"
    assert not Path("pwned").exists()


def test_workers_get_this_python_their_share_of_cores_and_no_secret(load):
    config = load(scheduler="slurm", walltime="00:30:00", workers=3, cores=7, setup=["PATH=/bin"])
    began = time.time()
    variables = worker_environment(config, GLOBUS_COMPUTE_CLIENT_SECRET="hush")
    assert variables["PATH"].split(":")[0] == str(Path(sys.executable).parent)
    assert variables["OMP_NUM_THREADS"] == "2"
    assert began - 1 <= int(variables["FEDSPAN_JOB_END"]) - 1800 <= time.time()
    assert variables["FEDSPAN_PRIVATE_ERRORS"] == "0"
    assert "hush" not in variables.values()


def test_local_workers_split_the_machines_cores(load):
    variables = worker_environment(load(workers=2), OMP_NUM_THREADS="64")
    assert int(variables["OMP_NUM_THREADS"]) == max(1, len(os.sched_getaffinity(0)) // 2)
    assert "FEDSPAN_JOB_END" not in variables


def test_private_errors_keep_a_jobs_output_at_the_site(load, tmp_path, capfd):
    worker_environment(load(private_errors=True, setup=["echo MARKER; echo MARKER >&2"]))
    assert "MARKER" not in "".join(capfd.readouterr())
    assert (tmp_path / "workspace/workers.log").read_text() == "MARKER\nMARKER\n"
