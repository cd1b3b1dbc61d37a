"""One start or resume of a run: from the plan, through the loop, to a closed folder."""

import os
import platform
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from endpoint_functions.errors import FedspanError
from endpoint_functions.job import Job, digest
from endpoint_functions.models import Model
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.partition import Partition
from endpoint_functions.wire.tensors import write_tensors
from orchestrator.building import build
from orchestrator.connection import Connection, OfflineError, shelve_weights
from orchestrator.loop import Loop
from orchestrator.plan import Plan, refuse_changes
from orchestrator.replies import SiteError, failure_of
from orchestrator.roster import Member
from orchestrator.runs.files import CLIENTS, read_json
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.live import LiveView
from orchestrator.runs.progress import Progress, SiteStatus, log
from orchestrator.runs.record import Record
from orchestrator.runs.run import Run
from orchestrator.runs.state import State
from orchestrator.site import Site
from orchestrator.threads import torch_threads
from orchestrator.transport.channel import Channel

COLD_START_SECONDS = 120.0
"""However short the deadline of a round, workers get this long to start and open their data."""


class _Stopped(BaseException):
    pass


class Launch:
    def __init__(
        self,
        plan: Plan,
        channels: Mapping[Site, Channel],
        out: Path,
        *,
        resume: bool,
        background: bool,
    ) -> None:
        """Whatever can be refused without a site is refused here."""
        self._plan, self._channels = plan, channels
        self._settings = plan.settings()
        self._folder = folder = RunFolder(out, resume=resume)
        try:
            if folder.state:
                refuse_changes(folder.info["settings"], self._settings)
            if len(folder.history) > plan.rounds:
                raise FedspanError(
                    f"the run in {out} already has {len(folder.history)} rounds, more than the "
                    f"{plan.rounds} asked for. rounds is the total: raise it to add more"
                )
            sites = {site.name: SiteStatus() for site in plan.sites}
            self.progress = Progress(plan.rounds, sites, out, history=folder.history)
            self.view = LiveView(self.progress, background=background)
        except BaseException:
            folder.close()
            raise
        self.stop = threading.Event()
        self._connection: Connection | None = None
        self._loop: Loop | None = None

    def run(self) -> Run:
        folder, status, message = self._folder, "failed", None
        try:
            with torch_threads(1):
                status = self._train()
        except _Stopped:
            status = "stopped"
        except KeyboardInterrupt:
            status = "interrupted"
            raise KeyboardInterrupt(self._farewell()) from None
        except Exception as error:
            message = str(error)
            if self.progress.history:
                error.add_note(self._farewell())
            if isinstance(error, OSError) and not isinstance(error, ConnectionError):
                raise FedspanError(
                    f"{error}. If the disk of {folder.path} is full, free some space and resume"
                ) from error
            raise
        finally:
            try:
                self._finish(status, message)
            finally:
                folder.close()
                self.progress.status, self.progress.error = status, message
                self.view.close()
        run = Run(folder.path, self._plan.model)
        if folder.state:
            _ = run.model  # now, while the user's own module is as it was
        return run

    def _train(self) -> str:
        plan, folder = self._plan, self._folder
        folder.describe(
            status="starting", rounds=plan.rounds, host=platform.node(), pid=os.getpid()
        )
        self._connection = connection = Connection(
            self._channels,
            run=folder.info["id"],
            folder=folder.path,
            shelf=folder.shelf,
            training=plan.training,
            objective=plan.objective,
            tick=self._tick,
        )
        if not folder.state:  # `fedspan clean` must find the sites of a run that never began
            folder.describe(sites=[_site_facts(member) for member in connection.roster.members])
        self._survey(connection)
        self._loop = loop = Loop(plan, self._prepare(connection), connection, folder, self.progress)
        self.progress.status = "running"
        finished = loop.run()
        folder.commit()
        for flight in list(connection.dispatcher.flights):
            connection.dispatcher.drop(flight)
        record = Record(loop.state.round, connection.roster, set())
        for client, weights in loop.server.personal_models(loop.state, record).items():
            (folder.path / "models").mkdir(exist_ok=True)
            write_tensors(folder.path / "models" / f"{client}.safetensors", weights)
        connection.tidy(keep_states=True)
        return "finished" if finished else "stopped"

    def _survey(self, connection: Connection) -> None:
        """Wait for every site, or for a quorum once the deadline has passed since the first."""
        schedule, members = self._plan.schedule, connection.roster.members
        needed = min(schedule.needed(len(connection.roster)), len(connection.roster))
        started = time.monotonic()
        answered: list[float] = []
        absent: dict[Member, SiteError] = {}

        def has_quorum() -> bool:
            return sum(len(member.clients) for member in members if member.survey) >= needed

        def keep_waiting() -> bool:
            if has_quorum():
                return time.monotonic() < answered[0] + max(schedule.deadline, 10)
            return time.monotonic() < started + schedule.deadline + COLD_START_SECONDS

        for member, error in connection.survey(keep_waiting):
            status = self.progress.sites[member.name]
            if error and not (isinstance(error, OfflineError) and schedule.tolerates_absence):
                status.state = "failed"
                raise error
            if error:
                absent[member] = error
            elif member.hello:
                answered.append(time.monotonic())
                status.state, status.device = "done", member.hello.device
                if member.hello.problem:
                    log.warning("%s: %s", member.label, member.hello.problem)
        slow = "has not answered, and may be queued. Look at it with `fedspan check`"
        missing = [absent.get(m) or SiteError(f"{m.label} {slow}") for m in members if not m.survey]
        if not has_quorum():
            raise failure_of("too few sites answered to begin", missing)
        if missing:
            log.warning("%s", failure_of("the run begins without these, which may join", missing))
        elif not any(any(member.survey.train) for member in members if member.survey):
            raise FedspanError("no site has a training sample. Check each site's data")

    def _prepare(self, connection: Connection) -> Job:
        plan, folder, members = self._plan, self._folder, connection.roster.members
        schema = folder.info["schema"] if folder.state else connection.agree(plan.model)
        model = build(plan.model, schema, plan.objective, plan.seed)
        partition = Partition.of(model, plan.algorithm.learner.kept)
        if not (partition.shared or partition.kept):
            raise FedspanError("the model has nothing to train. Set requires_grad on some weights")
        if partition.kept and plan.test:
            raise FedspanError(
                "each client keeps part of the model, so there is no whole one to try on test=. "
                "Leave it out, and each client is evaluated on its own held-out data"
            )
        job = Job(model, partition, plan.algorithm.learner, schema, plan.seed)
        facts = {"tensors": digest(partition)} | {
            f"{m.label}: samples": f"{sum(m.survey.train)} #{digest(m.survey.train)[:8]}"
            for m in members
            if m.survey
        }
        if folder.state:
            saved = folder.info["facts"]
            refuse_changes(
                {k: v for k, v in saved.items() if k in facts},
                {k: facts[k] for k in facts if k in saved},
            )
            facts |= saved
            for member, site in zip(members, folder.info["sites"], strict=True):
                member.transport.workers = member.site.workers or site["workers"]
        state = folder.state or State(*shelve_weights(job, folder.shelf))
        connection.install(job, state.frozen, source=plan.model)
        self._warn_of_space(members, state)
        folder.describe(
            status="running",
            error=None,
            settings=self._settings,
            facts=facts,
            model=plan.model.to_json() if isinstance(plan.model, Model) else None,
            objective=plan.objective.name,
            schema=schema,
            aliases=partition.aliases,
            sites=[_site_facts(member) for member in members],
            versions={"python": platform.python_version()}
            | {name: metadata.version(name) for name in ("fedspan", "torch")},
        )
        if not folder.state:
            self._write_clients()
            folder.stage(state, None)
            folder.commit()
        return job

    def _warn_of_space(self, members: Sequence[Member], state: State) -> None:
        wanted = 6 * state.model.path.stat().st_size + state.frozen.path.stat().st_size
        free = {m.label: m.hello.free_bytes for m in members if m.hello}
        free["the run folder"] = shutil.disk_usage(self._folder.path).free
        for place in (place for place, room in free.items() if room < wanted):
            log.warning(
                "%s has less than the %.1f GB free that the run may need", place, wanted / 1e9
            )

    def _write_clients(self) -> None:
        assert self._connection is not None
        roster, path = self._connection.roster, self._folder.path / CLIENTS
        resumed = self._folder.state and path.exists()
        rows: list[Json] = read_json(path) if resumed else [{} for _ in range(len(roster))]
        for member in roster.members:
            for position, client in enumerate(member.clients):
                rows[client] |= {"client": roster.name(client), "site": member.name}
                if survey := member.survey:
                    rows[client]["samples"] = survey.train[position]
                    rows[client]["test_samples"] = survey.test[position]
                    rows[client]["labels"] = survey.labels[position] if survey.labels else {}
        for client, metrics in self._loop.client_metrics.items() if self._loop else ():
            rows[client] |= metrics
        self._folder.write(CLIENTS, rows)

    def _tick(self) -> None:
        if self.stop.is_set():
            raise _Stopped
        assert self._connection is not None
        flights = {flight.member: flight for flight in self._connection.dispatcher.flights}
        for member, greeting in self._connection.greetings.items():
            status = self.progress.sites[member.name]
            if flight := flights.get(member):
                status.follow(flight.trip.state, flight.trip.retries, flight.task.kind)
            elif member.hello is None:
                status.follow(greeting.state, greeting.retries)
            elif status.state != "failed":
                status.state = "done"
        self.view.refresh()

    def _farewell(self) -> str:
        flights = self._connection.dispatcher.flights if self._connection else []
        remote = {flight.member.name for flight in flights if not flight.member.site._is_local}
        running = f" Tasks may still be running at: {', '.join(sorted(remote))}." * bool(remote)
        path = self._folder.path
        return (
            f"{len(self.progress.history)} rounds are saved in {path}. Continue with "
            f"out={str(path)!r}, resume=True "
            f"(or with `fedspan resume`, if the command began it).{running}"
        )

    def _finish(self, status: str, message: str | None) -> None:
        folder = self._folder
        if self._connection:
            if status == "failed" and not folder.state:  # nothing there is worth resuming
                self._connection.tidy(keep_states=False)
            self._connection.close()
        folder.commit()
        if folder.state and folder.state.round:
            folder.export(folder.state, folder.info["aliases"])
        if self._loop and self._loop.client_metrics:
            self._write_clients()
        folder.describe(status=status, error=message)
        self._loop = self._connection = None
        folder.shelf.sweep(only=folder.state.files() if folder.state else [])


def _site_facts(member: Member) -> Json:
    """What describes a site, and finds it again. An identity's secret is not among them."""
    site, hello = member.site, member.hello
    return {
        "name": site.name,
        "clients": len(member.clients),
        "place": site._place,
        "local": site._is_local,
        "endpoint": site._endpoint_id,
        "identity": site.identity,
        "endpoint_config": site.endpoint_config and dict(site.endpoint_config),
        "workers": member.workers,
        "workspace": site.workspace,
        "store": site._store,
        **(
            hello.model_dump(include={"python", "torch", "host", "device", "workspace"})
            if hello
            else {}
        ),
    }
