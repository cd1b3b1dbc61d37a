"""The program that `RankPool` starts on each node: it launches that node's ranks.

It uses the part of `torchrun` that starts and watches processes, and not its rendezvous, which
listens on every interface and unpickles what it finds in the store.
"""

import contextlib
import itertools
import json
import logging
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import (
    DefaultLogsSpecs,
    SignalException,
    start_processes,
)

from endpoint_functions.train.distributed.ranks import Order
from endpoint_functions.train.distributed.rendezvous import (
    LONGEST_WAIT,
    NODES_STARTED,
    STOP,
    Rendezvous,
    store_of_fit,
)

_WATCH_SECONDS = 0.2


def main(text: str) -> None:
    """Run until a rank ends, or rank 0 says to stop or is gone."""
    settings = json.loads(text)
    rendezvous = Rendezvous(Path(settings["folder"]), settings["address"], settings["port"])
    store, processes = rendezvous.connect(), settings["processes"]
    worker = settings["worker"]  # its process id, if it is on this node
    if worker:
        ranks = range(1, processes)
    else:
        node = store.add(NODES_STARTED, 1)
        ranks = range(node * processes, (node + 1) * processes)
    # The launcher warns of each process that it ends, even at the end of a good run.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    launched = start_processes(
        name="fedspan",
        entrypoint=_serve,
        args={index: (rendezvous, rank) for index, rank in enumerate(ranks)},
        envs={index: {} for index in range(len(ranks))},
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        start_method="fork",  # torch is imported once a node, and has not touched a GPU yet
    )
    failure, is_orphan = None, False
    # From another node, the worker's end shows as an error of the store.
    with contextlib.suppress(dist.DistError, SignalException):
        while not (failure or is_orphan or store.check([STOP])):
            time.sleep(_WATCH_SECONDS)
            failure = launched.wait(timeout=0)
            is_orphan = worker is not None and os.getppid() != worker
    launched.close(signal.SIGKILL)
    if is_orphan:
        shutil.rmtree(rendezvous.folder, ignore_errors=True)
    os._exit(1 if failure else 0)  # on a failure, srun and mpiexec end the other nodes too


def _serve(rendezvous: Rendezvous, rank: int) -> None:
    """The life of one rank. It ends with its first failure."""
    # The launcher's handlers are inherited, and Python would not run them during a collective.
    for kind in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(kind, signal.SIG_DFL)
    try:
        pool_store = rendezvous.connect()
        for number in itertools.count(1):
            store = store_of_fit(pool_store, number)
            store.wait(["ordered"], LONGEST_WAIT)
            order: Order = rendezvous.read_order(number)
            order.assist(order, rank, store)
            sys.stdout.flush()
    except Exception as error:
        rendezvous.write_error(rank, error)
    except SystemExit as error:
        rendezvous.write_error(rank, RuntimeError(f"its code called sys.exit({error.code!r})"))
    finally:
        os._exit(1)  # an orderly exit would close its process group, which can wait for the others
