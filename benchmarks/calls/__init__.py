"""The public calls and commands, each on a small and a large input, beside the obvious way.

A case takes a size, writes its input, and returns fedspan's way and the obvious one.
"""

from collections.abc import Callable

from benchmarks.ratios import Work

Case = Callable[[int], tuple[Work, Work]]
CASES: dict[str, tuple[Case, tuple[int, ...]]] = {}


def case(name: str, *sizes: int) -> Callable[[Case], Case]:
    return lambda ways: CASES.setdefault(name, (ways, sizes))[0]
