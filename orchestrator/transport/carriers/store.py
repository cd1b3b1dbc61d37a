"""Blobs in a store that both sides reach. The calls carry only their tickets."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from endpoint_functions.transfer.stores import DamagedBlobError, open_store
from endpoint_functions.wire.messages import Json, parse
from endpoint_functions.wire.replies import ReplyModel
from orchestrator.transport.caller import RetryingCaller, TransferStats

T = TypeVar("T")
TRIES = 3


class _Outbound(ReplyModel, frozen=True):
    tickets: dict[str, Any]


@dataclass
class _Consignment:
    """What was stored for one task, and how often each direction was tried."""

    stored: list[str] = field(default_factory=list)
    sends: int = 0
    fetches: int = 0


class StoreCarrier:
    def __init__(
        self,
        caller: RetryingCaller,
        description: Json,
        prefix: str,
        ledger: Path,
        *,
        sealed: bool = False,
    ) -> None:
        """`prefix` is this run's and this site's alone. `ledger` should outlast a kill."""
        self._caller = caller
        self._store = open_store(description, prefix, ledger, sealed=sealed)
        self._address = {"carrier": "store", "store": description, "prefix": prefix}
        self._consignments: defaultdict[int, _Consignment] = defaultdict(_Consignment)
        # One thread keeps the steps in order, so a cancelled upload cannot outlast `close`.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="fedspan-store")

    async def send(self, files: Mapping[str, Path], stats: TransferStats) -> Json:
        return await self._in_turn(self._send, files, stats)

    async def fetch(
        self, outbound: Json, sizes: Mapping[str, int], folder: Path, stats: TransferStats
    ) -> bool:
        return await self._in_turn(
            self._fetch, parse(_Outbound, outbound).tickets, sizes, folder, stats
        )

    async def close(self) -> None:
        await self._in_turn(self._store.clear)
        if not self._store.can_list:
            request = {"op": "carry", "step": "clear", "inbound": self._address}
            await self._caller.call(request, TransferStats(give_up=0))

    def release(self, stats: TransferStats) -> None:
        self._thread.submit(lambda: self._remove(self._consignments.pop(id(stats), _Consignment())))

    async def _in_turn(self, step: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(step, *arguments))

    def _send(self, files: Mapping[str, Path], stats: TransferStats) -> Json:
        consignment = self._consignments[id(stats)]
        consignment.sends += bool(files)
        blobs = {}
        for name, path in files.items():
            # Two tasks may bring the same blob, and the first to end removes its copy.
            consignment.stored.append(stored_as := f"{name}.{uuid.uuid4().hex[:8]}")
            blobs[name] = [stored_as, self._store.put(stored_as, path)]
        return {**self._address, "blobs": blobs, "last_try": consignment.sends >= TRIES}

    def _fetch(
        self, tickets: Json, sizes: Mapping[str, int], folder: Path, stats: TransferStats
    ) -> bool:
        consignment = self._consignments[id(stats)]
        consignment.fetches += 1
        self._remove(consignment)
        try:
            for name, size in sizes.items():
                self._store.get(name, tickets.get(name), folder / name, limit=size)
        except DamagedBlobError:
            if consignment.fetches >= TRIES:
                raise
            return False
        finally:
            for name in sizes:
                self._store.remove(name)
        return True

    def _remove(self, consignment: _Consignment) -> None:
        while consignment.stored:
            self._store.remove(consignment.stored.pop())
