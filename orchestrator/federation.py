"""The front door."""

import inspect
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from endpoint_functions.common.checks import check_count
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data import as_data
from endpoint_functions.data.description import with_rules
from endpoint_functions.data.sources.request import RULES
from endpoint_functions.privacy.settings import Plan, Privacy
from endpoint_functions.train.settings import Training
from endpoint_functions.wire.messages import Json
from orchestrator.algorithms import Algorithm, FedAvg
from orchestrator.handle import Handle, refuse_running_in, running_handles
from orchestrator.results.objective_choice import DEFAULT_OBJECTIVE, objective_for
from orchestrator.results.origin import rules_for
from orchestrator.results.run import Run, given_model
from orchestrator.schedules import Sync
from orchestrator.schedules.base import TWELVE_HOURS, Schedule
from orchestrator.session.session import Session
from orchestrator.shipping import resolved
from orchestrator.site import Site, check_apart_from, spec_of
from orchestrator.storage.files import RUN, read_info
from orchestrator.storage.folder import new_folder
from orchestrator.support.brief_errors import brief_errors
from orchestrator.training import pooling
from orchestrator.training.config import RunConfig, check_type
from orchestrator.training.evaluate_once import evaluate_models
from orchestrator.training.launch import Launch
from orchestrator.training.privacy import check_settings, with_unit
from orchestrator.training.temporary_session import temporary_session
from orchestrator.transport.channel import Channel
from orchestrator.transport.connecting import channel_key, local_workers, open_channel
from orchestrator.transport.site_spec import SiteSpec

if TYPE_CHECKING:
    from orchestrator.check import Check
    from orchestrator.describe.description import Description
    from orchestrator.describe.regression import Regression
    from orchestrator.describe.survival import Survival
    from orchestrator.sweep import Sweep

Result = TypeVar("Result")


class Federation:
    """Sites that train together.

    It keeps workers and connections warm until `close()`, the end of its `with` block, or the loss
    of its last reference.
    """

    def __init__(self, sites: Iterable[Site]) -> None:
        self.sites = (sites,) if isinstance(sites, Site) else tuple(sites)
        if not self.sites:
            raise FedspanError("a federation needs at least one Site")
        for site in self.sites:
            check_type("each site", site, Site, "Site('name', data=...)")
        name, count = Counter(site.name for site in self.sites).most_common(1)[0]
        if count > 1:
            raise FedspanError(f"{count} sites are named {name!r}. Give each its own name")
        self._channels: dict[object, Channel] = {}
        self._handles: list[Handle] = []
        weakref.finalize(self, _close_all, self._channels)

    @classmethod
    @brief_errors
    def from_study(cls, path: str | os.PathLike[str]) -> Self:
        """The locked sites of a study's file, which `fedspan study write` made.

        Give `train` the model and settings that the study names. Rates, epochs, batch sizes, seeds
        and rounds are free, and the sites refuse any other difference.
        """
        from orchestrator.studies.sites import sites_of_study

        return cls(sites_of_study(path))

    @brief_errors
    def train(
        self,
        model: Any,
        *,
        rounds: int,
        training: Training = Training(),  # noqa: B008
        algorithm: Algorithm = FedAvg(),  # noqa: B008
        schedule: Schedule = Sync(),  # noqa: B008
        objective: Any = DEFAULT_OBJECTIVE,
        test: Any = None,
        evaluate_every: int | None = 1,
        compression: str | None = None,
        secure_sum: bool = False,
        privacy: Privacy | None = None,
        seed: int = 0,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        accept_changes: bool = False,
        patience: int | None = None,
        on_round: Callable[[Json], object] | None = None,
    ) -> Run:
        """Train a model across the sites, and return the `Run`.

        Args:
            model: An `nn.Module`, which is never modified, or a function or class that builds one.
                It may also be a name, a `Model`, `"file.py:name"`, or a `Run` to train further.
            rounds: How many rounds the run has in all, also when it is resumed.
            training: How each client trains in a round.
            algorithm: How the clients' updates become the next model.
            schedule: Who trains in a round, and when the round closes.
            objective: A name, a function `(output, target) -> mean loss`, or an `Objective`. A
                run's model brings its own.
            test: Data to evaluate on here, with the CPU: its own test split, or else all of it.
                Without it, the sites evaluate on their held-out data.
            evaluate_every: Rounds between evaluations. The last round has one too, and `None` turns
                them off. Under a private study, 1 stands for the last round alone.
            compression: A lossy codec for what crosses, such as `"int4"`.
            secure_sum: Learn only sums over the sites: of their updates, losses and metrics. Every
                site then takes part in every round.
            privacy: Differential privacy, such as `Privacy(epsilon=3)`. A spent budget ends the
                run, and `run.privacy` says what was spent.
            seed: Decides shuffling, selection, dropout, augmentation, and the first weights of a
                model that fedspan builds.
            out: The run's folder. By default it is a new one, `runs/<time>-<id>`.
            resume: Continue the run in `out`, or start it if there is none.
            accept_changes: Resume under other settings, code, data or sites.
            patience: Stop after this many evaluations without a lower loss, and keep the best
                global model. It watches the validation loss, else the test loss, else the training
                loss.
            on_round: Is called with each round's record, once that round is saved. Returning `True`
                stops the run, and any other value is ignored.
        """
        launch = self._launch(
            model,
            rounds=rounds,
            training=training,
            algorithm=algorithm,
            schedule=schedule,
            objective=objective,
            test=test,
            evaluate_every=evaluate_every,
            compression=compression,
            secure_sum=secure_sum,
            privacy=privacy,
            seed=seed,
            out=out,
            resume=resume,
            accept_changes=accept_changes,
            patience=patience,
            on_round=on_round,
            background=False,
        )
        return launch.run()

    @brief_errors
    def start(self, model: Any, *, rounds: int, **options: Any) -> Handle:
        """Run `train` in the background, with the same arguments. It returns a `Handle` at once."""
        arguments = self._train_arguments(model=model, rounds=rounds, **options)
        launch = self._launch(**arguments, background=True)

        def train(keep_open: Federation = self) -> Run:
            return launch.run()

        self._handles = [handle for handle in self._handles if not handle.done()]
        self._handles.append(Handle(launch, train))
        return self._handles[-1]

    @brief_errors
    def sweep(
        self,
        model: Any = None,
        *,
        over: Mapping[str, Iterable[Any]],
        seeds: int | Iterable[int] = 1,
        out: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> "Sweep":
        """Train with every combination of some settings, once for each seed, and return the table.

        `over` maps arguments of `train`, or fields of `Training`, to lists. `model` and `options`
        are the other arguments of `train`. `seeds` is a number of them, or a list. With the same
        `out`, it goes on where it was interrupted, and trains only what a longer grid adds.
        """
        from orchestrator.sweep import sweep

        def check(**given: Any) -> None:
            own = self._train_arguments(**given)
            del own["out"], own["resume"]
            self._config(None, given_model(own.pop("model")), **own)

        options |= {} if model is None else {"model": model}
        return sweep(self.train, check, over, seeds, _folder(out), options)

    @staticmethod
    def running() -> dict[str, Handle]:
        """The handles of this process's background runs that are still going, by their folders.

        It finds a run whose cell was run again, whichever federation started it.
        """
        return running_handles()

    @brief_errors
    def evaluate(
        self,
        model: Any,
        *,
        objective: Any = DEFAULT_OBJECTIVE,
        training: Training = Training(),  # noqa: B008
        on: str = "test",
        by: str | None = None,
        secure_sum: bool = False,
    ) -> Json:
        """Measure a model at the sites. The dict has pooled metrics, and each site's as `"sites"`.

        `on` is `"test"`, `"validation"` or `"all"` of their samples. A run's model brings its
        classes and preprocessing. Given several models by name, such as `run.models`, it tries each
        at every site and returns their results by name. With `secure_sum`, only test sites
        have metrics of their own. `by` names a column, and adds `"groups"`: the pooled metrics for
        each of its values, which display as a table and have `save` and `plot`.
        """
        several = isinstance(model, Mapping)
        models = {
            name: given_model(one) for name, one in (model if several else {"": model}).items()
        }
        if not models:
            raise FedspanError(
                "there is no model to evaluate. Only some algorithms fill run.models"
            )
        first = next(iter(models.values()))
        objective = objective_for(first, objective)
        groups: dict[str, Any] = {}
        if by is not None:
            from orchestrator.describe.queries import analysis_of
            from orchestrator.describe.subgroups import evaluate_groups

            analysis = analysis_of("evaluate", by=by)
            with self._temporary_session(training, self._has_several, rules_for(first)) as session:
                groups = evaluate_groups(session, analysis, models, objective, on)
        with self._temporary_session(training, secure_sum, rules_for(first)) as session:
            results = evaluate_models(session, models, objective, on)
        for name, own in groups.items():
            results[name]["groups"] = own
        return results if several else results[""]

    @brief_errors
    def check(
        self,
        model: Any,
        *,
        objective: Any = DEFAULT_OBJECTIVE,
        training: Training = Training(),  # noqa: B008
        timeout: float = 120.0,
        secure_sum: bool = False,
        privacy: Privacy | None = None,
        rounds: int = 10,
    ) -> "Check":
        """Try every site, up to one real training step, and show a table of what was found.

        A site's trouble is not raised: see `.ok` and `.rows`. One that has not answered within
        `timeout` seconds is reported as queued. With `secure_sum`, a site tells no more than it
        would on its own in such a run. With `privacy`, it says what noise the budget costs each
        site in a run of `rounds` rounds, and spends none of it.
        """
        from orchestrator.check import check_sites  # it brings rich, which a run may not need

        model = given_model(model)
        objective = objective_for(model, objective)
        with self._temporary_session(training, secure_sum, rules_for(model)) as session:
            if privacy is not None:
                check_type("privacy", privacy, Privacy, "Privacy(epsilon=3)")
                session.privacy = with_unit(privacy, list(map(spec_of, self.sites)))
            if session.privacy:
                session.privacy_plan = Plan(fits=check_count("rounds", rounds))
                check_settings(session.privacy, list(map(spec_of, self.sites)), training, objective)
            return check_sites(session, model, objective, timeout)

    @brief_errors
    def describe(
        self,
        *,
        by: str | None = None,
        min_count: int = 5,
        objective: Any = None,
        secure_sum: bool = False,
    ) -> "Description":
        """Describe each site's data and the pool in figures, and warn of what differs.

        Counts below `min_count` stay at their sites. `objective` is needed only where it decides
        how files are read, as for masks, boxes, tags, speech and plain text. With `secure_sum`,
        only the pool has figures. `by` names a column, and gives the pool for each of its values,
        with standardized differences, always through a secure sum.
        """
        from orchestrator.describe.queries import describe_groups, describe_sites

        if by is not None:
            return self._analyze(describe_groups, min_count, "describe", by=by)
        with self._temporary_session(Training(), secure_sum) as session:
            return describe_sites(session, min_count, objective)

    @brief_errors
    def regress(
        self,
        family: str,
        terms: Iterable[str] | None = None,
        *,
        reference: Mapping[str, Any] | None = None,
        min_count: int = 5,
    ) -> "Regression":
        """Fit a regression to all the sites' rows, with the result that pooling them would give.

        Args:
            family: `"linear"`, `"logistic"` or `"poisson"`, of the data's `label`, or `"cox"`, of
                its `time` and `event`.
            terms: Each is a column, an interaction such as `"age:sex"`, or `"site"`. By default
                they are all the input columns.
            reference: By column, the level that the others are compared with. By default it is the
                first in order. A column of numbers that is named here counts as categories.
            min_count: A site needs this many patients for each level, and this many events.
        """
        from orchestrator.describe.regression import regress

        asked = {"family": family, "terms": terms, "reference": reference}
        return self._analyze(regress, min_count, "regress", **asked)

    @brief_errors
    def survival(self, *, by: str | None = None, min_count: int = 5) -> "Survival":
        """Estimate Kaplan-Meier curves from the data's `time` and `event`.

        `by` names a column, whose values get a curve each and a log-rank test. Every step of a
        curve covers at least `min_count` events.
        """
        from orchestrator.describe.survival import survival

        return self._analyze(survival, min_count, "survival", by=by)

    @brief_errors
    def call(
        self,
        function: Callable[..., Any] | str,
        *args: Any,
        data: bool = False,
        secure_sum: bool = False,
        deadline: float = TWELVE_HOURS,
    ) -> Any:
        """Run `function(*args)` once at each site, and return its results by the sites' names.

        A result is made of JSON values, tensors and NumPy arrays. With `data`, the function first
        gets the site's table as a DataFrame. With `secure_sum`, it returns numbers, and the result
        is their sum over the sites that train. `deadline` is in seconds.
        """
        from orchestrator.describe.queries import call_sites

        with self._temporary_session(Training(), secure_sum) as session:
            if session.pool.members and not secure_sum:
                raise FedspanError("this study's sites answer only together. Give secure_sum=True")
            return call_sites(session, function, args, deadline, data=data)

    def close(self) -> None:
        """Stop background runs and release workers and connections. Using it again reopens them."""
        for handle in self._handles:
            with suppress(Exception):  # the handle has logged it, and `wait` raises it again
                handle.stop()
        self._handles.clear()
        _close_all(self._channels)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _repr_html_(self) -> str:
        from orchestrator.views.pages import sites_card

        return sites_card([spec_of(site) for site in self.sites])

    def __repr__(self) -> str:
        return f"Federation({list(self.sites)})"

    def _connect(self, rules: int = RULES) -> list[tuple[SiteSpec, Channel]]:
        specs = [spec_of(site) for site in self.sites]
        if rules != RULES:
            specs = [replace(spec, clients=with_rules(spec.clients, rules)) for spec in specs]
        pool_size = local_workers(specs)
        connected = []
        for spec in specs:
            key = channel_key(spec)
            if key not in self._channels:
                try:
                    self._channels[key] = open_channel(spec, pool_size)
                except FedspanError as error:
                    raise FedspanError(f"site {spec.name!r}: {error}") from None
            connected.append((spec, self._channels[key]))
        return connected

    def _train_arguments(self, /, **given: Any) -> dict[str, Any]:
        arguments = inspect.signature(self.train).bind(**given)
        arguments.apply_defaults()
        return arguments.arguments

    def _launch(
        self,
        model: Any,
        *,
        out: Any,
        resume: bool,
        background: bool,
        **settings: Any,
    ) -> Launch:
        if resume and out is None:
            raise FedspanError("resume=True needs out=, the folder of the run to continue")
        if settings["accept_changes"] and not resume:
            raise FedspanError("accept_changes is for a run that is resumed. Add resume=True")
        folder = _folder(out)
        refuse_running_in(folder)
        resumed = read_info(folder) if resume and (folder / RUN).exists() else None
        model = given_model(model)
        config = self._config(resumed, model, **settings)
        for site in self.sites:
            check_apart_from(spec_of(site), folder)
        sites = pooling.arranged(config.algorithm, self._connect(rules_for(model, resumed)))
        return Launch(config, sites, folder, resume=resume, background=background)

    def _config(
        self, resumed: Json | None, model: Any, *, objective: Any, test: Any, **settings: Any
    ) -> RunConfig:
        rules = rules_for(model, resumed)
        return RunConfig(
            sites=self.sites,
            model=model,
            objective=objective_for(model, objective, resumed),
            test=None if test is None else with_rules([as_data(resolved(test))], rules)[0],
            **settings,
        )

    @property
    def _has_several(self) -> bool:
        """An analysis needs only totals, so several sites always add up under masks."""
        return sum(spec_of(site).trains for site in self.sites) > 1

    def _analyze(
        self, analyze: Callable[..., Result], min_count: int, method: str, **asked: Any
    ) -> Result:
        from orchestrator.describe.queries import analysis_of

        analysis = analysis_of(method, **asked)
        with self._temporary_session(Training(), self._has_several) as session:
            return analyze(session, analysis, min_count)

    def _temporary_session(
        self, training: Training, secure_sum: bool = False, rules: int = RULES
    ) -> AbstractContextManager[Session]:
        return temporary_session(self._connect(rules), training, secure_sum=secure_sum)


def _folder(out: str | os.PathLike[str] | None) -> Path:
    return Path(new_folder() if out is None else out).expanduser().absolute()


def _close_all(channels: dict[object, Channel]) -> None:
    while channels:
        channels.popitem()[1].close()
