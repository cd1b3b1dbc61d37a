"""The sites of one run, from the first greeting to the last task."""

import json
import math
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue

from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.common.hashing import digest
from endpoint_functions.privacy.settings import Plan, Privacy
from endpoint_functions.train.settings import Training, overridden
from endpoint_functions.wire.messages import (
    WANTED,
    Assignment,
    Task,
    parse,
    round_of,
    shares_to_json,
    stamped,
)
from endpoint_functions.wire.roles import TensorRoles, reply_layouts
from endpoint_functions.wire.tensors import Layout
from orchestrator.session.exchange import Exchange, save_output
from orchestrator.session.masked_pool import MaskedPool
from orchestrator.session.pool import Pool
from orchestrator.session.roster import Roster, SiteSession, Survey
from orchestrator.storage.blobs import BlobStore
from orchestrator.support.progress import SiteStatus
from orchestrator.transport.caller import TransferStats
from orchestrator.transport.channel import Channel
from orchestrator.transport.connecting import local_workers, open_transport
from orchestrator.transport.event_loop import EventLoopThread
from orchestrator.transport.site_spec import SiteSpec

TICK_SECONDS = 0.2
MOST_ASSIGNMENTS = 2000
"""In a task's own JSON. Any more are in the blob that its setup names as "shares"."""
OFFLINE_SECONDS = 20.0
"""How long a first greeting is retried. A cold endpoint can seem offline for a moment."""
CLEAR_SECONDS = 10.0
"""Clearing is waited for until no site has answered for this long."""


class Session:
    """The one way to exchange tasks with a run's sites.

    Training, asking, evaluating, surveying, checking and cleaning all `send` tasks and take them
    back from `next_ended`, or do both with `exchange`. The session owns the sites, the exchanges
    that are pending, and the blobs that go with every task. It knows nothing of rounds or
    algorithms.
    """

    def __init__(
        self,
        sites: Sequence[tuple[SiteSpec, Channel]],
        *,
        run: str,
        folder: Path,
        store: BlobStore,
        training: Training,
        secure_sum: bool = False,
        summed_groups: Collection[str] = (),
        statuses: Mapping[str, SiteStatus] | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """The sites have been `placed`.

        While it waits, it keeps `statuses` current and calls `tick`, which may raise to stop.
        """
        self.run, self.store, self._tick = run, store, tick
        self.launch = uuid.uuid4().hex[:12]
        self._pending: dict[Exchange, None] = {}
        self._done: dict[Exchange, None] = {}
        """The pending ones whose delivery is over, in the order in which they ended."""
        self._arrivals: SimpleQueue[Exchange] = SimpleQueue()
        self._next_tick = 0.0
        self.revision: int | str = 0
        """Stands for the changes to the run's settings. Task ids follow from it."""
        self.roles: TensorRoles | None = None
        self.privacy: Privacy | None = None
        """With its plan, it goes into the setup of every site that trains."""
        self.privacy_plan: Plan | None = None
        self.summed_groups = summed_groups
        """Those of an update that add up, and are not averaged."""
        self.surveys: dict[SiteSession, Exchange] = {}
        self._longest_answer = 0.0
        self._events = EventLoopThread()
        self._folder = folder
        self._inbox = folder / "incoming"
        self._inbox.mkdir(exist_ok=True)
        pool_size = local_workers([spec for spec, _ in sites])
        members: list[SiteSession] = []
        for spec, channel in sites:
            transport = open_transport(
                spec,
                channel,
                run=f"{run}-{spec.index}",
                store=store,
                inbox=self._inbox,
                pool_size=pool_size,
            )
            site = SiteSession(
                spec,
                training=overridden(training, spec.training),
                transport=transport,
                status=statuses[spec.name] if statuses else SiteStatus(),
                workers=spec.workers or (pool_size if spec.is_local else 1),
            )
            members.append(site)
        self.sites = Roster(members)
        self.pool = MaskedPool(self) if secure_sum else Pool(self)
        self.all_local = all(spec.is_local for spec, _ in sites)
        self._setup: dict[SiteSession, dict[str, str]] = {site: {} for site in members}
        self._by_site: dict[SiteSession, list[Exchange]] = {site: [] for site in members}

    @property
    def pending(self) -> Collection[Exchange]:
        """The exchanges that were sent, and have been neither taken back nor dropped."""
        return self._pending.keys()

    @property
    def has_endpoints(self) -> bool:
        return any(site.spec.endpoint_id for site in self.sites)

    def pending_at(self, site: SiteSession) -> Sequence[Exchange]:
        return self._by_site[site]

    def install(
        self, site: SiteSession, blobs: Mapping[str, str], roles: TensorRoles | None = None
    ) -> None:
        """Make these blobs, by their parts' names, go with every later task for a site."""
        self._setup[site] |= blobs
        self.roles = roles or self.roles

    def revise(self, *changed: object) -> None:
        self.revision = digest(self.revision, *changed)

    def expect_data(self, site: SiteSession, fingerprints: Mapping[str, str]) -> None:
        """Have each of a site's workers compare the sources that it opens with these."""
        name = self.store.put_bytes("fingerprints", json.dumps(fingerprints).encode())
        self.install(site, {"fingerprints": name})

    def keep_workers(self, site: SiteSession, workers: int) -> None:
        """Share out a resumed run's tasks as before, unless the user now says otherwise."""
        site.workers = site.spec.workers or workers

    def send(
        self,
        site: SiteSession,
        task: Task,
        work: Sequence[Assignment] = (),
        *,
        offline_seconds: float = math.inf,
    ) -> Exchange:
        """Share `work` between the site's workers, complete the task, and start it on its way.

        A site that cannot be reached is tried for `offline_seconds`, within the task's deadline.
        """
        task, work = self.pool.prepared(site, task, work)
        task = replace(
            task,
            launch=self.launch,
            setup={**task.setup, **self._setup[site]},
            shares=site.share_out(work),
            raw=site.spec.is_local and not task.compression,
        )
        if len(work) > MOST_ASSIGNMENTS:
            name = self.store.put_bytes(
                stamped(task.round, "shares"),
                json.dumps({"shares": shares_to_json(task.shares)}).encode(),
            )
            task = replace(task, setup={**task.setup, "shares": name})
        task = replace(
            task,
            id=_identity(task, site, self.revision),
            oldest_needed_round=self._oldest_needed_round(site, task),
        )
        layouts = {} if task.terms else reply_layouts(task.sends, self.roles)
        stats = TransferStats(give_up=time.monotonic() + offline_seconds)
        limit = _update_limit(layouts) * (len(work) if task.single else 1) + task.result_limit
        delivery = site.transport.deliver(task, stats, limit=limit, workers=site.workers)
        due = self._events.listening_seconds() + task.deadline
        exchange = Exchange(site, task, layouts, stats, self._events.start(delivery), due)
        self._pending[exchange] = None
        self._by_site[site].append(exchange)
        exchange.future.add_done_callback(lambda _: self._arrivals.put(exchange))
        return exchange

    def next_ended(self, among: Collection[Exchange], timeout: float = math.inf) -> Exchange | None:
        """The first of these to answer or pass its deadline.

        None after `timeout` seconds, or if there are none. Give a set or dict if there are many.
        """
        give_up = time.monotonic() + timeout
        while among:
            self._take_arrivals(wait_until=0)
            ticks = time.monotonic() >= self._next_tick
            if ticks:
                self._next_tick = time.monotonic() + TICK_SECONDS
                self._show_statuses()
                self._tick()
            exchange = next((done for done in self._done if done in among), None)
            if exchange is None and ticks:
                now = self._events.listening_seconds()
                exchange = next((late for late in among if late.due <= now), None)
            if exchange:
                self.drop(exchange)
                exchange.open_reply(self.store)
                if exchange.reply and exchange.reply.member:
                    exchange.site.member = exchange.reply.member
                if exchange.task.kind == "survey" and not exchange.task.terms:
                    self._take_survey(exchange)
                save_output(self._folder, exchange)
                return exchange
            if time.monotonic() >= give_up:
                break
            self._take_arrivals(wait_until=min(self._next_tick, give_up))
        return None

    def _take_arrivals(self, wait_until: float) -> None:
        with suppress(Empty):
            exchange = self._arrivals.get(timeout=max(0, wait_until - time.monotonic()))
            while True:
                if exchange in self._pending:
                    self._done[exchange] = None
                exchange = self._arrivals.get_nowait()

    def as_ended(self, exchanges: Iterable[Exchange]) -> Iterator[Exchange]:
        """Those of these that are still pending, one by one."""
        waiting = dict.fromkeys(exchange for exchange in exchanges if exchange in self._pending)
        while exchange := self.next_ended(waiting):
            del waiting[exchange]
            yield exchange

    def exchange(
        self, tasks: Iterable[tuple[SiteSession, Task, Sequence[Assignment]]]
    ) -> list[Exchange]:
        """Send all of these and wait for all. They are returned in the same order."""
        exchanges = [self.send(site, task, work) for site, task, work in tasks]
        for _ in self.as_ended(exchanges):
            pass
        return exchanges

    def drop(self, exchange: Exchange) -> None:
        """Stop waiting. The site may still finish the task, but nobody will read its reply."""
        unanswered = exchange.future.cancel()
        if unanswered:
            exchange.stats.ended = time.monotonic()
        else:
            self._longest_answer = max(self._longest_answer, exchange.seconds)
        exchange.site.maybe_busy = unanswered
        del self._pending[exchange]
        self._done.pop(exchange, None)
        self._by_site[exchange.site].remove(exchange)

    def restart_deadline(self, exchange: Exchange) -> None:
        exchange.due = self._events.listening_seconds() + exchange.task.deadline

    def drop_all(self) -> None:
        for exchange in list(self.pending):
            self.drop(exchange)

    def brief_wait(self, deadline: float) -> float:
        """Seconds for a site that may be stuck: about as long as a task has been seen to take."""
        return min(deadline, 5 + 2 * self._longest_answer)

    def blobs_in_use(self) -> set[str]:
        installed = {name for blobs in self._setup.values() for name in blobs.values()}
        return installed.union(*(exchange.task.blobs for exchange in self.pending))

    def sweep_inbox(self) -> None:
        """Remove replies that landed just as they were given up."""
        open_tasks = {exchange.task.id for exchange in self.pending}
        for folder in self._inbox.iterdir():
            if folder.name.partition(".")[0] not in open_tasks:
                shutil.rmtree(folder, ignore_errors=True)

    def clear_workspaces(self, *pointers: Mapping[int, str]) -> list[SiteSession]:
        """Free the idle sites' workspaces of all but these states, and return the other sites."""
        self.drop_all()
        clearing = {}
        for site in (site for site in self.sites if site.hello and not site.maybe_busy):
            owners = *site.clients, site.owner
            kept = {each[owner] for each in pointers for owner in owners if owner in each}
            task = Task(kind="clear", arguments={"keep_states": sorted(kept)})
            clearing[site] = self.send(site, task, offline_seconds=0).future
        # Not through `next_ended`: a run that was told to stop must still clear up.
        waiting = set(clearing.values())
        while waiting:
            done, waiting = wait(waiting, CLEAR_SECONDS)
            if not done:
                break
        freed = {site for site, end in clearing.items() if end.done() and not end.exception()}
        self.drop_all()
        return [site for site in self.sites if site not in freed]

    def close(self) -> None:
        self._events.close()
        shutil.rmtree(self._inbox, ignore_errors=True)

    def _take_survey(self, exchange: Exchange) -> None:
        site, hello = exchange.site, exchange.site.hello
        if exchange.reply is None or hello is None:
            return
        try:
            survey = parse(Survey, exchange.entries | {"guesses": exchange.reply.notices})
            survey.check_lists(len(site.clients))
        except BadReplyError as error:
            exchange.fail(error)
            return
        site.survey, self.surveys[site] = survey, exchange
        self.expect_data(site, survey.fingerprints)
        if hello.gpus and hello.device.startswith("cuda") and site.spec.workers is None:
            one_for_each_gpu = site.spec.is_local and site.training.processes == 1
            site.workers = hello.gpus if one_for_each_gpu else 1

    def _oldest_needed_round(self, site: SiteSession, task: Task) -> int:
        """The task's own figure, lowered so that it removes nothing that a pending one needs."""
        others = [exchange.task for exchange in self._by_site[site]]
        needs = [each.blobs for each in (task, *others)]
        # A task never removes its own blobs, so those that all of them name may be of any age.
        at_risk = frozenset.union(*needs) - frozenset.intersection(*needs)
        rounds = [number for number in map(round_of, at_risk) if number is not None]
        return min([task.oldest_needed_round, *rounds, *(other.round for other in others)])

    def _show_statuses(self) -> None:
        for site in self.sites:
            if exchange := next(iter(self._by_site[site]), None):
                stats = exchange.stats
                # Every task starts as queued, but only a site that has not answered is in a queue.
                state = "receiving" if stats.state == "queued" and site.hello else stats.state
                site.status.follow(state, stats.retries, exchange.task.kind)
                if (note := site.transport.queue_note()) is not None:
                    site.status.state, site.status.note = "queued", note or site.status.note
            elif site.status.state != "failed":
                site.status.state = "queued" if site.maybe_busy and not site.hello else "done"


def _update_limit(layouts: Mapping[str, Layout]) -> int:
    """The most bytes of one update: a quarter over its plain tensors, which no coding nears."""
    return sum(
        4096 + sum(spec.nbytes * 5 // 4 + len(name) * 8 + 256 for name, spec in layout.items())
        for layout in layouts.values()
    )


def _identity(task: Task, site: SiteSession, revision: int | str) -> str:
    """Only what decides the result counts, so that a resumed run asks for the same task."""
    shares = [[(a.client, a.turn, a.state, a.groups) for a in share] for share in task.shares]
    residual = task.residual and task.residual.state
    asked = (task.kind, task.arguments, task.options, task.sends, task.single, task.raw)
    masked = [vars(task.terms), task.setup.get(WANTED)] if task.terms else []
    named = digest(site.index, revision, asked, task.groups, shares, residual, *masked)
    return stamped(task.round, named)
