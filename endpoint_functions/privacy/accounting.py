"""From steps of the sampled Gaussian mechanism to epsilon, through Opacus's Rényi accountant.

Rényi divergences of one order add up even when each step's settings follow from earlier results
(Feldman and Zrnic, 2021), as a dishonest orchestrator's may. A tighter accountant lacks that proof.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import ModuleType

from endpoint_functions.common.errors import require

Steps = tuple[tuple[tuple[float, float], int], ...]
"""How many were taken at each sampling rate and noise multiplier."""

ORDERS = (
    *(1 + tenths / 10 for tenths in range(1, 100)),
    *map(float, range(11, 64)),
    *(float(round(64 * 2 ** (eighths / 8))) for eighths in range(33)),
)
_WHOLE_ORDERS = tuple(order for order in ORDERS if order.is_integer())
LEAST_SAMPLED_NOISE = 0.1
"""Below it the series loses its digits, so sampling is given no credit."""
_LEAST_NOISE, MOST_NOISE = 1e-3, 1e6


@cache
def opacus_rdp() -> ModuleType:
    """Importing Opacus configures the root logger, which is not its to configure."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        return require("opacus.accountants.analysis.rdp", "privacy")
    finally:
        logging.root.removeHandler(placeholder)


@lru_cache(maxsize=1 << 16)
def _divergence(rate: float, noise: float, order: float) -> float:
    if noise < LEAST_SAMPLED_NOISE:
        rate = 1.0
    found = opacus_rdp().compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=order)
    return max(float(found), 1e-15)  # what is smaller is rounding


def epsilon_at(order: float, steps: Steps, delta: float) -> float:
    """The conversion is theorem 21 of Balle et al. (2020), as in Opacus."""
    total = sum(count * _divergence(rate, noise, order) for (rate, noise), count in steps)
    return total + math.log(1 - 1 / order) - math.log(delta * order) / (order - 1)


@lru_cache(maxsize=1 << 12)
def epsilon_of(steps: Steps, delta: float) -> float:
    if not steps:
        return 0.0
    order = _order_with_least(lambda order: epsilon_at(order, steps, delta))
    return max(0.0, epsilon_at(order, steps, delta))


@lru_cache(maxsize=1 << 12)
def affordable(
    epsilon: float, delta: float, taken: Steps, rate: float, noise: float, order: float | None
) -> tuple[float, float]:
    """How many more steps a budget allows, and at which order: the given one, or else the best."""

    def steps_at(order: float) -> float:
        return (epsilon - epsilon_at(order, taken, delta)) / _divergence(rate, noise, order)

    order = order or _order_with_least(lambda order: -steps_at(order))
    return steps_at(order), order


@lru_cache(maxsize=1 << 12)
def noise_for(
    epsilon: float, delta: float, taken: Steps, rate: float, steps: int, order: float | None
) -> float | None:
    """The least noise, to a part in 10,000, at which the budget allows these further steps."""

    def steps_at(noise: float, order: float) -> float:
        return affordable(epsilon, delta, taken, rate, noise, order)[0]

    def best_order(noise: float, near: float | None, is_whole: bool) -> float:
        def cost(order: float) -> float:
            return -steps_at(noise, order)

        return _whole_order_with_least(cost) if is_whole else _order_with_least(cost, near)

    # The best order for a noise, and the least noise for that order, in turn.
    noise, best = 1.0, order
    for is_whole in (True, False):
        tried = set()
        while (best := order or best_order(noise, best, is_whole)) not in tried:
            tried.add(best)
            if steps_at(noise, best) <= 0:
                break
            noise = _least_noise(partial(steps_at, order=best), steps, noise)
    is_enough = affordable(epsilon, delta, taken, rate, noise, order)[0] >= steps
    return noise if is_enough else None


def _least_noise(steps_at: Callable[[float], float], steps: int, near: float) -> float:
    """Within the limits, at which there may be too few steps or too many."""
    from scipy.optimize import brentq  # which Opacus requires

    low, high, stride = near, near, 1.02
    while steps_at(low) >= steps and low > _LEAST_NOISE:
        low, high, stride = max(low / stride, _LEAST_NOISE), low, stride**3
    while steps_at(high) < steps and high < MOST_NOISE:
        low, high, stride = high, min(high * stride, MOST_NOISE), stride**3
    if steps_at(low) >= steps or steps_at(high) < steps:
        return low if steps_at(low) >= steps else high
    root: float = brentq(lambda noise: math.log(steps_at(noise) / steps), low, high, rtol=2e-5)
    return min(high, root * 1.00005)


def _whole_order_with_least(cost: Callable[[float], float]) -> float:
    """Costs fall and then rise with the order. Were that not so, any order's bound would hold."""

    def rises_after(place: int) -> bool:
        return cost(_WHOLE_ORDERS[place]) <= cost(_WHOLE_ORDERS[place + 1])

    return _WHOLE_ORDERS[bisect_left(range(len(_WHOLE_ORDERS) - 1), True, key=rises_after)]


def _order_with_least(cost: Callable[[float], float], near: float | None = None) -> float:
    """A fractional order takes Opacus fifty times as long, so it walks there from close by."""
    place = ORDERS.index(near or _whole_order_with_least(cost))
    for step in (-1, 1):
        while 0 <= place + step < len(ORDERS) and cost(ORDERS[place + step]) < cost(ORDERS[place]):
            place += step
    return ORDERS[place]
