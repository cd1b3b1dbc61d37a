"""Preparing a private run: what is refused, what the sites plan for, and the model's form.

Each site enforces all of this again for itself. Here it is only said earlier.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.description import recipe_of
from endpoint_functions.data.loading import group_column
from endpoint_functions.job.parts import Job
from endpoint_functions.models import Model
from endpoint_functions.objectives import Objective
from endpoint_functions.privacy.settings import Privacy
from endpoint_functions.site.guards.privacy import refuse_learner_by_client, refuse_own_loss
from endpoint_functions.train.frozen import parts_in_eval
from endpoint_functions.train.private import refusals
from endpoint_functions.train.settings import Training, overridden
from endpoint_functions.wire.messages import Json
from orchestrator.algorithms import Algorithm, CoBo, Ditto, Pooled, QFedAvg
from orchestrator.results.model_building import own_copy
from orchestrator.schedules import Sync
from orchestrator.schedules.base import Schedule
from orchestrator.transport.site_spec import SiteSpec

RISK_OF_RUNNING_OUT = 0.01
"""That some client is drawn more often than it has planned for, which ends the run."""

_REBUILT_BY_NAME = ("torchvision.models.detection", "transformers")
_UNSUITED = {
    CoBo: "its probes would spend the budget on rounds that nobody can plan",
    QFedAvg: "it weighs clients by their training loss, which has no noise",
    Pooled: "each client spends a budget of its own. Give one site all the data instead",
}


def with_unit(privacy: Privacy, sites: Sequence[SiteSpec]) -> Privacy:
    """With the unit that "auto" stands for at these sites."""
    if privacy.unit != "auto":
        return privacy
    names = {has_groups(site): site.name for site in sites if site.trains}
    if len(names) > 1:
        raise FedspanError(
            f"site {names[True]!r} says whose each row is, and site {names[False]!r} does not. "
            "Give all of them Data(group=...), or protect single rows with Privacy(unit='sample')"
        )
    return replace(privacy, unit="group" if True in names else "sample")


def has_groups(site: SiteSpec) -> bool:
    return any(recipe_of(client).group for client in site.clients)


def check_settings(
    privacy: Privacy, sites: Sequence[SiteSpec], training: Training, objective: Objective
) -> None:
    refusals.refuse_objective(privacy, objective)
    for site in (site for site in sites if site.trains):
        try:
            refusals.refuse_training(privacy, overridden(training, site.training))
            for client in site.clients if privacy.unit == "group" else ():
                group_column(client)
        except FedspanError as error:
            raise FedspanError(f"site {site.name!r}: {error}") from None


def check_algorithm(privacy: Privacy, algorithm: Algorithm, schedule: Schedule) -> None:
    for kind, why in _UNSUITED.items():
        if isinstance(algorithm, kind):
            raise FedspanError(
                f"privacy cannot be combined with {kind.__name__}, because {why}. Use FedAvg"
            )
    if isinstance(schedule, Sync) and schedule.adaptive:
        raise FedspanError(
            f"selection={schedule.selection!r} goes by the training loss, which under privacy "
            "stays at the sites. Use selection='uniform'"
        )
    if privacy.unit == "client":
        refuse_learner_by_client(algorithm.learner, keeps=False)
    else:
        refuse_own_loss(algorithm.learner)


def planned_fits(rounds: int, clients: int, algorithm: Algorithm, schedule: Schedule) -> int:
    """How often a client should expect to train. It is the less, the fewer train in a round."""
    a_round = 2 if isinstance(algorithm, Ditto) else 1  # its personal model is trained too
    if not isinstance(schedule, Sync):
        return a_round * rounds
    chance = math.ceil(schedule.target_count(clients) * (1 + schedule.extra)) / clients
    if chance >= 1:
        return a_round * rounds

    def is_rarely_passed(turns: int) -> bool:
        """Chernoff's bound on the chance of more turns than these."""
        share = (turns + 1) / rounds
        if share <= chance:
            return False
        exponent = share * math.log(share / chance)
        if share < 1:
            exponent += (1 - share) * math.log((1 - share) / (1 - chance))
        return clients * math.exp(-rounds * exponent) <= RISK_OF_RUNNING_OUT

    return a_round * max(1, bisect_left(range(rounds), True, key=is_rarely_passed))


def suited_job(
    privacy: Privacy | None, model: Any, schema: Json, make_job: Callable[[Json], Job]
) -> Job:
    """The job for this schema, in which a named model has no BatchNorm in training mode."""
    job = make_job(schema)
    if privacy is None:
        return job
    if isinstance(model, Model) and refusals.statistics_layers(_as_it_trains(job.model)):
        # An export builds these again from their library, which knows only their own layers.
        is_rebuilt = type(job.model).__module__.startswith(_REBUILT_BY_NAME)
        form = "frozen" if model.pretrained or is_rebuilt else "group"
        job = make_job(schema | {"batch_norm": form})
    refusals.refuse_model(_as_it_trains(job.model))
    if privacy.unit == "client":
        refuse_learner_by_client(Algorithm.learner, keeps=bool(job.roles.kept))
    return job


def _as_it_trains(model: nn.Module) -> nn.Module:
    """A user's module must only be read, so it is copied where its modes matter."""
    if not any(isinstance(layer, nn.modules.batchnorm._NormBase) for layer in model.modules()):
        return model
    model = own_copy(model)
    staying = [part for _, part, stays in parts_in_eval(model) if stays]
    model.train()
    for part in staying:
        part.eval()
    return model


def budget_advice(locked: bool) -> str:
    """What to do when a budget does not pay for a round."""
    if not locked:
        return "Raise epsilon, or give more noise or fewer steps"
    return (
        "At a locked site, epsilon is the total over all runs and studies. More training needs a "
        "new study with a larger epsilon, which each site must approve"
    )


def not_covered(privacy: Privacy, *, locked: bool) -> list[str]:
    """What leaves a private site without noise, and whom the guarantee does not reach."""
    beyond_the_unit = {
        "sample": "a person with several samples, who spends the budget once for each",
        "group": "a group with rows at several clients, which spends the budget at each",
        "client": "whether a client took part in a round",
    }
    if locked and privacy.unit != "client":
        shown = "the coarse description of its data that each site approved"
        return [shown, "how long an answer takes", beyond_the_unit[privacy.unit]]
    return [
        "held-out samples, whose metrics, means and variances leave without noise",
        "counts and shapes of samples, and names of classes, columns and categories",
        "word counts, the characters of transcripts, and the largest token",
        "what check and describe report",
        "errors, warnings, timings, and whatever your own code prints or sends",
        beyond_the_unit[privacy.unit],
        "other runs on the same data, unless the site is locked",
    ]
