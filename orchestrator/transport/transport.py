"""Taking a task to one site and bringing its reply back, over any channel and carrier."""

import asyncio
import json
import math
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from endpoint_functions.common.bounded_json import refuse_deep
from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.site.tasks import KINDS
from endpoint_functions.wire.messages import Count, Json, Task, is_older, parse
from endpoint_functions.wire.replies import (
    LARGEST_REPLY_BYTES,
    Hello,
    Reply,
    ReplyModel,
    overflow_blob,
)
from orchestrator.storage.blobs import BlobStore, PatchLink
from orchestrator.support.tracebacks import readable
from orchestrator.transport.caller import RetryingCaller, TransferStats
from orchestrator.transport.carriers import Carrier
from orchestrator.transport.event_loop import together
from orchestrator.transport.site_spec import SiteSpec

MOST_RESENDS = 4


class Outbound(ReplyModel, frozen=True):
    sizes: dict[str, Count]


class Transport:
    """The way to one site. A `Session` runs `deliver` for each task, on its event loop.

    It owns what is known of the site's end: its greeting, and which blobs it should hold. It sends
    those that are lacking, calls one worker for each share, and fetches the reply's blobs.
    """

    def __init__(
        self,
        site: SiteSpec,
        caller: RetryingCaller,
        carrier: Carrier,
        store: BlobStore,
        inbox: Path,
        queue_note: Callable[[], str | None],
    ) -> None:
        """`queue_note` gives a scheduler's words while the site is known to wait for its job."""
        self.queue_note = queue_note
        self._site, self._caller, self._carrier = site, caller, carrier
        self._store, self._inbox = store, inbox
        self.hello: Hello | None = None
        self._held: set[str] = set()  # a wrong guess only costs a second call
        self._sending = asyncio.Lock()
        self._under_way: dict[str, asyncio.Task[Any] | None] = {}

    async def deliver(
        self, task: Task, stats: TransferStats, *, limit: int, workers: int
    ) -> tuple[Reply, Path | None]:
        """The reply, and a folder with its blobs, which the caller removes.

        `limit` is the most bytes that the blobs may have. Cancel this to stop waiting.
        """
        self._under_way[task.id] = asyncio.current_task()
        try:
            if task.kind == "clear":
                return await self._clear(task, stats), None
            if KINDS[task.kind].opens:
                await self._greet(stats)
            return await self._until_answered(task, stats, limit, workers)
        finally:
            stats.ended = time.monotonic()
            self._under_way.pop(task.id, None)
            self._carrier.release(stats)

    async def _greet(self, stats: TransferStats) -> None:
        answer = await self._caller.call({"op": "hello", "device": self._site.device}, stats)
        self.hello = parse(Hello, answer)
        self._held.update(self.hello.held)
        stats.give_up = math.inf  # it is there, so an outage from now on is waited out

    async def _clear(self, task: Task, stats: TransferStats) -> Reply:
        await self._carrier.close()
        self._held.clear()
        answer = await self._caller.call({"op": "clear", **task.arguments}, stats)
        return Reply(task=task.id, entries=answer)

    async def _until_answered(
        self, task: Task, stats: TransferStats, limit: int, workers: int
    ) -> tuple[Reply, Path]:
        send_whole: set[str] = set()
        resends = 0
        while resends <= MOST_RESENDS:
            answers = await self._call_workers(task, send_whole, stats, workers)
            missing = {name for name in task.blobs if _is_missed(name, answers)}
            swept = {name for name in self._held if is_older(name, task.oldest_needed_round)}
            self._held = ((self._held - swept) | task.blobs) - missing
            send_whole |= missing
            for name in missing:
                self._store.verify(name)
            for answer in answers:
                if "reply" in answer and (fetched := await self._fetch(task, answer, limit, stats)):
                    return fetched
            if not missing and any(answer.get("early") for answer in answers):
                await self._wait_for(task.predecessors)
                task = replace(task, after=())
            else:
                resends += 1
                stats.retries.append(
                    "files were missing or damaged at the site, and were sent again"
                )
        raise FedspanError(
            "files keep vanishing from its workspace or arriving damaged. Put the workspace on a "
            "file system that all the site's workers share"
        )

    async def _wait_for(self, tasks: set[str]) -> None:
        if running := [delivery for task in tasks if (delivery := self._under_way.get(task))]:
            await asyncio.wait(running)

    async def _call_workers(
        self, task: Task, send_whole: set[str], stats: TransferStats, workers: int
    ) -> list[Json]:
        async with self._sending:
            stats.state = "receiving"
            files, patches = self._lacking(task, send_whole)
            size = sum(path.stat().st_size for path in files.values())
            if self._site.is_local:  # it counts the patches' bytes, but links what they make
                made = task.blobs & {step.target for step in patches}
                files, patches = files | {name: self._store.path(name) for name in made}, []
            inbound = await self._carrier.send(files, stats)
            if files and workers > 1 and not self._site.is_local:
                # Delivered once, and not in the call to each worker.
                await self._caller.call(
                    {"op": "carry", "step": "receive", "inbound": inbound}, stats
                )
                inbound = await self._carrier.send({}, stats)
            self._held.update(files)
            stats.bytes_down += size
        stats.state = "training"
        derive = [[step.base, step.patch, step.target] for step in patches]
        request = {"op": "run", "task": task.to_json(), "inbound": inbound, "derive": derive}
        # One client a task would put every task on the first GPU, were slots not taken in turn.
        first = 0 if len(task.shares) > 1 else sum(task.clients)
        return await together(
            [
                self._caller.call(
                    {**request, "share": share, "slot": first + share}, stats, f"{task.id}.{share}"
                )
                for share in range(len(task.shares))
            ]
        )

    def _lacking(self, task: Task, send_whole: set[str]) -> tuple[dict[str, Path], list[PatchLink]]:
        """The files to send, and the patches among them that the site is to apply."""
        names: list[str] = []
        patches: list[PatchLink] = []
        for name in sorted(task.blobs - self._held):
            chain = () if name in send_whole else self._store.patches.get(name, ())
            starts = [i for i, step in enumerate(chain) if step.base in self._held]
            # For a local site only a lossy run has patches, which say what it would send.
            if starts and (chain[-1].lossy or not self._site.is_local):
                patches += chain[starts[-1] :]
            else:
                names.append(name)
        names += [step.patch for step in patches if step.patch not in self._held]
        return {name: self._store.path(name) for name in names}, patches

    async def _fetch(
        self, task: Task, answer: Json, limit: int, stats: TransferStats
    ) -> tuple[Reply, Path] | None:
        reply = _parsed_reply(task, answer["reply"])
        sizes, as_blob = parse(Outbound, answer.get("outbound")).sizes, overflow_blob(task.id)
        limit += min(sizes.get(as_blob, 0), LARGEST_REPLY_BYTES)
        if not all(re.fullmatch(rf"{re.escape(task.id)}\.\d{{1,9}}\.\w{{1,64}}", n) for n in sizes):
            raise BadReplyError("it names a blob that is not its task's own")
        total = sum(max(size, 64) for size in sizes.values())
        if total > limit:
            raise BadReplyError(f"its reply of {total:,} bytes is past the limit of {limit:,}")
        stats.state = "sending"
        folder = Path(tempfile.mkdtemp(prefix=f"{task.id}.", dir=self._inbox))
        fetched = False
        try:
            arrived = await self._carrier.fetch(answer["outbound"], sizes, folder, stats)
            if arrived and as_blob in sizes:
                reply = _parsed_reply(task, _read_json(folder / as_blob))
            fetched = arrived
        finally:
            if not fetched:
                shutil.rmtree(folder, ignore_errors=True)
        stats.bytes_up += sum(sizes.values())
        return (reply, folder) if fetched else None


def _parsed_reply(task: Task, value: object) -> Reply:
    reply = parse(Reply, value)
    if reply.task != task.id:
        raise BadReplyError("it answered another task")
    reply.failures = [replace(item, error=readable(item.error)) for item in reply.failures]
    return reply


def _read_json(path: Path) -> object:
    try:
        refuse_deep(content := path.read_bytes())
        return json.loads(content.decode())
    except ValueError:
        raise BadReplyError("its reply is not JSON") from None


def _is_missed(name: str, answers: list[Json]) -> bool:
    lists = (answer.get("missing") for answer in answers)
    return any(isinstance(missing, list) and name in missing for missing in lists)
