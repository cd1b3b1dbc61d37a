"""Login nodes show many cores and allow each user few processes, a count that includes threads."""

import os
import resource
import sys

THREADS_PER_CORE = 8
"""What using one core takes, with room to spare: a worker, torch's pools and their monitors."""


def affordable_cores() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(1, limit // THREADS_PER_CORE)


def cap_blas() -> None:
    """This works only before NumPy is imported: its BLAS starts a thread a core as it loads."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


def cap_threads() -> None:
    """For the rest of this process. It imports torch."""
    cap_blas()
    import torch

    torch.set_num_threads(1)


def fit_process_limit(*, torch: bool = True) -> None:
    """In a user's own program, threads are capped only if using every core passes the limit."""
    if "torch" not in sys.modules and affordable_cores() < (os.cpu_count() or 1):
        cap_threads() if torch else cap_blas()
