"""A regression at one site: whether the site takes part, and its sums for one Newton step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import Literal

import numpy as np

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.data.description import Recipe
from endpoint_functions.data.samples import Rows
from endpoint_functions.data.sources.names import Categorical, normalize_name
from endpoint_functions.statistics.columns import ColumnStore, Floats
from endpoint_functions.statistics.small_cells import FAR
from endpoint_functions.statistics.variables import Variables, named_by, placed, survival_columns
from endpoint_functions.study.analyses import MOST_COEFFICIENTS, Analysis
from endpoint_functions.wire.replies import Text

SITE = "site"
FEW_CARRY = "a few of its patients would carry the sums at these coefficients"
PATIENTS_FOR_EACH, EVENTS_FOR_EACH = 3, 0.5
"""For each coefficient."""
_SMALL_SITE = 10
"""Times `min_count`. A smaller site can hardly have enough of every level, so it sits out."""
_DOMINANT = 0.8
"""A value with this share of the variance follows from it to about a tenth. Skewed columns often
have one with half."""
_CHUNK = 2**12  # rows that stay in the processor's cache

Levels = Mapping[str, Sequence[str]]
"""Of each categorical column. The first is its reference."""
Origins = Mapping[str, float]
"""What is taken off each column whose values lie so far from zero that sums would lose digits."""
Model = tuple[list[list[str]], Levels, Origins]
"""The terms, in one order for all sites, and all the sites' levels."""
Coefficient = list[tuple[str, str | None]]
"""The columns that it multiplies, each with its level if it has levels."""


@dataclass
class Outline:
    """All that a site says of a regression outside the sums. No count is in it."""

    outcome: list[Text]
    terms: list[list[Text]]
    levels: dict[Text, list[Text]] = field(default_factory=dict)
    has_site_term: bool = False
    repeats: bool = False
    """Whether a patient has several rows."""
    lacks: Literal["", "values", "patients", "events", "level"] = ""
    """Why it sits out, if it does."""
    column: Text = ""
    """The one that it lacks values or a level of."""


def coefficients_of(terms: Sequence[Sequence[str]], levels: Levels) -> Iterator[Coefficient]:
    """After the intercept, in the order of the sums."""
    for term in terms:
        choices = (levels[name][1:] if name in levels else [None] for name in term)
        yield from (list(zip(term, own, strict=True)) for own in product(*choices))


def name_of(parts: Coefficient) -> str:
    return ":".join(f"{name}={level}" if level else name for name, level in parts)


def shifts_of(parts: Coefficient, model: Model) -> list[tuple[str, ...]]:
    """Each choice of its columns that are measured from their origins, the whole of them last.

    None is, unless the model has the terms that make up for it and so stays the same model.
    """
    terms, _, origins = model
    known, names = {frozenset(), *map(frozenset, terms)}, [name for name, _ in parts]
    far = [name for name in names if name in origins]
    choices = [own for size in range(len(far) + 1) for own in combinations(far, size)]
    return choices if all(frozenset(names).difference(own) in known for own in choices) else [()]


def count_of(terms: Sequence[Sequence[str]], levels: Levels) -> int:
    return 1 + sum(math.prod(len(levels[n]) - 1 for n in term if n in levels) for term in terms)


class Design:
    """A site's rows for one regression, which its worker keeps from step to step."""

    def __init__(
        self,
        store: ColumnStore,
        recipe: Recipe,
        analysis: Analysis,
        site: str,
        min_count: int,
        min_patients: int,
    ) -> None:
        self._family, self._min_count = analysis.family, min_count
        self.outline = outline = _outline(store, recipe, analysis)
        names = list(dict.fromkeys(name for term in outline.terms for name in term))
        read = [name for name in names if not (outline.has_site_term and name == SITE)]
        self._rows = rows = Variables(store, [*outline.outcome, *read])
        self._model: Model | None = None
        self._is_checked = False
        if rows.patients < max(min_count, min_patients):
            outline.lacks = "values" if rows.empty else "patients"
            outline.column = next(iter(rows.empty), "")
            return
        listed = set(map(normalize_name, analysis.reference))
        self._factors = {
            name: rows.categories(name)
            for name in read
            if rows.columns[name].names is not None or name in listed
        }
        if outline.has_site_term:
            self._factors[SITE] = Categorical(np.zeros(rows.rows, np.int64), [site])
        events = self._read_outcome()
        levels = {name: list(found.names) for name, found in self._factors.items()}
        size = count_of(outline.terms, levels)
        if events is not None and events < max(min_count, EVENTS_FOR_EACH * size):
            outline.lacks = "events"
        elif rare := next(self._rare(read), None):
            if rows.patients >= _SMALL_SITE * min_count:
                raise RefusalError(
                    f"too few of its patients have some value of {rare!r}: a model needs at least "
                    f"{min_count} for each. Merge values with Data(prepare=...), or leave the "
                    "term out"
                )
            outline.lacks, outline.column = "level", rare
        elif rows.patients < PATIENTS_FOR_EACH * size:
            outline.lacks = "patients"
        else:
            outline.levels, outline.repeats = levels, rows.owners is not None

    def _read_outcome(self) -> int | None:
        """Returns how many patients have the event, or the rarer of two outcomes."""
        rows, name = self._rows, self.outline.outcome[0]
        if self._family == "cox":
            self._times, self._outcome = rows.times_and_events(*self.outline.outcome)
        elif self._family == "logistic":
            found = rows.categories(name)
            if len(found.names) > 2:
                raise RefusalError(
                    f"a logistic regression needs an outcome with two values, and its {name!r} has "
                    "more. Merge them with Data(relabel={...})"
                )
            self._factors[name] = found
            return int(rows.patients_by(found.codes).min()) if len(found.names) > 1 else None
        else:
            self._outcome = rows.numbers(name)
        if self._family == "poisson" and ((self._outcome < 0) | (self._outcome % 1 > 0)).any():
            raise RefusalError(
                f"a Poisson regression needs counts, and its {name!r} has other numbers"
            )
        if self._family == "linear":
            return None
        events = int(rows.patients_by((self._outcome > 0).astype(np.int64))[1])
        return events if events or self._family == "cox" else None

    def _rare(self, read: Sequence[str]) -> Iterator[str]:
        """The terms that single out a few patients: by a level, a number, or a combination."""
        rows, codes = self._rows, {}
        firsts = slice(None) if rows.owners is None else np.unique(rows.owners, True)[1]
        outcome = self.outline.outcome if self._family in ("linear", "poisson") else []
        for name in [*read, *outcome]:
            if found := self._factors.get(name):
                codes[name] = found.codes
                if len(rows.nameable(name, found, self._min_count)) < len(found.names):
                    yield name
            else:  # if all but a few have one value, it is the median of any so many
                values = rows.numbers(name)
                usual = np.median(values[firsts][: 2 * self._min_count - 1])
                codes[name] = values != usual
                if 0 < rows.patients_by(codes[name])[1] < self._min_count:
                    yield name
                if len(set(values[codes[name]][:1000].tolist())) > 1:  # it is no flag
                    del codes[name]
        for term in (term for term in self.outline.terms if len(term) > 1):
            cells = np.zeros(rows.rows, np.int64)
            for own in (codes[name] for name in term if name in codes):
                cells = np.unique(cells * (int(own.max()) + 1) + own, return_inverse=True)[1]
            if (((sizes := rows.patients_by(cells)) > 0) & (sizes < self._min_count)).any():
                yield ":".join(term)

    def sums(
        self, model: Model, centre: Sequence[float], at: Sequence[float], *, clustered: bool
    ) -> dict[str, Floats | float]:
        """The log-likelihood and its derivatives `at` these coefficients, of columns less `centre`.

        The first is the intercept, which makes no difference to a Cox model. In its place,
        "moments" has the outcome's.
        """
        if self.outline.lacks:
            return dict.fromkeys(("rows", "dropped", "events", "likelihood"), 0.0) | {
                "moments": np.zeros((2, len(at))),
                "gradient": np.zeros(len(at)),
                **dict.fromkeys(
                    ["information", "scores"][: 1 + clustered], np.diag([0.0] * len(at))
                ),
            }
        if model != self._model:
            self._build(model)
        # The matrix has the site's own means taken off, so that large numbers cost no digits.
        shift = np.eye(len(at))
        if self._family != "cox":
            shift[1:, 0] = self._means[1:] - np.array(centre[1:])
        with np.errstate(all="ignore"):
            predictor = np.array(at) @ shift @ self._matrix
            step = self._cox if self._family == "cox" else self._generalized_linear
            likelihood, weights, gradient, information, scores = step(predictor, clustered)
            self._refuse_few_carriers(weights)
        found: dict[str, Floats | float] = {
            "rows": self._rows.rows,
            "dropped": self._rows.dropped,
            "events": self._outcome.sum(),
            "likelihood": likelihood,
            "moments": self._moments,
            "gradient": shift @ gradient,
            "information": shift @ information @ shift.T,
        }
        if scores is not None:
            own = shift @ np.array([self._by_patient(row) for row in scores])
            found["scores"] = own @ own.T
        return found

    def _build(self, model: Model) -> None:
        rows, (terms, levels, origins) = self._rows, model
        codes = {name: placed(own, levels.get(name, ())) for name, own in self._factors.items()}
        is_alike = sorted(terms) == sorted(self.outline.terms) and levels.keys() == codes.keys()
        if not is_alike or any((own < 0).any() for own in codes.values()):
            raise RefusalError("its terms or categories are not the model's. Has its data changed?")
        if self._family == "logistic":
            self._outcome = (codes[self.outline.outcome[0]] > 0).astype(float)
        if self._family == "linear":
            outcome = self.outline.outcome[0]
            self._outcome = rows.numbers(outcome) - origins.get(outcome, 0)
        matrix = np.ones((count_of(terms, levels), rows.rows))
        for line, parts in zip(matrix[1:], coefficients_of(terms, levels), strict=True):
            far = shifts_of(parts, model)[-1]
            for name, level in parts:
                own = codes[name] == levels[name].index(level) if level else rows.numbers(name)
                line *= own - origins[name] if name in far else own
        self._moments = np.array([matrix.sum(1), np.einsum("ij,ij->i", matrix, matrix)])
        self._moments[:, 0] = self._outcome.sum(), self._outcome @ self._outcome
        self._means = self._moments[0] / rows.rows
        matrix[1:] -= self._means[1:, None]
        if self._family == "cox" and self._model is None:
            self._order = np.argsort(-self._times, kind="stable")
            self._times, self._outcome = self._times[self._order], self._outcome[self._order]
            rows.owners = None if rows.owners is None else rows.owners[self._order]
        self._matrix = matrix.take(self._order, 1) if self._family == "cox" else matrix
        self._model = model

    def refuse_outliers(self, model: Model, variances: Sequence[float], rows: int) -> None:
        """A standard error gives a column's variance, and so a value that makes most of it.

        `variances` are of all sites' `rows`, with the outcome's first. Its own are the least.
        """
        if model != self._model and not self.outline.lacks:
            self._build(model)
        if self.outline.lacks or (self._is_checked and not rows):
            return
        names = [self.outline.outcome[0], *map(name_of, coefficients_of(*model[:2]))]
        lines = [self._outcome, *self._matrix[1:]]
        patients = self._rows.patients * max(rows / self._rows.rows, 1)
        for name, line, variance in zip(names, lines, variances, strict=True):
            # At a small site, an outlier would draw the mean far from all the others too.
            squares = self._by_patient((line - np.median(line[:: len(line) // 999 + 1])) ** 2)
            total = max(variance * rows, float(line.var()) * len(line))
            if self._min_count > 1 and squares.max() > total * max(_DOMINANT, FAR**2 / patients):
                raise RefusalError(
                    f"one patient's value of {name!r} lies so far out that it would decide the "
                    "fit, and could be read from the result. Correct it, or cap the column or "
                    "take its logarithm with Data(prepare=...)"
                )
        self._is_checked = True

    def _generalized_linear(
        self, predictor: Floats, clustered: bool
    ) -> tuple[float, Floats, Floats, Floats, Floats | None]:
        outcome, matrix = self._outcome, self._matrix
        if self._family == "linear":
            means, weights = predictor, np.ones_like(predictor)
            likelihood = -np.square(outcome - means).sum() / 2
        elif self._family == "poisson":
            means = weights = np.exp(predictor)
            likelihood = outcome @ predictor - means.sum()
        else:
            odds = np.exp(-np.abs(predictor))  # of the less likely outcome
            means, weights = np.where(predictor > 0, 1, odds) / (1 + odds), odds / (1 + odds) ** 2
            likelihood = (outcome - (predictor > 0)) @ predictor - np.log1p(odds).sum()
        residuals = outcome - means
        scores = matrix * residuals if clustered else None
        return likelihood, weights, matrix @ residuals, _weighted_square(matrix, weights), scores

    def _cox(
        self, predictor: Floats, clustered: bool
    ) -> tuple[float, Floats, Floats, Floats, Floats | None]:
        """Efron's partial likelihood. The latest come first, so risk sets are running sums."""
        matrix, events, is_event = self._matrix, self._outcome, self._outcome > 0
        predictor = predictor - predictor.max()
        risks, tie = np.exp(predictor), np.r_[0, np.cumsum(np.diff(self._times) != 0)]
        at, ties = tie[is_event], tie[-1] + 1
        gone = (np.arange(len(at)) - at.searchsorted(at)) / np.bincount(at)[at]

        def at_risk(values: Floats) -> Floats:
            """For each event. Those who have theirs at the same time leave by degrees."""
            tied = np.bincount(at, values[is_event])[at]
            found: Floats = np.bincount(tie, values).cumsum()[at] - gone * tied
            return found

        def while_at_risk(values: Floats) -> Floats:
            """For each row, its share of one value for each event."""
            whole = np.bincount(at, values, ties)[::-1].cumsum()[::-1]
            found: Floats = whole[tie] - events * np.bincount(at, values * gone, ties)[tie]
            found *= risks
            return found

        totals = at_risk(risks)
        means = np.array([at_risk(risks * line) / totals for line in matrix])
        weights, scores = while_at_risk(1 / totals), None
        if clustered:
            scores = matrix * (events - weights)
            for line, own in zip(scores, means, strict=True):
                line += while_at_risk(own / totals)
                line[is_event] -= np.bincount(at, own)[at] / np.bincount(at)[at]
        likelihood = events @ predictor - np.log(totals).sum()
        information = _weighted_square(matrix, weights) - means @ means.T
        return likelihood, weights, matrix @ (events - weights), information, scores

    def _by_patient(self, values: Floats) -> Floats:
        owners: Rows | None = self._rows.owners
        return values if owners is None else np.bincount(owners, values).astype(float)

    def _refuse_few_carriers(self, weights: Floats) -> None:
        """At steep coefficients the sums are those of a few rows, which could be read off."""
        shares = self._by_patient(weights) / weights.sum()
        effective = 1 / (shares @ shares)
        if not (effective >= min(self._min_count, len(shares) / 3) - 1e-9 and weights.sum() < 1e30):
            raise RefusalError(FEW_CARRY)


def _outline(store: ColumnStore, recipe: Recipe, analysis: Analysis) -> Outline:
    labels = named_by(recipe, "label") or [n for n in store.names if n in ("label", "target")]
    outcome = survival_columns(recipe) if analysis.family == "cox" else labels
    if analysis.family != "cox" and len(outcome) != 1:
        raise RefusalError("a regression needs one outcome. Name its column: Data(label=...)")
    if analysis.terms is None:
        outcomes = {*labels, *named_by(recipe, "time"), *named_by(recipe, "event")}
        terms = [[name] for name in store.names if name not in outcomes]
    else:
        terms = [
            [whole] if whole in store.names else list(map(normalize_name, whole.split(":")))
            for whole in map(normalize_name, analysis.terms)
        ]
    names = {name for term in terms for name in term}
    if own := names.intersection(outcome):
        raise RefusalError(f"{min(own)!r} is the outcome, so it cannot be a term too")
    if len(terms) >= MOST_COEFFICIENTS:
        raise RefusalError(f"a model has at most {MOST_COEFFICIENTS} coefficients. Name its terms")
    return Outline(outcome, terms, has_site_term=SITE in names and SITE not in store.names)


def _weighted_square(matrix: Floats, weights: Floats) -> Floats:
    total, roots = np.zeros((len(matrix),) * 2), np.sqrt(weights.clip(min=0))
    for start in range(0, len(weights), _CHUNK):
        part = matrix[:, start : start + _CHUNK] * roots[start : start + _CHUNK]
        total += part @ part.T
    return total
