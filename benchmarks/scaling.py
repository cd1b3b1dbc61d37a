"""The cost of opening a site's files and reading a shuffled epoch, at a size and at ten times it.

Each reading has a process of its own. It needs about 6 GB of disk.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import soundfile
import torch
from PIL import Image

from benchmarks.common import print_table
from endpoint_functions import data
from endpoint_functions.data.survey.schema import survey
from endpoint_functions.objectives import as_objective

BLOCK = 1000
random = np.random.default_rng(0)


def repeated(path: Path, header: str, lines: list[str], count: int) -> Path:
    with path.open("w") as file:
        file.write(header)
        file.writelines(["".join(lines)] * (count // len(lines)))
    return path


def table(folder: Path, count: int) -> Path:
    lines = [",".join(map(str, row)) + "\n" for row in random.integers(0, 10, (BLOCK, 101))]
    header = ",".join(f"x{column}" for column in range(100)) + ",label\n"
    return repeated(folder / "table.csv", header, lines, count)


def reviews(folder: Path, count: int) -> Path:
    texts = (" ".join(f"word{n}" for n in row) for row in random.integers(0, 999, (BLOCK, 90)))
    lines = [json.dumps({"text": text, "label": n % 5}) + "\n" for n, text in enumerate(texts)]
    return repeated(folder / "reviews.jsonl", "", lines, count)


def arrays(folder: Path, count: int) -> Path:
    inputs = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (count, 784))
    inputs.reshape(-1, BLOCK, 784)[:] = random.random((BLOCK, 784))
    np.save(folder / "y.npy", np.arange(count) % 10)
    return folder


def tokens(folder: Path, count: int) -> Path:
    random.integers(0, 50_000, count * 128, np.uint16).tofile(folder / "tokens.bin")
    return folder / "tokens.bin"


def linked(original: Path, count: int) -> Path:
    """Many names for one file, in two classes."""
    folder = original.with_name("classes")
    for number in range(count):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        os.link(original, folder / str(number % 2) / f"{number}{original.suffix}")
    return folder


def images(folder: Path, count: int) -> Path:
    Image.fromarray(random.integers(0, 255, (224, 224, 3), np.uint8)).save(folder / "one.jpg")
    return linked(folder / "one.jpg", count)


def clips(folder: Path, count: int) -> Path:
    soundfile.write(folder / "one.wav", random.normal(0, 0.1, 16_000), 16_000)
    return linked(folder / "one.wav", count)


class Kind(NamedTuple):
    write: Callable[[Path, int], Path]
    count: int
    objective: str = "classification"
    options: tuple[tuple[str, Any], ...] = ()


KINDS = {
    "table": Kind(table, 200_000),
    "arrays": Kind(arrays, 100_000),
    "text": Kind(reviews, 100_000, options=(("text", "text"),)),
    "tokens": Kind(tokens, 300_000, "causal_lm"),
    "images": Kind(images, 2_000),
    "clips": Kind(clips, 4_000),
}


def read(name: str, path: Path) -> tuple[float, int]:
    """Processor seconds, and the most memory gained. Mapped files are the kernel's to drop."""

    def owned() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    torch.set_num_threads(1)
    kind, process = KINDS[name], psutil.Process()
    source = data.Data(path, holdout=0, **dict(kind.options))
    objective, before, started = as_objective(kind.objective), owned(), time.process_time()
    schema = data.agree_schema({"here": survey([source], objective)["summary"]}, objective, {})
    samples, _ = data.load(source, schema, objective, torch.device("cpu"))
    most = owned()
    for number, _ in enumerate(samples.batches(torch.randperm(len(samples)).split(64))):
        most = most if number % 16 else max(most, owned())
    return time.process_time() - started, most - before


def measure(name: str, count: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        path = KINDS[name].write(Path(folder), count)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(read, (name, path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    rows = []
    for name in parser.parse_args().kinds:
        count = KINDS[name].count
        (brief, small), (long, large) = measure(name, count), measure(name, 10 * count)
        memory = f"{small / 1e6:.0f}, {large / 1e6:.0f}"
        rows.append([name, f"{count:,}", f"{brief:.1f}, {long:.1f}", f"{long / brief:.1f}", memory])
    print_table(["data", "samples", "seconds", "times", "MB"], rows)


if __name__ == "__main__":
    main()
