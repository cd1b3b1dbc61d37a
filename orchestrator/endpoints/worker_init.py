"""The bash lines that a job runs before it starts its workers: Parsl's `worker_init`."""

import os
import shlex
import sys
from pathlib import Path

from orchestrator.endpoints.options import Options
from orchestrator.service.identities import CLIENT_ID, CLIENT_SECRET

# Cray's mpiexec (PALS) spells binding its own way, and gives a process one core unless told a
# depth. Open MPI fills one node first, and passes on only the variables that it is told to. Which
# mpiexec a job has is known only after its setup lines.
MPIEXEC_LAUNCHER = {"type": "MpiExecLauncher", "bind_cmd": "$mpi_bind", "overrides": "$mpi_options"}
_CHOOSE_MPIEXEC_OPTIONS = """\
case $(readlink -f "$(command -v mpiexec)"; mpiexec --version 2>&1) in
  */pals/*) mpi_bind=--cpu-bind mpi_options="--depth=$(getconf _NPROCESSORS_ONLN) --ppn 1" ;;
  *"Open MPI"* | *OpenRTE*)
    mpi_bind=--bind-to mpi_options="--map-by ppr:1:node"
    export OMPI_MCA_mca_base_env_list=$(compgen -e | grep -v ^OMPI_ | paste -sd ';') ;;
  *) mpi_bind=--bind-to mpi_options= ;;
esac"""


def worker_init(options: Options, scripts: Path, locked: Path | None) -> str:
    """`scripts` is the bin/ of the workers' environment, and `locked` a locked one's folder."""
    lines = [f"unset {CLIENT_ID} {CLIENT_SECRET}"]
    if options.private_errors:
        # Parsl quotes a failed job's output to whoever submitted the task.
        workspace = shlex.quote(options.workspace)
        lines.append(f"mkdir -p -m 700 {workspace}; exec >>{workspace}/workers.log 2>&1")
    lines += _export_settings(options)
    lines += options.setup
    # After the setup lines, so that a `module load` cannot put another Python in front.
    lines += _activate_environment(scripts)
    if locked:
        lines.append(f"export FEDSPAN_LOCKED={shlex.quote(str(locked))}")
    if options.gpus and options.nodes == 1:
        lines += _take_visible_gpus(options)
    if options.uses_mpiexec:
        lines.append(_CHOOSE_MPIEXEC_OPTIONS)
    return "\n".join(lines) + "\n"


def gpu_names(options: Options) -> list[str]:
    """What Parsl's command line calls the GPUs. On one node, variables that the job fills in.

    A job's script runs on its first node only, and cannot tell which GPUs the others were given.
    """
    prefix = "$gpu" if options.nodes == 1 else ""
    return [f"{prefix}{index}" for index in range(options.gpus)]


def _export_settings(options: Options) -> list[str]:
    lines = []
    if options.scheduler != "local":
        lines.append(f"export FEDSPAN_JOB_END=$(($(date +%s) + {options.walltime_seconds}))")
    lines.append(f"export FEDSPAN_WORKSPACE={shlex.quote(options.workspace)}")
    if options.data_root:
        lines.append(f"export FEDSPAN_DATA={shlex.quote(options.data_root)}")
    cores = options.cores_per_node or "$(env -u OMP_NUM_THREADS nproc)"
    return [
        *lines,
        f"export FEDSPAN_PRIVATE_ERRORS={int(options.private_errors)}",
        f"threads=$(({cores} / {options.workers_per_node})); threads=$((threads ? threads : 1))",
        "export OMP_NUM_THREADS=$threads MKL_NUM_THREADS=$threads OPENBLAS_NUM_THREADS=$threads",
    ]


def _activate_environment(scripts: Path) -> list[str]:
    lines = [f'export PATH={shlex.quote(str(scripts))}:"$PATH"']
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if os.environ.get(variable) == sys.prefix:
            lines.append(f"export {variable}={shlex.quote(sys.prefix)}")
    return lines


def _take_visible_gpus(options: Options) -> list[str]:
    """Keep to the first GPUs that the user or scheduler left visible. Parsl would count from 0."""
    names = gpu_names(options)
    variables = " ".join(name.removeprefix("$") for name in names)
    from_zero = ",".join(map(str, range(options.gpus)))
    too_few = (
        f"The endpoint has --gpus {options.gpus}, but $visible=${{!visible}} lists fewer. "
        "Register it with fewer, or set that variable with --setup"
    )
    return [
        "visible=CUDA_VISIBLE_DEVICES",
        '[ -z "${ROCR_VISIBLE_DEVICES-}" ] || visible=ROCR_VISIBLE_DEVICES',
        f'IFS=, read -r {variables} _ <<< "${{!visible-{from_zero}}}"',
        f'[ -n "{names[-1]}" ] || {{ echo "{too_few}" >&2; exit 1; }}',
        f'export "$visible={",".join(names)}"',
    ]
