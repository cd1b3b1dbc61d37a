"""A steady round of ResNet-18 over real endpoints: one step, one worker a site, no evaluation."""

from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.common import print_table
from benchmarks.traffic import endpoints
from benchmarks.traffic.samples import noise
from orchestrator import Site, Training
from tests.services import isolate

prepare = isolate
# Below this size the last stage sees one pixel, and most of its weights never change.
SHAPE = (3, 64, 64)


def measure(scratch: Path, rounds: int) -> None:
    rows, seconds = [], []
    with endpoints.running(scratch) as (service, ids):
        sites = [
            Site(f"site{number}", partial(noise, number, SHAPE), endpoint=each)
            for number, each in enumerate(ids)
        ]
        for compression in (None, "int4"):
            run, seen = endpoints.train(
                service,
                sites,
                "resnet18",
                rounds=rounds,
                training=Training(steps=1, batch_size=8),
                evaluate_every=None,
                compression=compression,
                out=scratch / str(compression),
            )
            steady = run.history[1:]
            seconds.append(mean(record["seconds"] for record in steady))
            megabytes = [
                f"{mean(record[key] for record in steady) / len(sites) / 1e6:.2f}"
                for key in ("bytes_down", "bytes_up")
            ]
            tasks = mean(each["tasks"] for each in seen[1:]) / len(sites)
            rows.append(
                [compression or "lossless", *megabytes, f"{tasks:.1f}", f"{seconds[-1]:.2f}"]
            )
    print_table(["compression", "MB down a site", "MB up a site", "tasks a site", "seconds"], rows)
    print(f"int4 is {seconds[0] / seconds[1]:.1f} times faster")
