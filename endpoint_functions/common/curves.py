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
