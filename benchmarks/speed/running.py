"""Running one framework on one workload, in its own environment and a network of its own."""

import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.common import fashion_mnist_folder

ROOT = Path(__file__).parents[2]
PEERS = {"flower": "flwr[simulation]==1.42.0", "pfl": "pfl==0.6.0"}
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}
LOOPBACK_ONLY = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-ec", 'ip link set lo up; "$@"', "sh"),
]


@dataclass(frozen=True)
class Timing:
    round: float
    """The median of the rounds after the first."""
    later_round: float
    """The mean of the later half of the rounds, for work that not every round has."""
    start: float
    """From the start of the process to the end of round 1."""
    memory: int
    outcome: float


def python_of(framework):
    """A peer gets a venv of its own, which borrows our torch so that all run the same build."""
    if framework not in PEERS:
        return sys.executable
    venv = ROOT / ".bench" / framework
    borrowed = Path(sysconfig.get_path("purelib", vars={"base": str(venv)}), "borrowed.pth")
    if not borrowed.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", PEERS[framework]], check=True)
        borrowed.write_text(sysconfig.get_path("purelib"))
    return str(venv / "bin/python")


def measure(framework, workload, benchmark="speed", processes=None, settings=None):
    """pfl gets `processes`, or else one for each core."""
    command = [python_of(framework), "-m", f"benchmarks.{benchmark}.with_{framework}", workload]
    if framework == "pfl":  # what torchrun would do, without its own start-up time
        cores = processes or len(os.sched_getaffinity(0))
        ranks = " ".join(f'RANK={rank} WORLD_SIZE={cores} "$@" &' for rank in range(cores))
        joined = "TORCHELASTIC_RUN_ID=bench MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
        command = ["sh", "-c", f"export {joined}; {ranks} wait", "sh", *command]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray probes for a cloud
        places = {"HOME": home, "PYTHONPATH": str(ROOT), **(settings or {})}
        if benchmark == "speed":
            places |= {"FASHION_MNIST": fashion_mnist_folder(), "OMP_NUM_THREADS": "1"}
        started = time.time()
        done = subprocess.run(
            [*LOOPBACK_ONLY, *command],
            env=os.environ | QUIET | places,
            cwd=home,
            capture_output=True,
            text=True,
            timeout=1800,
        )
    facts = [json.loads(line[5:]) for line in done.stdout.splitlines() if line.startswith("FACT ")]
    if not facts or "outcome" not in facts[-1]:
        raise SystemExit(f"{framework} failed on {workload}:\n{done.stderr[-4000:]}")
    *rounds, last = facts
    seconds = statistics.median(b["time"] - a["time"] for a, b in pairwise(rounds))
    later = rounds[(len(rounds) - 1) // 2 :]
    mean = (later[-1]["time"] - later[0]["time"]) / (len(later) - 1)
    return Timing(seconds, mean, rounds[0]["time"] - started, rounds[-1]["memory"], last["outcome"])
