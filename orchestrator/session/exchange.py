"""One task sent to one site, and what came of it: checked updates, or who failed and why."""

import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.entries import Entry
from endpoint_functions.privacy.accountant import BudgetSpentError
from endpoint_functions.site.tasks import KINDS
from endpoint_functions.wire.mean import Update, check_tensors
from endpoint_functions.wire.messages import Task
from endpoint_functions.wire.patch import read_patch
from endpoint_functions.wire.replies import Reply, UpdateHeader
from endpoint_functions.wire.tensors import Layout, TensorFile, Tensors
from orchestrator.session.roster import SiteSession
from orchestrator.storage.blobs import BlobStore
from orchestrator.storage.logs import append_log
from orchestrator.support.formatting import first_few
from orchestrator.support.progress import log
from orchestrator.transport.caller import TransferStats
from orchestrator.transport.channel import UnreachableError
from orchestrator.transport.site_errors import SiteError, site_error, with_site_prefix

MOST_TRACEBACKS = 5
_CLEARED = {"freed": Entry("how much space was freed")}


class AbsentError(SiteError):
    """A site did not answer in time."""


class OfflineError(SiteError):
    """A site could not be reached at all."""


@dataclass(eq=False)
class Exchange:
    """A task from the moment that `Session.send` sends it.

    When it ends, the session calls `open_reply`, which fills in the second group of fields. A
    failure is a value here and is not raised, so that a round can count it.
    """

    site: SiteSession
    task: Task
    layouts: dict[str, Layout]
    """The groups of tensors that each update in the reply must hold."""
    stats: TransferStats
    future: Future[tuple[Reply, Path | None]]
    due: float
    """Its deadline, on the session's clock."""

    reply: Reply | None = None
    updates: dict[int, Update] = field(default_factory=dict)
    """By the client's position in the task. A mean over clients has position 0."""
    result: Tensors | None = None
    """The file that a task with a `result_limit` sent. Whoever asked checks what it holds."""
    entries: dict[str, Any] = field(default_factory=dict)
    """Each as its type reads it."""
    failures: dict[int, SiteError] = field(default_factory=dict)
    """By client. When the whole task fails, its clients share `error`."""
    error: SiteError | None = None
    staleness: int | None = None
    """Set by the round that counts its updates: how many rounds ago it was sent."""
    left_out: tuple[str, str] | None = None
    """Set by a round that does not: the kind of event, and its message."""

    @property
    def seconds(self) -> float:
        return (self.stats.ended or time.monotonic()) - self.stats.sent

    @property
    def updated_clients(self) -> list[int]:
        if self.task.terms:
            return self.task.clients if self.reply and self.result is not None else []
        return [client for update in self.updates.values() for client in update.clients]

    @property
    def spent_clients(self) -> list[int]:
        """Those that refused the task, as it would have overspent their privacy budget."""
        failures = self.reply.failures if self.reply else ()
        return [one.client for one in failures if one.error.type == BudgetSpentError.__name__]

    def answer(self) -> Reply:
        """The reply, for a caller that cannot go on without one."""
        if self.reply is None:
            raise self.error or AssertionError("the exchange has not ended")
        return self.reply

    def fail(self, error: FedspanError) -> None:
        who = self.site.label
        if isinstance(error, BadReplyError):
            who += " sent a reply that was refused"
        if isinstance(error, UnreachableError):
            self.error = OfflineError(f"{who}: {error}")
        else:
            self.error = error if isinstance(error, AbsentError) else with_site_prefix(who, error)
        self.reply, self.updates, self.entries = None, {}, {}
        self.failures = dict.fromkeys(self.task.clients, self.error)

    def open_reply(self, store: BlobStore) -> None:
        """Check what came back, and move its tensors into the store."""
        try:
            reply, folder = self.future.result()
        except CancelledError:
            return self.fail(self._absence())
        except FedspanError as error:
            return self.fail(error)
        self.site.note_spent(reply.spent)  # a reply that is refused was paid for all the same
        try:
            self._check_clients(reply)
            declared = _CLEARED if self.task.kind == "clear" else KINDS[self.task.kind].entries
            if not reply.entries.keys() <= declared.keys():
                raise BadReplyError("it holds entries that were not asked for")
            self.entries = {name: declared[name].read(sent) for name, sent in reply.entries.items()}
            for header in reply.updates:
                self.stats.bytes_up += 8 * len(header.scalars)  # they travel in the JSON
                self.updates[header.position] = self._read_update(header, folder, store)
            name = self.task.reply_blob(0, "result")
            if self.task.result_limit and folder and (folder / name).exists():
                self.result = store.put(name, TensorFile(folder / name))
            for failure in reply.failures:
                who = self.site.client_label(failure.client)
                self.failures[failure.client] = with_site_prefix(who, site_error(failure.error))
            self.reply = reply
        except BadReplyError as error:
            self.fail(error)
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def _absence(self) -> AbsentError:
        retries = self.stats.retries
        cause = f"The last trouble was: {retries[-1]}" if retries else "It may be queued or slow"
        return AbsentError(
            f"{self.site.label} did not answer within {self.task.deadline:g} s. {cause.rstrip('.')}"
            ". Look at it with `fedspan check`, or raise the schedule's deadline"
        )

    def _check_clients(self, reply: Reply) -> None:
        asked = Counter(self.task.clients)
        answered = Counter(result.client for result in reply.clients)
        named = answered + Counter(failure.client for failure in reply.failures)
        if named - asked or not {*asked, self.site.owner}.issuperset(reply.stateful):
            raise BadReplyError("it speaks for clients that were not asked")
        if self.task.terms and self.task.sends and reply.blobs:
            if answered != asked:
                raise BadReplyError("its sum does not cover the clients that were asked")
            self._check_samples(replace(reply, updates=[]))
        if not self.layouts:
            if reply.updates:
                raise BadReplyError("it holds updates that were not asked for")
            return
        updated = Counter(client for header in reply.updates for client in header.clients)
        if named != asked or updated != answered or not self._positions_fit(reply):
            raise BadReplyError("its updates do not match the clients that were asked")
        self._check_samples(reply)

    def _positions_fit(self, reply: Reply) -> bool:
        positions = [header.position for header in reply.updates]
        if not self.task.single:
            return positions == [0]
        clients = self.task.clients
        return len(set(positions)) == len(positions) and all(
            clients[header.position : header.position + 1] == header.clients
            for header in reply.updates
        )

    def _check_samples(self, reply: Reply) -> None:
        samples = {result.client: result.samples for result in reply.clients}
        for client, claimed in samples.items():
            size = self.site.size(client)
            if size is not None and claimed > size:
                raise BadReplyError(
                    f"it claims {claimed:,} samples for a client that had {size:,} when the run "
                    "began. If its data has grown, resume with accept_changes=True"
                )
        for header in reply.updates:
            if header.samples != sum(samples[client] for client in header.clients):
                raise BadReplyError("its count of samples is not the sum of its clients'")

    def _read_update(self, header: UpdateHeader, folder: Path | None, store: BlobStore) -> Update:
        groups: dict[str, Tensors] = {}
        for group, layout in self.layouts.items() if header.samples or header.groups else ():
            name = self.task.reply_blob(header.position, group)
            if folder is None or not (folder / name).exists():
                raise BadReplyError(f"it lacks the group {group!r}")
            if self.task.raw:
                groups[group] = store.put(name, TensorFile(folder / name, trusting=True))
            else:
                base = store.open(self.task.model_of(header.position)) if group == "model" else {}
                tensors = read_patch(folder / name, base, layout)
                groups[group] = store.put_stream(name, layout, tensors)
            check_tensors(group, groups[group], layout)
        return Update(tuple(header.clients), header.samples, groups, header.scalars)


def share_names(tasks: Iterable[Task]) -> tuple[str, ...]:
    """For `Task.after`."""
    return tuple(f"{task.id}.{share}" for task in tasks for share in range(len(task.shares)))


def save_output(folder: Path, exchange: Exchange) -> None:
    site, task = exchange.site, exchange.task
    what = f"round {task.round}, {task.kind}" if task.round else task.kind
    text = "".join(
        f"--- {time.strftime('%Y-%m-%d %H:%M:%S')}, {what}{whose}\n{body.rstrip()}\n"
        for whose, body in _entries(exchange)
    )
    if text:
        append_log(folder, site.name, text)
        log.debug("%s:\n%s", site.label, text)  # a check or an evaluation keeps no folder


def _entries(exchange: Exchange) -> Iterator[tuple[str, str]]:
    if exchange.reply is None:
        if exchange.error and exchange.error.remote_traceback:
            yield ", failed", exchange.error.remote_traceback
        return
    site = exchange.site
    for part in exchange.reply.output:
        if part.client is not None and part.client in site.clients:
            yield f", client {site.client_name(part.client)!r}", part.text
        else:
            yield "", part.text
    failures = exchange.reply.failures
    for failure in failures[:MOST_TRACEBACKS]:
        name, error = site.client_name(failure.client), failure.error
        yield f", client {name!r} failed", error.traceback or f"{error.type}: {error.message}"
    if others := [site.client_name(failure.client) for failure in failures[MOST_TRACEBACKS:]]:
        yield ", more clients failed", first_few(others, 20)
