"""The configuration files that globus-compute-endpoint reads, written from `Options`."""

import shlex
from pathlib import Path
from typing import Any

from endpoint_functions.common.errors import require
from endpoint_functions.lock import ALLOWED_SERIALIZERS
from orchestrator.endpoints import lock_files
from orchestrator.endpoints.locked_sites import folder_for
from orchestrator.endpoints.options import Options
from orchestrator.endpoints.worker_init import MPIEXEC_LAUNCHER, gpu_names, worker_init
from orchestrator.service.identities import CLIENT_ID, CLIENT_SECRET

TEMPLATE = "user_config_template.yaml.j2"
ENGINES = "engines"  # the subfolder for user endpoints' logs and job scripts
AMQP_PORT = 443  # the port that firewalls leave open
_HEARTBEAT_SECONDS = 30


def configuration(name: str, options: Options, folder: Path, scripts: Path) -> dict[str, str]:
    """The text of each file in the endpoint's `folder`. `scripts` is the environment's bin/."""
    locked = folder_for(name) if options.locked else None
    user_endpoint = {
        "amqp_port": AMQP_PORT,
        "paths": {"endpoint_dir": f"{folder}/{ENGINES}/$GLOBUS_COMPUTE_ENDPOINT_NAME"},
        # The user endpoint takes its jobs with it, so it must outlast their idle time.
        "idle_heartbeats_soft": int(options.idle * 60 / _HEARTBEAT_SECONDS) + 10,
        "engine": _engine(options, scripts, locked),
    }
    files = {
        "config.yaml": _yaml({"display_name": name, "amqp_port": AMQP_PORT}),
        # Jinja's every tag opens with a brace, so with these escaped it interprets nothing.
        TEMPLATE: _yaml(user_endpoint).replace("{", '{{ "{" }}'),
        # Blanked before the user endpoint starts, so that no job inherits them.
        "user_environment.yaml": _yaml({CLIENT_ID: "", CLIENT_SECRET: ""}),
    }
    if locked:
        # The test comes first, so that files written only in part cannot start an open endpoint.
        return lock_files.FILES | files | {TEMPLATE: lock_files.NAME_GUARD + files[TEMPLATE]}
    return files


def _engine(options: Options, scripts: Path, locked: Path | None) -> dict[str, Any]:
    engine: dict[str, Any] = {
        "type": "GlobusComputeEngine",
        "max_workers_per_node": options.workers_per_node,
        # Parsl takes two minutes by default to notice that a job has gone.
        "heartbeat_period": 10,
        "heartbeat_threshold": 60,
        "job_status_kwargs": {"max_idletime": options.idle * 60},
        "address": _address(options),
    }
    if locked:
        engine["allowed_serializers"] = list(ALLOWED_SERIALIZERS)
    if options.gpus == options.workers_per_node and not options.one_worker:
        engine["available_accelerators"] = gpu_names(options)
    if options.scheduler == "local":
        engine["job_status_kwargs"]["strategy_period"] = 0.5
        provider = {"type": "LocalProvider"}
    else:
        seconds = options.walltime_seconds
        engine["drain_period"] = seconds - min(120, seconds // 4)
        provider = _batch_provider(options)
    engine["provider"] = provider | {
        # No job until a task waits, so that a refused job always has a task to report it.
        "init_blocks": 0,
        "min_blocks": 0,
        "max_blocks": 1,
        "worker_init": worker_init(options, scripts, locked),
    }
    return engine


def _address(options: Options) -> str | dict[str, str]:
    """Where workers reach the endpoint. Without one, Parsl asks hosts on the internet."""
    if options.scheduler == "local":
        return "127.0.0.1"
    if options.interface:
        return {"type": "address_by_interface", "ifname": options.interface}
    return {"type": "address_by_hostname"}


def _batch_provider(options: Options) -> dict[str, Any]:
    seconds = options.walltime_seconds
    provider = _BATCH_PROVIDERS[options.scheduler](options) | {
        "account": _quoted(options.account),
        "nodes_per_block": options.nodes,
        "walltime": f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        "cmd_timeout": 120,
    }
    if options.one_worker:  # the job's script itself starts it, on the first node
        provider["launcher"] = {"type": "SimpleLauncher"}
    return {key: value for key, value in provider.items() if value is not None}


def _quoted(text: str | None) -> str | None:
    """Parsl pastes these values into a command line or a job script."""
    return shlex.quote(text) if text else None


def _slurm(options: Options) -> dict[str, Any]:
    cores = options.cores_per_node
    return {
        "type": "SlurmProvider",
        "partition": _quoted(options.partition),
        "exclusive": options.exclusive,
        "cores_per_node": cores,
        "gpus_per_node": options.gpus or None,
        "scheduler_options": "\n".join(f"#SBATCH {line}" for line in options.directives),
        "launcher": {
            "type": "SrunLauncher",
            # A step inherits a job's --export=NONE, and not in every version its --cpus-per-task.
            "overrides": "--export=ALL" + (f" --cpus-per-task={cores}" if cores else ""),
        },
    }


def _pbs(options: Options) -> dict[str, Any]:
    directives = list(options.directives)
    if options.exclusive:
        directives.insert(0, "-l place=scatter:excl")
    elif options.nodes > 1:
        directives.insert(0, "-l place=scatter")
    # PBS has no way to ask for every core, and Parsl would ask for one.
    cores = options.cores or options.default_cores
    return {
        "type": "PBSProProvider",
        "queue": _quoted(options.partition),
        "cpus_per_node": cores,
        "select_options": f"ngpus={options.gpus}" if options.gpus else None,
        "scheduler_options": "\n".join(f"#PBS {line}" for line in directives),
        "launcher": MPIEXEC_LAUNCHER if options.uses_mpiexec else {"type": "SingleNodeLauncher"},
    }


_BATCH_PROVIDERS = {"slurm": _slurm, "pbs": _pbs}


def _yaml(value: dict[str, Any]) -> str:
    """Text of several lines is written as a block, so that an operator can edit the script."""
    yaml = require("yaml", "endpoint")

    def represent_text(dumper: Any, text: str) -> Any:
        style = "|" if "\n" in text else None
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    # A subclass, so that other users of PyYAML in this process are not affected.
    block_dumper: Any = type("BlockDumper", (yaml.SafeDumper,), {})
    block_dumper.add_representer(str, represent_text)
    return str(yaml.dump(value, Dumper=block_dumper, sort_keys=False, width=1000))
