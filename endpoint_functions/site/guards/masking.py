"""A site's part in a secure sum: which tasks it takes, and what it lets leave of each.

It fails closed. A task must cover all the site's clients, and the reply that leaves is built anew
from listed fields and its entries' outlines. Every other number goes into one masked result.
"""

import hashlib
import json
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from endpoint_functions.common.cache import LRUCache
from endpoint_functions.common.errors import FedspanError, RefusalError
from endpoint_functions.entries import Peers
from endpoint_functions.secure.fixed_point import to_wide
from endpoint_functions.secure.masks import CHECK, CHECK_SPEC, Masks, can_be_masked
from endpoint_functions.secure.record import KEY_IS_GONE, MaskRecord
from endpoint_functions.secure.updates import UpdateCoding
from endpoint_functions.site.guards.base import LastGuard, State
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.study.terms import sha256_of
from endpoint_functions.train.settings import Training
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.messages import WANTED, Json, Terms
from endpoint_functions.wire.replies import ClientResult, Member, Reply
from endpoint_functions.wire.tensors import (
    Layout,
    Tensors,
    layout_from_json,
    layout_of,
    layout_to_json,
    raw_bytes,
    write_stream,
)

PROTOCOL = 3
"""Stands for the scales, the cipher and the order of tensors. Other versions' masks differ."""
MAY_DIFFER = (
    *("eval_batch_size", "compile", "loader_workers", "replay"),
    *("precision", "processes", "nodes"),
)
"""The training settings that suit a site's machine. At locked sites all others must be alike."""
MEANS, SCALARS, ENTRIES = "mean/", "scalar/", "entry/"
_LEAST_OF_ITS_PLAN = 1 / 16
"""A site that trains on less of what was planned would lose too many digits of its change."""
_IN_THE_CLEAR = ("task", "device", "threads", "loading", "training", "failures", "notices")
_WRITTEN_IN = "_secure sum"

_hashes: LRUCache[str] = LRUCache(most_items=256)
_hashes_lock = threading.Lock()


class _UnmaskedShares(Workspace):
    """No carrier reads or writes there, and only a task with the same inputs finds a share."""

    def __init__(self, workspace: Workspace, inputs: str) -> None:
        vars(self).update(vars(workspace))
        self._inputs = inputs

    def blob(self, name: str) -> Path:
        return self.tasks / f"{super().blob(name).name}.{self._inputs}"

    def reply(self, task: str, share: int | None = None) -> Path:
        return self.tasks / f"{super().reply(task, share).name}.{self._inputs}"


class MaskGuard(LastGuard):
    safe_on_a_mean = True
    _update: Update | None = None

    def admit(self) -> None:
        if refusal := self._refusal():
            raise RefusalError(f"it takes part only through a secure sum, and so refuses {refusal}")
        if self.task.terms and self._peers.own not in self._peers.all:
            raise FedspanError(KEY_IS_GONE)

    def _refusal(self) -> str | None:
        task, kind, site = self.task, self.kind, self.worker.site
        if not kind.in_secure_sum:
            return f"a task of the kind {kind.name!r}"
        if task.single or task.compression or task.residual or site.pools_clients:
            return "to send single or compressed updates"
        if bool(task.sends) != ("updates" in kind.fields):
            return "to send tensors that are not its update"
        is_by_client = kind.summed and not kind.opens
        if not is_by_client and len(task.shares) != 1:
            return f"to share out a task of the kind {kind.name!r}"
        if task.terms is None:
            return f"to {kind.name} on its own" if is_by_client else None
        if len(self._peers.all) < 2:
            return "a sum with no other site in it"
        every = list(range(site.first_client, site.first_client + len(site.clients)))
        if is_by_client and sorted(task.clients) != every:
            return "a task for only some of its clients"
        if any(assignment.groups or assignment.turn for assignment in task.assignments):
            return "a task that differs from client to client"
        return None

    @cached_property
    def shares(self) -> Workspace:
        own = [[vars(assignment) for assignment in share] for share in self.task.shares]
        inputs = self._inputs if self.task.terms else ""
        return _UnmaskedShares(self.worker.workspace, sha256_of([inputs, self.task.setup, own]))

    def from_client(self, update: Update, state: State) -> Update:
        if state and self.worker.workspace.policy:
            state[_WRITTEN_IN] = {"inputs": torch.tensor(list(bytes.fromhex(self._inputs)))}
        return update

    def write(self, reply: Reply, position: int, update: Update, state: State) -> None:
        self._update = update

    def from_reply(self, whole: Reply) -> Reply:
        reply = Reply(**{name: getattr(whole, name) for name in _IN_THE_CLEAR})
        if whole.failures:  # the sum would cover only some of its clients
            return reply
        entries, policy = self.kind.entries, self.worker.workspace.policy
        if self.task.terms is None:
            reply.entries = {name: entries[name].outline(v) for name, v in whole.entries.items()}
            study = (list(policy.peers), policy.profile.min_rows) if policy else ()
            reply.member = Member(self._record.key.public, *study)
            return reply
        blob = self.task.setup.get(WANTED)
        wanted = self.worker.workspace.json(blob) if blob else {}
        numbers: dict[str, Tensor] = {}
        for name in whole.entries.keys() & self.kind.summed:
            own = entries[name].encode(whole.entries[name], wanted.get(name), self._peers)
            numbers |= {f"{ENTRIES}{name}/{part}": tensor for part, tensor in own.items()}
        if self._update is None:
            self._mask(reply, numbers, {}, ())
        else:
            self._mask_update(reply, numbers | _means(whole.clients), self._update)
            reply.stateful = whole.stateful
            reply.clients = [
                ClientResult(own.client, own.samples, steps=own.steps, seconds=own.seconds)
                for own in whole.clients
            ]
        return reply

    def _mask_update(self, reply: Reply, numbers: dict[str, Tensor], update: Update) -> None:
        worker = self.worker
        numbers |= {SCALARS + n: to_wide([v], f"its {n}") for n, v in update.scalars.items()}
        model = worker.workspace.tensors(self.task.groups["model"])
        parameters = set(worker.job.roles.parameters)
        coding = UpdateCoding(worker.layouts, parameters, worker.learner.summed, model)
        changes = coding.encode(update, self._share(update.samples), len(self._peers.all))
        self._mask(reply, numbers, coding.layout, changes)

    def _share(self, samples: int) -> float:
        """Each site vouches for its own number, so nobody can be weighted out of the sum."""
        planned = {key: self._terms.samples.get(key, 0) for key in self._peers.all}
        if sum(map(bool, planned.values())) < 2:
            raise RefusalError("a secure sum needs training samples at two sites or more")
        own = planned[self._peers.own]
        if not own * _LEAST_OF_ITS_PLAN <= samples <= own:
            raise RefusalError(
                f"it trained on {samples:,} samples, and the secure sum was planned for {own:,}. "
                "If its data has changed, resume with accept_changes=True. A learner must leave "
                "client.samples near the number that it has"
            )
        return samples / sum(planned.values())

    def _mask(
        self, reply: Reply, numbers: Tensors, update_layout: Layout, changes: Iterable[Tensor]
    ) -> None:
        """The result comes within a carrier's reach only once the record has it."""
        task, sites = self.task, self._peers.all
        others = layout_from_json(self._terms.layout)
        own_layout = dict(sorted({**others, **layout_of(numbers), CHECK: CHECK_SPEC}.items()))
        layout = {**own_layout, **update_layout}
        size = sum(spec.nbytes for spec in layout.values())
        if size > task.result_limit or not all(map(can_be_masked, layout.values())):
            raise RefusalError(
                f"its figures for the secure sum have {size:,} bytes, and the limit is "
                f"{task.result_limit:,}. Let the objective count less"
            )
        context = sha256_of([PROTOCOL, sites, self._inputs, list(layout_to_json(layout).items())])
        masks, covered = Masks(self._record.key, sites, bytes.fromhex(context)), hashlib.sha256()
        own = [
            numbers[name] if name in numbers else torch.zeros(spec.shape, dtype=spec.dtype)
            for name, spec in own_layout.items()
        ]

        def masked() -> Iterator[Tensor]:
            for batch in chain([own], ([change] for change in changes)):
                for tensor in batch:
                    covered.update(raw_bytes(tensor).numpy().data)
                yield from masks.cover(batch)

        name = task.reply_blob(0, "result")
        draft = self.shares.blob(name)
        try:
            write_stream(draft, layout, masked())
            reply.masks_used = not self._record.claim(context, covered.hexdigest())
            if not reply.masks_used:
                self.worker.settle()
                draft.replace(self.worker.workspace.blob(name))
                reply.blobs = [name]
        finally:
            draft.unlink(missing_ok=True)

    @property
    def _terms(self) -> Terms:
        assert self.task.terms is not None
        return self.task.terms

    @cached_property
    def _peers(self) -> Peers:
        """Its study's at a locked site, and otherwise the run's."""
        policy = self.worker.workspace.policy
        keys = policy.peers if policy else self._terms.samples
        return Peers(self._record.key.public, sorted(set(keys)))

    @cached_property
    def _record(self) -> MaskRecord:
        workspace, terms = self.worker.workspace, self.task.terms
        if (policy := workspace.policy) is None:
            return MaskRecord.with_key(workspace.tasks / "masks", may_begin=terms is None)
        if terms is None:
            return MaskRecord(Path(), policy.key)
        # By the run that the context holds: the workspace's name is the orchestrator's to choose.
        run = hashlib.sha256(json.dumps(terms.run).encode()).hexdigest()
        return MaskRecord.for_own_key(policy.records / "masks" / run, policy.key)

    @cached_property
    def _inputs(self) -> str:
        """What all sites must have been given alike for their masks to cancel.

        Otherwise the others could be given a model or a rate with which they add nothing, or one
        site another state, and the difference of two sums would be that site's own.
        """
        task, workspace = self.task, self.worker.workspace
        tensors = dict(task.groups)
        if "frozen" in task.setup:
            tensors[" frozen"] = task.setup["frozen"]
        # "totals_only" only chooses a faster way to the same counts.
        arguments = {name: own for name, own in task.arguments.items() if name != "totals_only"}
        inputs: Json = {
            "task": [task.kind, task.round, arguments, task.options, task.sends],
            # The masks follow from the layout that results, so one site can fill in zeros alone.
            "terms": [self._terms.run, self._terms.samples, self._terms.attempt],
            # These are named by their SHA-256, which is checked when they are read.
            "blobs": [task.setup.get("job"), task.setup.get(WANTED)],
            "tensors": {part: _hash_of(workspace, blob) for part, blob in tensors.items()},
        }
        if workspace.policy:
            states = map(workspace.read_state, task.assignments)
            inputs["states"] = [own and _written_in(own) for own in states]
            inputs["training"] = _as_text(self.worker.training, task.round)
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _written_in(state: State) -> list[int]:
    """The sum that wrote it. A state of version 0.2 does not say."""
    return state[_WRITTEN_IN]["inputs"].tolist() if _WRITTEN_IN in state else []


def _means(results: Sequence[ClientResult]) -> dict[str, Tensor]:
    """For the loss and each reported number, its sum over the samples and how many those are."""
    reported = [(result.samples, result.metrics | {"loss": result.loss}) for result in results]
    means = {}
    for name in {"loss"}.union(*(own for _, own in reported)):
        pairs = ((samples, own.get(name)) for samples, own in reported)
        known = [(n, value) for n, value in pairs if value is not None and math.isfinite(value)]
        sums = sum(n * Fraction(value) for n, value in known), sum(n for n, _ in known)
        means[MEANS + name] = to_wide(sums, f"its {name}")
    return means


def _as_text(training: Training, round_number: int) -> str:
    """Any function among them is the study's, which all its sites have approved."""
    alike = {name: value for name, value in vars(training).items() if name not in MAY_DIFFER}
    if callable(training.lr):
        alike["lr"] = f"{training.rate(max(round_number, 1)):.6g}"
    return json.dumps(alike, sort_keys=True, default=lambda _: "code")


def _hash_of(workspace: Workspace, blob: str) -> str:
    """Of the tensors, as equal ones may lie in files that differ. A frozen base is read once."""

    def compute() -> str:
        tensors, hashed = workspace.tensors(blob), hashlib.sha256()
        for name, spec in sorted(tensors.layout.items()):
            hashed.update(json.dumps([name, str(spec.dtype), spec.shape]).encode())
            hashed.update(tensors.content(name))
        return hashed.hexdigest()

    stat = workspace.blob(blob).stat()
    with _hashes_lock:
        # Sites on one machine share a file under one name, by hard links.
        return _hashes.get((blob, stat.st_dev, stat.st_ino, stat.st_mtime_ns), compute)
