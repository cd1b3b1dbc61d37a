"""Making glibc give freed tensors back. Other allocators do so themselves.

It keeps those of up to 32 MB on its heap, and before 2.38 cannot use the place of an aligned one
again for another of that size. A process that makes and frees them in turn then only grows.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

LARGEST_ON_HEAP = 32 << 20
_MMAP_THRESHOLD = -3  # from malloc.h
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def give_back_freed() -> None:
    if _glibc:
        _glibc.malloc_trim(0)


@contextmanager
def giving_back_at_once() -> Iterator[None]:
    """Each large tensor gets pages of its own, which takes time."""
    if _glibc:
        _glibc.mallopt(_MMAP_THRESHOLD, 1 << 20)
    try:
        yield
    finally:
        if _glibc:
            _glibc.mallopt(_MMAP_THRESHOLD, LARGEST_ON_HEAP)
