"""Templates go through the endpoint's own renderer and parser, and job scripts through bash."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from parsl import Config
from parsl.concurrent import ParslPoolExecutor

from orchestrator.endpoints.options import Options
from orchestrator.endpoints.registration import configure
from tests.endpoints.jobs import (
    job_script,
    parsed_template,
    run_job,
    stand_in_for_schedulers,
    worker_environment,
    write_program,
)
from tests.services.fixtures import needs_isolated

AWKWARD = "a: {{ 7*7 }} {% endraw %} {# '\" $(touch pwned) `touch pwned`; é #"


@pytest.fixture
def load(tmp_path, monkeypatch):
    stand_in_for_schedulers(monkeypatch)

    def load(**options):
        if options.get("scheduler", "local") != "local":
            options.setdefault("interface", "lo")
        options.setdefault("workspace", str(tmp_path / "workspace"))
        return parsed_template(configure("site", Options(**options)))

    return load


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


@pytest.mark.parametrize(
    ("scheduler", "wanted"),
    [
        ("slurm", ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=16", "--gpus-per-node=4"]),
        ("pbs", ["-l select=2:ncpus=16:ngpus=4", "-l place=scatter"]),
    ],
)
def test_one_worker_can_hold_every_node(load, scheduler, wanted):
    config = load(scheduler=scheduler, nodes=2, gpus=4, one_worker=True)
    executor = config.engine.executor
    assert (executor.workers_per_node, executor.available_accelerators) == (1, [])
    lines = job_script(config, "start the workers").splitlines()
    assert set(wanted) <= {line.partition(" ")[2] for line in lines if line.startswith("#")}
    assert lines.count("start the workers") == 1
    assert not [line for line in lines if "srun" in line or "mpiexec" in line]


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


def test_a_whole_pbs_node_is_asked_for_with_more_than_one_core(load):
    assert "select=1:ncpus=16:ngpus=4\n" in job_script(
        load(scheduler="pbs", gpus=4, exclusive=True)
    )
    assert "select=1:ncpus=32\n" in job_script(load(scheduler="pbs", cores=32, exclusive=True))


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        ("mpich/bin", "--bind-to none"),
        ("cray/pals/1.8/bin", f"--cpu-bind none --depth={os.cpu_count()} --ppn 1"),
    ],
)
def test_mpiexec_gets_the_options_of_the_one_that_the_setup_lines_load(load, folder, options):
    program = write_program(Path(folder, "mpiexec"), 'echo "mpiexec $*"')
    config = load(scheduler="pbs", nodes=3, setup=[f"PATH={program.parent}:$PATH"])
    assert f"mpiexec {options} -n 3 --hostfile" in run_job(config)


@pytest.mark.services
@pytest.mark.parametrize(("package", "kind"), [("mpich", "mpich"), ("openmpi-bin", "openmpi")])
def test_each_pbs_node_gets_one_pool_with_the_jobs_variables(
    load, package, kind, tmp_path, monkeypatch
):
    needs_isolated(package)
    monkeypatch.setenv("GLOBUS_COMPUTE_USER_DIR", str(tmp_path / "globus"))
    mpiexec = write_program(Path("bin/mpiexec"), f'exec {shutil.which(f"mpiexec.{kind}")} "$@"')
    # Like ssh, it starts a command without the caller's environment.
    ssh = write_program(
        Path("bin/ssh"),
        'while [[ $1 == -* ]]; do shift; done\nexec env -i PATH=/usr/bin:/bin HOST_OF_TEST="$1" '
        f'HOME={tmp_path} TMPDIR="$(mktemp -d)" bash -c "${{*:2}}"',
    )
    Path("nodes").write_text("127.0.0.3\n127.0.0.3\n127.0.0.4\n")
    variables = {
        "PBS_NODEFILE": str(tmp_path / "nodes"),
        "HYDRA_LAUNCHER_EXEC": str(ssh),
        "HYDRA_IFACE": "lo",
        "OMPI_MCA_plm_rsh_agent": str(ssh),
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    config = load(scheduler="pbs", nodes=2, setup=[f"PATH={mpiexec.parent}:$PATH"])
    script = job_script(config, r"echo pool \$HOST_OF_TEST \$FEDSPAN_WORKSPACE")
    printed = subprocess.check_output(["bash", "-c", script], env=os.environ | variables, text=True)
    pools = sorted(line for line in printed.splitlines() if line.startswith("pool"))
    assert pools == [f"pool 127.0.0.{host} {tmp_path / 'workspace'}" for host in (3, 4)]


def test_slurms_workers_keep_their_variables_where_the_job_exports_none(load):
    printed = run_job(load(scheduler="slurm", directives=["--export=NONE"]))
    assert any(line.startswith("srun") and "--export=ALL" in line for line in printed.splitlines())


@pytest.mark.parametrize("scheduler", ["local", "slurm", "pbs"])
@pytest.mark.parametrize(
    ("inherited", "taken"),
    [
        ({}, "0 1"),
        ({"CUDA_VISIBLE_DEVICES": "5,2,7"}, "5 2"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-8f6e,GPU-11aa"}, "GPU-8f6e GPU-11aa"),
        ({"ROCR_VISIBLE_DEVICES": "6,7", "CUDA_VISIBLE_DEVICES": "0,1"}, "6 7"),
    ],
)
def test_workers_are_pinned_to_gpus_that_were_left_visible(load, scheduler, inherited, taken):
    assert f"--available-accelerators {taken}\n" in run_job(
        load(scheduler=scheduler, gpus=2), **inherited
    )


def test_workers_that_share_gpus_see_only_as_many_as_were_asked_for(load):
    assert worker_environment(load(gpus=2, workers=4))["CUDA_VISIBLE_DEVICES"] == "0,1"
    config = load(gpus=2, workers=1, setup=["export CUDA_VISIBLE_DEVICES=3,1,0"])
    assert worker_environment(config)["CUDA_VISIBLE_DEVICES"] == "3,1"


@pytest.mark.parametrize("visible", ["3", ""])
def test_a_job_takes_no_gpu_that_was_hidden_from_it(load, visible, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        worker_environment(load(gpus=2), CUDA_VISIBLE_DEVICES=visible)
    assert f"--gpus 2, but CUDA_VISIBLE_DEVICES={visible} lists fewer" in capfd.readouterr().err


@pytest.mark.slow
def test_parsls_own_workers_end_up_on_the_visible_gpus(load, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    write_program(Path("nvidia-smi"), "seq -f 'GPU %g' 0 7")
    executor = load(gpus=2).engine.executor
    executor.provider.init_blocks = 1
    # Each task waits for the other, so the two are on different workers.
    task = (
        "import os, time\n"
        "open(f'{folder}/gpu-' + os.environ['CUDA_VISIBLE_DEVICES'], 'w').close()\n"
        "for _ in range(600):\n"
        "    if len(os.listdir(folder)) < 2: time.sleep(0.1)"
    )
    folder = Path("seen").absolute()
    folder.mkdir()
    with ParslPoolExecutor(Config([executor], initialize_logging=False)) as pool:
        for future in [pool.submit(exec, task, {"folder": str(folder)}) for _ in range(2)]:
            future.result(120)
    assert sorted(path.name for path in folder.iterdir()) == ["gpu-2", "gpu-5"]
