"""DiLoCo at four sites against data-parallel training, on as many tokens of real text.

The text is the reference of Python's library, from Debian's package python3.11-doc.
"""

import argparse
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from benchmarks.common import print_table, use_one_core
from orchestrator import Data, Federation, Model, Site, Training
from orchestrator.algorithms import DiLoCo, FedSGD, Pooled

PAGES = Path("/usr/share/doc/python3.11/html/_sources/library")
SITES, ALL_STEPS = 4, 6000
BATCH_SIZE = 4
"""Passages at each site, of up to 128 bytes."""
WARM_UP = 100


def joined_pages(path: Path) -> str:
    """One file, because in a folder the page about the module `test` would be held out."""
    if not PAGES.is_dir():
        raise SystemExit("Install Debian's python3.11-doc, or name a file with --text")
    path.write_bytes(b"".join(page.read_bytes() for page in sorted(PAGES.glob("*.txt"))))
    return str(path)


def warm_up_then_cosine(optimizer: Any, steps: int) -> LambdaLR:
    def factor(step: int) -> float:
        return min((step + 1) / WARM_UP, (1 + math.cos(math.pi * step / steps)) / 2)

    return LambdaLR(optimizer, factor)


def adamw(lr: float, batch_size: int, rounds: int) -> Training:
    return Training(
        optimizer="adamw",
        lr=lr,
        scheduler=partial(warm_up_then_cosine, steps=ALL_STEPS),
        keep_optimizer=True,
        steps=ALL_STEPS // rounds,
        batch_size=batch_size,
        max_grad_norm=1.0,
    )


def train(options: argparse.Namespace, rounds: int, **how: Any) -> list[dict[str, Any]]:
    parts = Data(options.text, window=32, holdout=0.02).split(SITES)
    sites = [Site(f"site{i}", part, workers=1) for i, part in enumerate(parts)]
    with Federation(sites) as federation, tempfile.TemporaryDirectory() as out:
        run = federation.train(
            Model("gpt", width=options.width, layers=options.layers, heads=2),
            objective="causal_lm",
            rounds=rounds,
            evaluate_every=rounds,
            seed=options.seed,
            out=out,
            **how,
        )
        return list(run.history)


def traffic(history: list[dict[str, Any]]) -> int:
    return sum(record["bytes_down"] + record["bytes_up"] for record in history)


def diloco(options: argparse.Namespace) -> tuple[float, float]:
    """The held-out perplexity, and the bytes that crossed."""
    history = train(
        options,
        options.rounds,
        algorithm=DiLoCo(options.server_lr, options.momentum),
        training=adamw(options.diloco_lr, BATCH_SIZE, options.rounds),
        compression=options.compression,
    )
    return history[-1]["test_perplexity"], traffic(history)


def data_parallel(options: argparse.Namespace) -> tuple[float, float]:
    """Its steps are those of one client with all four batches, which is far quicker to run. Its
    bytes are those of a few steps that do cross, as rounds of FedSGD, scaled up to all steps."""
    training = adamw(options.parallel_lr, SITES * BATCH_SIZE, options.rounds)
    pooled = train(options, options.rounds, algorithm=Pooled(), training=training)
    one_step = Training(optimizer="adamw", lr=options.parallel_lr, steps=1, batch_size=BATCH_SIZE)
    # The first round also carries the set-up, and the last the model to evaluate.
    crossing = train(options, 12, algorithm=FedSGD(), training=one_step)[1:-1]
    return pooled[-1]["test_perplexity"], traffic(crossing) / len(crossing) * ALL_STEPS


METHODS = {"data-parallel": data_parallel, "diloco": diloco}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=METHODS)
    parser.add_argument("--text", help="a text file, in place of Python's documentation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=60, help="into which the steps fall")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--parallel-lr", type=float, default=0.02)
    parser.add_argument("--diloco-lr", type=float, default=0.02)
    parser.add_argument("--server-lr", type=float, default=1.0)
    parser.add_argument("--momentum", type=float, default=0.8)
    parser.add_argument("--compression", help="DiLoCo's codec, such as int4")
    options = parser.parse_args()

    use_one_core()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        options.text = options.text or joined_pages(Path(folder, "library.txt"))
        for name in [options.only] if options.only else METHODS:
            perplexity, crossed = METHODS[name](options)
            rows.append([name, f"{perplexity:.3f}", f"{crossed / 1e6:,.1f}"])
    print_table(["method", "perplexity", "MB down and up"], rows)


if __name__ == "__main__":
    main()
