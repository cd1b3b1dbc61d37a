"""A classifier's curves and intervals, as the history keeps them. Plots use this without torch."""

import math

import numpy as np

ROC_RATES = np.linspace(0, 1, 41) ** 2
"""The false positive rates at which the curve is kept. Most are low, where it is steep."""
MOST_CLASSES_IN_CONFUSION = 40  # it is kept for every round, and grows with their square
_Z = 1.959964  # 95% of a normal distribution lies within this many deviations


def wilson(share: float, trials: float) -> list[float]:
    """Wilson's 95% score interval. Unlike the normal one, it has a width at 0 and 1 too."""
    pull = _Z**2 / trials
    middle = (share + pull / 2) / (1 + pull)
    half = math.sqrt(max(pull * share * (1 - share), 0) + pull**2 / 4) / (1 + pull)
    return [round(max(float(middle - half), 0), 6), round(min(float(middle + half), 1), 6)]


def with_noise(share: float, trials: float, variance: float) -> list[float]:
    """For a share that has noise of this variance. Its two errors add up as squares."""
    bounded, noise = min(max(share, 0), 1), _Z * math.sqrt(variance)
    low, high = wilson(bounded, trials)
    low, high = (
        bounded - math.hypot(bounded - low, noise),
        bounded + math.hypot(high - bounded, noise),
    )
    return [round(max(low, 0), 6), round(min(high, 1), 6)]
