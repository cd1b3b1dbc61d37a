"""What the benchmarks share. Run one as `python -m benchmarks.NAME` from the repository's root."""

import os
import random
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

import rich
import rich.box
from rich.table import Table


def fashion_mnist_folder() -> str:
    """Where Debian's package dataset-fashion-mnist keeps its four files."""
    command = ["dpkg", "-L", "dataset-fashion-mnist"]
    files = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    return str(next(Path(each).parent for each in files if each.endswith("-ubyte.gz")))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*columns, box=rich.box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    rich.print(table)


def use_one_core() -> None:
    """The count of threads changes the last bits, and on a busy machine they wait on each other."""
    os.sched_setaffinity(0, {random.choice(list(os.sched_getaffinity(0)))})
