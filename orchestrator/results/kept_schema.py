"""The schema of a model that has been trained before: its own, as far as the sites' data fits."""

import dataclasses
from collections.abc import Mapping

from torch import nn

from endpoint_functions import data, models
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.preprocessor import Encoder, Preprocessor
from endpoint_functions.data.survey.summaries import merge
from endpoint_functions.objectives import Objective
from endpoint_functions.wire.messages import Json
from orchestrator.results.misfits import inputs_misfit, targets_misfit, unseen_categories
from orchestrator.results.model_building import has_new_head
from orchestrator.results.origin import Origin
from orchestrator.support.progress import log

Summaries = Mapping[str, Json]
"""By site, what it says of its "inputs" and "targets", or of a Dataset under "given"."""


def kept_schema(
    model: nn.Module, origin: Origin, summaries: Summaries, objective: Objective
) -> Json:
    """Inputs and targets are each kept, or else derived anew with a warning."""
    try:
        totals = _totals(summaries)
    except (FedspanError, LookupError, TypeError, AttributeError):
        return models.agree(summaries, objective, model)  # it raises, and names the sites
    if origin.schema.get("given") or "inputs" not in totals:
        return _for_datasets(model, origin, summaries, objective)
    kept, schema = Preprocessor(origin.schema), dict(origin.schema)
    why_targets = targets_misfit(kept, totals.get("targets"))
    if kept.targets and has_new_head(model, origin):
        why_targets = "the model has a new head"
    why_inputs = inputs_misfit(origin, totals["inputs"])
    if why_targets:
        anew = data.agree_schema(_side(summaries, "targets"), objective, {})
        # Masks only read the inputs' shape.
        stale = {"target", "outputs", *_keys(kept.targets)} - {"shape"}
        schema = _without(schema, stale) | anew
        log.warning("%s, so %s", why_targets, _derived_targets(anew))
    if why_inputs:
        needs = {"tokens": True} if origin.schema.get("text") == "tokens" else {}
        needs |= models.needs(model)
        anew = data.agree_schema(_side(summaries, "inputs"), objective, needs)
        schema = _without(schema, _keys(kept.inputs)) | anew
        log.warning(
            "%s, so the preprocessing of its inputs is derived anew from the sites' data. "
            "What the model learned of its inputs may no longer hold",
            why_inputs,
        )
    elif unseen := unseen_categories(kept, totals["inputs"]):
        log.warning(
            "the model keeps its own categories, and has no input for some in %s. They count as "
            "none of its categories",
            ", ".join(map(repr, unseen)),
        )
    return schema


def _for_datasets(
    model: nn.Module, origin: Origin, summaries: Summaries, objective: Objective
) -> Json:
    """A Dataset is used as it is given, so it shares no preprocessing with files."""
    kept, anew = origin.schema, models.agree(summaries, objective, model)
    if not (kept.get("given") and anew.get("given")):
        log.warning(
            "only one of the model's earlier data and the sites' is a Dataset, which is used as it "
            "is given, so the model's classes and preprocessing are derived anew"
        )
        return anew
    alike = all(kept.get(key) == anew.get(key) for key in ("shape", "target"))
    fits = alike and anew["outputs"] <= kept["outputs"] and not has_new_head(model, origin)
    return kept if fits else anew


def _totals(summaries: Summaries) -> dict[str, Json]:
    totals: dict[str, Json] = {}
    for site in sorted(summaries):
        for side, summary in summaries[site].items():
            merge(totals.setdefault(side, {"add": {}, "most": {}, "moments": {}}), summary)
    return totals


def _side(summaries: Summaries, side: str) -> Summaries:
    return {site: {side: summary[side]} for site, summary in summaries.items() if side in summary}


def _keys(encoder: Encoder | None) -> set[str]:
    return {key.name for key in dataclasses.fields(encoder)} if encoder else set()


def _without(schema: Json, keys: set[str]) -> Json:
    return {key: value for key, value in schema.items() if key not in keys}


def _derived_targets(anew: Json) -> str:
    if "classes" not in anew:
        return "its targets are derived anew from the sites' data"
    listed = ", ".join(anew["classes"][:10]) + (", ..." if len(anew["classes"]) > 10 else "")
    return (
        f"its classes are derived anew from the sites' data, in this order: {listed}. "
        "For another order, list them in Data(classes=...)"
    )
