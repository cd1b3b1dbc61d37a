"""What differs between sites without stopping a run."""

import platform
from collections.abc import Callable, Iterator, Sequence

from orchestrator.check.row import Row

MOST_NAMED = 5


def _release(version: str | None) -> str | None:
    return version and ".".join(version.split(".")[:2])


# What is compared, how it is read from a row, and what to do about a difference.
_COMPARED: list[tuple[str, Callable[[Row], str | None], str]] = [
    (
        "torch differs",
        lambda row: _release(row.torch),
        "Weights cross between versions, but a model of your own must work in each",
    ),
    (
        "devices differ",
        lambda row: row.device and row.device.partition(":")[0],
        "A round waits for its slowest site: consider Training(seconds=...) or Buffered",
    ),
    (
        "input shapes differ",
        lambda row: (row.shape and "x".join(map(str, row.shape))) or None,
        "Image files are resized to one shape, which Data(size=...) can choose. Your own "
        "Dataset is used as it is",
    ),
]


def differences(rows: Sequence[Row]) -> Iterator[str]:
    pythons = _grouped(rows, lambda row: _release(row.python))
    pythons.setdefault(str(_release(platform.python_version())), []).append("the orchestrator")
    if len(pythons) > 1:
        yield (
            f"Python differs: {_spelled(pythons)}. Keep your own code in .py files, since code "
            "from a cell or a main script needs one version on both sides"
        )
    for what, read, advice in _COMPARED:
        if len(groups := _grouped(rows, read)) > 1:
            yield f"{what}: {_spelled(groups)}. {advice}"
    classes = dict.fromkeys(name for row in rows for name in row.classes or ())
    for row in rows:
        held = set(row.classes or classes)
        if lacking := [repr(name) for name in classes if name not in held]:
            yield (
                f"classes differ: site {row.site!r} has no sample of {_some(lacking)}. If it only "
                "spells them in another way, rename them there"
            )


def _grouped(rows: Sequence[Row], read: Callable[[Row], str | None]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for row in rows:
        if value := read(row):
            groups.setdefault(value, []).append(repr(row.site))
    return groups


def _spelled(groups: dict[str, list[str]]) -> str:
    return "; ".join(f"{value} at {_some(sites)}" for value, sites in groups.items())


def _some(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + f" and {more:,} more" * (more > 0)
