"""Blobs inside the calls themselves, in hashed pieces. It needs nothing set up."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field

from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.wire import chunks
from endpoint_functions.wire.chunks import Manifest, Wanted
from endpoint_functions.wire.messages import Json, parse
from endpoint_functions.wire.replies import ReplyModel
from orchestrator.support.progress import log
from orchestrator.transport.caller import RetryingCaller, TransferStats
from orchestrator.transport.event_loop import together

LOADS_IN_FLIGHT = 4
PASSES = 4
LARGE_BYTES = 200_000_000
"""In one direction of one task. That is 29 calls, of the 20 in 10 s that the service takes."""


class _Manifest(ReplyModel, frozen=True):
    size: int
    pieces: list[Annotated[str, Field(pattern="^[0-9a-f]{64}$")]]


class _Outbound(ReplyModel, frozen=True):
    manifests: dict[str, _Manifest]


class _Pieces(ReplyModel, frozen=True):
    pieces: list[tuple[str, int, str]]


class _Receipt(ReplyModel, frozen=True):
    damaged: list[tuple[str, int]]


class ChunkCarrier:
    def __init__(self, caller: RetryingCaller, site: str) -> None:
        self._caller, self._site = caller, site
        self._warned = False

    async def send(self, files: Mapping[str, Path], stats: TransferStats) -> Json:
        manifests = {name: chunks.manifest_of(path) for name, path in files.items()}
        self._warn_if_large(sum(each["size"] for each in manifests.values()))

        def read(load: list[Wanted]) -> list[list[object]]:
            return [
                [name, i, manifests[name]["pieces"][i], chunks.read_piece(files[name], i)]
                for name, i in load
            ]

        async def put(load: list[Wanted]) -> list[Wanted]:
            answer = await self._step("put", {"pieces": read(load)}, stats)
            return [each for each in parse(_Receipt, answer).damaged if each in load]

        inbound: Json = {"carrier": "chunks", "manifests": manifests}
        wanted = chunks.every_piece(manifests)
        if len(chunks.loads(wanted, manifests)) == 1:  # it fits in the task's own request
            return {**inbound, "pieces": read(wanted)}
        await _move(wanted, manifests, put, stats)
        return inbound

    async def fetch(
        self, outbound: Json, sizes: Mapping[str, int], folder: Path, stats: TransferStats
    ) -> bool:
        offered = parse(_Outbound, outbound).manifests
        self._warn_if_large(sum(sizes.values()))
        manifests: dict[str, Manifest] = {}
        for name, size in sizes.items():
            if name not in offered or len(offered[name].pieces) != math.ceil(
                size / chunks.PIECE_BYTES
            ):
                raise BadReplyError("the pieces that it offers do not add up to its reply")
            manifests[name] = {"size": size, "pieces": offered[name].pieces}
        inbox = chunks.Inbox(folder)

        def take(answer: Json, load: list[Wanted]) -> list[Wanted]:
            lacking = dict.fromkeys(load)
            for name, i, text in parse(_Pieces, answer).pieces:
                fits = (name, i) in lacking and len(text) <= 2 * chunks.PIECE_BYTES
                if fits and inbox.accept(name, i, manifests[name]["pieces"][i], text):
                    del lacking[name, i]
            return list(lacking)

        async def get(load: list[Wanted]) -> list[Wanted]:
            return take(await self._step("get", {"wanted": load}, stats), load)

        wanted = chunks.every_piece(manifests)
        lacking = take(outbound, wanted)
        if lacking and lacking[0] in chunks.loads(wanted, manifests)[0]:
            stats.retries.append("a damaged or missing chunk was sent again")
        await _move(lacking, manifests, get, stats)
        for name, manifest in manifests.items():
            inbox.assemble(name, manifest, folder / name)
        return all((folder / name).exists() for name in manifests)

    def _warn_if_large(self, size: int) -> None:
        if size > LARGE_BYTES and not self._warned:
            self._warned = True
            log.warning(
                "site %r: %.0f MB must travel in calls of 7 MB, which is slow. Give the site a "
                "shared folder or a bucket, as in Site(..., store='s3://bucket/folder')",
                self._site,
                size / 1e6,
            )

    async def _step(self, step: str, inbound: Json, stats: TransferStats) -> Json:
        request = {"op": "carry", "step": step, "inbound": {"carrier": "chunks", **inbound}}
        return await self._caller.call(request, stats)

    async def close(self) -> None:
        pass

    def release(self, stats: TransferStats) -> None:
        pass


async def _move(
    wanted: list[Wanted],
    manifests: Mapping[str, Manifest],
    move_load: Callable[[list[Wanted]], Awaitable[list[Wanted]]],
    stats: TransferStats,
) -> None:
    """Move pieces, a few loads at a time, and again those that did not arrive whole."""
    room = asyncio.Semaphore(LOADS_IN_FLIGHT)

    async def in_turn(load: list[Wanted]) -> list[Wanted]:
        async with room:
            return await move_load(load)

    for _ in range(PASSES):
        failed = await together([in_turn(load) for load in chunks.loads(wanted, manifests)])
        if not (wanted := [each for load in failed for each in load]):
            return
        stats.retries.append(f"{len(wanted)} damaged or missing chunks were sent again")
