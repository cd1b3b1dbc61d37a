"""The lines of docs/how-to/facilities.md make jobs that agree with what each facility publishes."""

import os
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from orchestrator.cli.endpoint import app
from orchestrator.endpoints.records import RECORDS
from orchestrator.endpoints.registration import configure
from tests.endpoints.jobs import (
    job_script,
    parsed_template,
    run_job,
    stand_in_for_schedulers,
    worker_environment,
    write_program,
)

PAGE = (Path(__file__).parents[2] / "docs/how-to/facilities.md").read_text()
LINES = {
    name: line
    for line, name in re.findall(r"```sh\n(fedspan endpoint register (\w+) .*?)```", PAGE, re.S)
}


class Published(NamedTuple):
    interface: str
    gpus: int
    cores: int
    directives: str
    launch: str


# From the sources that the page names: Globus Compute's docs/endpoints/configs and the user guides.
PUBLISHED = {
    "polaris": Published(
        "hsn0", 4, 32,
        "select=2:ncpus=32:ngpus=4 filesystems=home:eagle place=scatter walltime=01:00:00",
        "mpiexec --cpu-bind none --depth=64 --ppn 1 -n 2 ",
    ),
    "perlmutter": Published(
        "hsn0", 4, 128,
        "--constraint=gpu --qos=debug --time=30 --gpus-per-node=4 --cpus-per-task=128",
        "srun --ntasks 1 -l --export=ALL --cpus-per-task=128 ",
    ),
    "delta": Published(
        "eth6.560", 4, 64,
        "--partition=gpuA100x4 --account=abc-delta-gpu --gpus-per-node=4 --cpus-per-task=64 "
        "--mem=208G",
        "srun --ntasks 1 -l --export=ALL --cpus-per-task=64 ",
    ),
    "frontier": Published(
        "hsn0", 8, 56,
        "--partition=batch --account=abc --gpus-per-node=8 --cpus-per-task=56",
        "srun --ntasks 1 -l --export=ALL --cpus-per-task=56 ",
    ),
    "expanse": Published(
        "ib0", 4, 40,
        "--partition=gpu --gpus=4 --cpus-per-task=40 --mem=377308M --constraint=lustre",
        "srun --ntasks 1 -l --export=ALL --cpus-per-task=40 ",
    ),
}  # fmt: skip


def words_of(line):
    """The arguments that a login shell makes of the line."""
    variables = {"PROJECT": "abc", "USER": "me", "SCRATCH": "/scratch", "MEMBERWORK": "/orion"}
    script = 'fedspan() { printf "%s\\0" "$@"; }\n' + line
    output = subprocess.check_output(["bash", "-uc", script], env=os.environ | variables, text=True)
    return output.split("\0")[:-1]


def imitate_login_node(monkeypatch, interface):
    stand_in_for_schedulers(monkeypatch)
    mpiexec = write_program(Path("cray/pals/1.8/bin/mpiexec"), 'echo "mpiexec $*"; sh "${@: -1}"')
    monkeypatch.setenv("PATH", f"{mpiexec.parent}:{os.environ['PATH']}")
    write_program(Path("getconf"), "echo 64")
    for program in ("module", "mkdir"):
        write_program(Path(program), "true")
    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "lo"), (2, interface)])
    addresses = {interface: "127.0.0.2"}
    monkeypatch.setattr("parsl.addresses.address_by_interface", lambda ifname: addresses[ifname])
    monkeypatch.setattr("orchestrator.endpoints.registration.register", configure)


def test_the_page_has_a_line_for_each_facility():
    assert list(LINES) == list(PUBLISHED)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_line_makes_the_job_that_its_facility_describes(name, monkeypatch, tmp_path):
    published = PUBLISHED[name]
    imitate_login_node(monkeypatch, published.interface)
    _, *arguments = words_of(LINES[name])
    position = arguments.index("--workspace") + 1
    workspace = arguments[position] = f"{tmp_path}{arguments[position]}"

    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    config = parsed_template(RECORDS.read(name))

    assert config.engine.executor.address == "127.0.0.2"
    assert config.engine.executor.workers_per_node == published.gpus
    directives = re.findall(r"^#(?:SBATCH|PBS -l) (.*)", job_script(config), re.M)
    assert set(published.directives.split()) <= set(directives)
    output = run_job(config)
    assert published.launch in output
    assert f"--available-accelerators {' '.join(map(str, range(published.gpus)))}\n" in output
    variables = worker_environment(config)
    assert int(variables["OMP_NUM_THREADS"]) == published.cores // published.gpus
    assert variables["FEDSPAN_WORKSPACE"] == workspace


def test_the_endpoint_config_keeps_to_the_variables_of_alcfs_template():
    required = {"account", "queue"}
    optional = {
        *("walltime", "nodes_per_block", "max_workers_per_node", "max_idletime", "init_blocks"),
        *("min_blocks", "max_blocks", "launcher_type", "worker_init", "scheduler_options"),
        "select_options",
    }
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], namespace)
    site = namespace["polaris"]
    config = site.endpoint_config
    assert required <= config.keys() <= required | optional
    assert config["max_workers_per_node"] == site.workers == PUBLISHED["polaris"].gpus

    script = config["worker_init"] + "; printenv TMPDIR PATH FEDSPAN_JOB_END"
    began = time.time()
    scratch, path, end = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    assert scratch == "/tmp"
    assert path.startswith(f"{Path.home()}/fedspan-workers/bin:")
    assert config["walltime"] == "1:00:00"
    assert began - 1 <= int(end) - 3600 <= time.time()
