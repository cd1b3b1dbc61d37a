"""Newton's method on the sites' sums, and the names for a fit that cannot succeed."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.statistics.columns import Floats
from orchestrator.support.formatting import first_few

MOST_STEPS = 25
_CONVERGED = 1e-12
"""The squared distance from the optimum, in standard errors."""
_FLAT = 0.05
"""So near, a finite optimum makes each step far shorter than the one before."""

Sums = dict[str, Floats]
Ask = Callable[[Floats, Floats], Sums | None]
"""From the columns' centres and the coefficients. None if a site refuses those coefficients."""


@dataclass(frozen=True)
class Fit:
    estimates: Floats
    covariance: Floats
    sums: Sums
    """Those of the last step."""


def centre_and_spread(sums: Sums) -> tuple[Floats, Floats]:
    """Of the outcome, and then of each coefficient's column."""
    centre, squares = sums["moments"] / sums["rows"]
    return centre, np.sqrt((squares - centre**2).clip(min=0))


def fitted(ask: Ask, family: str, names: Sequence[str], first: Sums) -> Fit:
    """From the `first` sums, at zero. `names` begin with the intercept, which Cox leaves at 0."""
    size, free = len(names), slice(int(family == "cox"), None)
    centre, spread = centre_and_spread(first)
    is_flag = np.isclose(first["moments"][1], first["moments"][0], rtol=1e-12, atol=0)
    centre[0], spread[0] = 0, 1
    shift = np.eye(size)
    shift[:, 0] -= centre
    base = first["information"] if family == "cox" else shift @ first["information"] @ shift.T
    weight = float(first["events"] if family == "cox" else base[0, 0])
    _refuse_collinear(base[free, free] / weight, centre[free], spread[free], names[free])

    def solved(information: Floats, right: Floats) -> Floats:
        found, scale = np.zeros_like(right), np.diag(1 / spread[free])
        scaled = scale @ information[free, free] @ scale
        found[free] = scale @ np.linalg.solve(scaled, scale @ right[free])
        return found

    at, best, slowing = _null_model(family, first, size)
    step = solved(base, first["gradient"] if family == "cox" else shift @ first["gradient"])
    step *= slowing
    step[0] *= family == "linear"
    moved, refusals = math.inf, 0
    for _ in range(MOST_STEPS):
        reach = np.abs(step * np.where(is_flag, 1, spread))[1:].max(initial=0)
        is_exponential = family in ("poisson", "cox") or slowing > 2
        if is_exponential and reach > 1:  # a long step up an exponential would land far beyond
            step *= (1 + math.log(reach)) / reach
        sums = ask(centre, at + step)
        if sums is None and (refusals := refusals + 1) > 3:
            raise _separation(step * spread, names, _CARRIED)
        if sums is not None and sums["rows"] != first["rows"]:
            raise FedspanError("a site's data changed during the fit. Run it again")
        if sums is None or not sums["likelihood"] >= best - 1e-9 * abs(best):
            step /= 2
            continue
        at, best = at + step, float(sums["likelihood"])
        try:
            inverse = solved(sums["information"], np.eye(size))
        except np.linalg.LinAlgError:
            raise _separation(step * spread, names, _ENDLESS) from None
        step = inverse @ sums["gradient"]
        distance, dispersion = abs(step @ sums["gradient"]), 1.0
        if family == "linear":
            if -best <= 1e-24 * abs(first["likelihood"]):
                raise FedspanError(
                    "the terms give the outcome exactly. Leave out the one that does"
                )
            dispersion = -2 * best / float(sums["rows"] - size)
        if distance <= _CONVERGED * dispersion or family == "linear":
            robust = inverse @ sums["scores"] @ inverse if "scores" in sums else None
            covariance = inverse * dispersion if robust is None else robust
            return Fit(shift.T @ (at + step), shift.T @ covariance @ shift, sums)
        if distance < _FLAT and step @ base @ step > moved / 2:
            raise _separation(step * spread, names, _ENDLESS)
        moved = float(step @ base @ step) if distance < _FLAT else math.inf
    raise FedspanError(
        f"the fit did not converge in {MOST_STEPS} steps. Look for extreme values with `describe`, "
        "or use fewer terms"
    )


def _null_model(family: str, first: Sums, size: int) -> tuple[Floats, float, float]:
    """Its coefficients and log-likelihood, and by how much its rows weigh less than at zero."""
    at, rows = np.zeros(size), float(first["rows"])
    if family in ("linear", "cox"):
        return at, float(first["likelihood"]), 1.0
    mean = float(first["events"]) / rows
    if not mean:
        raise FedspanError("the outcome is 0 in every row, so there is nothing to estimate")
    if family == "poisson":
        at[0] = math.log(mean)
        return at, rows * mean * (at[0] - 1), 1 / mean
    at[0] = math.log(mean / (1 - mean))
    return at, rows * (mean * at[0] + math.log1p(-mean)), 0.25 / (mean * (1 - mean))


def _refuse_collinear(
    information: Floats, centre: Floats, spread: Floats, names: Sequence[str]
) -> None:
    is_constant = (spread <= 1e-7 * np.abs(centre)) | (np.diag(information) <= 1e-12 * spread**2)
    if is_constant.any():
        raise FedspanError(
            f"{_named(is_constant, names)} has one value in all the rows used, or for a Cox model "
            "within each site, so it has no estimate. Leave it out"
        )
    values, vectors = np.linalg.eigh(information / np.outer(spread, spread))
    if values[0] < 1e-11 + 1e-15 * ((centre / spread) ** 2).max():
        raise FedspanError(
            f"the terms {_named(np.abs(vectors[:, 0]) > 1e-3, names)} are collinear: one follows "
            "from the others, so they cannot be told apart. Leave one out"
        )


_ENDLESS = "the likelihood rises without end"
_CARRIED = "the fit leads to coefficients at which a few of a site's patients carry its sums"


def _separation(step: Floats, names: Sequence[str], sign: str) -> FedspanError:
    moving = np.abs(step[1:]) >= 0.2 * np.abs(step[1:]).max(initial=0)
    return FedspanError(
        f"{sign}, which is separation: {_named(moving, names[1:])} tells the outcome of some "
        "patients for certain or nearly so. Merge levels that have no events, or leave the term out"
    )


def _named(chosen: Iterable[object], names: Sequence[str]) -> str:
    return first_few((repr(name) for name, is_in in zip(names, chosen, strict=True) if is_in), 8)
