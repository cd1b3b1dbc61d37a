"""One start or resume of a run: from its settings, through the loop, to a closed folder."""

import errno
import os
import platform
import threading
from collections.abc import Sequence
from pathlib import Path

from endpoint_functions.common.allocator import give_back_freed
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.description import recipe_of
from endpoint_functions.data.unlabelled.openers import reading_of
from endpoint_functions.wire.messages import Json
from orchestrator.results.run import Run, finished_run
from orchestrator.session.placement import placed, stored_sites
from orchestrator.session.session import Session
from orchestrator.storage.files import RUN
from orchestrator.storage.folder import RunFolder
from orchestrator.support.formatting import saved
from orchestrator.support.progress import Progress, SiteStatus, log
from orchestrator.support.threads import torch_threads
from orchestrator.training.config import RunConfig
from orchestrator.training.ending import earlier_failures, events_of_ending, message_of, tell_once
from orchestrator.training.evaluation import Evaluator
from orchestrator.training.loop import train_rounds
from orchestrator.training.preparation import await_sites, prepare, site_facts, write_clients
from orchestrator.training.round import OpenRound
from orchestrator.training.settings import refuse_changes, settings_of
from orchestrator.training.spending import Spending
from orchestrator.transport.channel import Channel
from orchestrator.transport.site_spec import SiteSpec
from orchestrator.views.live import LiveView

STILL_RUNNING = " Tasks may still be running at: "


class _Stopped(BaseException):
    """`Handle.stop` was called. It is no `Exception`, so that a user's algorithm lets it pass."""


class Launch:
    """One call of `Federation.train` or `start`.

    It owns the run folder, the session and the live view, and closes them however the run ends.
    Building one refuses whatever can be refused without a site.
    """

    def __init__(
        self,
        config: RunConfig,
        sites: Sequence[tuple[SiteSpec, Channel]],
        out: Path,
        *,
        resume: bool,
        background: bool,
    ) -> None:
        self._config, self._sites = config, sites
        self._settings = settings_of(config)  # as they are now, though a callback may change them
        self._folder = folder = RunFolder(out, resume=resume)
        try:
            if any(site.public_key for site, _ in sites):  # it will hold what hospitals sent
                out.chmod(0o700)
            if folder.state:
                refuse_changes(
                    folder.info["settings"], self._settings, accepted=config.accept_changes
                )
            if len(folder.history) > config.rounds:
                raise FedspanError(
                    f"the run in {out} already has {len(folder.history)} rounds, more than the "
                    f"{config.rounds} asked for. rounds is the total: raise it to add more"
                )
            statuses = {site.name: SiteStatus() for site, _ in sites}
            self.progress = Progress(
                config.rounds, statuses, out, history=folder.history, info=folder.info
            )
            self.view = LiveView(self.progress, background=background)
        except BaseException:
            folder.close()
            raise
        self.stop = threading.Event()
        self._session: Session | None = None
        self._evaluator: Evaluator | None = None

    def run(self) -> Run:
        try:
            self._train_and_close()
        except Exception as error:
            if not (self._folder.path / RUN).exists():
                raise FedspanError(
                    f"the run folder {self._folder.path} was deleted or moved while the run went "
                    "on. If it was moved, resume it where it is now; otherwise start again"
                ) from error
            if not isinstance(error, OSError) or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise FedspanError(
                f"the disk of {error.filename or self._folder.path} is full or over its quota. "
                "Free some space and resume: the last checkpoint is whole"
            ) from error
        return finished_run(self._folder.path, self._config.model, self._config.objective)

    def _train_and_close(self) -> None:
        status, message, ending = "failed", None, []
        try:
            with torch_threads(1):
                status = self._train()
        except _Stopped:
            status, self.progress.stopped_because = "stopped", "stop() or close() was called"
        except KeyboardInterrupt as interrupt:
            status = "interrupted"
            interrupt.args = (self._farewell(),)
            raise
        except Exception as error:
            message = message_of(error)
            ending = events_of_ending(error, self._session.sites if self._session else ())
            tell_once(error, self.progress, self.view)
            if self.progress.history:
                error.add_note(self._farewell())
            raise
        finally:
            try:
                self._save(status, message, ending)
            finally:
                self._folder.close()
                self.progress.status, self.progress.error = status, message
                self.view.close()

    def _train(self) -> str:
        config, folder = self._config, self._folder
        process = {"host": platform.node(), "pid": os.getpid()}
        earlier = earlier_failures(folder.info, len(folder.history)) if folder.state else {}
        folder.update_info(status="starting", rounds=config.rounds, **process, **earlier)
        self._session = session = Session(
            placed(self._sites, stored_sites(folder.info) if folder.state else ()),
            run=folder.info["id"],
            folder=folder.path,
            store=folder.store,
            training=config.training,
            secure_sum=config.secure_sum,
            summed_groups=config.algorithm.learner.summed,
            statuses=self.progress.sites,
            tick=self._tick,
        )
        if not folder.state:  # `fedspan clean` must find the sites of a run that never began
            clients = [data for site, _ in self._sites for data in site.clients]
            folder.update_info(
                sites=[site_facts(site) for site in session.sites],
                rules=recipe_of(clients[0]).rules,
                reading=reading_of(clients),
            )
        spending = Spending(config, session, folder)
        await_sites(session, config)
        spending.refuse_lost_ledgers()
        job, frozen = prepare(config, self._settings, session, folder)
        spending.save()
        self._evaluator = Evaluator(config, session, job, frozen)
        del job, frozen  # from here on, the weights are on disk
        give_back_freed()
        self.progress.status, first = "running", folder.state  # a backup may still name its states
        finished = train_rounds(config, session, folder, self._evaluator, spending, self.progress)
        folder.commit()
        session.drop_all()
        if folder.info["personal"]:
            last = len(self.progress.history)
            folder.export_personal(OpenRound(config, session, folder, last).personal_models(), last)
        spending.settle()
        if left := session.clear_workspaces(
            *(own.pointers for own in (first, folder.state) if own)
        ):
            log.warning(
                "the run's files remain at %s. Free them later with `fedspan clean %s`",
                ", ".join(site.label for site in left),
                folder.path,
            )
        return "finished" if finished else "stopped"

    def _tick(self) -> None:
        if self.stop.is_set():
            raise _Stopped
        self.view.refresh()

    def _farewell(self) -> str:
        path = self._folder.path
        if rounds := len(self.progress.history):
            text = (
                f"{saved(rounds)}. Continue with out={str(path)!r}, resume=True.\nIf you first "
                "change a setting, the code, the data or the sites, add accept_changes=True."
            )
        else:
            text = f"No round had ended in {path}. Run it again to start afresh."
        pending = self._session.pending if self._session else []
        specs = {each.site.spec for each in pending}
        if remote := {spec.name for spec in specs if not (spec.is_local or spec.login)}:
            text += f"{STILL_RUNNING}{', '.join(sorted(remote))}."
        return text

    def _save(self, status: str, message: str | None, ending: list[Json]) -> None:
        folder, session, evaluator = self._folder, self._session, self._evaluator
        self._session = self._evaluator = None
        if session:
            for exchange in session.pending:  # the view may not have seen them leave yet
                exchange.site.status.follow("stopped", [], exchange.task.kind)
            if status == "failed" and not folder.state:  # nothing there is worth resuming
                session.clear_workspaces()
            session.close()
        folder.commit()
        if folder.checkpoint and folder.checkpoint.round:
            try:
                folder.export(folder.checkpoint, folder.info["aliases"])
            except FedspanError as error:  # the checkpoint is damaged
                folder.update_info(status="failed", error=str(error), ending=[])
                raise
        if session and evaluator and evaluator.client_metrics:
            write_clients(folder, session.sites, evaluator.client_metrics)
        because = self.progress.stopped_because if status == "stopped" else None
        folder.update_info(status=status, error=message, ending=ending, stopped_because=because)
        folder.sweep()
