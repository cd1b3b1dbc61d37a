"""One round, from its first task to the state that it hands to the next."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import torch

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.hashing import derive_seed
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.messages import (
    Assignment,
    Json,
    Task,
    bare_assignment,
)
from endpoint_functions.wire.roles import declared
from endpoint_functions.wire.tensors import Tensors, layout_to_json
from orchestrator.algorithms.base import Groups, Round
from orchestrator.schedules.base import RoundStatus
from orchestrator.session.exchange import Exchange, share_names
from orchestrator.session.pool import Totals
from orchestrator.session.session import Session
from orchestrator.storage.blobs import StoredTensors
from orchestrator.storage.folder import RunFolder
from orchestrator.storage.state import State
from orchestrator.storage.versions import publish_compressed
from orchestrator.support.progress import log
from orchestrator.training import lookahead
from orchestrator.training.changes import events_of
from orchestrator.training.config import RunConfig
from orchestrator.training.round_files import RoundFiles, checked_json, checked_model
from orchestrator.transport.site_errors import failure_of


class OpenRound(RoundStatus):
    """A round that is under way. The loop calls `send`, `collect` and `step`, in that order.

    It owns all that lasts for one round: who was asked and who answered (the `RoundStatus` that the
    schedule reads), the algorithm's view and aggregator, the exchanges that ended, and the pointers
    to the client state that it has accepted. Nothing of it outlasts the `State` that `step` gives.
    """

    def __init__(
        self,
        config: RunConfig,
        session: Session,
        folder: RunFolder,
        number: int,
        state: State | None = None,
    ) -> None:
        """It starts from the folder's state, or from one that is about to become that."""
        state = state or folder.state
        assert state is not None and session.roles is not None
        self._state = state
        self._sent: list[Exchange] = []
        super().__init__(number, session.sites, config.seed, state.schedule)
        self._config, self._session, self._folder = config, session, folder
        self._algorithm, self._schedule = config.algorithm, config.schedule
        self._store, self._roles = session.store, session.roles
        self.events = events_of(folder.info | folder.proposed, number)
        """Those that belong to no exchange."""
        self.ended: list[Exchange] = []
        self.notes: Json = {}
        """What the algorithm adds to the round's record."""
        self.counted: list[Totals] = []
        """What the aggregator was given, without the updates."""
        self._pointers = dict(state.pointers)
        self._samples = 0
        self._files = RoundFiles(session, number, state.lineage)
        self._view = Round(
            number=number,
            last=number >= config.rounds,
            training=config.training,
            clients=session.sites.clients,
            seed=derive_seed(config.seed, "algorithm", number),
            model=state.model,
            parameters=self._roles.parameters,
            state=state.algorithm_state(),
            keep=self._files.keep,
            ask=self._ask,
        )
        self._aggregator = self._algorithm.aggregator(self._view)
        self._broadcast = {
            group: self._files.publish(tensors, state.broadcast.get(group))
            for group, tensors in self._algorithm.broadcast(self._view).items()
        }

    def send(self) -> Self:
        """Dispatch the clients that the schedule picks."""
        rounds = lookahead.rounds_to_send(self._algorithm, self._state, self._config.rounds)
        for number, model in rounds.items():
            ahead = RoundStatus(number, self.roster, self.seed, self.memory)
            status = self if number == self.round else ahead
            for exchange in self._session.pending:
                if exchange.task.kind != "train":
                    continue
                status.busy.update(exchange.task.clients)
                if exchange.task.round == number:
                    status.sent.update(exchange.task.clients)
            self._sent += self._dispatch(status, model)
        return self

    def discard(self) -> None:
        """Undo `send`. Its tasks get a little time to end, which leaves their sites idle."""
        session = self._session
        give_up = time.monotonic() + session.brief_wait(self._schedule.deadline)
        while waiting := [exchange for exchange in self._sent if exchange in session.pending]:
            if session.next_ended(waiting, give_up - time.monotonic()) is None:
                session.drop(waiting[0])

    def collect(self) -> None:
        """Take replies as they come until the schedule has enough, or none is left to wait for."""
        target = self._schedule.target_count(self.roster.clients)
        for sent in self._sent:  # they may have been waiting behind an evaluation
            self._session.restart_deadline(sent)
        # Updates are added in the order of dispatch, so that the order of arrival changes no bit.
        queue = deque(self._due())
        waiting, ready = set(queue), dict[Exchange, Totals]()
        while len(self.accepted) < target and (totals := self._session.pool.next(waiting)):
            answered = [*totals.earlier, *totals.exchanges]
            waiting.difference_update(answered)
            ready[answered[0]] = totals
            self.ended += totals.earlier
            for exchange in totals.exchanges:
                self._judge(exchange)
            if totals.lacking:
                headline = f"round {self.round} cannot end, as {totals.lacking}"
                raise failure_of(headline, totals.failures)
            while queue and queue[0] not in waiting:
                self._add(ready.pop(queue.popleft(), None))
            if len(self.accepted) < target:
                queue += (more := self._dispatch(self, self._state.model))
                waiting.update(more)
        for exchange in queue:
            self._add(ready.get(exchange))
        self._drop_late()
        self._check_quorum()

    def step(self) -> State:
        """Let the algorithm make the next model, and store it with the algorithm's state."""
        if not self._samples:
            raise FedspanError(
                f"no client of round {self.round} had a training sample, so the model stays as "
                "it was. Check the sites' data, or select more clients a round"
            )
        # A round that was sent early began before the last one's best model was noted.
        state, view = self._folder.state or self._state, self._view
        with torch.no_grad():
            target = self._as_model(self._algorithm.step(view, self._aggregator.result()))
        del self._aggregator  # it may hold a copy of the model
        name, residual = self._files.new_name(), None
        if target is state.model:
            model = state.model
        elif compression := self._config.compression:
            exact = self._roles.buffers
            model, residual = publish_compressed(
                self._store, name, target, state.model, compression, exact, state.residual
            )
        else:
            model = self._files.publish(target, state.model, name)
        view.model, self.notes = model, checked_json(view.notes, "notes")
        return replace(
            state,
            round=self.round,
            lineage=name,
            model=model,
            previous=lookahead.model_to_remember(self._algorithm, state),
            residual=residual,
            groups={group: self._files.keep(tensors) for group, tensors in view.state.items()},
            on_disk=tuple(g for g, held in view.state.items() if isinstance(held, StoredTensors)),
            broadcast=self._broadcast,
            pointers=self._pointers,
            schedule=self._schedule.learn(self),
        )

    def task(self, kind: str, groups: Mapping[str, StoredTensors], deadline: float) -> Task:
        """A task of this round. Sites keep the files that the last checkpoint would need."""
        return Task(
            kind=kind,
            round=self.round,
            groups={group: tensors.name for group, tensors in groups.items()},
            oldest_needed_round=self._checkpoint.round,
            deadline=deadline,
        )

    def assign(self, client: int, turn: int = 0, groups: Groups | None = None) -> Assignment:
        """A client's part in a task. By default its groups are those that the algorithm sends."""
        if groups is None:
            groups = self._algorithm.send(self._view, client)
        state, checkpointed = self._pointers.get(client), self._checkpoint.pointers.get(client)
        if not (turn or groups or state or checkpointed):
            return bare_assignment(client)
        names = {
            group: self._files.keep(self._as_model(tensors) if group == "model" else tensors).name
            for group, tensors in groups.items()
        }
        return Assignment(client, turn, state, checkpointed, names)

    def personal_models(self) -> dict[int, Tensors]:
        """Each client's own weights, from those that answer."""
        requests = [(c, self._algorithm.send(self._view, c)) for c in self.roster.numbers]
        whole = layout_to_json({**self._roles.shared, **self._roles.kept})
        answers = self._from_each("personalize", {}, requests, {"model": whole})
        return {update.clients[0]: update.tensors["model"] for update in answers if update}

    @property
    def _checkpoint(self) -> State:
        return self._folder.checkpoint or self._state

    def _learner_task(self, kind: str, number: int, model: StoredTensors) -> Task:
        view = replace(self._view, number=number, last=number >= self._config.rounds)
        groups = {"model": model, **self._broadcast}
        task = self.task(kind, groups, lookahead.deadline(self._algorithm, self._schedule))
        options = checked_json(self._algorithm.options(view), "options")
        return replace(task, round=number, options=options)

    def _dispatch(self, status: RoundStatus, model: StoredTensors) -> list[Exchange]:
        clients = self._schedule.pick(status)
        if not clients:
            return []
        task = replace(
            self._learner_task("train", status.round, model),
            sends=declared(self._algorithm.learner.sends, "the learner"),
            single=self._algorithm.single or self._schedule.task_per_client,
            compression=self._config.compression,
        )
        by_site = self.roster.by_site([self.assign(c, status.sent[c]) for c in clients])
        status.sent.update(clients)
        status.busy.update(clients)
        sent = []
        for site, work in by_site.items():
            if task.compression and not task.single:
                task = replace(task, residual=self.assign(site.owner, groups={}))
            # An evaluation that is still pending brings the model, and must not be overtaken.
            # Local workers have the model already, and take calls in their order.
            earlier = () if site.spec.is_local else self._session.pending_at(site)
            evaluating = [each.task for each in earlier if each.task.kind == "evaluate"]
            task = replace(task, after=share_names(evaluating))
            parts = [[one] for one in work] if self._schedule.task_per_client else [work]
            for part in parts:
                if status is self:
                    sent.append(self._session.send(site, task, part))
                else:
                    chained = lookahead.chain(task, part, self._session.pending_at(site))
                    sent.append(self._session.send(site, *chained))
        return sent

    def _due(self) -> list[Exchange]:
        """In the order of the sites, even if one's task had to be made again."""
        due = (exchange for exchange in self._session.pending if exchange.task.round <= self.round)
        return sorted(due, key=lambda exchange: (exchange.task.round, exchange.site.index))

    def _judge(self, exchange: Exchange) -> None:
        """Decide whether a reply counts. Only then does its clients' state advance."""
        site, task, reply = exchange.site, exchange.task, exchange.reply
        self.ended.append(exchange)
        self.busy.difference_update(task.clients)
        self.failures.update(exchange.failures)
        site.status.state = "done" if exchange.updated_clients else "failed"
        site.status.note = str(next(iter(exchange.failures.values()), ""))
        if reply is None or not exchange.updated_clients:
            return
        if self._schedule.is_too_stale(self.round - task.round):
            advice = "its update was too old to count. If that recurs, raise size or max_staleness"
            exchange.left_out = "stale", f"{site.label}: {advice}"
            return
        exchange.staleness = self.round - task.round
        site.status.device = reply.device
        self._pointers.update(dict.fromkeys(reply.stateful, task.id))
        self.accepted += exchange.updated_clients
        self.results += reply.clients

    def _add(self, totals: Totals | None) -> None:
        """Give the aggregator these updates, if they counted."""
        if totals is None or (exchange := totals.exchanges[0]).staleness is None:
            return
        self.counted.append(replace(totals, updates=[]))
        model, start = self._state.model, exchange.task.groups["model"]
        base = model if start == model.name else self._store.open(start)
        for update in totals.updates:
            self._files.used_replies.append((exchange.task.id, update.clients))
            if update.samples:
                buffers = self._roles.buffers
                worth = self._schedule.discount(update, exchange.staleness, base, model, buffers)
                self._aggregator.add(worth)
                self._samples += update.samples

    def _drop_late(self) -> None:
        for exchange in list(self._session.pending):
            if exchange.task.round > self.round:
                orphaned = lookahead.is_orphaned(exchange.task, self._pointers)
                why = "it built on a reply that did not count" if orphaned else None
            else:
                why = None if self._schedule.asynchronous else "enough had answered"
            if why:
                self._session.drop(exchange)
                exchange.left_out = "dropped", f"{exchange.site.label}: dropped, as {why}"
                self.ended.append(exchange)

    def _check_quorum(self) -> None:
        needed = self._schedule.min_count(self.roster.clients)
        failures = [self.failures[client] for client in sorted(self.failures)]  # not as they came
        if len(self.accepted) < needed:
            raise failure_of(
                f"round {self.round} is below its quorum, with {len(self.accepted)} of the "
                f"{needed} updates that it needs",
                failures,
            )
        if failures and not any(exchange.spent_clients for exchange in self.ended):
            headline = f"round {self.round} goes on without {len(failures)} of its clients"
            log.warning("%s", failure_of(headline, failures))

    def _ask(
        self, method: str, requests: Sequence[tuple[int, Groups]], sends: Mapping[str, str]
    ) -> list[Update | None]:
        """`Round.ask`."""
        return self._from_each("ask", {"method": method}, requests, declared(sends, "round.ask"))

    def _from_each(
        self,
        kind: str,
        arguments: Json,
        requests: Sequence[tuple[int, Groups]],
        sends: Mapping[str, str | Json],
    ) -> list[Update | None]:
        """Error feedback needs one stream of updates, so these are never compressed."""
        task = self._learner_task(kind, self.round, self._files.keep(self._view.model))
        task = replace(task, arguments=arguments, sends=dict(sends), single=True)
        brief = replace(task, deadline=self._session.brief_wait(task.deadline))
        work = [self.assign(client, turn, own) for turn, (client, own) in enumerate(requests, 1)]
        exchanges = self._session.exchange(
            (site, brief if site.maybe_busy else task, own)
            for site, own in self.roster.by_site(work).items()
        )
        self.ended += exchanges
        answers: list[Update | None] = [None] * len(requests)
        for exchange in exchanges:
            for error in dict.fromkeys(exchange.failures.values()):
                log.warning("round %d: %s", self.round, error)
            assignments = list(exchange.task.assignments)
            for position, update in exchange.updates.items():
                self._files.used_replies.append((exchange.task.id, update.clients))
                answers[assignments[position].turn - 1] = update if update.tensors else None
        return answers

    def _as_model(self, tensors: Tensors) -> Tensors:
        return checked_model(tensors, self._roles.shared, self._algorithm, self.round)
