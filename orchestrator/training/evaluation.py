"""Measuring a model: at the sites on their held-out data, or here on `test=`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch

from endpoint_functions import data
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.seeding import seeded
from endpoint_functions.data.description import recipe_of
from endpoint_functions.job.parts import Job
from endpoint_functions.objectives import Objective
from endpoint_functions.objectives.base import prepared
from endpoint_functions.objectives.whole_client import metrics_of
from endpoint_functions.train.measure import Counts, add_counts, measure
from endpoint_functions.train.replica import Replica
from endpoint_functions.train.settings import Training
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.tensors import Tensors
from orchestrator.algorithms.base import Groups
from orchestrator.results.model_building import own_copy
from orchestrator.session.exchange import AbsentError, Exchange
from orchestrator.session.pool import Totals
from orchestrator.session.roster import SiteSession
from orchestrator.session.session import Session
from orchestrator.storage.state import State
from orchestrator.support.progress import log
from orchestrator.support.threads import torch_threads
from orchestrator.training.config import RunConfig
from orchestrator.training.round import OpenRound
from orchestrator.transport.site_errors import SiteError, failure_of, with_site_prefix

CPU = torch.device("cpu")
ALWAYS_LISTED = 50
"""Up to this many clients of a site get their own metrics at every evaluation."""
DROWNED = (
    "the evaluation's noise is too large for so few held-out patients, so it gives no metric. That "
    "needs a study with a larger holdout or epsilon, and fewer evaluations"
)


@dataclass
class Evaluation:
    """Metrics under their names in the history: pooled, by site and by client."""

    exchanges: Sequence[Exchange] = ()
    metrics: Json = field(default_factory=dict)
    by_site: dict[SiteSession, Json] = field(default_factory=dict)
    by_client: dict[int, Json] = field(default_factory=dict)
    complete: bool = False
    """Whether all the test data was reached, so that its loss compares with another round's."""

    @property
    def is_drowned(self) -> bool:
        """Whether noise has left no metric at all."""
        names = [name for own in (self.metrics, *self.by_site.values()) for name in own]
        return bool(names) and all(name.endswith(("_samples", "_noised")) for name in names)

    @property
    def failures(self) -> list[SiteError]:
        return [error for exchange in self.exchanges for error in exchange.failures.values()]


class Evaluator:
    """Measures the model after each round of one launch, for the loop.

    It owns what lasts between those measurements: the orchestrator's own test data, each client's
    latest metrics, and which sites' evaluations keep failing.
    """

    def __init__(self, config: RunConfig, session: Session, job: Job, frozen: Tensors) -> None:
        self._config, self._session = config, session
        self._objective = prepared(config.objective, job.schema, CPU)
        self._erring: set[SiteSession] = set()
        self.is_behind = False
        """Whether the latest evaluation left out some clients' own metrics."""
        self.client_metrics: dict[int, Json] = {}
        self._central = None
        if config.test:
            self._central = CentralTest(config.test, job, frozen, config.objective, config.training)
        parts = {site: self._parts_at(site) for site in session.sites}
        for site in session.sites:  # those that answer as one all get the task of any
            for other in session.pool.together_with(site):
                parts[site] = parts[other] | parts[site]
        self._parts = {site: own for site, own in parts.items() if own}
        prefixes = {p for site, own in parts.items() if site.spec.role != "test" for p in own}
        if not config.evaluate_every or not (prefixes or config.test):
            self._prefix = "train"
        else:
            self._prefix = "validation" if "validation" in prefixes else "test"
        self.watched = f"{self._prefix}_loss" if config.patience else None
        """The key of the history that `patience` watches."""
        self._is_noised = any(map(is_noised, self._parts))
        if self._is_noised and config.patience and not (config.test and self._prefix == "test"):
            raise FedspanError(
                "patience would need many evaluations, and a private study pays for each. Leave it "
                "out, or give test= and no validation="
            )
        self._asked_after = 0

    def _parts_at(self, site: SiteSession) -> dict[str, str]:
        """For each prefix of the history, the samples that a site measures for it."""
        if site.spec.role == "test":
            parts = {"test": "all"}
        else:
            parts = {} if self._central else {"test": "test"}
            if any(recipe_of(client).validation for client in site.spec.clients):
                parts["validation"] = "validation"
        return {prefix: part for prefix, part in parts.items() if site.clients_with(part)}

    def send(self, current: OpenRound, state: State) -> list[Exchange]:
        """Start the sites on the model that this round made, if it is one to be evaluated."""
        config, is_last = self._config, current.round == self._config.rounds
        waits = self._is_noised and config.evaluate_every == 1 and not is_last
        if waits or not config.evaluates(current.round):
            return []
        return self._send(current, state, is_last=is_last)

    def catch_up(self, last: OpenRound, state: State, record: Json) -> Evaluation | None:
        """After an early stop, measure what the last round would have, if its record lacks that."""
        is_measured = self._asked_after == last.round or f"{self._prefix}_samples" in record
        if (is_measured and not self.is_behind) or not self._config.evaluate_every:
            return None
        evaluation = self._from_sites(last, self._send(last, state, is_last=True))
        if is_measured:  # it lacked only the clients' own metrics
            return None
        if self._central:
            evaluation.metrics = self._central.metrics(state.model) | evaluation.metrics
        return evaluation

    def _spread(self, round_number: int, *, is_last: bool) -> int:
        """A run's noised evaluations share half of the held-out patients' budget evenly."""
        every, rounds = self._config.evaluate_every or 1, self._config.rounds
        if every == 1:
            return 2
        planned = math.ceil(rounds / every)
        return planned + (1 if is_last else planned - round_number // every + 1)

    def _send(self, current: OpenRound, state: State, *, is_last: bool) -> list[Exchange]:
        exchanges, self.is_behind, self._asked_after = [], False, current.round
        for site, deadline in self._deadlines(current).items():
            task = current.task("evaluate", {"model": state.model}, deadline)
            parts = self._parts[site]
            clients = sorted({n for part in parts.values() for n in site.clients_with(part)})
            # A test site gets the global model: its clients have none of their own.
            is_test_site = site.spec.role == "test"
            groups: Groups | None = {} if is_test_site else None
            work = [current.assign(client, groups=groups) for client in clients]
            # Only the latest metrics of each client are kept, and with many they cost the most.
            totals_only = len(clients) > ALWAYS_LISTED and not is_last
            self.is_behind |= totals_only and site not in self._session.pool.members
            arguments: Json = {
                "parts": parts,
                "totals_only": totals_only,
                "global_model": is_test_site,
            }
            if self._is_noised:
                spread = self._spread(current.round, is_last=is_last)
                arguments |= {"spread": spread, "with_table": True}
            task = replace(task, arguments=arguments)
            exchanges.append(self._session.send(site, task, work))
        return exchanges

    def finish(self, current: OpenRound, state: State, exchanges: list[Exchange]) -> Evaluation:
        """Wait for what `send` started, and add what is measured here or was during training."""
        counted = sorted(current.counted, key=lambda totals: totals.exchanges[0].task.clients)
        metrics = pool_counts(self._objective, counted).metrics
        if not self._config.evaluates(current.round):
            return Evaluation(metrics=metrics)
        if self._central:
            metrics |= self._central.metrics(state.model)
        evaluation = self._from_sites(current, exchanges)
        evaluation.metrics = metrics | evaluation.metrics
        return evaluation

    def _from_sites(self, current: OpenRound, exchanges: list[Exchange]) -> Evaluation:
        evaluation = pool_counts(self._objective, self._session.pool.totals(exchanges))
        exchanges = list(evaluation.exchanges)
        for exchange in exchanges:
            if exchange.spent_clients:  # it will refuse all later ones too, and the run goes on
                for site in self._session.pool.together_with(exchange.site):
                    self._parts.pop(site, None)
            elif not all(isinstance(error, AbsentError) for error in exchange.failures.values()):
                self._erring.add(exchange.site)
        self._erring -= evaluation.by_site.keys()
        holders = {site for site in self._parts if site.survey}
        in_totals = {site for site in holders if site.spec.role != "test"}
        if failures := evaluation.failures:
            error = failure_of(f"the evaluation of round {current.round} failed", failures)
            # A round may ask only some sites. An error at every one is a fault in the code.
            if holders and (in_totals or holders) <= self._erring:
                raise error
            log.warning("%s", error)
        if evaluation.is_drowned:
            log.warning("round %d: %s", current.round, DROWNED)
        self.client_metrics |= evaluation.by_client
        watched = {site for site in in_totals if self._prefix in self._parts[site]}
        failed = {exchange.site for exchange in exchanges if exchange.failures}
        evaluation.complete = watched <= evaluation.by_site.keys() - failed
        return evaluation

    def _deadlines(self, current: OpenRound) -> dict[SiteSession, float]:
        """The sites to ask after a round, with the seconds to wait for each.

        A site whose workers may all be training would hold the others up, so it is asked only
        after the last round, and then waited for briefly. Later rounds' tasks do not count.
        """
        session, sites = self._session, self._session.sites
        late = [c for c, error in current.failures.items() if isinstance(error, AbsentError)]
        absent, answered = set(map(sites.site_of, late)), set(map(sites.site_of, current.accepted))
        present = [site for site in sites if site in self._parts and site not in absent]
        tasks = Counter(each.site for each in session.pending if each.task.round <= current.round)
        free = [
            site
            for site in present
            if tasks[site] < min(site.workers, len(site.clients))
            and (site in answered or not site.maybe_busy)
        ]
        free = free or [site for site in present if site in answered]
        deadline = self._config.schedule.deadline
        deadlines = dict.fromkeys(free, deadline)
        if current.round == self._config.rounds:
            return dict.fromkeys(present, session.brief_wait(deadline)) | deadlines
        return deadlines


def is_noised(site: SiteSession) -> bool:
    return site.spec.study is not None and site.spec.study.is_private


def pool_counts(objective: Objective, found: Sequence[Totals]) -> Evaluation:
    """Counts come from sites, so those that the objective cannot use are those sites' failure."""
    evaluation = Evaluation([one for own in found for one in (*own.earlier, *own.exchanges)])
    total: dict[str, Counts] = {}
    for totals in (totals for totals in found if totals.entries):
        try:
            metrics = _metrics(objective, totals.entries)
            if totals.exchanges[0].site.spec.role != "test":
                total |= {p: add_counts([total.get(p, {}), c]) for p, c in totals.entries.items()}
        except (LookupError, RuntimeError, TypeError, ValueError, OverflowError) as error:
            refusal = FedspanError(f"its evaluation counts do not fit the objective ({error!r})")
            for exchange in totals.exchanges:
                failure = with_site_prefix(exchange.site.label, refusal)
                exchange.failures = dict.fromkeys(exchange.task.clients, failure)
            continue
        for exchange in totals.exchanges:
            evaluation.by_site[exchange.site] = metrics if totals.site else {}
            for result in exchange.answer().clients:
                evaluation.by_client[result.client] = {
                    name: _without_nan(value)
                    for name, value in result.metrics.items()
                    if name.startswith(("test_", "validation_"))
                }
    evaluation.metrics = _metrics(objective, total)
    return evaluation


def _metrics(objective: Objective, by_prefix: Mapping[str, Counts]) -> Json:
    metrics: Json = {}
    for prefix, counts in by_prefix.items():
        found = {**metrics_of(objective, counts), "samples": int(counts["count"])}
        metrics |= {f"{prefix}_{name}": _without_nan(value) for name, value in found.items()}
    return metrics


def _without_nan(value: Any) -> Any:
    """JSON has no NaN, so a metric that is not a number is saved as None."""
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class CentralTest:
    """Data that the orchestrator itself evaluates on, with its CPU."""

    def __init__(
        self, test: data.Data, job: Job, frozen: Tensors, objective: Objective, training: Training
    ) -> None:
        self._objective, self._training = prepared(objective, job.schema, CPU), training
        try:
            self._samples = data.load_test(test, job.schema, objective, CPU)
        except FedspanError as error:
            raise FedspanError(f"test: {error}") from error
        copy = replace(job, model=own_copy(job.model))
        self._notice = cache(partial(log.warning, "%s"))  # each text once
        self._replica = Replica(copy, frozen, CPU)

    def metrics(self, weights: Mapping[str, torch.Tensor]) -> Json:
        self._replica.reset()
        self._replica.load(weights)
        with torch_threads(4), seeded(0):
            counts = measure(
                self._replica.model,
                self._objective,
                self._samples,
                self._training,
                CPU,
                self._notice,
            )
        return _metrics(self._objective, {"test": counts} if counts else {})
