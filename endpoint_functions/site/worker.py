"""A worker's view of one task, over what it keeps in memory between tasks.

That memory is only a cache: everything in it can be read again from the workspace.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from endpoint_functions import data
from endpoint_functions.code.unpack import CodeLoader
from endpoint_functions.common.cache import LRUCache
from endpoint_functions.common.device import (
    choose_device,
    fallback_notice,
    is_spoiled,
    raise_if_task_is_over,
    release_memory,
    upload,
)
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.process import worker_number
from endpoint_functions.data.loading import groups_of, load_to_measure, opened, source_key
from endpoint_functions.data.samples import OnDemand
from endpoint_functions.data.sources.fingerprint import differ
from endpoint_functions.data.splits.holdout import Mask
from endpoint_functions.data.splits.pool import pooled
from endpoint_functions.data.survey.schema import has_rows
from endpoint_functions.job.description import read_job, read_site
from endpoint_functions.job.parts import Job, SiteSetup
from endpoint_functions.learners import Learner
from endpoint_functions.models.four_bits import is_quantized, pack
from endpoint_functions.objectives import Objective
from endpoint_functions.objectives.base import prepared
from endpoint_functions.privacy.accountant import Accountant
from endpoint_functions.site import capture
from endpoint_functions.site.ledgers import accountant_for, keyed
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.train.blocks import checkpoint_blocks
from endpoint_functions.train.client import Client, optimizers_of
from endpoint_functions.train.distributed.errors import RankLostError
from endpoint_functions.train.distributed.sharded import Skeleton
from endpoint_functions.train.limits import Limits
from endpoint_functions.train.replica import Replica
from endpoint_functions.train.settings import Training
from endpoint_functions.train.snapshot import is_known
from endpoint_functions.wire.messages import Assignment, Json, Task
from endpoint_functions.wire.replies import MOST_NOTICES, ClientFailure, RemoteError, Reply
from endpoint_functions.wire.roles import reply_layouts
from endpoint_functions.wire.tensors import Layout, Tensors

if TYPE_CHECKING:
    from endpoint_functions.site.guards import Guards

MOST_SITES = 4096
FAILURES_IN_FULL = 5
"""Thousands of clients may fail alike, and the reply must still fit in one result."""


class _Memory(threading.local):
    """One for each thread, because an executor may run several workers in one process."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.scripts: LRUCache[dict[str, Json]] = LRUCache(most_items=8)
        self.sites: LRUCache[SiteSetup] = LRUCache(most_items=MOST_SITES)
        self.fingerprints: LRUCache[dict[Hashable, str]] = LRUCache(most_items=MOST_SITES)
        self.measured: LRUCache[data.Samples | None] = LRUCache(most_items=8)
        self.pooled: LRUCache[data.Samples] = LRUCache(most_items=1)
        self.made: LRUCache[dict[Hashable, Any]] = LRUCache(most_items=1)
        self.optimizers: dict[Hashable, dict[str, Tensors]] = {}
        self.uploaded: LRUCache[Tensors] = LRUCache(most_items=2)
        self.replicas: LRUCache[tuple[Job, Replica]] = LRUCache(most_items=1)


_memory = _Memory()
_launches: LRUCache[None] = LRUCache(most_items=8)  # for the process, as its opened data is
_launches_lock = threading.Lock()


def forget() -> None:
    """Let go of the models and data that this worker holds."""
    _memory.reset()
    data.forget()


class Worker:
    """One task at one worker. `run_share` makes it, and the task's kind works through it.

    It owns the reply for its share, and gives access to the run's job, model and data, which it
    builds on first use. Training sees it as a `WorkerView`.
    """

    guards: "Guards"

    def __init__(
        self, workspace: Workspace, task: Task, slot: int | None, device: str | None = None
    ) -> None:
        """`slot` offers the worker a GPU, if it has none yet. `device` overrides the site's."""
        self.workspace, self.task = workspace, task
        with _launches_lock:
            _launches.get(task.launch, data.forget)  # files may have changed since the last
        self._code = CodeLoader(workspace.blob, workspace.code)
        self._code.scripts = _memory.scripts.get(task.launch, dict)  # one copy, for all its sites
        self.site = _memory.sites.get((task.launch, task.setup["site"]), self._open_site)
        wanted, number = device or self.site.device, worker_number(slot)
        self.device = choose_device(wanted, number)
        self.reply = Reply(task.id, device=str(self.device), threads=torch.get_num_threads())
        if fallback := fallback_notice(wanted, self.device, number):
            self.notice(fallback)
        self._received: dict[str, Tensors] = {}
        self.closing = ExitStack()
        """For what its entries need until they have left."""

    def _open_site(self) -> SiteSetup:
        description = self.workspace.json(self.task.setup["site"])
        if policy := self.workspace.policy:
            return policy.approved.read_site(description)
        return read_site(description, self._code.load)

    def _open_job(self) -> tuple[Job, Replica]:
        description = self.workspace.json(self.task.setup["job"])
        if policy := self.workspace.policy:
            job = policy.approved.read_job(description, self.site.objective)
        else:
            sharded = self.training.shard
            job = read_job(description, self._code.load, self.site.objective, sharded=sharded)
        frozen: Tensors = self.workspace.tensors(self.task.setup["frozen"])
        if self.training.checkpointing:
            checkpoint_blocks(job.model)
        if self.training.shard:
            if is_quantized(job.named) or type(self.learner) is not Learner:
                raise FedspanError("shard works with neither quantize nor an algorithm's learner")
            return job, Skeleton(job, frozen)
        if is_quantized(job.named):
            frozen = pack(job.model, frozen, self.device)
        return job, Replica(job, frozen, self.device)

    @cached_property
    def _built(self) -> tuple[Job, Replica]:
        setup = self.task.setup
        form = self.training.shard, self.training.checkpointing
        key = self.task.launch, setup["job"], setup["frozen"], self.device, form
        return _memory.replicas.get(key, self._open_job)

    @property
    def job(self) -> Job:
        return self._built[0]

    @property
    def replica(self) -> Replica:
        return self._built[1]

    @property
    def training(self) -> Training:
        return self.site.training

    @property
    def learner(self) -> Learner:
        return self.site.learner

    @property
    def shared_folder(self) -> Path:
        return self.workspace.folder

    @property
    def seed(self) -> int:
        return self.job.seed

    @cached_property
    def objective(self) -> Objective:
        return prepared(self.site.objective, self.job.schema, self.device)

    @cached_property
    def accountant(self) -> Accountant | None:
        return accountant_for(self.workspace, self.site, self.task)

    def settle(self) -> None:
        """Charge the privacy of the work so far, as something that came of it is about to leave."""
        if "accountant" in vars(self) and self.accountant:
            self.accountant.settle()

    @cached_property
    def limits(self) -> Limits | None:
        policy = self.workspace.policy
        return policy.approved.limits(self.site, policy.key) if policy else None

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """The groups of tensors that the task wants in each update."""
        return reply_layouts(self.task.sends, self.job.roles)

    def samples(self, client: int) -> tuple[data.Samples, data.Samples]:
        """A client's training samples, and those held out."""
        if not self.site.pools_clients:
            return self._load(self.site.clients[client - self.site.first_client])

        def pool() -> data.Samples:
            return pooled([self._load(own)[0] for own in self.site.clients])

        key = self.task.launch, self.task.setup["job"], self.device
        return _memory.pooled.get(key, pool), OnDemand(torch.arange(0), [])

    def unit_of(self, client: int) -> tuple[str, Tensor | None]:
        assert self.site.privacy is not None
        if self.site.privacy.unit != "group":
            return self.site.privacy.unit, None
        own = self.site.clients[client - self.site.first_client]
        column, groups = groups_of(own, self.site.objective)
        return f"group of {column!r}", groups

    def fingerprint(self, own: data.Data) -> str:
        """Of a client's source, in the form that may leave the site."""
        plain = opened(own, self.site.objective).fingerprint
        return keyed(plain, self._secret) if self.accountant else plain

    @cached_property
    def _secret(self) -> bytes:
        assert self.accountant is not None
        return self.accountant.secret()

    def samples_to_measure(
        self, client: int, part: str, chosen: Sequence[Mask] = ()
    ) -> list[data.Samples]:
        own = self.site.clients[client - self.site.first_client]
        if not has_rows(own, self.site.objective):
            return []
        self._check_unchanged(own)
        if not self._may_measure(part):
            return []
        return load_to_measure(own, self.job.schema, self.site.objective, self.device, part, chosen)

    def _may_measure(self, part: str) -> bool:
        return self.workspace.policy is None or self.workspace.policy.profile.samples_in(part) > 0

    def pooled_to_measure(self, clients: tuple[int, ...], part: str) -> data.Samples | None:
        """Several clients' samples as one set, if all are resident."""

        def pool() -> data.Samples | None:
            parts = [own for client in clients for own in self.samples_to_measure(client, part)]
            return pooled(parts) if parts and all(own.resident for own in parts) else None

        key = self.task.launch, self.task.setup["job"], self.task.setup["site"], self.device
        return _memory.measured.get((*key, clients, part), pool)

    def _load(self, own: data.Data) -> tuple[data.Samples, data.Samples]:
        if self.task.kind == "evaluate" and not has_rows(own, self.site.objective):
            return OnDemand(torch.arange(0), []), OnDemand(torch.arange(0), [])
        self._check_unchanged(own)
        train, test = data.load(own, self.job.schema, self.site.objective, self.device)
        return train, test if self._may_measure("test") else OnDemand(torch.arange(0), [])

    def _check_unchanged(self, own: data.Data) -> None:
        """This worker may have opened the source long after the survey did."""
        surveyed = self._fingerprints.get(source_key(own))
        if surveyed and differ(surveyed, self.fingerprint(own)):
            raise FedspanError(
                "its data has changed since the run began: it has other samples, or the same in "
                "another order. Put it back and resume, or go on with it as it is by resuming with "
                "accept_changes=True. A data function must give the same samples at every call"
            )

    @cached_property
    def _fingerprints(self) -> dict[Hashable, str]:
        blob = self.task.setup.get("fingerprints")

        def by_source() -> dict[Hashable, str]:
            listed = self.workspace.json(blob) if blob else {}
            return {source_key(self.site.clients[int(n)]): known for n, known in listed.items()}

        return _memory.fingerprints.get((self.task.setup["site"], blob), by_source)

    def remembered(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What a task makes of the site's data, which the launch's later tasks can use again."""
        made, key = _memory.made.get(self.task.launch, dict), (self.task.setup["site"], key)
        return made[key] if key in made else made.setdefault(key, make())

    def read(self, blob: str) -> Tensors:
        tensors = self.workspace.tensors(blob)
        return tensors if self.training.shard else upload(tensors, self.device)

    def received(self) -> dict[str, Tensors]:
        """The task's groups on the device, read once for all its clients."""
        if not self._received:
            self._received = {group: self._shared(blob) for group, blob in self.task.groups.items()}
        return self._received

    def _shared(self, blob: str) -> Tensors:
        """An evaluation and the next round are sent the same model, which then crosses once."""
        if not self._has_room or not is_known(type(self.learner).__module__):  # it may write to it
            return self.read(blob)
        key = self.task.launch, self.workspace.folder, blob, self.device
        return _memory.uploaded.get(key, partial(self.read, blob))

    @property
    def _has_room(self) -> bool:
        """Whether the GPU has had memory to spare for further lanes."""
        return "_built" in vars(self) and bool(self.replica.copies)

    def read_state(self, assignment: Assignment) -> dict[str, Tensors]:
        state = self.workspace.read_state(assignment)
        if not state and self.task.kind == "evaluate":
            return state
        # Training changes them in place, so they serve once.
        held, _memory.optimizers = _memory.optimizers, {}
        return state | held.get(self.workspace.state_edition(assignment), {}) if state else state

    def write_state(self, assignment: Assignment, client: Client) -> None:
        """A worker's only client also leaves its optimizer on the device for its next round."""
        self.workspace.write_state(assignment, self.task, client.state)
        if all(len(share) == 1 for share in self.task.shares) and not self.training.shard:
            edition = self.workspace.state_edition(replace(assignment, state=self.task.id))
            _memory.optimizers = {edition: optimizers_of(client)}

    def draft(self) -> Path:
        return self.closing.enter_context(self.workspace.draft(self.task))

    def reopener(self) -> Callable[[str], "Worker"]:
        return partial(Worker, self.workspace, self.task, None)

    @contextmanager
    def timing_load(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.reply.loading += time.perf_counter() - started

    @contextmanager
    def failing_alone(self, client: int) -> Iterator[None]:
        """Put an error in the reply as this client's, unless it ends the whole task."""
        capture.begin_client(client)
        try:
            yield
        except RankLostError:
            raise
        except (Exception, SystemExit) as error:
            raise_if_task_is_over(error, self.device)
            described = RemoteError(**self.workspace.describe(error))
            if len(self.reply.failures) >= FAILURES_IN_FULL:
                described = replace(described, message=described.message[:200], traceback="")
            self.reply.failures.append(ClientFailure(client, described))
        finally:
            capture.begin_client(None)

    def notice(self, text: str) -> None:
        if text not in self.reply.notices and len(self.reply.notices) < MOST_NOTICES:
            self.reply.notices.append(text)

    def finish(self) -> None:
        self.closing.close()
        self._received = {}
        if "_built" in vars(self):
            self.replica.rest()
        if not self._has_room or is_spoiled(self.device):  # lanes would only ask for it again
            _memory.uploaded.clear()
            release_memory(self.device)
