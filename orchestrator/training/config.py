"""What a run was asked to do, checked before anything is sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from endpoint_functions.common.checks import check_count, use_plain_numbers
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import Data
from endpoint_functions.data.description import recipe_of
from endpoint_functions.learners import Learner
from endpoint_functions.models import Model
from endpoint_functions.models.four_bits import is_quantized
from endpoint_functions.objectives import Objective
from endpoint_functions.objectives.base import feeds_itself
from endpoint_functions.objectives.lightning import LightningSteps
from endpoint_functions.objectives.survival import Survival
from endpoint_functions.privacy.settings import Privacy
from endpoint_functions.train.own_loss import has_own_loss, refuse_unused
from endpoint_functions.train.settings import Training, overridden
from endpoint_functions.wire.codecs import codecs_for
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.roles import declared
from orchestrator.algorithms.base import Algorithm, Setup
from orchestrator.schedules.base import Schedule
from orchestrator.site import Site, spec_of
from orchestrator.training import lookahead, pooling, secure_sum
from orchestrator.training.privacy import check_algorithm, check_settings, planned_fits, with_unit
from orchestrator.transport.site_spec import SiteSpec

MOST_ROUNDS = 9_999_999


def check_type(name: str, value: object, kind: type, example: str) -> None:
    if isinstance(value, type) and issubclass(value, kind):
        raise FedspanError(f"{name} needs an instance, not the class: write {value.__name__}(...)")
    if not isinstance(value, kind):
        raise FedspanError(f"{name} must be something like {example}, not {value!r}")


def _check_client_names(sites: Sequence[SiteSpec]) -> None:
    listing = {site.name: len(site.clients) for site in sites if site.numbers_clients}
    for site in sites:
        host, _, number = site.name.rpartition("/")
        if not site.numbers_clients and number in map(str, range(listing.get(host, 0))):
            raise FedspanError(
                f"site {site.name!r} has the name of a client of site {host!r}. Rename one of them"
            )


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The arguments of `Federation.train`. Building one refuses what cannot work."""

    sites: Sequence[Site]
    model: Any
    rounds: int
    training: Training
    algorithm: Algorithm
    schedule: Schedule
    objective: Objective
    test: Data | None
    evaluate_every: int | None
    compression: str | None
    seed: int
    patience: int | None
    on_round: Callable[[Json], object] | None
    accept_changes: bool = False
    privacy: Privacy | None = None
    secure_sum: bool = False

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        check_count("rounds", self.rounds)
        check_count("seed", self.seed, least=0)
        if self.seed >= 2**64:
            raise FedspanError(f"seed must be below 2**64, not {self.seed}")
        if self.rounds > MOST_ROUNDS:
            raise FedspanError(f"rounds must be at most {MOST_ROUNDS:,}")
        if self.evaluate_every is not None:
            check_count("evaluate_every", self.evaluate_every, least=0)
        if self.patience is not None:
            check_count("patience", self.patience)
        check_type("training", self.training, Training, "Training(lr=0.05)")
        check_type("algorithm", self.algorithm, Algorithm, "orchestrator.algorithms.FedProx()")
        check_type("schedule", self.schedule, Schedule, "orchestrator.schedules.Sync()")
        if self.on_round is not None and not callable(self.on_round):
            raise FedspanError("on_round must be a function that takes a round's record")
        check_type("secure_sum", self.secure_sum, bool, "True")
        codecs_for(self.compression)
        self._check_privacy()
        self._check_combination()

    def _check_privacy(self) -> None:
        if self.privacy is None:
            return
        check_type("privacy", self.privacy, Privacy, "Privacy(epsilon=3)")
        specs = list(map(spec_of, self.sites))
        vars(self)["privacy"] = with_unit(self.privacy, specs)
        check_algorithm(self.privacy, self.algorithm, self.schedule)
        check_settings(self.privacy, specs, self.training, self.objective)
        if self.patience and not self.evaluate_every:
            raise FedspanError(
                "patience would watch the training loss, which under privacy stays at the sites. "
                "Set evaluate_every, or leave patience out"
            )

    def _check_combination(self) -> None:
        algorithm, name = self.algorithm, type(self.algorithm).__name__
        specs = [spec_of(site) for site in self.sites]
        clients = sum(len(site.clients) for site in specs if site.trains)
        if not clients:
            raise FedspanError("every site has role='test', so none would train. Use evaluate")
        _check_client_names(specs)
        if self.secure_sum:
            secure_sum.check(specs, algorithm, self.schedule, self.compression)
        pooling.check(algorithm, specs)
        tested_apart = [f"site {site.name!r}" for site in specs if not site.trains]
        if tested_apart and not algorithm.has_global_model:
            raise FedspanError(
                f"{name} has no one model to try at {tested_apart[0]}. Leave that site out, and "
                "afterwards give run.models to evaluate"
            )
        declared(algorithm.learner.sends, f"{name}'s learner")
        lookahead.check(algorithm, self.schedule)
        if self.test is not None and not algorithm.has_global_model:
            raise FedspanError(
                f"{name} has no one model to try on test=. Leave it out, and each client is "
                "evaluated on its own held-out data"
            )
        trainings = [overridden(self.training, site.training) for site in specs if site.trains]
        for training in trainings if has_own_loss(algorithm.learner) else ():
            refuse_unused(algorithm.learner, self.objective, training)
        if feeds_itself(self.objective) and any(
            t.loop or (t.processes, t.nodes) != (1, 1) for t in trainings
        ):
            raise FedspanError(
                f"{type(self.objective).__name__} makes its own batches, which neither a loop of "
                "your own nor several processes can take. Leave out loop, processes and nodes"
            )
        self._check_memory_savers(trainings)
        if isinstance(self.objective, Survival) and any(
            t.batch_size * t.accumulate == 1 and not t.loop for t in trainings
        ):
            raise FedspanError(
                "survival compares the samples of a step, so it learns nothing from one. Raise "
                "batch_size, or keep it and set accumulate=32"
            )
        if self.patience and self.schedule.asynchronous:
            validates = any(recipe_of(data).validation for site in specs for data in site.clients)
            if self.test is None or validates:
                raise FedspanError(
                    "patience needs losses that can be compared, and under Buffered each round is "
                    "measured at other sites. Add test= and no validation=, or leave patience out"
                )
        pooling.check_schedule(algorithm, self.schedule)
        self.schedule.check(clients)
        setup = Setup(
            clients=clients,
            trainings=trainings,
            objective=self.objective,
            schedule=self.schedule,
            compression=self.compression,
        )
        algorithm.check(setup)

    def _check_memory_savers(self, trainings: Sequence[Training]) -> None:
        by_sample = self.privacy is not None and self.privacy.unit != "client"
        is_packed = isinstance(self.model, Model) and is_quantized(self.model)
        if by_sample and (is_packed or any(training.checkpointing for training in trainings)):
            raise FedspanError(
                "privacy takes each sample's gradient, and cannot use checkpointing or quantize"
            )
        obstacles = {
            type(self.algorithm).__name__: type(self.algorithm.learner) is not Learner,
            "quantize": is_packed,
            "privacy": self.privacy,
            "secure_sum": self.secure_sum,
            "a locked site": any(spec_of(site).public_key for site in self.sites),
            "a LightningModule": isinstance(self.objective, LightningSteps),
            "survival": isinstance(self.objective, Survival),
        }
        if any(each.shard for each in trainings) and (found := [*filter(obstacles.get, obstacles)]):
            raise FedspanError(
                f"shard does not work with {found[0]}. It suits open runs of FedAvg, the server "
                "optimizers and DiLoCo, with or without LoRA"
            )

    @property
    def planned_fits(self) -> int:
        """How often each client should expect to train, for the noise that a budget needs."""
        clients = sum(len(site.clients) for site in map(spec_of, self.sites) if site.trains)
        return planned_fits(self.rounds, clients, self.algorithm, self.schedule)

    def evaluates(self, number: int) -> bool:
        every = self.evaluate_every
        return bool(every and (number % every == 0 or number == self.rounds))
