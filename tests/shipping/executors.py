"""Real executors whose workers share nothing with the test but its disk."""

import contextlib
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SERVE = """
import multiprocessing, os, pickle, sys
multiprocessing.current_process().daemon = True
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
while sys.stdin.buffer.peek(1):
    function, args = pickle.load(sys.stdin.buffer)
    pickle.dump(function(*args), answers)
    answers.flush()
"""


class InterpreterExecutor(ThreadPoolExecutor):
    """One daemon worker in any Python, which cannot import from this folder or the user's."""

    def __init__(self, python, folder):
        super().__init__(1)
        self.process = subprocess.Popen(
            [python, "-I", "-c", SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder
        )

    def submit(self, function, *args):
        return super().submit(self._call, function, args)

    def _call(self, function, args):
        pickle.dump((function, args), self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def shutdown(self, wait=True, **options):
        super().shutdown(wait, **options)
        self.process.communicate(timeout=60)


@contextlib.contextmanager
def parsl_executor(folder, workers=1):
    """Parsl's cluster executor on loopback. With an address given, it looks none up."""
    import parsl
    from parsl.concurrent import ParslPoolExecutor
    from parsl.executors import HighThroughputExecutor
    from parsl.providers import LocalProvider

    scripts = Path(sys.executable).parent
    pool = HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=workers,
        cores_per_worker=0.1,
        heartbeat_period=1,  # also how soon a dead worker is noticed
        interchange_launch_cmd=[str(scripts / "interchange.py")],
        provider=LocalProvider(worker_init=f"export PATH='{scripts}{os.pathsep}'$PATH"),
    )
    config = parsl.Config([pool], run_dir=str(folder), usage_tracking=0, initialize_logging=False)
    with ParslPoolExecutor(config) as executor:
        yield executor
    parsl.clear()
