"""Asking the sites: a greeting, a survey of their data, and one training step."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from endpoint_functions import data
from endpoint_functions.common.checks import check_number
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.job.parts import Job
from endpoint_functions.models import needs
from endpoint_functions.objectives import Objective
from endpoint_functions.wire.messages import Assignment, Count, Json, Task, parse
from endpoint_functions.wire.replies import ReplyModel, Seconds
from orchestrator.check import sizes
from orchestrator.check.differences import compare_sites
from orchestrator.check.forecast import Forecast, explain
from orchestrator.check.result import Check
from orchestrator.check.row import Row
from orchestrator.check.table import Findings
from orchestrator.check.view import Refresh, showing
from orchestrator.results.frozen_base import with_base_by_name
from orchestrator.results.model_building import make_job
from orchestrator.session.exchange import AbsentError, Exchange
from orchestrator.session.roster import SiteSession
from orchestrator.session.session import TICK_SECONDS, Session
from orchestrator.storage.blobs import StoredTensors
from orchestrator.support.formatting import size
from orchestrator.training.privacy import suited_job
from orchestrator.training.setup import (
    agree_schema,
    install_job,
    send_surveys,
    space_for_optimizers,
    space_needed,
    store_weights,
)
from orchestrator.transport.caller import NOT_OPEN

GATHER_SECONDS = 5.0
"""How long sites that have answered wait for the rest, so that one model serves them all."""


class _Step(ReplyModel, frozen=True):
    seconds: Seconds
    memory: Count | None
    loss: float | None = None
    privacy: Forecast | None = None


@dataclass(frozen=True)
class _Built:
    agreed: Json
    job: Job
    weights: StoredTensors
    frozen: StoredTensors


def check_sites(session: Session, model: Any, objective: Objective, timeout: float) -> Check:
    check_number("timeout", timeout, positive=True)
    needs(model)  # an unknown name is no site's trouble
    findings = Findings(
        [
            Row(site.name, len(site.clients), locked=bool(site.spec.public_key))
            for site in session.sites
        ]
    )
    with showing(findings) as refresh:
        _Probe(session, model, objective, timeout, findings).run(refresh)
        compare_sites(session, timeout, findings)
        findings.complete = True
    return Check(findings)


class _Probe:
    """One check. It fills in each site's row as that site's survey and then its step come back."""

    def __init__(
        self, session: Session, model: Any, objective: Objective, timeout: float, findings: Findings
    ) -> None:
        self._session, self._model, self._objective = session, model, objective
        self._timeout, self._findings = timeout, findings
        self._rows = dict(zip(session.sites, findings.rows, strict=True))
        self._ready: dict[SiteSession, float] = {}
        """Since when each surveyed site has waited for its step."""
        self._built: list[_Built] = []

    def run(self, refresh: Refresh) -> None:
        session = self._session
        send_surveys(session, self._objective, self._timeout)
        while session.pending:
            refresh()
            exchange = session.next_ended(session.pending, timeout=TICK_SECONDS)
            for site in session.sites:
                self._take_hello(site)
            if exchange:
                self._take(exchange)
            self._send_steps_when_due()
        if all(row.samples == 0 for row in self._rows.values()):
            self._findings.problems.append("no site has a training sample. Check each site's data")
        elif all(row.test_samples == 0 for row in self._rows.values()):
            self._findings.warnings.append(
                "no site has held-out data. For test metrics, give Data a holdout or pass test="
            )

    def _take(self, exchange: Exchange) -> None:
        if exchange.reply:
            self._rows[exchange.site].output += "".join(part.text for part in exchange.reply.output)
        try:
            if exchange.task.kind == "check":
                self._take_step(exchange)
            elif exchange.task.kind == "evaluate":
                self._take_evaluation(exchange)
            elif isinstance(exchange.error, AbsentError):
                self._explain_silence(exchange)
            else:
                exchange.answer()
                self._take_survey(exchange.site)
        except FedspanError as error:
            self._fail(exchange.site, error)

    def _send_steps_when_due(self) -> None:
        all_surveyed = all(exchange.task.kind != "survey" for exchange in self._session.pending)
        waited = time.monotonic() - min(self._ready.values(), default=math.inf)
        has_schema = any(site.survey and site.spec.shapes_schema for site in self._session.sites)
        if not self._ready or not (all_surveyed or (has_schema and waited > GATHER_SECONDS)):
            return
        if not has_schema:  # only test sites answered, and they have no say in the model
            self._ready.clear()
            return
        try:
            self._send_steps()
        except FedspanError as error:
            if all_surveyed:
                self._findings.problems.append(str(error))
                self._ready.clear()
            else:  # sites yet to answer may complete the picture
                self._ready = dict.fromkeys(self._ready, math.inf)

    def _fail(self, site: SiteSession, error: FedspanError) -> None:
        row = self._rows[site]
        row.state, row.traceback = "failed", getattr(error, "remote_traceback", "")
        row.locked |= NOT_OPEN in str(error)
        row.problems.append(str(error).removeprefix(site.label).lstrip(":, "))
        if "out of memory" in str(error) and not site.training.checkpointing:
            row.warnings.append("Training(checkpointing=True) would keep far fewer activations")

    def _take_hello(self, site: SiteSession) -> None:
        row, hello = self._rows[site], site.hello
        if hello is None or row.python is not None:
            return
        row.state, row.host = "reachable", hello.host
        row.python, row.torch = hello.python, hello.torch
        row.device, row.device_name = hello.device, hello.name
        row.workspace, row.free_bytes = hello.workspace, hello.free_bytes
        if hello.problem:
            row.problems.append(hello.problem)

    def _take_survey(self, site: SiteSession) -> None:
        row, survey = self._rows[site], site.survey
        assert survey is not None
        row.samples, row.test_samples = sum(survey.train), sum(survey.test)
        own: Json = {}
        with suppress(FedspanError):  # a site may make sense only with others, as with one class
            own = data.agree_schema({site.label: survey.summary}, self._objective, {})
        held = dict.fromkeys(name for counts in survey.labels for name in counts)
        row.shape, row.classes = own.get("shape"), sorted(held) or own.get("classes")
        row.warnings += survey.guesses
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # the schema refuses it
            row.leaves = data.what_leaves(
                survey.summary,
                counts_classes=bool(survey.labels),
                # A locked site sends the figures that it approved as they are.
                summed=site in self._session.pool.members and not site.spec.study,
            )
        if not site.spec.trains:
            row.samples, row.test_samples = (
                0,
                sum(map(sum, (survey.train, survey.test, survey.validation))),
            )
        elif empty := survey.train.count(0):
            row.warnings.append(
                f"{empty:,} of its {row.clients:,} clients hold no training sample, and add "
                "nothing. Check its data, or divide it between fewer clients"
            )
        if row.samples or (row.test_samples and not site.spec.trains):
            self._ready[site] = time.monotonic()

    def _explain_silence(self, survey: Exchange) -> None:
        site, retries = survey.site, survey.stats.retries
        row = self._rows[site]
        within = f"within {self._timeout:g} s"
        if site.hello:
            row.problems.append(
                f"it did not open its data {within}. Check again with a longer timeout, and "
                "fetch downloads ahead with `fedspan data stage`"
            )
        elif (note := site.transport.queue_note()) is not None:
            row.problems.append(
                f"the login worked, but Python has not started {within}, so its job is probably "
                f"still queued{note and f' ({note})'}. Check again with a longer timeout"
            )
        elif retries:
            self._fail(site, FedspanError(retries[-1]))
        elif site.spec.endpoint:
            row.problems.append(
                f"no worker has started {within}, so its job is probably still queued. Look with "
                "squeue or qstat at the site, and check again with a longer timeout. A shorter "
                "--walltime or a debug --partition usually starts sooner"
            )
        else:
            row.problems.append(
                f"no worker has answered {within}: they are queued, busy or still starting. "
                "Check again with a longer timeout"
            )

    def _send_steps(self) -> None:
        session, model, objective = self._session, self._model, self._objective
        built = self._build(agree_schema(session, objective, model))
        # One site at a time, as one with another Python may be unable to take the job.
        for site in list(self._ready):
            del self._ready[site]
            self._weigh(site, built)
            try:
                install_job(session, [site], built.job, built.frozen, objective)
            except FedspanError as error:
                self._fail(site, error)
                continue
            largest = max(site.clients, key=lambda client: site.size(client) or 0)
            task = Task(kind="check", groups={"model": built.weights.name}, deadline=self._timeout)
            if not site.spec.trains:
                task = replace(task, kind="evaluate", arguments={"parts": {"test": "all"}})
            session.send(site, task, [Assignment(largest)])

    def _build(self, schema: Json) -> _Built:
        """A late site may bring new classes, and so another model."""
        if not self._built or self._built[-1].agreed != schema:
            make = partial(make_job, self._model, objective=self._objective)
            job = suited_job(self._session.privacy, self._model, schema, make)
            job = with_base_by_name(job, self._objective, None)
            stored = store_weights(job, self._session.store, str(len(self._built)))
            self._built.append(_Built(schema, job, *stored))
        return self._built[-1]

    def _weigh(self, site: SiteSession, built: _Built) -> None:
        row, shared = self._rows[site], built.weights.path.stat().st_size
        row.shape, row.round_bytes = (
            row.shape or built.job.schema.get("shape"),
            (2 if site.spec.trains else 1) * shared,
        )
        wanted = space_needed(built.weights, built.frozen)
        wanted += space_for_optimizers(site, built.job.roles, self._objective)
        row.disk_bytes = wanted
        self._forecast(site, built)
        if row.free_bytes is not None and row.free_bytes < wanted:
            row.problems.append(
                f"its workspace {row.workspace} has {size(row.free_bytes)} free, and a run may "
                f"need {size(wanted)}. Free some space, or choose another with Site(workspace=...)"
            )

    def _forecast(self, site: SiteSession, built: _Built) -> None:
        row, hello, job = self._rows[site], site.hello, built.job
        if hello is None or not site.spec.trains:
            return
        row.device_bytes = needed = sizes.device_bytes(job, site.training, hello.gpus)
        if hello.gpu_bytes and needed > sizes.USABLE * hello.gpu_bytes:
            (row.problems if needed > hello.gpu_bytes else row.warnings).append(
                f"weights, gradients and optimizer take {size(needed)} of its GPU's "
                f"{size(hello.gpu_bytes)}, before any activations. "
                + sizes.way_to_fit(job, site.training, hello.gpus, hello.gpu_bytes)
            )
        rows = self._rows.values()
        if (most := max(each.device_bytes or 0 for each in rows)) >= sizes.WORTH_SAYING:
            model = built.weights.path.stat().st_size
            folder = space_needed(built.weights, built.frozen) + len(rows) * model
            self._findings.forecast = (
                f"A site needs up to {size(most)} on each device, before activations, and "
                f"{size(max(each.disk_bytes or 0 for each in rows))} of disk. The orchestrator "
                f"needs {size(sizes.ORCHESTRATOR_COPIES * model)} of memory and {size(folder)} "
                "of disk."
            )

    def _take_evaluation(self, exchange: Exchange) -> None:
        """A test site takes no step. It measures the untrained model on one client's samples."""
        if isinstance(exchange.error, AbsentError):
            raise FedspanError(
                f"its evaluation took over {self._timeout:g} s. Check again with a longer timeout"
            )
        self._rows[exchange.site].warnings += exchange.answer().notices
        for error in exchange.failures.values():
            raise error

    def _take_step(self, exchange: Exchange) -> None:
        row = self._rows[exchange.site]
        if isinstance(exchange.error, AbsentError):
            raise FedspanError(
                f"the model and its first steps took over {self._timeout:g} s. Check again with "
                "a longer timeout, or lower batch_size"
            )
        reply = exchange.answer()
        step = parse(_Step, exchange.entries)
        row.step_seconds, row.peak_bytes = step.seconds, step.memory
        row.warnings += reply.notices
        if step.privacy:
            explain(step.privacy, row, self._session)
        if step.loss is not None:
            raise FedspanError(
                f"the first step's loss is {step.loss}. Look for NaN or infinity in its data, and "
                "check the objective"
            )
