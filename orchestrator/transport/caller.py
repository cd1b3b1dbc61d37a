"""Calls to one site that get through: retried, supplied with fedspan's source, and never lost."""

import asyncio
import base64
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.train.distributed.errors import RankLostError
from endpoint_functions.wire.messages import Json, parse
from endpoint_functions.wire.replies import RemoteError
from orchestrator.shipping import package_source
from orchestrator.support.tracebacks import readable
from orchestrator.transport.channel import Channel, UnreachableError, WorkerLostError
from orchestrator.transport.site_errors import site_error

T = TypeVar("T")
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 60.0
FIRST_PROBE_SECONDS, LONGEST_PROBE_SECONDS = 30.0, 900.0
MOST_LOST_WORKERS = 6
"""For one call. Code that crashes its worker must not be run again for twelve hours."""
NOT_OPEN = (
    "it is locked, and takes only sealed requests. Name it by its whole address, ID:KEY, and have "
    "it approve a study: see `fedspan study --help`"
)


@dataclass
class TransferStats:
    """What it took to get one task there and its reply back. The session reads it as it changes."""

    state: str = "queued"
    bytes_down: int = 0
    bytes_up: int = 0
    retries: list[str] = field(default_factory=list)
    sent: float = field(default_factory=time.monotonic)
    ended: float | None = None
    give_up: float = math.inf
    """When to stop calling a site that cannot be reached, on the monotonic clock."""


async def retried(step: Callable[[], Awaitable[T]], stats: TransferStats) -> T:
    """Take the step again after an outage or a lost worker."""
    lost = 0
    for attempt in itertools.count():
        try:
            return await step()
        except UnreachableError as error:
            if time.monotonic() > stats.give_up:
                raise
            stats.retries.append(str(error))
        except WorkerLostError as error:
            if (lost := lost + 1) > MOST_LOST_WORKERS:
                raise FedspanError(
                    f"{lost} workers in a row were lost on one task. Look for a crash or too "
                    f"little memory in the site's log. The last: {error}"
                ) from error
            stats.retries.append(str(error))
        pause = FIRST_RETRY_SECONDS * 2 ** min(attempt, 10)
        await asyncio.sleep(min(pause, LONGEST_RETRY_SECONDS))
    raise AssertionError("unreachable")


def error_at_site(described: object) -> FedspanError:
    error = parse(RemoteError, described)
    if error.type == RankLostError.__name__:
        return WorkerLostError(error.message)
    return site_error(readable(error))


class RetryingCaller:
    """Makes the calls of one site's transport and carrier, through that site's channel.

    It tries again after an outage or a lost worker, sends fedspan's source to a site that asks for
    it, and raises a site's error as a `SiteError`.
    """

    def __init__(self, channel: Channel, constants: Json, *, probing: bool) -> None:
        """`constants` go into every request. Probes are for channels that can lose a call."""
        self._channel, self._probing = channel, probing
        self._constants = {**constants, "package": package_source()[0]}

    async def call(self, request: Json, stats: TransferStats, lock: str = "none") -> Json:
        """`lock` names what the site's worker holds while it is at this request."""
        return await retried(lambda: self._watched(request, stats, lock), stats)

    async def _watched(self, request: Json, stats: TransferStats, lock: str) -> Json:
        """A restarted endpoint forgets its tasks without a word. A probe sent after a task, and
        answered while no worker has that task, shows it. The first copy to answer counts."""
        copies = {asyncio.ensure_future(self._once(request))}
        probes: set[asyncio.Future[Json]] = set()
        patience = FIRST_PROBE_SECONDS
        try:
            while True:
                timeout = patience if self._probing else None
                done, _ = await asyncio.wait(
                    copies | probes, timeout=timeout, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    probes.add(asyncio.ensure_future(self._once({"op": "probe", "lock": lock})))
                    patience = min(patience * 2, LONGEST_PROBE_SECONDS)
                    continue
                probes -= done
                for copy in done & copies:
                    _drop(done - copies)
                    return copy.result()
                if any([_found_idle(probe) for probe in done]):  # noqa: C419 - it reads every error
                    # The answer may be just behind the probe's.
                    await asyncio.wait(copies, timeout=FIRST_PROBE_SECONDS / 10)
                    if not any(copy.done() for copy in copies):
                        stats.retries.append("the site lost the task, so it was sent again")
                        copies.add(asyncio.ensure_future(self._once(request)))
                        _drop(probes)
        finally:
            _drop(copies)
            _drop(probes)

    async def _ask(self, request: Json) -> Any:
        request = {**self._constants, **request}
        answer = await asyncio.wrap_future(self._channel.call(request))
        if answer == {"need": "source"}:
            source = base64.b64encode(package_source()[1]).decode()
            answer = await asyncio.wrap_future(self._channel.call({**request, "source": source}))
        return answer

    async def _once(self, request: Json) -> Json:
        answer = await self._ask(request)
        if not isinstance(answer, dict):
            raise BadReplyError("its answer is not a JSON object")
        if "locked" in answer:
            raise FedspanError(NOT_OPEN)
        if "error" in answer:
            raise error_at_site(answer["error"])
        return answer


def _found_idle(probe: asyncio.Future[Json]) -> bool:
    """A probe's own trouble says nothing of the task, unless no retry could cure it."""
    if isinstance(probe.exception(), UnreachableError | WorkerLostError):
        return False
    return not probe.result().get("running")


def _drop(futures: set[asyncio.Future[Any]] | set[asyncio.Task[Any]]) -> None:
    for future in futures:
        if not future.cancel() and not future.cancelled():
            future.exception()  # asyncio logs an error that was never looked at
    futures.clear()
