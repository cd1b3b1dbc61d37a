"""A run's history: read whole, or skimmed at a cost that does not grow with its length.

Skimming rests on the outline, which the writer saves after every page of rounds. It is only a
shortcut, and one that is absent or does not fit is worked out again.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from pydantic import BaseModel

from endpoint_functions.common.atomic import replacing
from endpoint_functions.common.errors import FedspanError
from orchestrator.storage.files import HISTORY, OUTLINE, Record, check_shape, read_checkpoint
from orchestrator.support.formatting import Row, is_number

HELD_OUT = ("test", "validation", "local")
FAULTS = ("failure", "absent")
"""The kinds of event in which a site's work is lost against the schedule's will."""
PAGE = 25


def is_not_finite(row: Row, metric: str) -> bool:
    """The history has None both for that and for no measurement, which has no samples."""
    part = metric.partition("_")[0]
    if row.get(f"{part}_noised"):  # it gives no loss for classes, and never one that is not finite
        return False
    if part not in HELD_OUT or row.get(metric, 0) is not None or not row.get(f"{part}_samples"):
        return False
    # Every record has the key test_accuracy, and other metrics are None where they are undefined.
    return row.get(f"{part}_loss") is None and metric != "test_accuracy"


def is_measured(row: Row, metric: str) -> bool:
    return is_number(row.get(metric)) or is_not_finite(row, metric)


class SiteFaults(BaseModel):
    """One kind of fault at one site."""

    site: str
    kind: str
    rounds: list[int] = []
    message: str = ""
    """The last one."""
    lost_whole: bool = False
    """Whether none of its clients trained in one of those rounds."""


class Outline(BaseModel):
    """What a summary says of all the rounds together."""

    format: Literal[1] = 1
    ends: list[int] = []
    """Where in the file each whole page ends."""
    metrics: dict[str, bool] = {}
    """The keys of losses and metrics, each with whether it was ever measured."""
    not_finite: dict[str, list[int]] = {}
    """By held-out loss, its rounds."""
    faults: dict[str, SiteFaults] = {}

    def add(self, records: Iterable[Row]) -> "Outline":
        for record in records:
            for key, value in record.items():
                if isinstance(value, float | None) and not self.metrics.get(key):
                    self.metrics[key] = is_measured(record, key)
            for loss in (f"{part}_loss" for part in HELD_OUT):
                if is_not_finite(record, loss):
                    self.not_finite.setdefault(loss, []).append(record["round"])
            if events := [event for event in record["events"] if event["kind"] in FAULTS]:
                self._add_faults(record, events)
        return self

    def _add_faults(self, record: Row, events: list[Row]) -> None:
        trained = {row["site"] for row in record["sites"] if row.get("clients")}
        for (site, kind), event in {(each["site"], each["kind"]): each for each in events}.items():
            if (key := f"{kind} {site}") not in self.faults:
                self.faults[key] = SiteFaults(site=site, kind=kind)
            faults = self.faults[key]
            faults.rounds.append(record["round"])
            faults.message = event["message"]
            faults.lost_whole |= site not in trained


class SkimmedHistory(Sequence[Row]):
    """Rounds that are read a page at a time, when they are asked for."""

    def __init__(self, rounds: range, page: Callable[[int], Sequence[Row]]) -> None:
        self._rounds, self._page = rounds, page

    def __len__(self) -> int:
        return len(self._rounds)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        if isinstance(index, slice):
            return SkimmedHistory(self._rounds[index], self._page)
        page, position = divmod(self._rounds[index], PAGE)
        return self._page(page)[position]


def _read(folder: Path, start: int, count: int | None) -> tuple[list[dict[str, Any]], int]:
    """That many records from a place in the file, and the place after them."""
    path = folder / HISTORY
    try:
        with path.open("rb") as file:
            file.seek(start)
            records = [json.loads(line) for line in itertools.islice(file, count)]
            end = file.tell()
    except ValueError as error:
        raise FedspanError(f"{path} is damaged ({error}). Restore it") from error
    if count is not None and len(records) < count:
        rounds = read_checkpoint(folder)["round"]
        raise FedspanError(f"{path} lacks some of its {rounds} rounds. Restore it")
    check_shape(records, list[Record], path)
    return records, end


def read_history(folder: Path) -> list[dict[str, Any]]:
    """The rounds that the checkpoint covers. A kill may have left part of one more."""
    if not (folder / HISTORY).exists():
        return []
    return _read(folder, 0, read_checkpoint(folder).get("round"))[0]


def _outline_of_pages(folder: Path, pages: int) -> Outline:
    outline = Outline()
    with contextlib.suppress(OSError, ValueError):
        saved = Outline.model_validate_json((folder / OUTLINE).read_bytes())
        outline = saved if len(saved.ends) <= pages else outline
    while len(outline.ends) < pages:
        records, end = _read(folder, outline.ends[-1] if outline.ends else 0, PAGE)
        outline.add(records).ends.append(end)
    return outline


def save_outline(folder: Path, rounds: int) -> None:
    outline = _outline_of_pages(folder, rounds // PAGE)
    with replacing(folder / OUTLINE) as file:
        file.write(outline.model_dump_json().encode())


def skim_history(folder: Path) -> tuple[Sequence[Row], Outline]:
    rounds = read_checkpoint(folder).get("round")
    if not (rounds and (folder / HISTORY).exists()):
        history = read_history(folder)
        return history, Outline().add(history)
    outline = _outline_of_pages(folder, rounds // PAGE)
    starts = [0, *outline.ends]

    @functools.lru_cache(4)
    def page(number: int) -> Sequence[Row]:
        return _read(folder, starts[number], min(PAGE, rounds - number * PAGE))[0]

    return SkimmedHistory(range(rounds), page), outline.add(page(rounds // PAGE))
