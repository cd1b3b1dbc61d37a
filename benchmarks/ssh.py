"""Steady rounds at two sites over SSH, beside the same rounds through endpoints, on loopback."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import print_table
from benchmarks.traffic import endpoints
from benchmarks.traffic.resnet import SHAPE
from benchmarks.traffic.samples import noise
from orchestrator import Data, Federation, Site, Training
from tests.services import isolate
from tests.services.sshd import ssh_network

# Three rounds fit the first burst of the service's request rate, so no pause counts against it.
WORK = {
    "logistic": (Data("digits").split(2), {"rounds": 3}),
    "resnet18": (
        [partial(noise, number, SHAPE) for number in range(2)],
        {"rounds": 4, "training": Training(steps=1, batch_size=8)},
    ),
}


def round_seconds(model: str, places: list[dict[str, str]], scratch: Path) -> float:
    parts, options = WORK[model]
    sites = [Site(f"site{n}", parts[n], **place) for n, place in enumerate(places)]
    with Federation(sites) as federation:
        out = tempfile.mkdtemp(dir=scratch)
        run = federation.train(model, evaluate_every=None, out=out, **options)
    return statistics.median(record["seconds"] for record in run.history[1:])


def main() -> None:
    isolate()
    with (
        tempfile.TemporaryDirectory() as folder,
        ssh_network(scratch := Path(folder)) as network,
        endpoints.running(scratch) as (_, ids),
    ):
        ways = [{"endpoint": each} for each in ids], [network.machine(n).place for n in "ab"]
        rows = []
        for model in WORK:
            slow, fast = (round_seconds(model, places, scratch) for places in ways)
            rows.append([model, f"{slow:.3f}", f"{fast:.3f}", f"{fast / slow:.2f}"])
    print_table(["Model", "Endpoints, s", "SSH, s", "Ratio"], rows)


if __name__ == "__main__":
    main()
