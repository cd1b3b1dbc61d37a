"""`python -m benchmarks.gpu [WORKLOAD...]` on a GPU, or with `--host` on any machine."""

import argparse

import torch

from benchmarks.common import print_table
from benchmarks.gpu.work import WORKLOADS
from benchmarks.speed.running import measure

PEERS = {
    **dict.fromkeys(("g1", "g2"), ("plain", "pfl", "pfl x 5")),
    **dict.fromkeys(("g3", "jpeg"), ("plain",)),
}
# fedspan's time on a workload, against a framework's on a workload, is at most this ratio.
TARGETS = [
    ("g1", ("g1", "pfl x 5"), 1 / 2),
    ("g2", ("g2", "pfl x 5"), 1 / 2),
    *((f"g2-{name}", ("g2", "plain"), 0.28) for name in ("uneven", "adam", "fedprox")),
    ("g2-scaffold", ("g2", "plain"), 0.45),
    ("g2-augmented", ("g2", "fedspan"), 1.25),
    ("g3", ("g3", "plain"), 1 / 4),
    ("jpeg", ("jpeg", "plain"), 1),
    ("g1-private", ("g1", "plain"), 2.5),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--host", action="store_true", help="leave the GPU's arithmetic out")
    parser.add_argument("--shrink", type=int, help="try the scripts on a CPU, this much smaller")
    arguments = parser.parse_args()
    settings = {"BENCH_HOST": "1"} if arguments.host else {}
    if arguments.host or arguments.shrink:
        settings |= {"BENCH_DEVICE": "cpu", "BENCH_SHRINK": str(arguments.shrink or 1)}
    elif not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU here. --host times what does not need one")
    seconds = {}
    for workload in arguments.workloads or (["g1", "g2"] if arguments.host else WORKLOADS):
        for name in ("fedspan", *(() if arguments.host else PEERS.get(workload, ()))):
            framework, _, processes = name.partition(" x ")
            timing = measure(framework, workload, "gpu", int(processes or 1), settings)
            seconds[workload, name] = timing.later_round
            print(workload, name, timing, flush=True)
    print_table(
        ["Workload", "Framework", "s a round"],
        [[*key, f"{took:.3f}"] for key, took in seconds.items()],
    )
    rows = []
    for workload, other, most in TARGETS:
        if (workload, "fedspan") in seconds and other in seconds:
            ratio = seconds[workload, "fedspan"] / seconds[other]
            verdict = "holds" if ratio <= most else "MISSED"
            rows.append([workload, " ".join(other), f"{ratio:.3f}", f"{most:.3f}", verdict])
    print_table(["Workload", "Against", "Ratio", "At most", ""], rows)


main()
