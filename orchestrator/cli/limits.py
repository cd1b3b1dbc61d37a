"""Login nodes have many cores and allow each user few threads."""

import os


def cap_threads() -> None:
    """Call this before NumPy is imported: its BLAS starts a thread for each core as it loads."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
