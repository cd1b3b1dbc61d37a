"""Time the public calls and commands beside the obvious pandas, PyTorch or plain Python way.

python -m benchmarks.calls [--only PATTERN]

A figure is the median of three, in processor seconds on one core, with reading the input.
"""

import argparse
import contextlib
import io
import os
import re
from pathlib import Path

from benchmarks.calls import CASES, analyses, commands, files, protections, runs  # noqa: F401
from benchmarks.common import print_table
from benchmarks.ratios import COLUMNS, measured, scratch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", default="", help="a regular expression for the calls' names")
only = parser.parse_args().only
os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
with scratch(), contextlib.redirect_stdout(io.StringIO()):
    rows = [
        [name, f"{size:,}", *measured(*ways(size))]
        for name, (ways, sizes) in CASES.items()
        if re.search(only, name)
        for size in sizes
    ]
print_table(["Call", "Size", *COLUMNS], rows)
