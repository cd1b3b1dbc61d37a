"""LoRA on distilgpt2 over real endpoints. Each site has a licence's text from this machine."""

import os
from pathlib import Path

from benchmarks.common import print_table
from benchmarks.traffic import endpoints
from endpoint_functions.models import stage_weights
from orchestrator import Data, Federation, Model, Site, Training
from tests.services import isolate

MODEL = Model("distilbert/distilgpt2", pretrained=True, lora=8)
LICENCES = ["GPL-3", "LGPL-2.1"]


def prepare() -> None:
    if "HF_HUB_OFFLINE" not in os.environ:
        stage_weights(MODEL)
    os.environ["HF_HUB_OFFLINE"] = "1"
    isolate()


def measure(scratch: Path, rounds: int) -> None:
    with endpoints.running(scratch) as (service, ids):
        sites = []
        for name, endpoint in zip(LICENCES, ids, strict=True):
            text = scratch / f"{name}.txt"
            text.symlink_to(Path("/usr/share/common-licenses", name))
            sites.append(Site(name, Data(text, window=64), endpoint=endpoint))
        training = Training(steps=8, batch_size=4, optimizer="adamw", lr=2e-3)
        with Federation(sites) as federation:
            before = federation.evaluate(MODEL, objective="causal_lm")["test_loss"]
        run, _ = endpoints.train(
            service,
            sites,
            MODEL,
            rounds=rounds,
            training=training,
            objective="causal_lm",
            out=scratch / "run",
        )
    rows = [[0, f"{before:.3f}", "", ""]]
    for record in run.history:
        sizes = [f"{record[key] / len(sites) / 1e6:.2f}" for key in ("bytes_down", "bytes_up")]
        rows.append([record["round"], f"{record['test_loss']:.3f}", *sizes])
    print_table(["round", "test loss", "MB down a site", "MB up a site"], rows)
