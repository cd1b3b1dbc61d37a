"""`Federation.regress`: the sites' outlines make one model, and its fit makes a table."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from endpoint_functions.common.errors import FedspanError, suggestion
from endpoint_functions.data.description import recipe_of
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.statistics.columns import Floats
from endpoint_functions.statistics.regression import (
    FEW_CARRY,
    SITE,
    Coefficient,
    Model,
    Outline,
    coefficients_of,
    count_of,
    name_of,
    shifts_of,
)
from endpoint_functions.statistics.variables import joined, named_by, place_among
from endpoint_functions.study.analyses import MOST_COEFFICIENTS, Analysis
from endpoint_functions.wire.messages import parse
from orchestrator.describe.newton import Fit, Sums, centre_and_spread, fitted
from orchestrator.describe.queries import Question, sitting_out
from orchestrator.session.session import Session
from orchestrator.support.formatting import counted, p_value, with_interval
from orchestrator.transport.site_errors import SiteError
from orchestrator.views.table import INDENT, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MEASURES = {"logistic": "Odds ratio", "poisson": "Rate ratio", "cox": "Hazard ratio"}
_LACKS = {
    "values": "no value of {column!r}",
    "patients": "too few patients for the model",
    "events": "too few events for the model, or too few patients without one",
    "level": "too few patients have some value of {column!r}",
}
_NARROW = 1e-3
"""A column whose deviation is a smaller share of its mean is measured from that mean."""
_Line = tuple[str, dict[str, Any] | str]
"""A heading, with its row or else a text."""


class Regression(Table):
    """A regression's estimates. It displays as a table, and `save` writes it.

    `rows` has a dict for each coefficient, with `term`, `estimate`, `std_error`, `p`, and the 95%
    interval from `low` to `high`. But for a linear model, `ratio`, `ratio_low` and `ratio_high` are
    their exponentials. `used` and `dropped` count rows, and `left_out` says which sites sat out.
    """

    def __init__(
        self,
        family: str,
        model: Outline,
        fit: Fit,
        left_out: Mapping[str, str],
        shown: Sequence[str],
    ) -> None:
        self.used, self.dropped = int(fit.sums["rows"]), int(fit.sums["dropped"])
        self.left_out, self._measure = dict(left_out), _MEASURES.get(family, "Coefficient")
        is_t = family == "linear" and not model.repeats
        law = stats.t(self.used - len(shown)) if is_t else stats.norm()
        every, rows = zip(shown, fit.estimates, np.sqrt(np.diag(fit.covariance)), strict=True), []
        for term, estimate, error in list(every)[family == "cox" :]:
            low, high = estimate + error * np.array(law.interval(0.95))
            p = 2 * law.sf(abs(estimate / error))
            numbers = {"estimate": estimate, "std_error": error, "low": low, "high": high, "p": p}
            if family in _MEASURES:
                ratios = np.exp(np.minimum([estimate, low, high], 700))
                numbers |= zip(("ratio", "ratio_low", "ratio_high"), ratios, strict=True)
            rows.append({"term": term} | {key: float(own) for key, own in numbers.items()})
        super().__init__(rows, [*self._summary(family, model, fit), *sitting_out(left_out)])
        self._lines = _lines(model, rows[family != "cox" :])

    def plot(self) -> "Figure":
        """Draw a forest plot."""
        from orchestrator.views.plots.estimates import forest

        lines = [(name, *self._cell(own)) for name, own in self._lines]
        is_ratio = self._measure != "Coefficient"
        title = f"{self._measure} (95% CI)"
        return forest(lines, title, self._notes, null=int(is_ratio)).shown_with_its_cell()

    def _grid(self) -> Sequence[Sequence[str]]:
        lines = [
            *self._lines,
            *([("intercept", self[0])] if self._measure == "Coefficient" else []),
        ]
        cells = (
            [name, self._cell(own)[1], "" if isinstance(own, str) else p_value(own["p"])]
            for name, own in lines
        )
        return [["", f"{self._measure} (95% CI)", "p"], *cells]

    def _cell(self, row: dict[str, Any] | str) -> tuple[list[float], str]:
        if isinstance(row, str):
            return [], row
        keys = (
            ("ratio", "ratio_low", "ratio_high") if "ratio" in row else ("estimate", "low", "high")
        )
        numbers = [row[key] for key in keys]
        return numbers, with_interval(*numbers)

    def _summary(self, family: str, model: Outline, fit: Fit) -> list[str]:
        outcome, used = model.outcome[0], counted(self.used, "row")
        if family == "logistic":
            outcome = f"{outcome} = {model.levels[outcome][1]}"
        if family == "cox":
            outcome = f"{outcome} until {model.outcome[1]}, stratified by site, with Efron's ties"
        if family != "linear":
            used += f" with {counted(int(fit.sums['events']), 'event')}"
        robust = ["Standard errors are robust, clustered by patient."] if model.repeats else []
        return [
            f"{family.capitalize()} regression of {outcome}.",
            f"It used {used}, and dropped {self.dropped:,} for a missing value.",
            *robust,
        ]


def _lines(model: Outline, rows: Sequence[dict[str, Any]]) -> list[_Line]:
    """A categorical column is a heading, with its levels under it."""
    lines: list[_Line] = []
    pairs = zip(coefficients_of(model.terms, model.levels), rows, strict=True)
    for term, own in groupby(pairs, lambda pair: [name for name, _ in pair[0]]):
        if len(term) == 1 and term[0] in model.levels:
            lines += [(term[0], ""), (INDENT + model.levels[term[0]][0], "reference")]
            lines += [(f"{INDENT}{parts[0][1]}", row) for parts, row in own]
        else:
            lines += [(row["term"], row) for _, row in own]
    return lines


def regress(session: Session, analysis: Analysis, min_count: int) -> Regression:
    question, family = Question(session, analysis, min_count), str(analysis.family)
    outlines = {
        one.site: parse(Outline, one.entries.get("outline"))
        for totals in question.ask("regress")
        for one in totals.exchanges
    }
    why = {site: _LACKS[o.lacks].format(column=o.column) for site, o in outlines.items() if o.lacks}
    left_out = question.left_out(why)
    model = _agreed({site.label: own for site, own in outlines.items() if not own.lacks})
    numbers = {
        site.name: str(site.clients.start) for site, own in outlines.items() if not own.lacks
    }
    if model.has_site_term:
        model.levels[SITE] = list(numbers)
    _check(model, family)
    recipe = recipe_of(next(iter(outlines)).spec.clients[0])
    listed = dict(zip(model.outcome, named_by(recipe, "classes")[:1], strict=False))
    _put_first(model, (listed if family == "logistic" else {}) | analysis.reference)
    sent = model.levels | (
        {SITE: [numbers[n] for n in model.levels[SITE]]} if model.has_site_term else {}
    )
    coefficients = [[], *coefficients_of(model.terms, model.levels)]
    names = ["intercept", *map(name_of, coefficients[1:])]
    origins: dict[str, float] = {}
    pool: dict[str, Any] = {}  # by which each site looks for outliers, once

    def ask(centre: Floats, at: Floats) -> Sums | None:
        point = {"centre": centre.tolist(), "at": at.tolist(), "clustered": model.repeats, **pool}
        task = question.task("fit", levels=sent, terms=model.terms, origins=dict(origins), **point)
        pool.clear()
        try:
            total = session.pool.add_up(task, question.failed)
        except SiteError as error:
            if error.causes and all(FEW_CARRY in str(cause) for cause in error.causes):
                return None
            raise
        return {name: own.numpy() for name, own in total["sums"].items()}

    def at_zero() -> Sums:
        if (sums := ask(np.zeros(len(names)), np.zeros(len(names)))) is None:
            raise FedspanError("at some site, a few patients have nearly all the rows. Keep fewer")
        return sums

    first, outcome = at_zero(), model.outcome[0]
    columns: list[Coefficient] = [[(outcome, None)] * (family == "linear"), *coefficients[1:]]
    for parts, centre, spread in zip(columns, *centre_and_spread(first), strict=True):
        if len(parts) == 1 and parts[0][1] is None and spread < _NARROW * abs(centre):
            origins[parts[0][0]] = float(centre)
    first = at_zero() if origins else first
    pool |= {"variances": (centre_and_spread(first)[1] ** 2).tolist(), "rows": int(first["rows"])}
    fit = fitted(ask, family, names, first)
    back = _from_origins(coefficients, (model.terms, model.levels, origins))
    estimates = back @ fit.estimates
    estimates[0] += origins.get(outcome, 0)
    fit = Fit(estimates, back @ fit.covariance @ back.T, fit.sums)
    return Regression(family, model, fit, left_out, names)


def _from_origins(coefficients: Sequence[Coefficient], model: Model) -> Floats:
    """The matrix that puts estimates into the columns' own units, as (x - a) z is x z - a z."""
    places = {frozenset(parts): place for place, parts in enumerate(coefficients)}
    back = np.zeros((len(coefficients),) * 2)
    for place, parts in enumerate(coefficients):
        for taken in shifts_of(parts, model):
            rest = frozenset(part for part in parts if part[0] not in taken)
            back[places[rest] if taken else place, place] += np.prod([-model[2][n] for n in taken])
    return back


def _agreed(outlines: Mapping[str, Outline]) -> Outline:
    """The one model that all these sites can fit."""
    (first_site, first), *_ = outlines.items()
    for site, own in outlines.items():
        columns = ({*map(":".join, one.terms), *one.outcome} for one in (own, first))
        if odd := set.symmetric_difference(*columns):
            raise FedspanError(
                f"only one of {first_site} and {site} has {min(odd)!r}. Name the terms, and give "
                "all sites the same outcome"
            )
        if own.has_site_term != first.has_site_term:
            raise FedspanError(
                f"only one of {first_site} and {site} has a column 'site'. Rename it"
            )
        if odd := own.levels.keys() ^ first.levels.keys():
            raise FedspanError(
                f"{min(odd)!r} holds numbers at one of {first_site} and {site}, and categories at "
                "the other. Make them alike, or list it in Data(categorical=[...]) at both"
            )
    levels = {name: joined(own.levels[name] for own in outlines.values()) for name in first.levels}
    repeats = any(own.repeats for own in outlines.values())
    return Outline(first.outcome, first.terms, levels, first.has_site_term, repeats)


def _check(model: Outline, family: str) -> None:
    terms = list(map(frozenset, model.terms))
    if family == "cox" and ((frozenset([SITE]) in terms and model.has_site_term) or not terms):
        raise FedspanError("a Cox model is stratified by site already. Give it other terms")
    for name, levels in model.levels.items():
        if len(levels) < 2 or (name in model.outcome and len(levels) > 2):
            need = "exactly two values" if name in model.outcome else "two values or more"
            raise FedspanError(
                f"{name!r} needs {need}, and the rows that are used have "
                f"{', '.join(map(repr, levels[:5]))}"
            )
    for written, term in zip(model.terms, terms, strict=True):
        for rest in (term - {name} for name in term if name in model.levels):
            if rest and rest not in terms:
                raise FedspanError(
                    f"the interaction {':'.join(written)!r} needs the term "
                    f"{':'.join(sorted(rest))!r} beside it. Add that"
                )
    if (size := count_of(model.terms, model.levels)) > MOST_COEFFICIENTS:
        raise FedspanError(
            f"the model has {size:,} coefficients, and the limit is {MOST_COEFFICIENTS}. Use fewer "
            "terms, or merge categories"
        )


def _put_first(model: Outline, reference: Mapping[str, str]) -> None:
    for written, level in reference.items():
        if (levels := model.levels.get(normalize_name(written))) is None:
            raise FedspanError(f"reference names {written!r}, which is not among the model's terms")
        if (place := place_among(levels, level)) < 0:
            raise FedspanError(f"{written!r} has no value {level!r}. {suggestion(level, levels)}")
        levels.insert(0, levels.pop(place))
