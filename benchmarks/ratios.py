"""Timing fedspan beside the obvious way: processor seconds on one core, as medians of three."""

import contextlib
import gc
import io
import logging
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import use_one_core
from orchestrator import Site

Work = Callable[[], object]
COLUMNS = ["fedspan", "The obvious way", "Times"]
_HERE = ThreadPoolExecutor(1)


def _clock() -> float:
    commands = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + commands.ru_utime + commands.ru_stime


def _seconds(work: Work) -> float:
    started = _clock()
    work()
    return _clock() - started


def measured(ours: Work, theirs: Work) -> list[str]:
    pairs = [(_seconds(ours), _seconds(theirs)) for _ in range(3)]
    own, other = map(statistics.median, zip(*pairs, strict=True))
    return [f"{own:.3f}", f"{other:.3f}", f"{own / other:.1f}"]


def site(name: str, data: Any) -> Site:
    """In this process, so that its time counts."""
    return Site(name, data, executor=_HERE, workspace=f"{Path.cwd()}/work/{name}")


@contextlib.contextmanager
def scratch() -> Iterator[None]:
    """Work quietly, on one core and in an empty folder."""
    use_one_core()
    torch.set_num_threads(1)
    logging.disable()
    gc.freeze()  # or a collection walks through all that the benchmark has imported
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        os.environ["FEDSPAN_HOME"] = f"{folder}/home"
        yield
